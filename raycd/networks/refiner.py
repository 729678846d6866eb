"""The flow refiner's settings, and its two networks: the paper's U-Net, or our descriptors."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, model_validator

from raycd.networks.descriptors import Descriptors
from raycd.networks.unet import ResidualUNet
from raycd.settings import Settings

PRESETS: dict[str, dict[str, Any]] = {
    "small": {"encoder": "resnet18.a1_in1k"},
    "paper": {"width": 64, "rate": 1e-4},
}


class Options(Settings):
    preset: Literal["small", "paper"] = "small"
    width: int = Field(48, ge=2, le=256)  # of a descriptor, or of the U-Net's first level
    encoder: str | None = None
    rate: float = Field(3e-3, gt=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _preset(cls, given: Any) -> Any:
        if given.get("preset") == "paper" and given.get("encoder"):
            raise ValueError("The paper's refiner has an encoder of its own. Remove encoder.")
        named = {key: value for key, value in given.items() if value is not None}
        return PRESETS.get(str(named.get("preset", "small")), {}) | named


def refiner(bands: int, options: Options, pretrained: bool = True) -> Descriptors | ResidualUNet:
    """Both see frames, which have three bands whatever the imagery has."""
    if options.encoder is None:
        return ResidualUNet(options.width, options.rate)
    return Descriptors(options.encoder, options.width, options.rate, pretrained)
