"""An export's `aoi` on the cube's grid."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.products.stored import Stored
from raycd.sources import Placed, Reader, Stack, lattice
from raycd.sources.aoi import load_aoi
from raycd.storage import Access


@dataclass(frozen=True)
class Region:
    """It pickles, and threads may share it."""

    stack: Stack  # with an aoi and no dates
    chunks: np.ndarray  # bool (row, column) of those that it may touch

    @classmethod
    def of(
        cls, given: tuple[float, float, float, float] | str, cube: Stored, access: Access
    ) -> Region:
        aoi, grid, side = load_aoi(given, access), cube.grid, cube.manifest.chunk
        if (aoi.outline.crs is None) != (grid.crs is None):
            bare, other = ("aoi", "cube") if grid.crs else ("cube", "aoi")
            raise JobError(
                f"The {bare} has no CRS, but the {other} has one. "
                "Give an aoi that is placed as the cube is."
            )
        box = lattice.position_on_grid(grid, aoi.outline) if aoi.mask else None
        box = (box or lattice.footprint_on(grid, aoi.outline, 1)) & cube.whole
        chunks = np.zeros(shape := cube.whole.cells(side).shape, bool)
        chunks[cube.chunks_of(box)] = box.area > 0
        if chunks.any():
            placed = Placed(aoi.mask, box) if aoi.mask else aoi.on(grid)
            if not isinstance(placed, Placed):
                chunks = placed.touched(shape, side)
        if not chunks.any():
            raise JobError(
                f"The aoi ({aoi.name}) does not meet {cube.store.url}. "
                "Check it: a box is west, south, east, north, in degrees."
            )
        return cls(Stack(grid, (), (), (), access, placed), chunks)

    def inside(self, box: Box) -> np.ndarray:
        """bool (y, x): the pixels whose centre lies within."""
        inside = self._reader.inside(box)
        assert inside is not None
        return inside

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self))  # without the reader

    @cached_property
    def _reader(self) -> Reader:
        return self.stack.reader(1)
