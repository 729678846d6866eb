"""Opening a Zarr store of imagery, and telling when its pixels have changed."""

from __future__ import annotations

import asyncio
import hashlib
import re
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xarray as xr
from fsspec.utils import get_protocol
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from raycd.core.errors import JobError, ReadError
from raycd.storage import Access, is_passing

_WRONG = (ValueError, KeyError, TypeError)  # what xarray raises for a store that it cannot use
_STAMP_KEYS = ("size", "ETag", "etag", "mtime", "updated", "created")
_WAITERS = ThreadPoolExecutor(32, "raycd-zarr")  # not the loop's own, which the requests need


class _PatientStore(WrapperStore):
    """Retries each request: a read of many chunks would hardly ever succeed as a whole."""

    def __init__(self, store: Any, access: Access) -> None:
        super().__init__(store)
        self.access = access

    def _with_store(self, store: Any) -> _PatientStore:
        return _PatientStore(store, self.access)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return await self._retry(lambda: self._store.get(key, prototype, byte_range))

    async def _retry(self, request: Any) -> Any:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(
            _WAITERS,
            self.access.retry,
            lambda: asyncio.run_coroutine_threadsafe(request(), loop).result(),
        )


class _ListedStore(WrapperStore):
    """Fails for a chunk that was listed and is gone, which Zarr would read as its fill value."""

    def __init__(self, store: Any, address: str, listed: set[str]) -> None:
        super().__init__(store)
        self.address, self.listed = address, listed

    def _with_store(self, store: Any) -> _ListedStore:
        return _ListedStore(store, self.address, self.listed)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return self._found(key, await self._store.get(key, prototype, byte_range))

    def get_sync(self, key: str, **options: Any) -> Any:
        return self._found(key, super().get_sync(key, **options))

    def get_ranges(self, *args: Any, **options: Any) -> Any:
        return Store.get_ranges(self, *args, **options)  # the parts of a shard, through `get`

    def _found(self, key: str, content: Any) -> Any:
        if content is None and key in self.listed:
            raise ReadError(
                f"{self.address}/{key} was listed, but cannot be found. Restore it, and run again."
            )
        return content


@dataclass(frozen=True)
class ZarrGroup:
    address: str
    data: xr.Dataset  # lazy, with its stored numbers
    access: Access
    listed: set[str]  # the keys that reading `data` insists on

    @classmethod
    def open(cls, url: str, access: Access) -> Self:
        is_local, listable = get_protocol(url) == "file", not url.startswith("http")
        inner: Store
        try:
            if is_local:
                url = access.filesystem(url)[1]
                inner = LocalStore(url, read_only=True)
            else:
                remote = FsspecStore.from_url(url, access.options(url), read_only=True)
                inner = _PatientStore(remote, access)
            store = _ListedStore(inner, url.rstrip("/"), set())
            # Consolidated metadata goes stale when a date is appended without it.
            data = access.retry(
                lambda: xr.open_zarr(
                    store, chunks=None, mask_and_scale=False, consolidated=not listable
                ),
                lambda error: not is_local and is_passing(error) and not isinstance(error, _WRONG),
            )
        except Exception as error:
            raise JobError(
                f"{url} cannot be opened as a Zarr group: {str(error).rstrip('.')}. "
                "Give a store that xarray.open_zarr opens."
            ) from None
        return cls(url, data, access, store.listed)

    def chunk_stamps(self, image: xr.DataArray, time: Hashable | None) -> list[str]:
        """List an image's objects. For each index along time, a digest of their sizes and ages."""
        count = image.sizes.get(time, 1)
        if self.address.startswith("http"):  # a web server cannot be listed
            return [str(index) for index in range(count)]
        filesystem, root = self.access.filesystem(self.address)
        folder = f"{root.rstrip('/')}/{image.name}"
        axis = image.dims.index(time) if time in image.dims else None
        stamps = defaultdict(list)
        for path, info in self.access.retry(lambda: filesystem.find(folder, detail=True)).items():
            if key := re.fullmatch(r"(?:c[/.])?(\d+(?:[/.]\d+)*)", path[len(folder) + 1 :]):
                place = 0 if axis is None else int(re.split("[/.]", key[1])[axis])
                stamps[place].append((key[1], [info.get(name) for name in _STAMP_KEYS]))
                self.listed.add(f"{image.name}/{key[0]}")
        shape = image.encoding.get("shards") or image.encoding.get("chunks")
        depth = shape[axis] if shape and axis is not None else 1
        digests = {place: _digest(sorted(objects)) for place, objects in stamps.items()}
        return [f"{digests.get(index // depth)}:{index % depth}" for index in range(count)]


def local_stamp(source: object) -> str:
    """A digest of the sizes and ages of a local file or folder, if `source` names one."""
    path = Path(str(source))
    files = sorted(path.rglob("*")) if source and path.is_dir() else [path] * path.is_file()
    return _digest([(file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
