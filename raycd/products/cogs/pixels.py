"""The pixels of one piece of a COG, at every level of detail. Workers run this."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from raycd.core.box import Box
from raycd.cube.schema import LAYERS
from raycd.products.cogs.legends import Legend
from raycd.products.region import Region
from raycd.products.request import COUNT, FIRST, HIGHEST, LAST, SUMMARY
from raycd.products.stored import Stored

PIECE = 2048  # pixels a side, which also bounds how far an overview can shrink
TILE = 512
MISSING = LAYERS["change"].fill

type Levels = list[np.ndarray]  # the full detail first, or none where there is only no data


@dataclass(frozen=True)
class Source:
    cube: Stored
    layer: str
    legends: list[Legend]
    region: Region | None

    def pieces(self, steps: list[int], box: Box) -> list[Box]:
        """Of `box`, on its own tiles, and only where something is stored."""
        stored = self.cube.done[steps].any(axis=0)
        if self.layer == "quality":  # which tells no scene from nothing computed
            stored |= ~self.cube.covered[steps[0]]
        return [one for one in box.tiled((PIECE, PIECE)) if stored[self.cube.chunks_of(one)].any()]


def levels_of(box: Box) -> int:
    """Enough for the last to fit in one tile."""
    tiles = -(-max(box.shape) // TILE)
    return min((tiles - 1).bit_length() + 1, PIECE.bit_length())


def reach(source: Source, box: Box) -> Box:
    """The smallest box around the region's pixels in this one."""
    assert source.region
    return Box.around(source.region.inside(box)).moved(box.top, box.left)


def piece(source: Source, where: tuple[list[int], Box, int]) -> list[Levels]:
    """So many levels of a box, for each of the source's legends."""
    steps, box, count = where
    inside = source.region.inside(box) if source.region else None
    if inside is not None and not inside.any():
        return [[] for _ in source.legends]
    if source.legends[0].name in SUMMARY:
        planes = _summary(source.cube, source.legends, steps, box)
    else:
        planes = list(source.cube.read(source.layer, steps[0], box).reshape(-1, *box.shape))
    found = []
    for legend, plane in zip(source.legends, planes, strict=True):
        levels = [plane if inside is None else np.where(inside, plane, legend.nodata)]
        while len(levels) < count:
            levels.append(_halved(levels[-1], legend))
        is_blank = (np.isnan(levels[-1]) | (levels[-1] == legend.nodata)).all()
        found.append([] if is_blank else levels)
    return found


def _summary(cube: Stored, legends: list[Legend], steps: list[int], box: Box) -> list[np.ndarray]:
    planes = {legend.name: np.zeros(box.shape, legend.dtype) for legend in legends}
    seen, ever, pending = np.zeros((3, *box.shape), bool)
    for step in steps:
        if step in cube.manifest.unfinished:
            pending |= cube.read("quality", step, box) == MISSING
        if not cube.done[step, *cube.chunks_of(box)].any():
            continue
        change = cube.read("change", step, box)
        answered, changed = change != MISSING, change == 1
        if HIGHEST in planes:
            confidence = cube.read("confidence", step, box) * answered
            np.maximum(planes[HIGHEST], confidence, out=planes[HIGHEST])
        if FIRST in planes:
            planes[FIRST][changed > ever] = step + 1
        if LAST in planes:
            planes[LAST][changed] = step + 1
        if COUNT in planes:
            planes[COUNT] += changed
        seen |= answered
        ever |= changed
    unknown = ~seen | (pending > ever)  # a date that is not computed may yet show change
    for legend in legends:
        planes[legend.name][unknown] = legend.nodata
    return list(planes.values())


def _halved(pixels: np.ndarray, legend: Legend) -> np.ndarray:
    """Each pixel is the most telling of four, so that no change is lost from an overview."""
    height, width = pixels.shape
    if height % 2 or width % 2:
        pixels = np.pad(pixels, ((0, height % 2), (0, width % 2)), "edge")

    def of_four(values: np.ndarray, choose: np.ufunc) -> np.ndarray:
        rows = choose(values[::2], values[1::2])
        return choose(rows[:, ::2], rows[:, 1::2])

    if pixels.dtype.kind == "f":
        least, most = of_four(pixels, np.fmin), of_four(pixels, np.fmax)
        return np.where(-least > most, least, most)
    most = of_four(pixels + 1, np.maximum) - 1  # no data wraps around to the lowest
    if legend.name != FIRST:
        return most
    return np.minimum(most, of_four(np.where(pixels, pixels, legend.nodata), np.minimum))
