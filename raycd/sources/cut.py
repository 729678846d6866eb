"""Windows of rasters, on their own lattices."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from odc.geo.geobox import GeoBox
from rasterio.control import GroundControlPoint

from raycd.core.box import Box
from raycd.sources.scene import Raster


class Cut(NamedTuple):
    pixels: np.ndarray  # (band, y, x)
    missing: np.ndarray | None  # (y, x), or None if nothing is


@dataclass(frozen=True)
class Layout:
    """What opening a raster tells. The tuples have one item for each band."""

    grid: GeoBox
    dtypes: tuple[str, ...]
    nodata: tuple[tuple[float, ...], ...]
    palette: bool = False
    gcps: tuple[GroundControlPoint, ...] = ()  # if any, `grid` only sketches where they put it
    shape: tuple[int, int] = (0, 0)  # of the stored pixels, where there are `gcps`
    chunk_shape: tuple[int, int] | None = None  # set if threads can decode its chunks separately


class Decoder(Protocol):
    """Reads one kind of raster, from any thread. A cut's `missing` comes from mask bands alone."""

    def layout(self, raster: Raster, version: str) -> Layout: ...

    def read(
        self, raster: Raster, version: str, indexes: tuple[int, ...], window: Box, out: np.ndarray
    ) -> Cut:
        """Decode a window into `out`."""

    def read_many(
        self, raster: Raster, version: str, indexes: tuple[int, ...], windows: Sequence[Box]
    ) -> list[Cut]:
        """Decode each stored chunk once for all the windows. The results must not be written to."""

    def close(self) -> None: ...


def find_missing(cut: Cut, fills: Sequence[Sequence[float]], colour: bool) -> np.ndarray | None:
    """Where any band is missing. In a `colour` picture, only where all of them are.

    A dark shadow in 8-bit colour often has one band at 0, which is also the no-data value.
    """
    missing = None
    for plane, values in zip(cut.pixels, fills, strict=True):
        found = _marked(plane, values)
        if colour:
            if found is None:
                return cut.missing
            missing = found if missing is None else missing & found
        else:
            missing = either(missing, found)
    return either(missing, cut.missing)


def _marked(plane: np.ndarray, values: Sequence[float]) -> np.ndarray | None:
    marked = None
    if plane.dtype.kind == "f":
        # Tags often give the largest float with too few digits to equal it.
        limit = min(3e38, float(np.finfo(plane.dtype).max))
        low, high = plane.min(), plane.max()
        if not (low >= -limit and high <= limit):
            marked = ~(np.abs(plane) <= limit)
            values = select_values_in_range(plane, values)
        else:
            values = [v for v in values if abs(v) <= limit and low <= v <= high]
    else:
        limits = np.iinfo(plane.dtype)
        values = [int(v) for v in values if float(v).is_integer() and limits.min <= v <= limits.max]
        if len(values) > 1:
            values = select_values_in_range(plane, values)
    for value in values:
        if (equal := plane == value).any():
            marked = either(marked, equal)
    return marked


def select_values_in_range(plane: np.ndarray, values: Collection[float]) -> list[float]:
    """Return the `values` that `plane` may hold, in less time than a comparison with each."""
    low, high = np.fmin.reduce(plane, axis=None), np.fmax.reduce(plane, axis=None)
    limit = float(np.finfo(plane.dtype).max) if plane.dtype.kind == "f" else np.inf
    return [value for value in values if abs(value) <= limit and low <= value <= high]


def either(one: np.ndarray | None, other: np.ndarray | None) -> np.ndarray | None:
    return other if one is None else one if other is None else one | other
