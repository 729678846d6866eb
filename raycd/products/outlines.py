"""Polygons in longitude and latitude, also across the antimeridian and around a pole."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import shapely
from affine import Affine
from odc.geo.crs import CRS
from odc.geo.geobox import GeoBox
from shapely.affinity import translate

from raycd.sources import lattice
from raycd.sources.lattice import Bounds

WORLD = Bounds(-180, -90, 180, 90)
EARTH = 6.4e6  # its radius in metres


def is_on_earth(crs: CRS | None) -> bool:
    ellipsoid = crs.proj.ellipsoid if crs else None
    return ellipsoid is not None and math.isclose(ellipsoid.semi_major_metre, EARTH, rel_tol=0.01)


def polygons_of(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The valid, single polygons within any geometries, and the index of each one's owner."""
    shapes, broken = shapes.copy(), ~shapely.is_valid(shapes)
    shapes[broken] = shapely.make_valid(shapes[broken], method="structure", keep_collapsed=False)
    owners = np.arange(len(shapes))
    while (shapely.get_type_id(shapes) >= shapely.GeometryType.MULTIPOINT).any():
        shapes, index = shapely.get_parts(shapes, return_index=True)
        owners = owners[index]
    kept = shapely.area(shapes) > 0
    return shapes[kept], owners[kept]


def moved(polygons: np.ndarray, transform: Affine) -> np.ndarray:
    return shapely.transform(polygons, partial(lattice.apply, transform), interleaved=False)


def projected(polygons: np.ndarray, crs: CRS | None, target: CRS | None) -> np.ndarray:
    """Vertex by vertex. Those that `target` cannot show whole become None."""
    points, index = shapely.get_coordinates(polygons, return_index=True)
    points = np.column_stack(lattice.project(points[:, 0], points[:, 1], crs, target))
    polygons = shapely.set_coordinates(polygons.copy(), np.nan_to_num(points))
    polygons[index[np.isnan(points[:, 0])]] = None
    return polygons


def in_degrees(polygons: np.ndarray, crs: CRS, degrees: CRS, bend: float) -> np.ndarray:
    """As `projected`, and true to about `bend` metres between the vertices too.

    Those that cross the antimeridian are cut there, and may become multipolygons.
    """
    polygons = projected(shapely.segmentize(polygons, _longest(polygons, crs, bend)), crs, degrees)
    bounds = shapely.bounds(polygons)
    is_beyond = (np.abs(bounds) > (180, 90, 180, 90)).any(axis=1)
    for index in np.flatnonzero(is_beyond | (bounds[:, 2] - bounds[:, 0] > 180)):
        shell, *holes = map(_enclosed, shapely.get_rings(polygons[index]))
        polygons[index] = shell - shapely.union_all(holes) if holes else shell
    return polygons


def surroundings(grid: GeoBox, degrees: CRS) -> Bounds:
    """In degrees, all of the grid and little more."""
    if not lattice.same_crs(grid.crs, degrees):
        grid = grid.pad(max(grid.shape.yx) // 64 + 1)  # its outline bends between the points tried
    bounds = lattice.extent(grid, degrees) or WORLD
    for latitude in () if lattice.is_geographic(grid.crs) else (-90, 90):
        pole = lattice.project(np.zeros(1), np.array([latitude]), degrees, grid.crs)
        x, y = lattice.apply(~grid.transform, *pole)
        if 0 <= x[0] <= grid.width and 0 <= y[0] <= grid.height:
            bounds = Bounds(-180, min(bounds.bottom, latitude), 180, max(bounds.top, latitude))
        elif bounds.right - bounds.left > 300:
            bounds = bounds._replace(left=-180, right=180)
    return bounds


def within(polygons: np.ndarray, bounds: Bounds) -> tuple[np.ndarray, np.ndarray]:
    """As `polygons_of`: the parts that whole turns of longitude bring within `bounds`."""
    turned = [moved(polygons, Affine.translation(turn, 0)) for turn in (-360, 0, 360)]
    parts, index = clipped(np.concatenate(turned), shapely.box(*bounds))
    return parts, index % max(len(polygons), 1)


def clipped(polygons: np.ndarray, frame: shapely.Geometry) -> tuple[np.ndarray, np.ndarray]:
    """As `polygons_of`: the parts within `frame`."""
    shapely.prepare(frame)
    polygons = np.where(shapely.intersects(frame, polygons), polygons, np.array(None))
    crossing = ~shapely.covers(frame, polygons)
    polygons[crossing] = shapely.intersection(polygons[crossing], frame)
    return polygons_of(polygons)


def _longest(polygons: np.ndarray, crs: CRS, bend: float) -> np.ndarray:
    """For each, the edge that bends by so many metres in degrees, in the units of `crs`."""
    # An edge bends by its length squared, over eight times its distance from the pole.
    unit, distance = lattice.metres(crs), np.full(len(polygons), EARTH)
    if not crs.geographic:
        poles = lattice.project(np.zeros(2), np.array([90, -90]), lattice.LON_LAT, crs)
        west, south, east, north = shapely.bounds(polygons).T
        for x, y in zip(*poles, strict=True):
            apart = np.hypot(x - np.clip(x, west, east), y - np.clip(y, south, north))
            if (around := apart == 0).any():
                apart[around] = shapely.Point(x, y).distance(shapely.boundary(polygons[around]))
            distance = np.fmin(distance, apart * unit)
    return np.maximum(np.sqrt(8 * distance * bend), 250 * bend) / unit


def _enclosed(ring: shapely.LinearRing) -> shapely.Geometry:
    """What a ring encloses, between -180 and 180."""
    points = shapely.get_coordinates(ring)
    first = np.abs(points[:, 1]).argmax()  # from here, the way to a pole is free
    x, y = np.concatenate([points[first:-1], points[: first + 1]]).T
    x = x - 360 * np.cumsum(np.round(np.diff(x, prepend=x[0]) / 360))
    if x[0] != x[-1]:  # it goes round a pole
        x, y = np.append(x, [x[-1], x[0]]), np.append(y, [math.copysign(90, y.mean())] * 2)
    area = shapely.make_valid(shapely.Polygon(np.column_stack([x, y])), method="structure")
    turns = range(math.floor((x.min() + 180) / 360), math.ceil((x.max() + 180) / 360))
    world = shapely.box(*WORLD)
    parts = shapely.get_parts([translate(area, -360 * turn) & world for turn in turns])
    # On a fine lattice, so that what was moved by a turn meets what was not.
    return shapely.union_all(parts[shapely.area(parts) > 0], grid_size=1e-11)
