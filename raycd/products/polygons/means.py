"""The imagery under changed pixels, before and after."""

from __future__ import annotations

import numpy as np

from raycd.core.box import Box
from raycd.core.image import NO_DATA
from raycd.products.imagery import Imagery

SIDE = 1024  # of the squares within which the imagery is read, and only around what changed


def band_sums(
    imagery: Imagery, dates: np.ndarray, box: Box, pixels: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """(patch, band + 1): sums over each patch's pixels, each on its own date, and their count."""
    rows, columns = np.divmod(pixels, box.shape[1])
    owners = np.repeat(np.arange(len(sizes)), sizes)
    squares = Box.of(box.shape).cells(SIDE)
    reads = (dates * squares.bottom + rows // SIDE) * squares.right + columns // SIDE
    order = np.argsort(reads, kind="stable")
    sums = np.zeros((len(sizes), len(imagery.bands) + 1))
    for own in np.split(order, np.flatnonzero(np.diff(reads[order])) + 1):
        y, x = rows[own] + box.top, columns[own] + box.left
        around = Box(int(y.min()), int(x.min()), int(y.max()) + 1, int(x.max()) + 1)
        image = imagery.read(int(dates[own[0]]), around)
        at = (y - around.top) * around.shape[1] + x - around.left
        valid = image.quality.take(at) != NO_DATA
        at, whose = at[valid], owners[own[valid]]
        for band, values in enumerate([*(plane.take(at) for plane in image.pixels), None]):
            sums[:, band] += np.bincount(whose, values, len(sizes))
    return sums
