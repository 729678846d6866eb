"""An aoi selects pixels of a cube. The work is done on the grid as it would be without one."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from affine import Affine
from odc.geo.geobox import GeoBox

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.job import Job
from raycd.sources import lattice
from raycd.sources.grid import choose_grid
from raycd.sources.mosaic import Date
from raycd.sources.stack import Stack, place_dates

MAX_DEPENDENCY_RADIUS = 40_000  # px: no scene that lies further from a pixel can affect it


@dataclass(frozen=True)
class Crop:
    """The part of the working grid that the cube holds."""

    box: Box  # on the working grid
    stack: Stack  # the cube's own grid and its aoi, with no dates

    @property
    def shape(self) -> tuple[int, int]:
        return self.box.shape

    def to_grid(self, cube_box: Box) -> Box:
        return cube_box.moved(self.box.top, self.box.left)

    def to_cube(self, grid_box: Box) -> Box:
        """Return the part that lies in the cube, in the cube's pixels."""
        return (grid_box & self.box).moved(-self.box.top, -self.box.left)

    def find_covered(self, date: Date, size: int) -> np.ndarray:
        """Return which of the cube's squares of `size` px a scene may touch, within the aoi."""
        moved = (replace(placed, box=self.to_cube(placed.box)) for placed in date.scenes)
        date = replace(date, scenes=tuple(placed for placed in moved if placed.box.area))
        return replace(self.stack, dates=(date,)).covered(0, size)


def find_uncropped_extent(stack: Stack, job: Job) -> Box:
    """Return the grid that the job would have without its aoi, in the pixels of `stack`."""
    cube = Box.of(stack.grid.shape.yx)
    if not stack.aoi:
        return cube
    nearby = [placed.scene for date in stack.dates for placed in date.scenes]
    # Distant scenes may have chosen another CRS or resolution, which the cube does not share.
    for scenes in stack.all_scenes, nearby:
        with suppress(JobError):  # without the aoi, the grid may be beyond the limits
            extent = lattice.position_on_grid(
                stack.grid, choose_grid(scenes, job, None, stack.access)
            )
            if extent is not None and extent & cube == cube:
                return extent
    return cube


def uncrop_stack(stack: Stack, extent: Sequence[int]) -> tuple[Stack, Crop]:
    """Return the same dates on `extent`, which is in the pixels of `stack`, with no aoi."""
    outer, cube = Box(*extent), Box.of(stack.grid.shape.yx)
    crop = Crop(cube.moved(-outer.top, -outer.left), replace(stack, dates=(), all_scenes=()))
    grid, dates = stack.grid, stack.dates
    if outer != cube:
        transform = grid.transform @ Affine.translation(outer.left, outer.top)
        grid, days = GeoBox(outer.shape, transform, grid.crs), {date.day for date in dates}
        scenes = [scene for scene in stack.all_scenes if scene.day in days]
        dates = place_dates(scenes, grid, crop.box.grown(MAX_DEPENDENCY_RADIUS))
    return replace(stack, grid=grid, dates=dates, aoi=None, all_scenes=()), crop
