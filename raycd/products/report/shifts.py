"""The shifts that alignment applied, sampled for a map of arrows."""

from __future__ import annotations

from typing import Any

import numpy as np

from raycd.aligners.protocol import SPACING
from raycd.cube.chunks import SHIFT_NODES
from raycd.products.report.subject import Subject
from raycd.products.stored import Stored

ARROWS = 18  # along the longer side, at most


def lattice(cube: Stored) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the nodes that get an arrow."""
    height, width = cube.whole.cells(SPACING).shape
    every = -(-max(height, width) // ARROWS)
    rows, columns = (np.arange((n - 1) % every // 2, n, every) for n in (height, width))
    return rows, columns


def sample(subject: Subject, task: tuple[int, np.ndarray]) -> dict[str, Any]:
    """A step's (dx, dy) row by row, and their typical length. Only nodes with imagery have one."""
    (step, imaged), cube = task, subject.cube
    rows, columns = lattice(cube)
    shift = np.zeros((len(rows), len(columns), 2))
    for square in cube.whole.cells(SPACING).squares(SHIFT_NODES):
        down = np.flatnonzero(rows // SHIFT_NODES == square.top // SHIFT_NODES)
        across = np.flatnonzero(columns // SHIFT_NODES == square.left // SHIFT_NODES)
        if len(down) and len(across):
            own = np.ix_(rows[down] - square.top, columns[across] - square.left)
            shift[np.ix_(down, across)] = np.moveaxis(cube.shift(step, square), 0, -1)[own]
    side = cube.manifest.chunk
    done = cube.done[step][np.ix_(rows * SPACING // side, columns * SPACING // side)]
    known = (done & imaged).ravel()
    pairs = shift.reshape(-1, 2).round(2) + 0.0  # which makes -0.0 plain
    lengths = np.hypot(*pairs[known].T)
    return {
        "arrows": [pair.tolist() if own else None for pair, own in zip(pairs, known, strict=True)],
        "median": round(float(np.median(lengths)), 2) if known.any() else None,
        "largest": round(float(lengths.max()), 2) if known.any() else None,
    }
