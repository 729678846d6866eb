"""The record of the files that a cube's exports wrote, which are all that a job may replace."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from raycd.core.errors import JobError
from raycd.core.hashing import hash_json
from raycd.core.urls import redact_urls
from raycd.cube.store import Store
from raycd.products.request import Export
from raycd.sources.listing import get_file_version, in_parallel
from raycd.storage import Access

EXPORT_RECORDS = "records/exports"
_FILE_RECORDS = f"{EXPORT_RECORDS}/files"


@dataclass(frozen=True)
class ExportedFile:
    path: str
    size: int
    sha256: str
    version: str | None = None  # while it matches, the content need not be hashed


@dataclass(frozen=True)
class Ownership:
    """The exported files of a cube, or of all the cubes of an output with `{fingerprint}`."""

    files: tuple[ExportedFile, ...] = ()
    listed_paths: frozenset[str] = frozenset()  # recorded without a digest, by the first release

    @classmethod
    def from_stores(cls, stores: Iterable[Store]) -> Ownership:
        files: list[ExportedFile] = []
        listed_paths: set[str] = set()
        for store in stores:
            keys = store.keys(EXPORT_RECORDS)
            for key, content in zip(keys, in_parallel(store.get, keys), strict=True):
                if key.startswith(_FILE_RECORDS):
                    files += _parse_files(content)
                else:
                    listed_paths.update(json.loads(content or "[null, []]")[1])
        return cls(tuple(files), frozenset(listed_paths - {file.path for file in files}))

    def is_foreign(self, path: str, access: Access) -> bool:
        """Return whether `path` exists with content that none of the exports wrote."""
        filesystem, inner_path = access.filesystem(path)
        if path in self.listed_paths or (version := get_file_version(path, access)) is None:
            return False
        if (redact_urls(path), version) in self._versions:
            return False

        def has_foreign_content() -> bool:
            info = filesystem.info(inner_path)
            if info["type"] == "directory" or info["size"] not in self._sizes:
                return True
            with filesystem.open(inner_path, "rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest() not in self._digests

        try:
            return access.retry(has_foreign_content)
        except OSError as error:
            raise JobError(
                f"The export target {path} could not be read: {error}. Check your access to it."
            ) from None

    @cached_property
    def _versions(self) -> set[tuple[str, str | None]]:
        return {(file.path, file.version) for file in self.files}

    @cached_property
    def _sizes(self) -> set[int]:
        return {file.size for file in self.files}

    @cached_property
    def _digests(self) -> set[str]:
        return {file.sha256 for file in self.files}


@dataclass(frozen=True)
class OwnershipRecord:
    """One export's entries. `write_pending` precedes publishing, so that a kill orphans no file."""

    store: Store
    key: str
    previous_files: list[ExportedFile]
    new_files: dict[str, ExportedFile]  # by target

    @classmethod
    def write_pending(
        cls, store: Store, request: Export, staged_files: Mapping[str, Path]
    ) -> OwnershipRecord:
        key = f"{_FILE_RECORDS}/{hash_export_path(request)}.json"
        new_files = {target: _describe_file(target, path) for target, path in staged_files.items()}
        record = cls(store, key, _parse_files(store.get(key)), new_files)
        record._write_files([*record.previous_files, *new_files.values()])
        return record

    def write_published(self, access: Access) -> None:
        """Store the versions of the new files, and drop the entries of those they replaced."""

        def get_version(target: str) -> str | None:
            with suppress(JobError):  # the bucket may be write-only
                return get_file_version(target, access)
            return None

        versions = in_parallel(get_version, self.new_files)
        published = [
            replace(file, version=version)
            for file, version in zip(self.new_files.values(), versions, strict=True)
        ]
        paths = {file.path for file in published}
        self._write_files([*(f for f in self.previous_files if f.path not in paths), *published])

    def _write_files(self, files: Iterable[ExportedFile]) -> None:
        self.store.put(self.key, json.dumps(list(map(asdict, dict.fromkeys(files)))).encode())


def hash_export_path(request: Export) -> str:
    return hash_json(request.path.replace("{layer}", request.layer))


def _describe_file(target: str, staged_path: Path) -> ExportedFile:
    with staged_path.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return ExportedFile(redact_urls(target), staged_path.stat().st_size, digest)


def _parse_files(content: bytes | None) -> list[ExportedFile]:
    return [ExportedFile(**fields) for fields in json.loads(content or "[]")]
