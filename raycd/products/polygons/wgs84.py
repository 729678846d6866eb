"""Polygons in longitude and latitude, as RFC 7946 wants them."""

from __future__ import annotations

import math

import numpy as np
import shapely
from odc.geo.geobox import GeoBox

from raycd.core.errors import JobError
from raycd.products.outlines import in_degrees
from raycd.sources import lattice
from raycd.sources.lattice import LON_LAT


def decimals(grid: GeoBox) -> int:
    """Enough for a centimetre, and for the tolerance."""
    return max(7, math.ceil(math.log10(lattice.metres(LON_LAT) / _tolerance(grid))))


def in_wgs84(polygons: np.ndarray, grid: GeoBox) -> np.ndarray:
    assert grid.crs
    polygons = in_degrees(polygons, grid.crs, LON_LAT, _tolerance(grid))
    if shapely.is_missing(polygons).any():
        raise JobError(
            "A change lies where its CRS has no longitude and latitude. "
            "Write .gpkg or .parquet, which keep the cube's CRS."
        )
    return polygons


def _tolerance(grid: GeoBox) -> float:
    """A thousandth of a pixel, in metres."""
    assert grid.crs
    return math.sqrt(abs(grid.transform.determinant)) * lattice.metres(grid.crs) / 1000
