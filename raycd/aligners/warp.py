"""Interpolates batches of windows together with their masks.

Outputs take the quality of the nearest source pixel. They are bicubic where the sixteen pixels
around them are clear, and next to a mask they are bilinear over those that are.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from raycd.core.tensors import dilate, may_contain, to_weights

type Mode = Literal["bilinear", "bicubic"]


class Sampler(Protocol):
    """Maps source windows (batch, plane, y, x) to output windows."""

    def interpolate(self, planes: Tensor, mode: Mode) -> Tensor: ...

    def find_affected(self, masked: Tensor) -> Tensor:
        """Return the outputs whose bicubic kernel reaches a true pixel of `masked`."""


@dataclass(frozen=True)
class TranslationSampler:
    """Moves each window by one subpixel offset, at a tenth of the cost of `FlowSampler`.

    A source window starts one pixel before the first output's floor, and is 3 px larger.
    """

    weights: Tensor  # float32 (batch, mode, axis, tap): bilinear and bicubic; y and x; four taps

    def interpolate(self, planes: Tensor, mode: Mode) -> Tensor:
        first, *others = range(4) if mode == "bicubic" else (1, 2)
        weights = self.weights[:, int(mode == "bicubic"), ..., None, None, None]
        for axis in 0, 1:
            length = planes.shape[2 + axis] - 3
            total = planes.narrow(2 + axis, first, length) * weights[:, axis, first]
            for tap in others:
                total.addcmul_(planes.narrow(2 + axis, tap, length), weights[:, axis, tap])
            planes = total
        return planes

    def find_affected(self, masked: Tensor) -> Tensor:
        masked = dilate(masked, 1)
        masked = masked[..., 1:, :] | masked[..., :-1, :]
        return masked[..., 1:] | masked[..., :-1]


@dataclass(frozen=True)
class FlowSampler:
    """Samples each output at its own position, which lies at least 2 px inside the source."""

    grid: Tensor  # (batch, y, x, 2), normalised as `grid_sample` takes it
    nearest: Tensor  # int64 (batch, 1, y, x): flat indexes into a source window

    @classmethod
    def from_positions(cls, x: Tensor, y: Tensor, source_shape: tuple[int, int]) -> FlowSampler:
        """Take float32 (batch, 1, y, x) coordinates, whose whole numbers are pixel centres."""
        height, width = source_shape
        x, y = x + 0.5, y + 0.5
        nearest = x.long().add_(y.long(), alpha=width)
        grid = torch.stack([x.mul_(2 / width).sub_(1), y.mul_(2 / height).sub_(1)], -1)
        return cls(grid[:, 0], nearest)

    def interpolate(self, planes: Tensor, mode: Mode) -> Tensor:
        return functional.grid_sample(planes, self.grid, mode, "border", align_corners=False)

    def take_nearest(self, planes: Tensor) -> Tensor:
        index = self.nearest.flatten(2).expand(-1, planes.shape[1], -1)
        return planes.flatten(2).gather(2, index).unflatten(2, self.nearest.shape[2:])

    def find_affected(self, masked: Tensor) -> Tensor:
        return self.take_nearest(dilate(functional.pad(masked, (2, 2, 2, 2)), 2))


def interpolate_clear(sampler: Sampler, pixels: Tensor, masked: Tensor | None) -> Tensor:
    """Interpolate float32 (batch, band, y, x), giving no weight to what is `masked`.

    Args:
        sampler: The geometry.
        pixels: Source windows, which may hold anything where they are masked.
        masked: bool (batch, 1, y, x), or None if nothing is.
    """
    if not may_contain(masked):
        return sampler.interpolate(pixels, "bicubic")
    clear = ~masked
    known = pixels.where(clear, 0)
    weight = sampler.interpolate(to_weights(clear), "bilinear").clamp_(min=1e-6)
    bilinear = sampler.interpolate(known, "bilinear").div_(weight)
    return bilinear.where(sampler.find_affected(masked), sampler.interpolate(known, "bicubic"))
