"""Scenes that are pasted together on their own lattices, and then put on the grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from raycd.core.box import Box, get_bounding_box
from raycd.sources.cut import Cut
from raycd.sources.mosaic import Units
from raycd.sources.scene import CloudMask, Raster, Scene
from raycd.sources.warp import Warp


@dataclass(frozen=True, eq=False)
class Part:
    """Neighbouring bands of a scene that are read from one raster in one go."""

    scene: Scene
    raster: Raster
    indexes: tuple[int, ...]
    box: Box  # where the raster lies on its layer's lattice
    fills: tuple[tuple[float, ...], ...]
    colour: bool  # 8-bit colour, where one band alone at the fill value is no gap
    chunk_shape: tuple[int, int] | None  # see `Layout`
    detects_fill: bool  # whether untagged fill is recognised from the pixels

    def local(self, window: Box) -> Box:
        """The raster's own pixels within a window of the lattice."""
        rows, columns = (window & self.box).within(self.box)
        return Box(rows.start, columns.start, rows.stop, columns.stop)


type Fetch = Callable[[Part, Box, np.ndarray], Cut]


@dataclass(frozen=True)
class Layer:
    """Those bands of a sheet that share a lattice."""

    tiles: Sequence[Sequence[Part]]  # for each scene
    dtype: np.dtype
    warp: Warp | None  # None on the grid's own lattice
    palette: bool

    @property
    def count(self) -> int:
        return sum(len(part.indexes) for part in self.tiles[0])

    @property
    def extent(self) -> Box:
        return get_bounding_box(part.box for tile in self.tiles for part in tile)


@dataclass(frozen=True)
class Sheet:
    """Scenes that are read as a single image."""

    box: Box  # the part of the grid to read
    layers: Sequence[Layer]  # whose bands, in turn, are the job's
    units: Units
    mask: tuple[Layer, CloudMask] | None
