"""xarray objects and Zarr stores as scenes."""

from __future__ import annotations

import hashlib
import itertools
import os
import uuid
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from odc.geo.geobox import GeoBox

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.job import Job
from raycd.sources.axes import Axes, days_of, grid_of
from raycd.sources.blanks import Blanks
from raycd.sources.cut import Layout, either
from raycd.sources.gdal import is_remote
from raycd.sources.labels import band_order
from raycd.sources.netcdf import is_stack, open_stack_file
from raycd.sources.scene import Band, CloudMask, Scene
from raycd.sources.zarr_store import ZarrGroup, local_stamp
from raycd.storage import Access


@dataclass(frozen=True, eq=False)
class Store:
    """The arrays behind all the dates of one input. They share it, so it is pickled once."""

    address: str
    layout: Layout
    variables: tuple[xr.Variable, ...]  # each (time, band, y, x)
    channels: tuple[tuple[int, int], ...]  # for each band, its variable and its place there
    blanks: tuple[Blanks | None, ...]  # for each variable

    def run(self, time: int) -> range:
        """The indices along time that are decoded together with `time`."""
        runs = [range(time, time + 1)]
        for variable in self.variables:
            if variable.chunks:
                edges = np.cumsum((0, *variable.chunks[0]))
                after = np.searchsorted(edges, time, "right")
                runs.append(range(edges[after - 1], edges[after]))
        return max(runs, key=len)

    def load(
        self, times: range, indexes: Sequence[int], into: Mapping[Box, np.ndarray], threads: int
    ) -> None:
        """Fill a (time, band, y, x) for each window, by one graph that decodes each chunk once."""
        lazy, targets = [], list[Any]()
        for variable, bands, place in self._neighbours(indexes):
            for window, out in into.items():
                piece = self.variables[variable].data[
                    times.start : times.stop, bands, *window.slices
                ]
                if self.variables[variable].chunks:
                    lazy.append(piece)
                    targets.append(_Target(out[:, place]))
                else:
                    out[:, place] = piece
        # Waiting for a bucket takes no core.
        workers = max(threads, 16 * is_remote(self.address))
        scheduler = "threads" if workers > 1 else "synchronous"
        if lazy:
            da.store(lazy, targets, lock=False, scheduler=scheduler, num_workers=workers)

    def _neighbours(self, indexes: Sequence[int]) -> Iterator[tuple[int, slice, slice]]:
        """Bands that lie side by side: their variable, their place there, and that in `indexes`."""
        chosen = [self.channels[index - 1] for index in indexes]
        runs = itertools.groupby(range(len(chosen)), lambda n: (chosen[n][0], chosen[n][1] - n))
        for (variable, offset), run in runs:
            first, last = (places := list(run))[0], places[-1] + 1
            yield variable, slice(first + offset, last + offset), slice(first, last)


