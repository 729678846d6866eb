"""Reading one date on one piece of the grid."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from odc.geo.geobox import GeoBox

from raycd.core.box import Box, get_bounding_box
from raycd.core.errors import RaycdError, ReadError
from raycd.core.image import CLEAR, NO_DATA, Image
from raycd.core.trees import allocate_arrays
from raycd.sources.aoi import Region
from raycd.sources.cut import Cut, Decoder, Layout
from raycd.sources.decoded import DecodedDate, PendingDate
from raycd.sources.decoders import ArrayDecoder, FileDecoder, has_boolean_band
from raycd.sources.fill import SENTINEL_VALUES, has_explicit_nodata
from raycd.sources.fill_search import mask_fill
from raycd.sources.gdal import BadTile, FileRaster, is_remote
from raycd.sources.lattice import footprint_on
from raycd.sources.mosaic import Date, Mosaic, Placed, all_bands, meaning, units
from raycd.sources.offset_check import SIDE, check_offset
from raycd.sources.paste import PasteJob, PasteTarget, get_fill_searches, make_paste_waves
from raycd.sources.scene import Band, CloudMask, Raster, Scene
from raycd.sources.sheet import Fetch, Layer, Part, Sheet
from raycd.sources.warp import Warp

if TYPE_CHECKING:
    from raycd.sources.stack import Stack

_MAX_PREFETCH_VALUES = 1 << 27  # most source values that are fetched before they are used
_REQUESTS = 16  # remote files that are asked at once


class _Run(NamedTuple):
    """Neighbouring bands of one scene that share a lattice."""

    anchor: GeoBox
    layout: Layout
    parts: list[Part]
    dtype: np.dtype

    @property
    def kind(self) -> object:
        count = sum(len(part.indexes) for part in self.parts)
        return id(self.anchor), self.layout.palette, self.dtype, count


class Reader:
    """Reads a stack from any number of threads. Its open files and its caches are bounded."""

    def __init__(self, stack: Stack, threads: int, record_progress: Callable[[], None]) -> None:
        """`record_progress` is called before each group of chunks is decoded."""
        self._stack, self._record_progress = stack, record_progress
        self._files = FileDecoder(stack.access, threads)
        self._arrays = ArrayDecoder(threads)
        self._pool = ThreadPoolExecutor(_REQUESTS, "raycd-request")
        self._local_pool = ThreadPoolExecutor(threads, "raycd-decode") if threads > 1 else None
        self._remote_pool = ThreadPoolExecutor(max(2 * threads, _REQUESTS), "raycd-decode")
        # Each task walks all the dates, so a cache of only some would never be hit.
        self._mosaic = cache(lambda date: Mosaic(stack.dates[date], stack.grid))
        self._checked: set[int] = set()  # scenes, by identity, whose offsets have passed

    def decode(
        self, date: int, box: Box, allocate: Callable[[Any], Any] = allocate_arrays
    ) -> DecodedDate:
        """Decode the source pixels that `box` needs, whatever the aoi, on all threads.

        Args:
            date: An index into the stack's dates.
            box: The pixels of the grid.
            allocate: Allocates the arrays of a tree, for example in pinned memory.
        """
        mosaic = self._mosaic(date)
        decoded = self._decode(mosaic.date, box, self._make_sheets(mosaic, box), allocate)
        for _, placed in mosaic.touching(box):
            if placed.scene.witnesses and id(placed) not in self._checked:
                self._check_offset(placed)
                self._checked.add(id(placed))
        return decoded

    def decode_many(self, date: int, boxes: Sequence[Box]) -> list[DecodedDate]:
        """Decode many small boxes, and each stored chunk once for all of them."""
        mosaic, decoded = self._mosaic(date), dict[int, DecodedDate]()
        self._open([placed.scene for box in boxes for _, placed in mosaic.touching(box)])
        batch: dict[int, PendingDate] = {}
        waves: dict[int, list[PasteJob]] = defaultdict(list)
        requests: list[tuple[Part, Box]] = []
        value_count = 0
        order = sorted(range(len(boxes)), key=boxes.__getitem__)  # in the order of the files
        for index in order:
            sheets = self._make_sheets(mosaic, boxes[index])
            pending = PendingDate(mosaic.date, boxes[index], sheets, allocate_arrays, self._paste)
            batch[index] = pending
            for wave, jobs in enumerate(make_paste_waves(pending.targets)):
                waves[wave] += jobs
                requests += (added := [request for job in jobs for request in job.requests])
                value_count += _count_values(added)
            if value_count > _MAX_PREFETCH_VALUES / 2 or index == order[-1]:
                fetch = self._prefetch(requests)
                for jobs in waves.values():
                    for job in jobs:
                        job.run(fetch)
                    mask_fill(get_fill_searches(jobs), self._prefetch, map)
                decoded |= {key: pending.finish() for key, pending in batch.items()}
                batch, waves, requests, value_count = {}, defaultdict(list), [], 0
        return [decoded[index] for index in range(len(boxes))]

    def read(self, date: int, box: Box) -> Image:
        """Fresh arrays that the caller owns. Outside the aoi there is no data."""
        inside = self.inside(box)
        if inside is not None and not inside.any():
            return self._decode(self._mosaic(date).date, box, []).to_image()
        image = self.decode(date, box).to_image()
        if inside is not None:
            np.copyto(image.quality, NO_DATA, where=~inside)
        return image

    def unmasked(self, date: int, box: Box) -> np.ndarray:
        """Holds all the CLEAR pixels, going by footprints and quality bands alone."""
        clear, inside = self._unmasked(self._mosaic(date), box), self.inside(box)
        return clear if inside is None else clear & inside

    def close(self) -> None:
        for pool in self._local_pool, self._remote_pool, self._pool:
            if pool:
                pool.shutdown(cancel_futures=True)
        self._files.close()
        self._arrays.close()

    def inside(self, box: Box) -> np.ndarray | None:
        aoi = self._stack.aoi
        if not isinstance(aoi, Placed):
            return aoi.inside(box) if isinstance(aoi, Region) else None
        mosaic = Mosaic(Date(0, (aoi,)), self._stack.grid)
        (run,) = self._make_runs(mosaic, aoi.scene, aoi.scene.bands)
        sheet = Sheet(box, [self._make_layer(mosaic, [run], nearest=True)], units(aoi.scene), None)
        image = self._decode(mosaic.date, box, [sheet]).to_image()
        return (image.pixels[0] != 0) & (image.quality == CLEAR)

    def _decode(
        self,
        date: Date,
        box: Box,
        sheets: Sequence[Sheet],
        allocate: Callable[[Any], Any] = allocate_arrays,
    ) -> DecodedDate:
        pending = PendingDate(date, box, sheets, allocate, self._paste)
        self._paste(pending.targets)
        return pending.finish()

    def _paste(self, targets: Sequence[Sequence[PasteTarget]]) -> None:
        def run_local_job(job: PasteJob) -> None:
            self._record_progress()
            job.run(self._fetch)

        def run_remote_job(job: PasteJob) -> None:
            self._record_progress()
            job.run(self._prefetch(job.requests))

        waves = make_paste_waves(targets)
        while waves:
            jobs = waves.pop(0)  # so that the pixels that its searches hold are freed
            if any(is_remote(part.raster.address) for job in jobs for part, _ in job.requests):
                list(self._remote_pool.map(run_remote_job, jobs))
            else:
                map_jobs = self._local_pool.map if self._local_pool and len(jobs) > 1 else map
                list(map_jobs(run_local_job, jobs))
            map_queries = self._local_pool.map if self._local_pool else map
            mask_fill(get_fill_searches(jobs), self._prefetch, map_queries)

    def _read(self, mosaic: Mosaic, box: Box) -> Image:
        return self._decode(mosaic.date, box, self._make_sheets(mosaic, box)).to_image()

    def _unmasked(self, mosaic: Mosaic, box: Box) -> np.ndarray:
        clear = np.zeros(box.shape, bool)
        for _, placed in mosaic.touching(box):
            part, rule = placed.box & box, placed.scene.mask
            if rule is None:
                clear[part.within(box)] = True
            else:
                layer = self._make_layer(mosaic, [self._make_mask_run(mosaic, placed.scene, rule)])
                decoded = self._decode(
                    mosaic.date, part, [Sheet(part, [], ((), ()), (layer, rule))]
                )
                clear[part.within(box)] |= decoded.to_image().quality == CLEAR
        return clear

    def _check_offset(self, placed: Placed) -> None:
        """Sample a scene alone and on its own lattice, where it lies on the job's grid."""
        scene = replace(placed.scene, bands=placed.scene.witnesses)
        grid = self._get_layout(scene, scene.bands[0].raster).grid
        area = footprint_on(grid, self._stack.grid[placed.box.slices], SIDE // 2)
        alone = Mosaic(Date(scene.day, (Placed(scene, area),)), grid)
        read, unmasked = partial(self._read, alone), partial(self._unmasked, alone)
        check_offset(scene, area, read, unmasked)

    def _make_sheets(self, mosaic: Mosaic, box: Box) -> list[Sheet]:
        touching = mosaic.touching(box)
        self._open([placed.scene for _, placed in touching])
        groups = defaultdict(list)
        for level, placed in touching:
            scene = placed.scene
            runs = self._make_runs(mosaic, scene, scene.bands, is_imagery=True)
            if scene.mask:
                runs.append(self._make_mask_run(mosaic, scene, scene.mask))
            groups[level, meaning(scene), *(run.kind for run in runs)].append((placed, runs))
        sheets = []
        for members in groups.values():
            scene = members[0][0].scene
            columns = zip(*(m[1] for m in members), strict=True)
            layers = [self._make_layer(mosaic, runs) for runs in columns]
            mask = (layers.pop(), scene.mask) if scene.mask else None
            sheets.append(
                Sheet(box & get_bounding_box(m[0].box for m in members), layers, units(scene), mask)
            )
        return sheets

    def _make_layer(self, mosaic: Mosaic, runs: Sequence[_Run], nearest: bool = False) -> Layer:
        anchor, layout, _, dtype = runs[0]
        direct = anchor is mosaic.grid and not layout.gcps
        warp = None if direct else Warp(mosaic.grid, anchor, layout.gcps)
        return Layer([run.parts for run in runs], dtype, warp, nearest or layout.palette)

    def _make_runs(
        self, mosaic: Mosaic, scene: Scene, bands: Sequence[Band], is_imagery: bool = False
    ) -> list[_Run]:
        runs: list[_Run] = []
        for raster, group in itertools.groupby(bands, lambda band: band.raster):
            layout, chosen = self._get_layout(scene, raster), list(group)
            if (highest := max(band.index for band in chosen)) > len(layout.dtypes):
                raise ReadError(
                    f"{raster.address} has no band {highest}. Mend it, or exclude it.", scene.id
                )
            anchor, box = mosaic.lattice(raster, layout.grid)
            if layout.gcps:
                anchor, box = layout.grid, Box.of(layout.shape)
            indexes = tuple(band.index for band in chosen)
            detects_fill = is_imagery and not (
                layout.palette
                or has_boolean_band(raster, indexes)
                or any(has_explicit_nodata(scene, band) for band in chosen)
            )
            sentinels = SENTINEL_VALUES if detects_fill else ()
            fills = tuple((*b.fill, *layout.nodata[b.index - 1], *sentinels) for b in chosen)
            dtype = np.result_type(*(layout.dtypes[index - 1] for index in indexes))
            colour = dtype == np.uint8 and len(indexes) in (3, 4) and len(layout.dtypes) <= 5
            part = Part(
                scene, raster, indexes, box, fills, colour, layout.chunk_shape, detects_fill
            )
            if runs and runs[-1].anchor is anchor and runs[-1].dtype == dtype:
                runs[-1].parts.append(part)
            else:
                runs.append(_Run(anchor, layout, [part], dtype))
        return runs

    def _make_mask_run(self, mosaic: Mosaic, scene: Scene, rule: CloudMask) -> _Run:
        (run,) = self._make_runs(mosaic, scene, [rule.band])
        (part,) = run.parts
        # A mask whose 0 means clear is often tagged with 0 as no data, to draw it transparent.
        fills = tuple(value for value in part.fills[0] if value != 0 or 0 in rule.values)
        raster = part.raster if isinstance(part.raster, FileRaster) else _as_mask(part.raster)
        run.parts[0] = replace(part, raster=raster, fills=(fills,), colour=False)
        return run

    def _open(self, scenes: Sequence[Scene]) -> None:
        """Open remote files side by side, since each takes a round trip or two."""
        remote = {b.raster: s for s in scenes for b in all_bands(s) if is_remote(b.raster.address)}
        list(self._pool.map(self._get_layout, remote.values(), remote))

    def _get_layout(self, scene: Scene, raster: Raster) -> Layout:
        with _reraise_as_read_error(scene, raster):
            return self._get_decoder(raster).layout(raster, scene.version)

    def _fetch(self, part: Part, window: Box, out: np.ndarray) -> Cut:
        with _reraise_as_read_error(part.scene, part.raster):
            decoder = self._get_decoder(part.raster)
            return decoder.read(part.raster, part.scene.version, part.indexes, window, out)

    def _prefetch(self, requests: Sequence[tuple[Part, Box]]) -> Fetch:
        """Fetch all the requested windows concurrently, if they fit in memory."""
        if len(requests) == 1 or _count_values(requests) > _MAX_PREFETCH_VALUES:
            return self._fetch
        requested: dict[tuple[Raster, tuple[int, ...]], dict[Box, Scene]] = defaultdict(dict)
        for part, window in requests:
            requested[part.raster, part.indexes][window] = part.scene

        def load(key: tuple[Raster, tuple[int, ...]]) -> dict[Box, Cut]:
            (raster, indexes), windows = key, list(requested[key])
            scene = requested[key][windows[0]]
            with _reraise_as_read_error(scene, raster):
                cuts = self._get_decoder(raster).read_many(raster, scene.version, indexes, windows)
            return dict(zip(windows, cuts, strict=True))

        remote = any(is_remote(raster.address) for raster, _ in requested)
        fetched = dict(
            zip(requested, (self._pool.map if remote else map)(load, requested), strict=True)
        )

        def fetch(part: Part, window: Box, out: np.ndarray) -> Cut:
            out[:], missing = fetched[part.raster, part.indexes][window]
            return Cut(out, missing)

        return fetch

    def _get_decoder(self, raster: Raster) -> Decoder:
        return self._files if isinstance(raster, FileRaster) else self._arrays


def _as_mask(array: Any) -> Raster:
    return replace(array, is_mask=True)


def _count_values(requests: Sequence[tuple[Part, Box]]) -> int:
    return sum(len(part.indexes) * window.area for part, window in requests)


@contextmanager
def _reraise_as_read_error(scene: Scene, raster: Raster) -> Iterator[None]:
    try:
        yield
    except RaycdError as error:
        raise ReadError(str(error), scene.id, isinstance(error, BadTile)) from None
    except MemoryError:
        raise
    except Exception as error:  # a user's dask graph may raise anything
        cause = f"{type(error).__name__}: {error}".rstrip(". ")
        message = f"{scene.address} cannot be read: {cause}. Mend it, or exclude it."
        raise ReadError(message, scene.id) from None
