"""A morph's model and settings, in a form that travels to a worker."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from raycd.aligners.dense import Bridge
from raycd.aligners.morph.weights import Weights
from raycd.core.errors import JobError, require
from raycd.detectors.identity import digest

METHOD = 1  # goes up when the same weights and settings give other frames
_LEAST = {"frames": 2, "steps": 1, "lora_steps": 0, "rank": 1}
_MOST_STEPS = 500  # beyond half of the 1000 noise levels, even strides stop far short of the last


@dataclass(frozen=True)
class Morph:
    model: str  # as the user named it
    weights: Weights = field(repr=False)
    frames: int = 5  # with the two ends
    steps: int = 50  # of DDIM, each way
    lora_steps: int = 200  # 0 leaves LoRA out
    rank: int = 16
    slerp: bool = True  # else the noises are mixed linearly
    attention: float = 0.6  # the share of the steps that attend to a blend of the two ends
    adain: bool = True

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise JobError(f"The morph has {name}: {value}. Give a whole number from {least}.")
        if self.steps > _MOST_STEPS:
            raise JobError(f"The morph has steps: {self.steps}. Give {_MOST_STEPS} or fewer.")
        if not 0 <= self.attention <= 1:
            raise JobError(f"The morph has attention: {self.attention}. Give a share from 0 to 1.")

    @classmethod
    def find(cls, model: str, **settings: Any) -> Morph:
        """In a folder or on the hub. It fetches what the cache lacks, and loads no network."""
        require("morph", "Morphing", "peft", "transformers")
        return cls(model, Weights.find(model), **settings)

    @property
    def guided_steps(self) -> int:
        """How many of the first steps attend to the ends."""
        return round(self.attention * self.steps)

    @property
    def digest(self) -> str:
        lora = (self.lora_steps, self.rank) if self.lora_steps else None
        parts = (self.frames, self.steps, lora, self.slerp, self.guided_steps, self.adain)
        return digest(self.weights.digest, repr((METHOD, *parts)))

    def flops(self, side: int) -> float:
        """Operations for one pair. Any square costs the same: it is worked at the model's size."""
        from raycd.aligners.morph.cost import flops

        return flops(self, side)

    def load(self, device: str, tick: Callable[[], object] | None = None) -> Bridge:
        """`tick` is called before each pass through a network, and may raise to end the pair."""
        from raycd.aligners.morph.bridge import DiffusionBridge
        from raycd.aligners.morph.diffusion import Diffusion

        return DiffusionBridge(self, Diffusion.load(self.weights, device, tick))
