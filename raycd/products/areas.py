"""The ground that pixels cover, in square metres."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from odc.geo.geobox import GeoBox
from pyproj import Transformer

from raycd.core.box import Box
from raycd.sources.lattice import apply

NODES = 129  # along each side of the grid, at which the area is worked out
FAITHFUL = 0.005  # a projection that distorts areas by less, such as UTM, is taken at its word
STEP = 10.0  # metres, about, over which the projection is differentiated


@dataclass(frozen=True)
class Areas:
    """On the ellipsoid. Without a CRS on the Earth, every pixel has an area of NaN."""

    shape: tuple[int, int]
    nodes: np.ndarray  # (row, column) from corner to corner, or (1, 1) if all pixels are alike

    @classmethod
    def of(cls, grid: GeoBox) -> Areas:
        (height, width), crs = grid.shape.yx, grid.crs.proj if grid.crs else None
        if crs is None or crs.geodetic_crs is None:
            return cls((height, width), np.full((1, 1), np.nan))
        unit = crs.axis_info[0].unit_conversion_factor  # to metres, or to radians
        nominal = abs(grid.transform.determinant) * unit**2
        step = STEP / (np.sqrt(nominal) * (6.4e6 if crs.is_geographic else 1))
        to_angles = Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
        degrees = np.degrees(crs.geodetic_crs.axis_info[0].unit_conversion_factor)  # some use grads
        x, y = np.meshgrid(
            np.linspace(0.5, width - 0.5, NODES), np.linspace(0.5, height - 0.5, NODES)
        )
        angles = [
            to_angles.transform(*apply(grid.transform, x + dx * step / 2, y + dy * step / 2))
            for dx, dy in ((-1, 0), (1, 0), (0, -1), (0, 1))
        ]
        ends = np.array(angles) * degrees
        geod = crs.get_geod()
        assert geod
        one, _, across = geod.inv(*ends[0], *ends[1])
        other, _, down = geod.inv(*ends[2], *ends[3])
        areas = across * down * np.abs(np.sin(np.radians(one - other))) / step**2
        known = np.isfinite(areas)  # a corner may lie off the Earth
        if not known.any() or (
            crs.is_projected and (abs(areas[known] / nominal - 1) < FAITHFUL).all()
        ):
            return cls((height, width), np.full((1, 1), nominal if crs.is_projected else np.nan))
        return cls((height, width), np.where(known, areas, np.median(areas[known])))

    @property
    def are_known(self) -> bool:
        return not np.isnan(self.nodes).any()

    @property
    def or_pixels(self) -> Areas:
        """These if they are known, or else 1 for every pixel."""
        return self if self.are_known else Areas(self.shape, np.ones((1, 1)))

    @property
    def uniform(self) -> float | None:
        """The area of every pixel, if they are all alike."""
        return float(self.nodes[0, 0]) if self.nodes.size == 1 else None

    def at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Of the pixels at these indices, which broadcast."""
        if self.uniform is not None:
            return np.broadcast_to(self.uniform, np.broadcast_shapes(rows.shape, columns.shape))
        (top, down), (left, across) = map(_between, (rows, columns), self.shape)
        upper, lower = (
            self.nodes[row, left] * (1 - across) + self.nodes[row, left + 1] * across
            for row in (top, top + 1)
        )
        return upper * (1 - down) + lower * down

    def within(self, box: Box) -> np.ndarray:
        """(y, x), and not to be written to."""
        return self.at(*np.ogrid[box.slices])


def _between(pixels: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    place = pixels * ((NODES - 1) / max(length - 1, 1))
    before = np.minimum(place.astype(int), NODES - 2)
    return before, place - before
