"""What a pixel, or a cell of the overview, is known to be."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from raycd.core import image
from raycd.core.box import Box
from raycd.cube.schema import LAYERS
from raycd.products.report.budget import Allowance

# Over several dates, a cell shows the highest. map.js has the same codes.
NO_DATA, CLOUD, NO_EARLIER, DOUBTFUL, UNCHANGED, UNCOMPUTED, CHANGED = range(7)
# CHANGED and the codes above it stand for about these shares of a cell. One pixel earns the first.
SHARES = 4.0 ** np.arange(-4, 1)
UNSEEN = [NO_DATA, CLOUD, NO_EARLIER]


def _by_quality() -> np.ndarray:
    quality, states = np.arange(256), np.full(256, UNCHANGED, np.uint8)
    flags = (image.ALIGNMENT_UNRELIABLE, image.NO_EARLIER, image.CLOUD, image.NO_DATA)
    for flag, state in zip(flags, (DOUBTFUL, NO_EARLIER, CLOUD, NO_DATA), strict=True):
        states[quality & flag > 0] = state
    states[quality == LAYERS["quality"].fill] = UNCOMPUTED
    return states


BY_QUALITY = _by_quality()


def starts(box: Box, cell: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of an array on `box` at which each of `box.cells(cell)` begins."""
    cells = box.cells(cell)
    rows = np.arange(cells.top, cells.bottom) * cell - box.top
    columns = np.arange(cells.left, cells.right) * cell - box.left
    return rows.clip(0), columns.clip(0)


def with_change(ground: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Marks in `ground` the cells of which any share changed, and returns it."""
    changed = shares > 0
    ground[changed] = CHANGED + np.searchsorted(2 * SHARES[:-1], shares[changed], "right")
    return ground


def packed(states: np.ndarray, cell: int, allowance: Allowance) -> dict[str, Any]:
    """A map for the page, with cells as small as its allowance has room for."""
    while len(data := zlib.compress(states.tobytes(), 4)) > allowance.each:
        states, cell = _halved(states), 2 * cell
    return {"cell": cell, "shape": states.shape, "states": allowance.spend(data)}


def _halved(states: np.ndarray) -> np.ndarray:
    even = np.pad(states, [(0, side % 2) for side in states.shape], "edge")
    four = np.stack([even[row::2, column::2] for row in (0, 1) for column in (0, 1)])
    shares = np.concatenate([np.zeros(CHANGED), SHARES]).astype(np.float32)[four].mean(axis=0)
    ground = np.where((four == UNCOMPUTED).any(axis=0), UNCOMPUTED, four[0])
    return with_change(ground, shares)
