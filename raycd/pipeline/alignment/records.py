"""Tiles' fields as the cube stores them, so that no date is aligned twice.

A record is zstd with a checksum. It holds one line of JSON, with an object for each tile, and then
the float32 dx, dy and support of each tile's nodes.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

import numpy as np
from cachetools import LRUCache

from raycd.aligners.protocol import SPACING
from raycd.core.box import Box
from raycd.core.errors import StoreError
from raycd.cube.chunks import CODEC
from raycd.pipeline.alignment.fields import ChainState, ShiftField, TileAlignment, blend_fields
from raycd.pipeline.alignment.spec import Alignment
from raycd.pipeline.alignment.tiles import Tile
from raycd.pipeline.records import RecordStore

_CACHED_RECORDS, _CACHED_SERIES = 512, 256
_CONCURRENT_REQUESTS = 16


class LostRecordError(StoreError):
    """A record is missing or damaged. Aligning its tile again restores it."""


class RecordSeries:
    """The keys of one directory. Each holds a digest of its inputs, so a stale one is not found."""

    def __init__(self, directory: str, boxes: Sequence[Box], keys: dict[int, str]) -> None:
        self.directory, self.boxes, self.keys = directory, boxes, keys
        self.stored_dates: set[int] = set()  # as far as this worker knows


class AlignmentRecords:
    """Reads through a cache, and writes in the background. Threads may share it."""

    def __init__(self, store: RecordStore, alignment: Alignment) -> None:
        self._store, self._alignment = store, alignment
        self._cache: LRUCache[str, list[TileAlignment]] = LRUCache(_CACHED_RECORDS)
        self._writes: dict[str, tuple[list[TileAlignment], Future[None]]] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_CONCURRENT_REQUESTS, "raycd-record")
        self.get_tile_series = lru_cache(_CACHED_SERIES)(self._make_tile_series)

    def make_series(self, directory: str, boxes: Sequence[Box], area: Box) -> RecordSeries:
        """Return the series of `boxes`, with a record for each date that touches `area`."""
        scenes = self._alignment.scenes
        digests = scenes.hash_dates(area.grown(self._alignment.dependency_radius))
        keys = {date: f"{directory}/{date}-{digests[date]}" for date in scenes.find_dates(area)}
        return RecordSeries(directory, boxes, keys)

    def find_missing(self, all_series: Sequence[RecordSeries], last_date: int) -> list[list[int]]:
        """Return the dates to align in each series, from its first missing one to `last_date`."""

        def find_dates(series: RecordSeries) -> list[int]:
            dates = [date for date in series.keys if date <= last_date]
            if series.stored_dates.issuperset(dates):
                return []
            # Other keys stay: they may be the published version's, and their scenes expired.
            stored = set(self._store.keys(series.directory))
            series.stored_dates = {date for date, key in series.keys.items() if key in stored}
            missing = [date for date in dates if date not in series.stored_dates]
            return dates[dates.index(missing[0]) :] if missing else []

        return list(self._pool.map(find_dates, all_series))

    def get(self, series: RecordSeries, date: int) -> list[TileAlignment]:
        key = series.keys[date]
        with self._lock:
            record = self._writes[key][0] if key in self._writes else self._cache.get(key)
        if record is None:
            try:
                record = _decode_record(self._store.get(key) or b"")
            except (RuntimeError, ValueError, KeyError, MemoryError):
                self._store.delete([key])
                series.stored_dates = set()
                raise LostRecordError(
                    f"The cube's record {key} is missing or damaged. Run the job again."
                ) from None
            with self._lock:
                self._cache[key] = record
        return record

    def put(self, series: RecordSeries, date: int, record: list[TileAlignment]) -> None:
        def write_record() -> None:
            self._store.put(key, _encode_record(record))
            series.stored_dates.add(date)
            with self._lock:
                self._writes.pop(key, None)

        key = series.keys[date]
        with self._lock:
            self._cache[key] = record
            self._writes[key] = record, self._pool.submit(write_record)

    def flush(self) -> None:
        """Wait for the pending writes, and raise the error of one that failed."""
        with self._lock:
            writes = dict(self._writes)
        errors = {key: error for key, (_, write) in writes.items() if (error := write.exception())}
        with self._lock:
            for key in errors:
                self._writes.pop(key, None)
        for error in errors.values():
            raise error

    def get_field(self, date: int, box: Box) -> ShiftField:
        """Return the blended field on the nodes around `box`, whose tiles must be aligned."""

        def get_tile_field(tile: Tile) -> ShiftField | None:
            series = self.get_tile_series(tile)
            return self.get(series, date)[0].field if date in series.keys else None

        def is_in_memory(tile: Tile) -> bool:
            key = self.get_tile_series(tile).keys.get(date)
            return key is None or key in self._cache

        tiles, deadband = self._alignment.tiles, self._alignment.deadband
        absent = [tile for tile in tiles.find_tiles(box) if not is_in_memory(tile)]
        list(self._pool.map(get_tile_field, absent))
        return blend_fields(tiles, get_tile_field, date, box, deadband)

    def get_stored_shifts(self, date: int, box: Box) -> np.ndarray:
        """Return the cube's (2, row, column): every `SPACING`th pixel from the corner of `box`."""
        shift = self.get_field(date, box).shift
        for axis, count in enumerate(Box.of(box.shape).cells(SPACING).shape):
            lower, upper = (shift.take(np.arange(count) + n, axis + 1, mode="clip") for n in (0, 1))
            shift = lower + (upper - lower) * np.float32(box[axis] % SPACING / SPACING)
        return shift

    def close(self) -> None:
        self._pool.shutdown()
        self.get_tile_series.cache_clear()

    def _make_tile_series(self, tile: Tile) -> RecordSeries:
        box = self._alignment.tiles.get_box(tile)
        return self.make_series("records/ties/{}-{}".format(*tile), [box], box)


def _encode_record(record: Sequence[TileAlignment]) -> bytes:
    headers = [
        {
            "shape": tile.field.support.shape,
            "residual": tile.residual,
            "reference_date": tile.field.reference_date,
            "anchors": tile.state.anchors,
            "confirmed": tile.state.is_confirmed,
            "latest_locked": tile.state.latest_locked,
            "latest_unlocked": tile.state.latest_unlocked,
        }
        for tile in record
    ]
    planes = np.array([[*tile.field.shift, tile.field.support] for tile in record], "<f4")
    return CODEC.encode(json.dumps(headers).encode() + b"\n" + planes.tobytes())


def _decode_record(data: bytes) -> list[TileAlignment]:
    line, _, content = bytes(CODEC.decode(data)).partition(b"\n")
    headers = json.loads(line)
    all_planes = np.frombuffer(content, "<f4").reshape(len(headers), 3, *headers[0]["shape"]).copy()
    return [
        TileAlignment(
            ShiftField(planes[:2], planes[2], header["reference_date"]),
            header["residual"],
            ChainState(
                anchors=tuple(header["anchors"]),
                is_confirmed=header["confirmed"],
                latest_locked=header["latest_locked"],
                latest_unlocked=header["latest_unlocked"],
            ),
        )
        for header, planes in zip(headers, all_planes, strict=True)
    ]