class _Target:
    """dask would name a task after all the bytes of a bare array."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self._token = array, uuid.uuid4().hex

    def __setitem__(self, place: Any, values: np.ndarray) -> None:
        self._array[place] = values

    def __dask_tokenize__(self) -> str:
        return self._token


@dataclass(frozen=True)
class ArrayRaster:
    """One index along the time of a store."""

    store: Store = field(repr=False)
    time: int
    is_mask: bool = False  # a clear sky is all fill, so in a mask the fill value stands

    @property
    def address(self) -> str:
        return self.store.address

    @property
    def grid(self) -> GeoBox:
        return self.store.layout.grid

    @property
    def depth(self) -> int:
        """How many dates are decoded together with this one."""
        return len(self.store.run(self.time))

    def missing(self, indexes: Sequence[int], window: Box, pixels: np.ndarray) -> np.ndarray | None:
        """Where the `pixels` of a window come from a chunk that holds no measurement."""
        missing = None
        for index, plane in zip(indexes, pixels, strict=True):
            variable, band = self.store.channels[index - 1]
            if (blanks := self.store.blanks[variable]) and not self.is_mask:
                missing = either(missing, blanks.within(self.time, band, window, plane))
        return missing


def array_scenes(source: Any, job: Job) -> list[Scene]:
    """A scene for each index along the time of an xarray object, a Zarr store or a NetCDF file."""
    access = Access.to_inputs(job)
    stored = isinstance(source, str | os.PathLike)
    is_file = stored and is_stack(os.fspath(source))
    group = ZarrGroup.open(os.fspath(source), access) if stored and not is_file else None
    if stored:
        url = os.fspath(source)
        address, data = (group.address, group.data) if group else (url, open_stack_file(url))
        # A store lists its variables in no fixed order.
        data = data[sorted(data.data_vars, key=lambda name: band_order(str(name)))]
    elif isinstance(source, xr.DataArray):
        name = "band" if source.name is None else source.name
        address = "xarray"
        data = source.to_dataset(name=f"{name}_" * (name in source.coords) or name)
    elif isinstance(source, xr.Dataset):
        address, data = "xarray", source
    else:
        raise JobError(
            f"An input of type {type(source).__name__} cannot be read. "
            "Give paths, a DataArray or a Dataset."
        )
    label = address if stored else "The xarray input"

    axes = Axes.of(data, label)
    images = _images(data, axes, label)
    grid = grid_of(data, images[0], axes, label)
    days = days_of(data, axes, grid, label)
    variables = tuple(_arranged(image, axes, len(days), label) for image in images)
    channels = tuple((v, b) for v, array in enumerate(variables) for b in range(array.shape[1]))
    facts = [fact for image in images for fact in _bands(image, axes)]
    nodata = tuple(_nodata(images[v].attrs) for v, _ in channels)
    layout = Layout(grid, tuple(fact["dtype"] for fact in facts), nodata)
    arranged = zip(images, variables, strict=True)
    blanks = tuple(Blanks.of(image, array.dims) if group else None for image, array in arranged)
    store = Store(address, layout, variables, channels, blanks)

    if is_file:
        stamps = [[local_stamp(address)]]
    elif group:
        stamps = [group.chunk_stamps(image, axes.time) for image in images]
    else:
        stamps = [_stamps(*pair, data) for pair in zip(images, variables, strict=True)]
    stem = address.rstrip("/").rpartition("/")[2]
    scenes, seen = [], dict[object, int]()
    for time, day in enumerate(days):
        raster = ArrayRaster(store, time)
        bands = tuple(Band(raster, index, **fact) for index, fact in enumerate(facts, 1))
        mask = next((CloudMask(b) for b in bands if b.name == "cloud" and b.is_quality), None)
        seen[day] = seen.get(day, 0) + 1
        name = f"{day}" if seen[day] == 1 else f"{day}.{seen[day]}"
        content = [stamp[time % len(stamp)] for stamp in stamps]
        version = tokenize(content, repr((facts, nodata, grid.transform[:6], str(grid.crs))))
        scenes.append(Scene(f"{stem}@{name}", f"{address}@{name}", version, day, bands, mask))
    return scenes


def _images(data: xr.Dataset, axes: Axes, label: str) -> list[xr.DataArray]:
    """The variables that hold bands. Layers that never change, such as heights, are left out."""
    needed = set(axes) - {None}
    images = [
        array
        for array in data.data_vars.values()
        if needed <= set(array.dims) and array.dtype.kind in "biuf" and array.size
    ]
    if not images:
        raise JobError(f"{label} holds no image of real numbers. Check its shape and its type.")
    if "cloud" in data.coords and {axes.y, axes.x} <= set(data["cloud"].dims):
        cloud = data["cloud"]
        images.append(cloud if cloud.dtype == bool else cloud != 0)
    return images


def _arranged(image: xr.DataArray, axes: Axes, dates: int, label: str) -> xr.Variable:
    """The pixels as (time, band, y, x), either in memory or as a dask array."""
    others = [dim for dim in image.dims if dim not in axes]
    if len(others) > 1:
        raise JobError(
            f"{label} has the dimensions {list(image.dims)}, which do not tell time from bands. "
            "Name them time, band, y and x, and select along any other."
        )
    variable = image.variable.to_base_variable()
    if not variable.chunks and not variable._in_memory:
        native = variable.encoding.get("preferred_chunks", {})
        chunks = {dim: native.get(dim, 1) for dim in variable.dims}
        for dim in (axes.y, axes.x):  # a task for each tiny chunk would cost more than decoding
            chunks[dim] *= -(-1024 // chunks[dim])
        variable = variable.chunk(chunks)
    sizes: dict[Hashable, int] = {axes.time or "_time": dates}
    sizes |= {dim: image.sizes[dim] for dim in others} or {"_band": 1}
    sizes |= {dim: image.sizes[dim] for dim in (axes.y, axes.x)}
    return variable.set_dims(sizes)


def _bands(image: xr.DataArray, axes: Axes) -> Iterator[dict[str, Any]]:
    """The fields of a Band, for each band of one variable."""
    dim = next((dim for dim in image.dims if dim not in axes), None)
    count = image.sizes[dim] if dim else 1

    def each(*candidates: Any) -> list[Any]:
        """The first candidate that has a value for each band."""
        lists = (np.atleast_1d(c).tolist() for c in candidates if c is not None)
        return next((values for values in lists if len(values) == count), [None] * count)

    def coordinate(name: Hashable) -> np.ndarray | None:
        along = name in image.coords and set(image[name].dims) <= {dim}
        return image[name].values if along else None

    attrs = image.attrs
    labels = coordinate(dim) if dim else [image.name]
    if labels is None or np.asarray(labels).dtype.kind in "iu":
        labels = each(attrs.get("long_name"), labels, range(1, count + 1))
    scales = each(
        attrs.get("scales"), attrs.get("scale_factor"), [attrs.get("scale_factor")] * count
    )
    offsets = each(attrs.get("offsets"), attrs.get("add_offset"), [attrs.get("add_offset")] * count)
    commons = each(coordinate("common_name"))
    for name, common, scale, offset in zip(each(labels), commons, scales, offsets, strict=True):
        silent = scale in (None, 1) and not offset  # rioxarray writes 1 and 0 for "none"
        unscaled = 1.0 if image.dtype == bool else None  # it is read as uint8, but is no picture
        yield {
            "name": name.decode() if isinstance(name, bytes) else str(name),
            "common": common if isinstance(common, str) else None,
            "dtype": "uint8" if image.dtype == bool else image.dtype.name,
            "scale": unscaled if silent else float(scale or 1),
            "offset": None if silent else float(offset or 0),
            "is_quality": image.dtype == bool and name == "cloud",
        }


def _nodata(attrs: Mapping) -> tuple[float, ...]:
    given = (attrs.get(key) for key in ("_FillValue", "missing_value", "nodata"))
    return tuple(float(v) for value in given if value is not None for v in np.atleast_1d(value))


def _stamps(image: xr.DataArray, variable: xr.Variable, data: xr.Dataset) -> list[str]:
    """For each index along time, a text that changes with its pixels."""
    if variable.chunks:
        # dask names a file's array after its path, whatever it holds today.
        source = image.encoding.get("source") or data.encoding.get("source")
        token = tokenize(variable.data, local_stamp(source))
        return [f"{token}:{time}" for time in range(len(variable))]
    return [
        hashlib.sha256(np.ascontiguousarray(date).data).hexdigest() + str(date.shape)
        for date in variable.values
    ]
