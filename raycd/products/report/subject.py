"""The cube that a report is about, with its imagery and its place on the Earth."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raycd.products.imagery import Imagery
from raycd.products.outlines import is_on_earth
from raycd.products.stored import Stored
from raycd.sources import lattice


@dataclass(frozen=True)
class Subject:
    """What every worker holds."""

    cube: Stored
    imagery: Imagery | None

    @property
    def has_change(self) -> bool:
        return "change" in self.cube.manifest.layers

    @property
    def is_flipped(self) -> bool:
        """Whether the rows run northwards, which would show the ground as in a mirror."""
        return bool(self.cube.grid.crs) and self.cube.grid.transform.determinant > 0

    @cached_property
    def pixel(self) -> tuple[float, float]:
        """The height and width of the middle pixel, in metres or else in pixels."""
        row, column = (side // 2 for side in self.cube.whole.shape)
        area = float(self.cube.areas.or_pixels.at(np.array(row), np.array(column)))
        crs, transform, tallness = self.cube.grid.crs, self.cube.grid.transform, 1.0
        if crs:
            tallness = math.hypot(transform.b, transform.e) / math.hypot(transform.a, transform.d)
            if crs.geographic and (place := self.degrees(row, column)):
                tallness /= max(math.cos(math.radians(place[1])), 0.1)
        return math.sqrt(area * tallness), math.sqrt(area / tallness)

    def degrees(self, row: float, column: float) -> tuple[float, float] | None:
        """The longitude and latitude of a place on the grid, if it has any."""
        grid = self.cube.grid
        if not is_on_earth(grid.crs):
            return None
        x, y = np.array([grid.transform @ (column, row)]).T
        longitude, latitude = np.ravel(lattice.project(x, y, grid.crs, lattice.LON_LAT)).tolist()
        return ((longitude + 180) % 360 - 180, latitude) if math.isfinite(longitude) else None

    def name(self, date: int) -> str:
        """Of one of the cube's dates."""
        return self.cube.dates[date] if self.cube.is_dated else f"Image {date + 1}"
