"""The areas of some zones within one piece of the grid. Workers run this."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import rasterio
import shapely
from affine import Affine

from raycd.core.box import Box
from raycd.cube.schema import LAYERS
from raycd.products.stored import Stored
from raycd.sources.aoi import drawn

STATES = ("changed", "unchanged", "unseen", "uncomputed")
# In pixels, so that no centre lies on an edge, where zones that touch could both claim it.
NUDGE = Affine.translation(1.3e-5, 0.7e-5 * 2**0.5)


class Piece(NamedTuple):
    box: Box
    steps: list[int]
    parts: np.ndarray  # polygons in the grid's pixels
    owners: np.ndarray  # the zone of each


def sums(cube: Stored, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
    """The piece's `owners`, and for each its areas as (step, part, state)."""
    box, found = piece.box, np.zeros((len(piece.steps), len(piece.parts), len(STATES)))
    with rasterio.Env():  # or each zone would set up its own
        runs = [_runs(part, box) for part in piece.parts]
    part_of = np.repeat(np.arange(len(runs)), [len(run) for run in runs])
    if not len(part_of):
        return piece.owners, found
    # Zones may overlap, so the pixels are summed once, between all the ends of all their runs.
    cuts, ends = np.unique(np.concatenate(runs), return_inverse=True)
    weights = None if cube.areas.uniform else cube.areas.within(box)
    pixel = cube.areas.or_pixels.uniform or 1

    def total(mask: np.ndarray) -> np.ndarray:
        if not mask.any():
            return np.zeros(len(runs))
        values = (mask if weights is None else mask * weights).ravel()[: cuts[-1]]
        between = np.add.reduceat(values, cuts[:-1], dtype=np.int32 if weights is None else float)
        start, end = np.append(0, between.cumsum())[ends.T]
        return np.bincount(part_of, end - start, len(runs)) * pixel

    unseen = None
    for step, areas in zip(piece.steps, found, strict=True):
        if not cube.covered[step, *cube.chunks_of(box)].any():
            areas[:, 2] = unseen = total(np.ones(box.shape, bool)) if unseen is None else unseen
            continue
        change = cube.read("change", step, box)
        missing = change == LAYERS["change"].fill
        if step in cube.manifest.unfinished:
            pending = cube.read("quality", step, box) == LAYERS["quality"].fill
            missing, areas[:, 3] = missing > pending, total(pending)
        areas[:, :3] = np.column_stack([total(change == 1), total(change == 0), total(missing)])
    return piece.owners, found


def _runs(polygon: shapely.Geometry, box: Box) -> np.ndarray:
    """(run, 2): where each row of centres within it starts and ends, in the flattened box."""
    own = pixels_around(polygon.bounds) & box
    width = box.shape[1]
    if polygon.covers(shapely.box(box.left, box.top, box.right, box.bottom)):
        return np.array([[0, box.area]])
    if not own.area:
        return np.zeros((0, 2), int)
    corner = Affine.translation(own.left, own.top) @ NUDGE
    inside = drawn(polygon, own.shape, corner)
    rows, columns = np.nonzero(np.diff(inside, prepend=False, append=False))
    return ((rows + own.top - box.top) * width + columns + own.left - box.left).reshape(-1, 2)


def pixels_around(bounds: np.ndarray) -> Box:
    left, top, right, bottom = bounds
    return Box(int(top), int(left), int(np.ceil(bottom)), int(np.ceil(right)))
