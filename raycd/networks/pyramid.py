"""Any timm encoder, for any number of bands, and the layers that networks put on top of one."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from raycd.detectors.encoders import timm_weights
from raycd.detectors.models import blamed


class Pyramid(nn.Module):
    def __init__(self, name: str, bands: int, pretrained: bool, scales: int = 4) -> None:
        """`name` with a tag, as in resnet18.a1_in1k, has weights. One without starts at random."""
        super().__init__()
        remedy = "Name a timm model with features at four scales, such as resnet18.a1_in1k."
        with blamed(f"The encoder {name} cannot be used", remedy):
            stages = timm_model(
                name.removeprefix("timm/"),
                bands,
                pretrained,
                features_only=True,
                out_indices=tuple(range(-4, scales - 4)),
            )
        self.stages = stages
        self.widths: list[int] = stages.feature_info.channels()
        self.strides: list[int] = stages.feature_info.reduction()

    def forward(self, image: Tensor) -> list[Tensor]:
        """(batch, channel, y, x) at each scale, the finest first."""
        levels = self.stages(image)
        if getattr(self.stages, "output_fmt", "NCHW") == "NHWC":
            return [level.permute(0, 3, 1, 2) for level in levels]
        return levels


def timm_model(name: str, bands: int, pretrained: bool, **options: Any) -> Any:
    import timm

    file = timm_weights(name) if pretrained and "." in name else None
    return timm.create_model(
        name,
        pretrained=bool(file),
        pretrained_cfg_overlay={"file": file} if file else None,
        in_chans=bands,  # timm repeats the weights of red, green and blue
        **options,
    )


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    """Normalised and rectified. With a stride of 1 it keeps the height and the width."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, (size - stride) // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def layer_norm(features: Tensor) -> Tensor:
    """Over the channels of (batch, channel, y, x), with nothing to learn."""
    last = features.permute(0, 2, 3, 1)
    return nn.functional.layer_norm(last, last.shape[-1:]).permute(0, 3, 1, 2)
