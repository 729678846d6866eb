"""The polygons of a vector file, laid on the grid."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import shapely
from odc.geo.crs import CRS
from odc.geo.geobox import GeoBox

from raycd.core.errors import JobError
from raycd.products.outlines import (
    clipped,
    in_degrees,
    moved,
    polygons_of,
    projected,
    surroundings,
    within,
)
from raycd.products.stored import Stored
from raycd.sources import lattice
from raycd.sources.lattice import LON_LAT
from raycd.sources.vectors import read_layer
from raycd.storage import Access

log = logging.getLogger("raycd")

EDGE, BEND = 1000, 0.02  # metres: an edge so long bends by about so much in another CRS
EQUAL_AREA = CRS("EPSG:6933")  # cylindrical, so that longitude only needs scaling


@dataclass(frozen=True)
class Zones:
    fields: pa.Table
    outside: np.ndarray  # for each zone, its area beyond the grid
    parts: np.ndarray  # single polygons in the grid's pixels, and within it
    owners: np.ndarray  # the zone of each

    def __len__(self) -> int:
        return len(self.outside)

    @classmethod
    def whole(cls, cube: Stored) -> Zones:
        return cls(pa.table({}), np.zeros(1), np.array([_frame(cube.grid)]), np.zeros(1, int))

    @classmethod
    def read(
        cls, address: str, names: tuple[str, ...] | None, access: Access, cube: Stored
    ) -> Zones:
        fields, shapes, crs = read_layer(address, access)
        if missing := [name for name in names or () if name not in fields.column_names]:
            known = ", ".join(fields.column_names) or "none"
            raise JobError(f"{address} has no field {missing[0]}. Choose from its fields: {known}.")
        fields = fields if names is None else fields.select(list(dict.fromkeys(names)))
        several = shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION
        for zone in np.flatnonzero(several):  # whose members may overlap
            shapes[zone] = shapely.union_all(polygons_of(shapes[[zone]])[0])
        polygons, owners = polygons_of(shapes)
        _check(address, polygons, crs, cube.grid)
        if blank := len(shapes) - len(np.unique(owners)):
            log.warning("%d of the zones in %s hold no polygon, and have no area.", blank, address)
        parts, index, outside = _place(polygons, crs, cube)
        if not len(parts):
            log.warning("No zone in %s meets the cube.", address)
        return cls(fields, np.bincount(owners, outside, len(shapes)), parts, owners[index])


def _check(address: str, polygons: np.ndarray, crs: CRS | None, grid: GeoBox) -> None:
    if not len(polygons):
        raise JobError(f"{address} holds no polygon. Give areas, not points or lines.")
    if _is_placed(crs) > _is_placed(grid.crs):
        raise JobError(
            f"{address} has a CRS, but the cube has none. Give zones in the imagery's own "
            "coordinates, in a GeoPackage or a shapefile with no CRS."
        )
    if _is_placed(crs) < _is_placed(grid.crs):
        raise JobError(f"{address} has no CRS, but the cube has one. Give the file its CRS.")
    if lattice.is_geographic(crs) and np.abs(shapely.total_bounds(polygons)[1::2]).max() > 90.001:
        raise JobError(f"{address} is said to be in degrees, but is not. Give the file its CRS.")


def _is_placed(crs: CRS | None) -> bool:
    return crs is not None and crs.proj.geodetic_crs is not None


def _place(
    polygons: np.ndarray, crs: CRS | None, cube: Stored
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parts on the grid, the polygon that each is of, and each polygon's area beyond."""
    grid, count = cube.grid, len(polygons)
    is_same = lattice.same_crs(crs, grid.crs) and not lattice.is_geographic(crs)
    if crs is None or not _is_placed(crs) or (is_same and cube.areas.uniform):
        parts, index, shares = _on_grid(polygons, grid.crs, grid)
        pixel = cube.areas.or_pixels.nodes[0, 0]
        areas = shapely.area(polygons) / abs(grid.transform.determinant) * pixel
        return parts, index, _beyond(areas, areas * shares)

    # By way of degrees, to be rid of distant parts, which the grid's CRS may be unable to show.
    degrees = grid.crs if grid.crs and grid.crs.geographic else LON_LAT
    polygons, owners = polygons_of(in_degrees(polygons, crs, degrees, BEND))
    near, nearby = within(polygons, surroundings(grid, degrees))
    dense = shapely.segmentize(near, EDGE / lattice.metres(degrees))  # along the cuts too
    parts, index, shares = _on_grid(dense, degrees, grid)
    whole = np.bincount(owners, _ground(polygons), count)
    inside = np.bincount(owners[nearby], _ground(near) * shares, count)
    return parts, owners[nearby[index]], _beyond(whole, inside)


def _on_grid(
    polygons: np.ndarray, crs: CRS | None, grid: GeoBox
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The parts in pixels, the polygon that each is of, and the share of each that is left."""
    placed, owners = polygons_of(moved(projected(polygons, crs, grid.crs), ~grid.transform))
    parts, index = clipped(placed, _frame(grid))
    whole = np.bincount(owners, shapely.area(placed), len(polygons))
    left = np.bincount(owners[index], shapely.area(parts), len(polygons))
    return parts, owners[index], left / np.where(whole, whole, 1)


def _beyond(whole: np.ndarray, inside: np.ndarray) -> np.ndarray:
    return np.where(inside < whole * (1 - 1e-8), whole - inside, 0)


def _ground(polygons: np.ndarray) -> np.ndarray:
    """Square metres, of polygons in degrees."""

    def equal_area(points: np.ndarray) -> np.ndarray:
        longitudes, latitudes = points.T
        x, y = lattice.project(np.ones(1), latitudes.clip(-90, 90), LON_LAT, EQUAL_AREA)
        return np.column_stack([x * longitudes, y])

    return shapely.area(shapely.transform(polygons, equal_area))


def _frame(grid: GeoBox) -> shapely.Geometry:
    return shapely.box(0, 0, grid.width, grid.height)
