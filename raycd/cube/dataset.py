"""A cube as an xarray Dataset."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr
import zarr.abc.store
from zarr.abc.buffer import Buffer, BufferPrototype

from raycd.core.errors import IncompleteCubeError
from raycd.core.image import NO_DATA
from raycd.cube.chunks import parse_step
from raycd.cube.metadata import GROWING_ARRAYS
from raycd.cube.snapshot import CubeChangedError, Snapshot, VersionGuard, require_snapshot
from raycd.cube.store import ROOT, Store


class SnapshotStore(zarr.abc.store.Store):
    """A read-only Zarr store that returns one version of a cube, or raises CubeChangedError."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(read_only=True)
        self._snapshot = snapshot
        self._guard = VersionGuard(snapshot.store, snapshot.manifest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SnapshotStore) and other._snapshot == self._snapshot

    def __str__(self) -> str:
        return self._snapshot.store.url

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: Any = None
    ) -> Buffer | None:
        assert byte_range is None, "a cube has no shards"
        content = await asyncio.to_thread(self._read_object, key)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, Any]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._read_object, key) is not None

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        store = self._snapshot.store
        for name in await asyncio.to_thread((store.inside(prefix) if prefix else store).names):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in await asyncio.to_thread(self._snapshot.store.keys, prefix.rstrip("/")):
            yield key

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    def _read_object(self, key: str) -> bytes | None:
        if key == ROOT:
            return json.dumps(self._snapshot.root).encode()
        content = self._snapshot.store.get(key)
        self._guard.check_steps(self._get_steps(key))
        return content

    def _get_steps(self, key: str) -> Sequence[int]:
        if key.partition("/")[0] in GROWING_ARRAYS:
            return range(len(self._snapshot.manifest.digests))
        return [] if (step := parse_step(key)) is None else [step]


def open_cube(store: Store, allow_incomplete: bool) -> xr.Dataset:
    with suppress(CubeChangedError):  # a switch began between the root group and the coordinates
        return _open_snapshot(require_snapshot(store), allow_incomplete)
    return _open_snapshot(require_snapshot(store), allow_incomplete)


def _open_snapshot(snapshot: Snapshot, allow_incomplete: bool) -> xr.Dataset:
    url = snapshot.store.url
    if not snapshot.manifest.complete:
        if not allow_incomplete:
            raise IncompleteCubeError(
                f"{url} is not complete. Run its job again to finish it, or pass "
                "allow_incomplete=True to see what there is."
            )
        if "consolidated_metadata" not in snapshot.root:
            raise IncompleteCubeError(f"{url} is not complete, and has no arrays. Run its job.")
    cube = xr.open_zarr(SnapshotStore(snapshot), zarr_format=3)
    # A chunk that no scene touches is not stored, and so would read as not computed.
    covered = cube["covered"].values
    if not covered.all():
        quality = cube["quality"].data.map_blocks(_no_data_unless, covered, dtype=np.uint8)
        cube["quality"] = cube["quality"].copy(data=quality)
    return cube.drop_vars("covered")


def _no_data_unless(
    quality: np.ndarray, covered: np.ndarray, block_id: tuple[int, ...] = (0, 0, 0)
) -> np.ndarray:
    return quality if covered[block_id] else np.full_like(quality, NO_DATA)
