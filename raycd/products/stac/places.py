"""Where a cube lies, as STAC says it."""

from __future__ import annotations

from typing import Any

import numpy as np
import shapely
from odc.geo.geobox import GeoBox

from raycd.products.outlines import (
    WORLD,
    clipped,
    in_degrees,
    is_on_earth,
    moved,
    polygons_of,
    surroundings,
    within,
)
from raycd.sources import lattice
from raycd.sources.lattice import LON_LAT, Bounds

PROJECTION = "https://stac-extensions.github.io/projection/v2.0.0/schema.json"
BEND = 10  # metres by which an outline may be off


def projection(grid: GeoBox) -> dict[str, Any]:
    crs = grid.crs.proj if grid.crs else None
    authority = crs.to_authority(min_confidence=100) if crs else None
    return {
        "proj:code": ":".join(authority) if authority else None,
        **({"proj:wkt2": crs.to_wkt()} if crs and not authority else {}),
        "proj:shape": list(grid.shape.yx),
        "proj:transform": list(grid.transform)[:6],
        "proj:bbox": list(map(float, lattice.extent(grid, grid.crs) or ())),
    }


def footprint(grid: GeoBox, covered: np.ndarray, chunk: int) -> dict[str, Any]:
    """The `geometry` and `bbox` of these chunks, or of the grid if there is none."""
    if not grid.crs or not is_on_earth(grid.crs):
        return {"geometry": None}
    covered = covered | ~covered.any()
    # Not with rasterio's `shapes`, whose warnings escape when threads call it at once.
    rows, ends = (chunk * own for own in np.nonzero(np.diff(covered, prepend=False, append=False)))
    runs = shapely.box(ends[::2], rows[::2], ends[1::2], rows[::2] + chunk)
    polygons = shapely.get_parts(shapely.union_all(runs).simplify(0))
    polygons, _ = clipped(polygons, shapely.box(0, 0, grid.width, grid.height))
    placed = in_degrees(moved(polygons, grid.transform), grid.crs, LON_LAT, BEND)
    around = surroundings(grid, LON_LAT)
    if shapely.is_missing(placed).any():  # a corner lies off the Earth
        placed = np.array([shapely.box(*around)])
    placed, _ = within(polygons_of(placed)[0], WORLD)
    # As RFC 7946 has it: cut at the antimeridian, and with the inside on the left.
    outline = shapely.orient_polygons(shapely.union_all(placed, grid_size=1e-9).simplify(0))
    middle = (around.left + around.right) / 2
    uncut, _ = within(placed, Bounds(middle - 180, -90, middle + 180, 90))
    west, south, east, north = Bounds(*shapely.total_bounds(uncut).tolist()).turned(0)
    if east - west > 359.99:
        west, east = -180, 180
    bbox = [west + 360 * (west < -180), south, east - 360 * (east > 180), north]
    return {"geometry": shapely.geometry.mapping(outline), "bbox": [round(n, 9) for n in bbox]}
