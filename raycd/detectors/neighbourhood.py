"""What the surroundings of a pixel say about its difference. Tensors are (batch, band, y, x)."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raycd.core.trees import Array

CELL = 4
PLAIN = 0.1  # the squared detail, in units of contrast, below which ground has no pattern to lose


def measure_texture_change(old: Tensor, new: Tensor, contrast: Tensor) -> Tensor:
    """For each context cell, how much of the fine pattern differs: from 0 to about 1.

    Light, seasons and moisture alter the values and keep the pattern. Building does not.
    """
    weights = (1 / contrast / old.shape[1]).flatten(2).mT
    greys = torch.cat([weights @ image.flatten(2) for image in (old, new)], dim=1)
    greys = greys.unflatten(2, old.shape[2:])
    before, after = smooth(smooth(greys)).sub_(greys).chunk(2, dim=1)
    differing = context((after - before).square_())
    return differing / context(before.square().addcmul_(after, after)).add_(PLAIN)


def measure_roughness(brightness: Array) -> Array:
    """The mean squared step from each pixel of (..., y, x) to its four neighbours."""
    total = brightness * 0
    for one, other in (np.s_[..., 1:], np.s_[..., :-1]), (np.s_[..., 1:, :], np.s_[..., :-1, :]):
        step = brightness[one] - brightness[other]
        step *= step
        total[one] += step
        total[other] += step
    total /= 4
    return total


def context(values: Tensor) -> Tensor:
    """A mean over some 3 px to each side, for each context cell."""
    return smooth(cell_means(values, CELL))


def spread(cells: Tensor, size: int, like: Tensor) -> Tensor:
    """Cells of `size` px, interpolated at each pixel of `like`."""
    pixels = functional.interpolate(cells, scale_factor=size, mode="bilinear")
    return pixels[..., : like.shape[-2], : like.shape[-1]]


def smooth(values: Tensor) -> Tensor:
    """A 3 x 3 binomial mean, with the edges repeated."""
    values = functional.pad(values, (1, 1, 1, 1), "replicate")
    for _ in range(2):
        values = values[..., 1:, :] + values[..., :-1, :]
        values = values[..., 1:] + values[..., :-1]
    return values.div_(16)


def cell_means(values: Tensor, size: int) -> Tensor:
    if not values.is_cpu or values.shape[-2] % size or values.shape[-1] % size:
        return functional.avg_pool2d(values, size, ceil_mode=True)
    rows = values.unflatten(-2, (-1, size)).sum(-2)  # several times as fast on a CPU
    return rows.unflatten(-1, (-1, size)) @ rows.new_full((size,), size**-2)
