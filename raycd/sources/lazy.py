"""A job's imagery as a lazy xarray object."""

from __future__ import annotations

import datetime as dt
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from odc.geo.geobox import GeoBox

from raycd.core.box import Box
from raycd.core.image import CLOUD, NO_DATA, Image
from raycd.job import Job
from raycd.sources.mosaic import meaning
from raycd.sources.reader import Reader
from raycd.sources.stack import Stack, open_sources

_CHUNK = 2048


def open_stack(job: Job) -> xr.DataArray:
    """float32 (time, band, y, x) in physical units, NaN for no data, with a `cloud` coordinate."""
    stack = open_sources(job)
    token = _token(stack)

    def lazy(layer: Callable[[Image], np.ndarray], dtype: type, *bands: int) -> da.Array:
        shape = (len(stack.dates), *bands, *stack.grid.shape.yx)
        return da.from_array(
            _Sliceable(stack, layer, shape, np.dtype(dtype)),
            chunks=(1, *bands, _CHUNK, _CHUNK),
            name=f"raycd{layer.__name__}-{token}",
            fancy=False,
            meta=np.empty((0,) * len(shape), dtype),
        )

    days = [date.day for date in stack.dates]
    dated = isinstance(days[0], dt.date)
    coords = {
        "time": np.array(days, "datetime64[ns]" if dated else int),
        "band": list(stack.bands),
        **_coordinates(stack.grid),
        "cloud": (("time", "y", "x"), lazy(_clouds, bool)),
    }
    pixels = lazy(_pixels, np.float32, len(stack.bands))
    array = xr.DataArray(pixels, coords, ("time", "band", "y", "x"), name="imagery")
    array.encoding["grid_mapping"] = "spatial_ref"
    return array


def _coordinates(grid: GeoBox) -> dict[str, Any]:
    a, _, c, _, e, f = grid.transform[:6]
    attrs = {"GeoTransform": " ".join(repr(float(term)) for term in grid.transform.to_gdal())}
    if grid.crs is not None:
        attrs |= {"crs_wkt": grid.crs.wkt, "spatial_ref": grid.crs.wkt}
    return {
        "y": f + e * (np.arange(grid.height) + 0.5),
        "x": c + a * (np.arange(grid.width) + 0.5),
        "spatial_ref": ((), 0, attrs),
    }


def _token(stack: Stack) -> str:
    """Changes with anything that the pixels depend on."""
    scenes = [
        (
            date.day,
            scene.address,
            scene.version,
            meaning(scene),
            scene.mask and scene.mask.band.name,
            [(band.name, band.index, band.fill) for band in scene.bands],
        )
        for date in stack.dates
        for scene in (placed.scene for placed in date.scenes)
    ]
    grid = stack.grid.shape.yx, stack.grid.transform[:6], str(stack.grid.crs)
    return hashlib.sha256(repr((scenes, grid, stack.aoi_token)).encode()).hexdigest()[:32]


def _pixels(image: Image) -> np.ndarray:
    pixels = image.physical().pixels
    np.copyto(pixels, np.nan, where=image.quality == NO_DATA)
    return pixels


def _clouds(image: Image) -> np.ndarray:
    return image.quality == CLOUD


@dataclass(frozen=True, eq=False)
class _Sliceable:
    """What dask slices. Each process makes its own reader."""

    stack: Stack
    layer: Callable[[Image], np.ndarray]
    shape: tuple[int, ...]  # (time, y, x), or (time, band, y, x)
    dtype: np.dtype

    def __reduce__(self) -> tuple[type, tuple]:
        return _Sliceable, (self.stack, self.layer, self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def reader(self) -> Reader:
        return self.stack.reader(1)

    def __getitem__(self, key: tuple[int | slice, ...]) -> np.ndarray:
        key = (*key, *[slice(None)] * (self.ndim - len(key)))
        picked = [np.arange(size)[index] for size, index in zip(self.shape, key, strict=True)]
        times, *bands, rows, columns = map(np.atleast_1d, picked)
        out = np.empty([np.size(indices) for indices in picked], self.dtype)
        if out.size:
            box = Box(*map(int, (rows.min(), columns.min(), rows.max() + 1, columns.max() + 1)))
            steps = [(i.step or 1) if isinstance(i, slice) else 1 for i in key[-2:]]
            for target, time in zip(out, times, strict=True):
                layer = self.layer(self.reader.read(int(time), box))
                target[:] = layer[..., :: steps[0], :: steps[1]][tuple(bands)]
        return out.reshape([np.size(indices) for indices in picked if np.ndim(indices)])
