"""What ChangeFlow knows of the imagery: |LN(F1) - LN(F2)|, on the grid of the mask's latent."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raycd.detectors.encoders import DINOV2
from raycd.detectors.models import blamed
from raycd.networks.codecs import CELL
from raycd.networks.pyramid import Pyramid, convolution, timm_model

SCALES = 3  # of a pyramid: cells of 4, 8 and 16 px


class Vit(nn.Module):
    """The last features of a timm ViT, as a pyramid of one scale with two latent cells a patch."""

    strides = (2 * CELL,)

    def __init__(self, name: str, bands: int, pretrained: bool) -> None:
        super().__init__()
        remedy = "Name a timm ViT, such as vit_small_patch14_dinov2.lvd142m."
        with blamed(f"The encoder {name} cannot be used", remedy):
            self.vit = timm_model(name, bands, pretrained, num_classes=0, dynamic_img_size=True)
        self.widths: list[Any] = [self.vit.embed_dim]

    def forward(self, image: Tensor) -> list[Tensor]:
        patch = self.vit.patch_embed.patch_size[0]
        size = [side // self.strides[0] * patch for side in image.shape[2:]]
        image = functional.interpolate(image, size, mode="bilinear")
        return self.vit.forward_intermediates(image, indices=1, norm=True, intermediates_only=True)


def make_encoder(name: str, bands: int, pretrained: bool) -> Vit | Pyramid:
    name = "vit_small_patch14_dinov2.lvd142m" if name == DINOV2 else name.removeprefix("timm/")
    if name.startswith("vit_"):
        return Vit(name, bands, pretrained)
    return Pyramid(name, bands, pretrained, SCALES)


class Resized(nn.Module):
    """The paper's condition: the differences themselves."""

    def __init__(self, encoder: Vit | Pyramid) -> None:
        super().__init__()
        self.width = sum(encoder.widths)

    def forward(self, differences: list[Tensor], grid: list[int]) -> Tensor:
        return torch.cat([_resized(level, grid) for level in differences], dim=1)


class Fused(nn.Module):
    """Our extension: convolutions merge the scales, and keep the detail of the finer ones."""

    def __init__(self, encoder: Vit | Pyramid, width: int) -> None:
        super().__init__()
        self.width = width
        folds = [max(CELL // stride, 1) for stride in encoder.strides]
        self.narrow = nn.ModuleList(
            convolution(inputs, width, fold, stride=fold)
            for inputs, fold in zip(encoder.widths, folds, strict=True)
        )
        self.mix = nn.ModuleList(convolution(width, width) for _ in range(2))

    def forward(self, differences: list[Tensor], grid: list[int]) -> Tensor:
        levels = zip(self.narrow, differences, strict=True)
        state, *coarser = (_resized(narrow(level), grid) for narrow, level in levels)
        state = sum(coarser, state)
        for mix in self.mix:
            state = state + mix(state)
        return state


def _resized(level: Tensor, grid: list[int]) -> Tensor:
    """Bicubic, as two matrix products, which suit a CPU better than `interpolate` does."""
    if list(level.shape[2:]) == grid:
        return level
    down, across = (
        functional.interpolate(
            torch.eye(old, device=level.device)[None, None], (new, old), mode="bicubic"
        )[0, 0].to(level.dtype)
        for old, new in zip(level.shape[2:], grid, strict=True)
    )
    wide = across @ level.permute(0, 2, 3, 1)
    return (down @ wide.flatten(2)).unflatten(2, wide.shape[2:]).permute(0, 3, 1, 2)
