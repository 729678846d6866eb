"""Decoding windows of files and of arrays, with bounded caches."""

from __future__ import annotations

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.env import set_gdal_config
from rasterio.io import DatasetReader

from raycd.core.box import Box, get_bounding_box
from raycd.sources import gdal
from raycd.sources.cut import Cut, Layout, either
from raycd.sources.downloads import Downloads
from raycd.storage import Access

_MB = 1 << 20
# Without a cache, a mask would be decoded again, apart from the bands beside it.
_GDAL_CACHE, _GDAL_CACHE_PER_THREAD = 128 * _MB, 32 * _MB
_OPEN_FILES, _FILE_BUFFERS = 128, 96 * _MB
_LAYOUTS = 16384
_RUNS = 128 * _MB  # of arrays that are chunked along time, besides the latest reads


class FileDecoder:
    """Keeps files open between reads. A GDAL dataset serves one thread at a time."""

    def __init__(self, access: Access, threads: int) -> None:
        if "GDAL_CACHEMAX" not in os.environ:  # its default is 5% of the machine, in each worker
            set_gdal_config("GDAL_CACHEMAX", max(_GDAL_CACHE, threads * _GDAL_CACHE_PER_THREAD))
        self._downloads, self._threads = Downloads(access), threads
        self._lock = threading.Lock()
        self._idle: list[gdal.File] = []  # the oldest first
        self._layouts: dict[tuple[str, str], Layout] = {}
        self._finalize = weakref.finalize(self, _close, self._idle, self._downloads)

    def layout(self, raster: Any, version: str) -> Layout:
        key = raster.address, version
        if (layout := self._layouts.get(key)) is None:
            layout = self._use(raster, version, lambda _, dataset: _layout(dataset))
            with self._lock:
                self._layouts[key] = layout
                if len(self._layouts) > _LAYOUTS:
                    del self._layouts[next(iter(self._layouts))]
        return layout

    def read(
        self, raster: Any, version: str, indexes: tuple[int, ...], window: Box, out: np.ndarray
    ) -> Cut:
        def read(file: gdal.File, dataset: DatasetReader) -> Cut:
            file.expect(indexes, [window])
            return _read(raster, dataset, indexes, window, out)

        return self._use(raster, version, read)

    def read_many(
        self, raster: Any, version: str, indexes: tuple[int, ...], windows: Sequence[Box]
    ) -> list[Cut]:
        def read(file: gdal.File, dataset: DatasetReader) -> list[Cut]:
            file.expect(indexes, windows)
            return _read_many(raster, dataset, indexes, windows)

        return self._use(raster, version, read)

    def close(self) -> None:
        self._finalize()

    def _use[T](
        self, raster: Any, version: str, action: Callable[[gdal.File, DatasetReader], T]
    ) -> T:
        key = raster.address, version
        with self._lock:
            same = [file for file in self._idle if (file.address, file.version) == key]
            # GDAL caches blocks for each dataset, so a thread takes the one that it used last.
            same.sort(key=lambda file: file.thread_id == threading.get_ident())
            if same:
                self._idle.remove(same[-1])
        file = same[-1] if same else gdal.File(*key, self._downloads, self._threads)
        file.thread_id = threading.get_ident()
        result = file.use(lambda dataset: action(file, dataset))
        with self._lock:
            self._idle.append(file)
            while len(self._idle) > _OPEN_FILES or (
                len(self._idle) > max(4, 2 * self._threads)
                and sum(idle.buffers for idle in self._idle) > _FILE_BUFFERS
            ):
                self._idle.pop(0).close()
        return result


def _close(files: list[gdal.File], downloads: Downloads) -> None:
    while files:
        files.pop().close()
    downloads.close()


def _layout(file: DatasetReader) -> Layout:
    nodata = tuple(() if value is None else (value,) for value in file.nodatavals)
    palette = ColorInterp.palette in file.colorinterp
    gcps = gdal.control_points(file)
    chunk_shape = file.block_shapes[0] if gdal.has_random_access(file.name) else None
    return Layout(gdal.grid_of(file), file.dtypes, nodata, palette, gcps, file.shape, chunk_shape)


