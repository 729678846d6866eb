"""Wide shifts of a pair's values: moderate ones are lighting, and larger ones are change.

Tensors are (batch, band, y, x), in the common radiometry.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from raycd.core.tensors import dilate, may_contain, to_weights
from raycd.detectors.neighbourhood import cell_means

CELL = 8
STEPS = (1, 2, 4, 8)  # in cells: what is no wider than the last is not wide
# The most that lighting explains is the larger of two, as a share of the level and of the contrast.
MOST_GAIN, MOST_OFFSET = 0.36, 0.35
MOST_CONTRASTS = 8  # but no more than this, as heights and kelvins have levels that mean nothing
MOST_TINT = 1.2  # between the shifts of two bands, in the same units: light moves them together
SPARE = 1.25  # times the shift is taken for lighting, as the shift is only an estimate


@dataclass(frozen=True)
class Lighting:
    """For each cell of a pair."""

    level: Tensor  # of the earlier date
    shift: Tensor  # what haze, shade or a mosaic's seam added
    swept: Tensor  # (batch, 1, y, x) from 0 to 1: it lies inside a burn, a flood or the like

    @classmethod
    def of(
        cls, old: Tensor, difference: Tensor, contrast: Tensor, hidden: Tensor | None
    ) -> Lighting:
        """`hidden` pixels were not seen on both dates, and have a difference of 0."""
        level, shift = cell_means(old, CELL), cell_means(difference, CELL)
        if hidden is not None:
            seen = to_weights(~hidden)
            sums = torch.cat([cell_means(old * seen, CELL), shift, cell_means(seen, CELL)], dim=1)
            level, shift = _fill_means(sums).chunk(2, dim=1)
        own, bands = excess(level, shift, contrast), old.shape[1]
        wide, level, shift = _medians(torch.cat([own, level, shift], 1)).split([1, bands, bands], 1)
        beyond = _ramp(wide, 0.95, 1.15)
        # Not at the rim, nor on an island, which the pixels' own differences outline better.
        inside = _ramp(-_dilate(-own, 1), 0.3, 0.6)
        return cls(level, shift * (1 - beyond), beyond * inside)

    def remove(self, old: Tensor, difference: Tensor) -> Tensor:
        """Take it out of `difference`. By a seam, a pixel may have the lighting of either side."""
        both = torch.cat([self.shift, -self.shift], dim=1).clamp_(min=0) * SPARE
        up, down = _stripes(_dilate(both, 2), old).chunk(2, dim=1)
        level = _stripes(self.level.abs() + 1e-20, old)
        old, striped = (image.unflatten(2, (level.shape[2], -1)) for image in (old, difference))
        # If the shift is a gain, it is larger on a brighter pixel.
        brighter = old.abs().div_(level).clamp_(1, 4)
        least = brighter * -down
        striped.sub_(torch.clamp(striped, least, brighter.mul_(up)))
        return difference


def excess(level: Tensor, shift: Tensor, contrast: Tensor) -> Tensor:
    """The size of a shift over all bands, where 1 is the most that lighting explains."""
    level = torch.maximum(level.abs(), (level + shift).abs())
    level = level.maximum(level.mean(1, keepdim=True))  # haze adds as much to a dark band
    share = shift / (MOST_GAIN * level).clamp(MOST_OFFSET * contrast, MOST_CONTRASTS * contrast)
    tint = (share.amax(1, keepdim=True) - share.amin(1, keepdim=True)) / MOST_TINT
    return share.abs().amax(1, keepdim=True).maximum(tint)


def _ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low)).clamp_(0, 1)


def _fill_means(sums: Tensor) -> Tensor:
    """Divide by the last plane. A cell where that is 0 takes the means of ever larger cells."""
    seen = sums[:, -1:]
    means = sums[:, :-1] / seen.clamp(min=1e-12)
    if not may_contain(seen == 0) or max(seen.shape[2:]) == 1:
        return means
    around = _fill_means(cell_means(sums, 2))
    around = functional.interpolate(around, scale_factor=2)[..., : seen.shape[2], : seen.shape[3]]
    return means.where(seen > 0, around)


def _dilate(cells: Tensor, radius: int) -> Tensor:
    """Return the maximum over a square. A CPU takes six times as long with `max_pool2d`."""
    return dilate(functional.pad(cells, [radius] * 4, "replicate"), radius)


def _stripes(cells: Tensor, like: Tensor) -> Tensor:
    """(batch, band, stripe, 1, x): one row of pixels for each stripe of rows that are alike."""
    height, width = like.shape[2:]
    thickness = math.gcd(height, CELL)
    rows = functional.interpolate(cells, scale_factor=(CELL // thickness, CELL))
    return rows[..., : height // thickness, None, :width]


def _medians(cells: Tensor) -> Tensor:
    """Medians of three, ever further apart. They remove spots and stripes, and keep steps."""
    for step in STEPS:
        for _ in range(2):
            padded = functional.pad(cells, (0, 0, step, step), "replicate")
            one, other = padded[..., : -2 * step, :], padded[..., 2 * step :, :]
            cells = cells.clamp(one.minimum(other), one.maximum(other)).mT
    return cells
