"""The order in which the scenes of one date are joined."""

from __future__ import annotations

import datetime as dt
from dataclasses import dataclass

import numpy as np
import shapely
from odc.geo.geobox import GeoBox

from raycd.core.box import Box
from raycd.sources.lattice import position_on, position_on_grid
from raycd.sources.scene import Band, Raster, Scene

type Units = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class Placed:
    scene: Scene
    box: Box  # holds all the grid's pixels that it can affect, by resampling and clouds too


@dataclass(frozen=True)
class Date:
    day: dt.date | int
    scenes: tuple[Placed, ...]  # an earlier one wins where both are clear
    stored: bool = False  # all lie on the grid's lattice, and their numbers mean the same

    @property
    def dtype(self) -> np.dtype:
        """The type of its pixels on the grid."""
        bands = self.scenes[0].scene.bands if self.stored else ()
        return np.result_type(*[band.dtype or "float32" for band in bands] or ["float32"])


def units(scene: Scene) -> Units:
    """The scale and the offset of each band."""
    scales = tuple(1.0 if band.scale is None else band.scale for band in scene.bands)
    return scales, tuple(band.offset or 0.0 for band in scene.bands)


def all_bands(scene: Scene) -> tuple[Band, ...]:
    return (*scene.bands, scene.mask.band) if scene.mask else scene.bands


def meaning(scene: Scene) -> object:
    """Equal for two scenes whose stored numbers can be put side by side."""
    mask = scene.mask
    rule = mask and (mask.values, mask.bits, mask.fill_values, mask.fill_bits, mask.margin)
    return units(scene), rule


class Mosaic:
    """Which scenes of a date are pasted into one sheet, as if they were a single image.

    Resampling a sheet, and growing its clouds, leaves no seam between its tiles. This is settled
    for the whole date, so that it cannot depend on the box that is read.
    """

    def __init__(self, date: Date, grid: GeoBox) -> None:
        self.date, self.grid = date, grid
        self._boxes = np.array([placed.box for placed in date.scenes])
        self._anchors: dict[Raster, GeoBox] = {}
        self._places: dict[Raster, Box] = {}
        recent: list[GeoBox] = []
        for placed in date.scenes:
            for raster in (band.raster for band in all_bands(placed.scene)):
                if raster.grid is not None and raster not in self._anchors:
                    anchor, self._places[raster] = self._lattice(raster.grid, recent[-16:])
                    self._anchors[raster] = anchor
                    recent += [anchor] * (anchor is raster.grid)
        self._levels = self._stacked()

    def touching(self, box: Box) -> list[tuple[int, Placed]]:
        """The scenes that can affect `box`, each with its level. A lower level wins."""
        top, left, bottom, right = self._boxes.T
        meets = (top < box.bottom) & (bottom > box.top) & (left < box.right) & (right > box.left)
        order = sorted(np.flatnonzero(meets), key=self._levels.__getitem__)
        return [(self._levels[index], self.date.scenes[index]) for index in order]

    def lattice(self, raster: Raster, found: GeoBox) -> tuple[GeoBox, Box]:
        """The lattice that a raster shares with others, and its place there.

        `found` is the grid in the file, which a catalogue may have told wrongly.
        """
        return self._lattice(found, [self._anchors[raster]] if raster in self._anchors else [])

    def _lattice(self, source: GeoBox, anchors: list[GeoBox]) -> tuple[GeoBox, Box]:
        if (box := position_on_grid(self.grid, source)) is not None:
            return self.grid, box
        for anchor in anchors:
            if (box := position_on(anchor, source)) is not None:
                return anchor, box
        return source, Box.of(source.shape.yx)

    def _stacked(self) -> list[int]:
        """Put each scene one level below any earlier one that it meets and cannot join."""
        scenes = [placed.scene for placed in self.date.scenes]
        kinds = [
            (meaning(scene), [id(self._anchors.get(b.raster, scene)) for b in all_bands(scene)])
            for scene in scenes
        ]

        def apart(one: int, other: int) -> bool:
            if kinds[one] != kinds[other]:
                return True
            # Where masked scenes overlap, each must be judged by its own clouds.
            places = [self._places[scenes[index].bands[0].raster] for index in (one, other)]
            return scenes[one].mask is not None and (places[0] & places[1]).area > 0

        shapes = shapely.box(*(self._boxes + np.array([0.25, 0.25, -0.25, -0.25])).T)
        levels = [0] * len(scenes)
        for later, earlier in sorted(shapely.STRtree(shapes).query(shapes).T.tolist()):
            if earlier < later:
                levels[later] = max(levels[later], levels[earlier] + apart(later, earlier))
        return levels
