"""The objects under a cube's address. Each appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import functools
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from raycd.core.errors import LeaseError, RaycdError, StoreError
from raycd.cube import filesystems
from raycd.storage import Access, is_passing

ROOT = "zarr.json"
ROOT_BACKUP = "records/root.json"
UPDATE = "records/update.json"
PARTIAL = "records/partial"  # where local files are written before they are moved into place
LEASE = "records/lease"
TRUSTED = 1.0  # seconds for which one look at the lease covers further writes to a bucket
REQUESTS = 16  # at once


@dataclass
class Claim:
    """The object that proves a run's lease, for as long as it is there."""

    key: str
    content: bytes
    seen: float = field(default=0, compare=False)  # by the wall clock, which runs on in a suspend


@dataclass(frozen=True)
class Store:
    url: str
    access: Access
    _fs: AbstractFileSystem
    root: str
    claim: Claim | None = None  # with one, nothing is written or deleted once it is gone

    @classmethod
    def at(cls, url: str, access: Access) -> Store:
        fs, root = access.filesystem(url)
        return cls(url, access, fs, root.rstrip("/"))

    def inside(self, folder: str) -> Store:
        return replace(self, url=f"{self.url.rstrip('/')}/{folder}", root=self._path(folder))

    def under(self, claim: Claim | None) -> Store:
        return replace(self, claim=claim)

    def check_lease(self, trusted: float = 0) -> None:
        """Raise if the lease has ended. A look that is under `trusted` seconds old will do."""
        now = time.time()
        if self.claim is None or 0 <= now - self.claim.seen < trusted:
            return
        if self.get(self.claim.key) != self.claim.content:
            self.claim.seen = 0
            raise LeaseError(
                f"This run has lost its lease on {self.url}, and has stopped writing to it. "
                "Let the run that took over finish, or run the same command again."
            )
        self.claim.seen = now

    @property
    def is_local(self) -> bool:
        return isinstance(self._fs, LocalFileSystem)

    def get(self, key: str) -> bytes | None:
        path = self._path(key)

        def read() -> bytes | None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return Path(path).read_bytes() if self.is_local else self._fs.cat_file(path)
            return None

        return self._try("read", read)

    def put(self, key: str, data: bytes) -> None:
        self.put_at(self._path(key), data)

    def put_at(self, path: str, data: bytes) -> None:
        write = self._put_file if self.is_local else self._put_object
        self._try("write to", lambda: write(path, data))

    def put_many(self, objects: Mapping[str, bytes]) -> None:
        with ThreadPoolExecutor(REQUESTS) as threads:
            list(threads.map(self.put, objects, objects.values()))

    def copy(self, source_key: str, target_key: str) -> None:
        source, target = self._path(source_key), self._path(target_key)

        def copy_object() -> None:
            if self.is_local:
                self._replace_file(target, lambda file: filesystems.link_or_copy_file(source, file))
            else:
                self.check_lease(TRUSTED)
                filesystems.copy_object(self._fs, source, target)

        self._try("write to", copy_object)

    def move_in(self, key: str, file: Path) -> None:
        """Store a local file of any size. In a folder, it must lie on the same disk."""

        def move() -> None:
            if self.is_local:
                Path(self._path(key)).parent.mkdir(parents=True, exist_ok=True)
                file.replace(self._path(key))
            else:
                self._fs.put_file(str(file), self._path(key))

        self._try("write to", move)

    def create(self, key: str, data: bytes) -> None:
        """Write an object unless it exists. Of several writers, reading it back tells who won."""
        write = self._create_file if self.is_local else self._create_object
        self._try("write to", lambda: write(key, data))

    def exists(self, key: str) -> bool:
        return self._get_info(key) is not None  # fsspec's `exists` is False after any error

    def get_etag(self, key: str) -> str | None:
        """Return a value that changes whenever the object does, or None if there is none."""
        if not (self.is_local or filesystems.is_s3(self._fs)) or not (info := self._get_info(key)):
            return None
        return f"{info['ino']} {info['mtime']} {info['size']}" if self.is_local else info["ETag"]

    def names(self) -> list[str]:
        """The objects and folders right under the root."""
        return [name for entry in self._entries() if (name := self._name(entry))]

    def keys(self, directory: str) -> list[str]:
        """All keys under `directory`, with one request for each thousand."""
        prefix = self._path(directory)
        paths = self._try("list", lambda: filesystems.list_files(self._fs, prefix))
        return [directory + path.removeprefix(prefix) for path in paths]

    def is_vacant(self, folders: Collection[str]) -> bool:
        """Whether nothing is here but empty `folders`, or what comes before a first write."""
        for entry in self._entries():
            name = self._name(entry)
            if not name and not entry["size"] and not self.is_local:
                continue  # the marker of a folder that was made in a console
            if entry["type"] != "directory" or name not in folders:
                return False
            if not all(key.startswith((PARTIAL, LEASE)) for key in self.keys(name)):
                return False
        return True

    def delete(self, keys: Sequence[str]) -> None:
        """Delete those of `keys` that exist. Raise StoreError if any one remains."""

        def delete_files(paths: Sequence[str]) -> None:
            self.check_lease()
            filesystems.delete_files(self._fs, paths)

        for paths in batched(map(self._path, keys), filesystems.MAX_DELETE_BATCH):
            self._try("delete from", functools.partial(delete_files, paths))

    def remove_empty_directories(self, directory: str) -> None:
        if self.is_local:
            for path, _, _ in Path(self._path(directory)).walk(top_down=False):
                with contextlib.suppress(OSError):  # it is not empty
                    path.rmdir()

    def _path(self, key: str) -> str:
        return f"{self.root}/{key}"

    def _get_info(self, key: str) -> dict[str, Any] | None:
        def get_info() -> dict[str, Any] | None:
            with contextlib.suppress(*filesystems.ABSENT_ERRORS):
                return self._fs.info(self._path(key))
            return None

        return self._try("read", get_info)

    def _entries(self) -> list[dict[str, Any]]:
        def entries() -> list[dict[str, Any]]:
            with contextlib.suppress(FileNotFoundError):
                return self._fs.ls(self.root, detail=True)
            return []

        return self._try("list", entries)

    def _name(self, entry: dict[str, Any]) -> str:
        return entry["name"].removeprefix(self.root).strip("/")

    def _create_file(self, key: str, data: bytes) -> None:
        path = Path(self._path(key))
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as file:  # exclusive on NFS too, from version 3
                file.write(data)
        except FileExistsError:
            pass
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def _create_object(self, key: str, data: bytes) -> None:
        try:
            self._fs.pipe_file(self._path(key), data, mode="create")
        except OSError as error:  # servers and s3fs name a failed condition in several ways
            if not is_passing(error):
                raise
            if self.get(key) is None:
                if error.errno != errno.ENOSYS:
                    raise
                # No conditional writes. The last writer wins, and `check_lease` stops the others.
                self._fs.pipe_file(self._path(key), data)

    def _put_object(self, path: str, data: bytes) -> None:
        self.check_lease(TRUSTED)
        self._fs.pipe_file(path, data)

    def _put_file(self, path: str, data: bytes) -> None:
        def write_file(file: Path) -> None:
            file.write_bytes(data)
            # Otherwise one power failure could truncate both the root group and its backup.
            if path.removeprefix(f"{self.root}/") in (ROOT, ROOT_BACKUP, UPDATE):
                filesystems.sync_file(file)

        self._replace_file(path, write_file)

    def _replace_file(self, path: str, write_file: Callable[[Path], None]) -> None:
        partial, target = Path(self.root, PARTIAL, uuid.uuid4().hex), Path(path)
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_file(partial)
            self.check_lease()
            target.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(target)
        finally:  # `replace` also keeps a hard link to the target's own inode
            partial.unlink(missing_ok=True)

    def _try[T](self, verb: str, action: Callable[[], T]) -> T:
        try:
            return self.access.retry(
                action, lambda error: is_passing(error) and not isinstance(error, RaycdError)
            )
        except RaycdError:
            raise
        except Exception as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise StoreError(
                f"Could not {verb} {self.url}: {cause.rstrip('.')}. Check its address, the "
                "credentials, their permissions and the free space, then run the same command "
                "again."
            ) from error
