"""The calibration cells, and the smooth field that their fits make over the grid."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from raycd.core.box import Box
from raycd.core.errors import ReadError

MIN_CELL_SIDE = 8192  # px, so that even a great fire is a small part of one cell
PATCH_SIDE, MAX_PATCHES = 64, 64  # the samples of a cell
_RADIUS_MARGIN = 256  # px

type Cell = tuple[int, int]


@dataclass(frozen=True)
class CellGrid:
    """Equal cells that divide the grid."""

    shape: tuple[int, int]

    @property
    def counts(self) -> tuple[int, int]:
        return max(self.shape[0] // MIN_CELL_SIDE, 1), max(self.shape[1] // MIN_CELL_SIDE, 1)

    @property
    def dependency_radius(self) -> int:
        """How far from a pixel a scene can lie and still affect its fit, in pixels."""
        side = max(length / count for length, count in zip(self.shape, self.counts, strict=True))
        return int(1.5 * side) + _RADIUS_MARGIN

    def get_box(self, cell: Cell) -> Box:
        (rows, columns), (height, width) = self.counts, self.shape
        top, bottom = ((cell[0] + edge) * height // rows for edge in (0, 1))
        left, right = ((cell[1] + edge) * width // columns for edge in (0, 1))
        return Box(top, left, bottom, right)

    def get_positions(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (..., 2) rows and columns to cells, whose centres are whole numbers."""
        return (pixels * self.counts / self.shape - 0.5).clip(0, np.subtract(self.counts, 1))

    def find_nearest(self, box: Box) -> Cell:
        row, column = self.get_positions(np.add(box[:2], box[2:]) / 2).round().astype(int).tolist()
        return row, column

    def find_cells(self, box: Box) -> list[Cell]:
        """Return the cells that have a weight anywhere in `box`."""
        first, last = self.get_positions(np.reshape(box, (2, 2)))
        rows, columns = map(range, first.astype(int), np.ceil(last).astype(int) + 1)
        return list(itertools.product(rows, columns))


@dataclass
class CellFits:
    """The calibration of one cell, by date. A date that misses the cell has no entry."""

    fits: dict[int, np.ndarray] = field(default_factory=dict)
    support: dict[int, float] = field(default_factory=dict)  # 0 to 1: how well each was sampled
    errors: dict[int, tuple[str, str, bool]] = field(
        default_factory=dict
    )  # a ReadError's arguments
    date_count: int = 0  # every earlier date has been handled


def interpolate_fits(
    cells: CellGrid, fits: Mapping[Cell, CellFits], date: int, boxes: np.ndarray
) -> np.ndarray:
    """Return float32 (box, parameter): the bilinear fit at the centre of each of (box, 4).

    A well sampled cell outweighs a barely sampled one. A box far from the date's scenes gets zeros.
    """
    positions = cells.get_positions((boxes[:, :2] + boxes[:, 2:]) / 2)
    total, total_weight = np.zeros((len(boxes), 1)), np.zeros((len(boxes), 1))
    for cell, found in sorted(fits.items()):
        weight = (1 - np.abs(positions - cell)).clip(0).prod(1, keepdims=True)
        if date in found.errors and weight.any():
            raise ReadError(*found.errors[date])
        if date in found.fits:
            weight *= found.support[date]
            total, total_weight = total + weight * found.fits[date], total_weight + weight
    return (total / np.maximum(total_weight, 1e-300)).astype(np.float32)
