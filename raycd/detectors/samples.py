"""What the survey learns from the layout of its samples, which are (band, y, x) arrays."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raycd.detectors import lighting, neighbourhood
from raycd.detectors.unchanged import contrast_of, fit_unchanged, noise_floor

SQUARE_SIDES = (16, 8, 4, 2, 1)  # px: the largest that gives enough squares is used
FEWEST_SQUARES = 32
MIN_PIXELS = 4  # in place of squares, where there are too few
SUSPECT = 0.6  # of what lighting explains
FEWEST_AS_EXPECTED = 0.15  # of the squares: enough to hold a fit against all the rest
MAX_EXPECTED_EXCESS = 1.5  # of what lighting explains, where much ground is as expected
RELATED = 0.2  # the least correlation of two dates of the same ground


@dataclass(frozen=True)
class Squares:
    """The means of the squares that are mostly clear on both dates, as (band, square).

    Pixel by pixel a great burn can pass for more noise. These show it plainly.
    """

    before: np.ndarray
    after: np.ndarray
    contrast: np.ndarray  # (band, 1) of the earlier pixels
    chosen: np.ndarray  # bool (row, column) of all squares
    side: int

    @classmethod
    def of(cls, before: np.ndarray, after: np.ndarray, both: np.ndarray) -> Squares | None:
        for side in SQUARE_SIDES:
            clear = _compute_square_means(both[None], side)[0]
            if (chosen := clear > 0.5).sum() >= (FEWEST_SQUARES if side > 1 else MIN_PIXELS):
                break
        else:
            return None
        old, new = (
            _compute_square_means(image * both, side)[:, chosen] / clear[chosen]
            for image in (before, after)
        )
        some = before.reshape(len(before), -1).take(np.flatnonzero(both)[:: min(side, 7)], 1)
        contrast = np.maximum(contrast_of(some), noise_floor(old))
        return cls(old, new, contrast[:, None], chosen, side)

    @property
    def are_related(self) -> bool:
        """Whether the later date shows the earlier's ground at all, as under snow it may not."""
        old, new = (part - part.mean(1, keepdims=True) for part in (self.before, self.after))
        spread = np.sqrt(np.square(old).sum(1) * np.square(new).sum(1))
        return bool(((old * new).sum(1) > RELATED * spread).any())

    def excess(self, after: np.ndarray) -> np.ndarray:
        """How far each square moved, given its later means in the common radiometry."""
        parts = (self.before, after - self.before, self.contrast)
        return lighting.excess(*map(_tensor, parts))[0, 0].numpy()

    def measure_relative_excess(self, after: np.ndarray) -> np.ndarray:
        """Return `excess` without the bound by the contrast, which is near 0 on open water."""
        level = np.maximum(np.abs(self.before), np.abs(after)).mean(0)
        contrast = np.maximum(self.contrast, level * lighting.MOST_GAIN / lighting.MOST_CONTRASTS)
        parts = (self.before, after - self.before, contrast)
        return lighting.excess(*map(_tensor, parts))[0, 0].numpy()

    def select_pixels(self, mask: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
        """Return `mask` without the squares for which bool (square,) `is_selected` is false."""
        squares = np.ones_like(self.chosen)
        squares[self.chosen] = is_selected
        pixels = squares.repeat(self.side, 0).repeat(self.side, 1)
        return mask & pixels[: len(mask), : mask.shape[1]]

    def steady(self, both: np.ndarray, gain: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """`both`, less the squares that changed as a whole.

        `gain` is that of the last date, and `expected` each square's excess by that date's fit.
        """
        gain, offset, _ = fit_unchanged(self.before, self.after, gain)
        excess = self.excess(self.after * gain[:, None] + offset[:, None])
        kept, calm = excess <= max(SUSPECT, np.median(excess)), expected < SUSPECT
        # Snow or a flood may cover most of a cell, and it is not the rest that changed.
        if calm.mean() >= FEWEST_AS_EXPECTED and (kept[calm].mean() < 0.5 or not self.are_related):
            kept = calm
        elif calm.mean() >= 2 * FEWEST_AS_EXPECTED:  # one line can pass through two covers
            kept &= expected < MAX_EXPECTED_EXCESS
        return self.select_pixels(both, kept)


def find_steady(
    before: np.ndarray, versions: Iterable[np.ndarray], contrast: np.ndarray
) -> np.ndarray:
    """Return where any of `versions` is within lighting of `before`. All are (band, sample)."""
    scale = _tensor(np.maximum(contrast, noise_floor(before))[:, None])
    excesses = [lighting.excess(_tensor(before), _tensor(new - before), scale) for new in versions]
    return torch.cat(excesses).amin(0)[0].numpy() < 1


def measure_usual_texture_change(
    before: np.ndarray, after: np.ndarray, both: np.ndarray, contrast: np.ndarray
) -> np.ndarray:
    """The median of `neighbourhood.measure_texture_change` where both dates are clear."""
    cells = neighbourhood.measure_texture_change(
        *map(_tensor, (before, after, contrast[:, None, None]))
    )
    clear = neighbourhood.context(_tensor(both[None]))
    return cells[clear >= 0.9 * clear.max()].median().numpy()


def _compute_square_means(image: np.ndarray, side: int) -> np.ndarray:
    return neighbourhood.cell_means(_tensor(image), side)[0].double().numpy()


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array[None], dtype=torch.float32)
