"""Describes a reduced image by the harmonics of its edge directions, which are easy to turn.

Harmonic k is the unit complex gradient to the power k, so turning the image by an angle turns its
values by k times that angle. The even ones are blind to reversed contrast, and the odd ones tell a
tree from a clearing. Their chance matches are nearly independent, so their evidence adds up.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from raycd.aligners.fit import get_blur_matrices

COLOURS = 3  # more bands than this are averaged in groups
BROAD = 6.0  # cells: likeness broader than this says little about position, and is taken out
NEARBY = 2.5  # cells over which contrast is evened out, so that no one object decides a match
WEIGHTS = (0.7, 1.3, 1.0, 0.7, 0.5)  # the power of each harmonic
TINY = 1e-12


@dataclass(frozen=True)
class Harmonics:
    values: Tensor  # (real and imaginary, plane, row, column), 0 where not valid
    orders: tuple[int, ...]  # which harmonic each plane is
    valid: Tensor  # (1, row, column), 0 or 1
    shape: tuple[int, ...]  # of the image, in pixels
    side: float  # the root of the number of cells, before rounding

    @property
    def cell(self) -> float:
        """Pixels a side of one cell."""
        return math.sqrt(math.prod(self.shape)) / self.side

    @property
    def parities(self) -> list[int]:
        """For each plane that is `seen`, 1 if it changes sign when contrast is reversed."""
        return [order % 2 for order in self.orders] * 2

    def seen(self, turns: list[complex], offsets: list[complex]) -> tuple[Tensor, Tensor]:
        """The planes (view, plane, row, column) and the validity of image(turn * p + offset).

        Turns, offsets and p are complex, in pixels from the centre of the image.
        """
        turn, offset = torch.tensor([turns, offsets], device=self.valid.device)[..., None, None]
        y, x = (
            (torch.arange(n, device=turn.device) - (n - 1) / 2) * self.cell
            for n in self.valid.shape[1:]
        )
        places = torch.complex(x, y[:, None]) * turn + offset
        grid = torch.view_as_real(places) * 2 / x.new_tensor(self.shape[::-1])
        planes = torch.cat([*self.values, self.valid]).expand(len(turns), -1, -1, -1)
        planes = F.grid_sample(planes, grid, align_corners=False)
        real, imaginary = planes[:, :-1].chunk(2, 1)
        angle = turn.angle()[:, None] * x.new_tensor(self.orders)[:, None, None]
        cos, sin = angle.cos(), angle.sin()
        turned = torch.cat([real * cos + imaginary * sin, imaginary * cos - real * sin], 1)
        return turned, planes[:, -1]


def colours(pixels: Tensor, clear: Tensor) -> Tensor:
    """A few standardised bands, 0 where not clear, followed by a plane that is 1 where clear."""
    known = pixels.where(clear, 0)
    centred = known.sub_(known.sum((1, 2), keepdim=True) / clear.sum()).mul_(clear)
    centred /= centred.abs().mean((1, 2), keepdim=True).clamp(min=TINY)
    groups = centred.tensor_split(min(COLOURS, len(pixels)))
    return torch.stack([*(group.mean(0) for group in groups), clear])


def harmonics(image: Tensor, side: float) -> Harmonics:
    """Of an image from `colours`, reduced to about `side` squared cells."""
    shape = tuple(image.shape[1:])
    cell = math.sqrt(math.prod(shape)) / side
    size = [max(2, round(n / cell)) for n in shape]
    small = F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
    share = small[-1:]
    valid = (F.max_pool2d(-share, 3, 1, 1) < -0.3).float()
    dy, dx = torch.gradient(small[:-1] / share.clamp(min=1e-3), dim=(1, 2))
    gradient = _levelled(torch.complex(dx, dy) * valid, valid)
    distinct = _levelled(_decorrelated(gradient), valid)

    power = _power(gradient) + 1
    single = gradient.mean(0) / power.sqrt()
    double = (gradient * gradient).mean(0) / power
    groups = (
        power.log() + 0j,
        distinct / (_power(distinct) + 1).sqrt(),
        double,
        double * single,
        double * double,
    )
    values = [_evened(g, valid) * math.sqrt(w) for g, w in zip(groups, WEIGHTS, strict=True)]
    orders = [order for order, group in enumerate(groups) for _ in group]
    return Harmonics(torch.cat(values, 1), tuple(orders), valid, shape, side)


def _power(gradient: Tensor) -> Tensor:
    return (gradient.real.square() + gradient.imag.square()).mean(0, keepdim=True)


def _levelled(gradient: Tensor, valid: Tensor) -> Tensor:
    """With a mean length of 1 in each band, unless it is flat but for rounding."""
    length = gradient.abs().sum((1, 2), keepdim=True) / valid.sum().clamp(min=1)
    return gradient / length.clamp(min=1e-3)


def _decorrelated(gradient: Tensor) -> Tensor:
    """Bands mostly repeat the brightness. This gives differences of colour as much of a say."""
    flat = gradient.flatten(1)
    variances, axes = torch.linalg.eigh((flat @ flat.mH).real)
    mix = axes * (variances / (variances[-1] + TINY) + 0.003).rsqrt() @ axes.T
    return (mix.to(flat.dtype) @ flat).view_as(gradient)


def _evened(group: Tensor, valid: Tensor) -> Tensor:
    """As real and imaginary parts, with a local mean of 0 and a local power of about 1."""

    def local(planes: Tensor, sigma: float) -> Tensor:
        down, across = get_blur_matrices(valid, sigma)
        return down @ planes @ across / (down @ valid @ across).clamp(min=1e-3)

    parts = torch.stack([group.real, group.imag]) * valid
    parts = (parts - local(parts, BROAD)) * valid
    power = parts.square().sum((0, 1))
    typical = power.sum() / valid.sum().clamp(min=1)
    return parts * (local(power, NEARBY) + 0.2 * typical + 0.01).rsqrt()