def _read_many(
    raster: gdal.FileRaster, file: DatasetReader, indexes: tuple[int, ...], windows: Sequence[Box]
) -> list[Cut]:
    dtype = np.result_type(*(file.dtypes[index - 1] for index in indexes))

    def empty(window: Box) -> np.ndarray:
        return np.empty((len(indexes), *window.shape), dtype)

    whole = get_bounding_box(windows)
    if whole.area <= 1.2 * sum(window.area for window in windows):
        pixels, missing = _read(raster, file, indexes, whole, empty(whole))
        places = [window.within(whole) for window in windows]
        return [Cut(pixels[:, *p], None if missing is None else missing[p]) for p in places]

    cuts = {window: (empty(window), np.zeros(window.shape, bool)) for window in windows}
    height, width = file.block_shapes[0]
    for shares in _by_chunk(windows, (height * -(-64 // height), width)):  # thin stripes together
        needed = get_bounding_box(share for _, share in shares)
        pixels, missing = _read(raster, file, indexes, needed, empty(needed))
        for window, share in shares:
            cuts[window][0][:, *share.within(window)] = pixels[:, *share.within(needed)]
            if missing is not None:
                cuts[window][1][share.within(window)] = missing[share.within(needed)]
    return [Cut(*cuts[window]) for window in windows]


def _read(
    raster: gdal.FileRaster,
    file: DatasetReader,
    indexes: tuple[int, ...],
    box: Box,
    out: np.ndarray,
) -> Cut:
    window = (box.top, box.bottom), (box.left, box.right)
    missing = None
    colors = [] if raster.alpha_is_data else file.colorinterp
    alphas = [
        n for n, color in enumerate(colors, 1) if color == ColorInterp.alpha and n not in indexes
    ]
    if len(set(file.dtypes)) > 1:  # rasterio reads only bands of one type together
        for index, plane in zip(indexes, out, strict=True):
            file.read(index, window=window, out=plane)
        missing = file.read(alphas[0], window=window) == 0 if alphas else None
    elif alphas:
        both = file.read([*indexes, alphas[0]], window=window)
        out[:], missing = both[:-1], both[-1] == 0
    else:
        file.read(indexes, window=window, out=out)
    flags = [file.mask_flag_enums[index - 1] for index in indexes]
    masked = [index for index, own in zip(indexes, flags, strict=True) if not own]
    if flags[0] == [MaskFlags.per_dataset]:
        masked.append(indexes[0])
    for index in masked:
        missing = either(missing, file.read_masks(index, window=window) == 0)
    return Cut(out, missing)


def _by_chunk(windows: Sequence[Box], chunk: tuple[int, int]) -> list[list[tuple[Box, Box]]]:
    """For each chunk in stored order, the windows that touch it and their shares of it."""
    height, width = chunk
    shares = defaultdict(list)
    for window in windows:
        for top in range(window.top // height * height, window.bottom, height):
            for left in range(window.left // width * width, window.right, width):
                shares[top, left].append(
                    (window, window & Box(top, left, top + height, left + width))
                )
    return [shares[corner] for corner in sorted(shares)]


def has_boolean_band(raster: Any, indexes: Sequence[int]) -> bool:
    """Return whether any of these bands of an array is boolean, which its layout calls uint8."""
    if isinstance(raster, gdal.FileRaster):
        return False
    variables, channels = raster.store.variables, raster.store.channels
    return any(variables[channels[index - 1][0]].dtype == bool for index in indexes)


class ArrayDecoder:
    """Holds all the dates of a chunk along time, so that the chunk is decoded once."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._lock = threading.Lock()
        self._runs: dict[object, np.ndarray] = {}  # (time, band, y, x), the oldest first

    def layout(self, raster: Any, version: str) -> Layout:
        return raster.store.layout

    def read(
        self, raster: Any, version: str, indexes: tuple[int, ...], window: Box, out: np.ndarray
    ) -> Cut:
        if raster.depth > 1:
            out[:], missing = self.read_many(raster, version, indexes, [window])[0]
            return Cut(out, missing)
        times = raster.store.run(raster.time)
        raster.store.load(times, indexes, {window: out[None]}, self._threads)
        return Cut(out, raster.missing(indexes, window, out))

    def read_many(
        self, raster: Any, version: str, indexes: tuple[int, ...], windows: Sequence[Box]
    ) -> list[Cut]:
        store, times = raster.store, raster.store.run(raster.time)
        keys = {window: (store, times, indexes, window) for window in windows}
        with self._lock:
            runs = {w: self._runs[key] for w, key in keys.items() if key in self._runs}
        dtype = np.result_type(*(store.layout.dtypes[index - 1] for index in indexes))
        shape = len(times), len(indexes)
        new = {w: np.empty((*shape, *w.shape), dtype) for w in keys if w not in runs}
        store.load(times, indexes, new, self._threads)
        runs |= new
        if len(times) > 1:
            self._hold({keys[window]: run for window, run in runs.items()})
        dated = ((window, runs[window][raster.time - times.start]) for window in windows)
        return [Cut(pixels, raster.missing(indexes, window, pixels)) for window, pixels in dated]

    def close(self) -> None:
        self._runs.clear()

    def _hold(self, runs: dict[object, np.ndarray]) -> None:
        with self._lock:
            for key in runs:
                self._runs.pop(key, None)
            self._runs |= runs
            # Room for a box, its mask, and the start of the next box.
            sizes = [run.nbytes for run in self._runs.values()]
            latest = max(*sizes, sum(run.nbytes for run in runs.values()))
            excess = sum(sizes) - _RUNS - 2 * latest
            while excess > 0:
                excess -= self._runs.pop(next(iter(self._runs))).nbytes
