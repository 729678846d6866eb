"""File system operations that raise on a partial failure, where fsspec's own would hide it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

MAX_DELETE_BATCH = 1000  # keys in one S3 DeleteObjects request
ABSENT_ERRORS = (FileNotFoundError, NotADirectoryError)


def is_s3(filesystem: AbstractFileSystem) -> bool:
    return "s3" in filesystem.protocol


def list_files(filesystem: AbstractFileSystem, directory: str) -> list[str]:
    """Return the sorted paths of all files under `directory`."""
    if not isinstance(filesystem, LocalFileSystem):
        # Some servers list an empty directory as if it were an object.
        return [path for path in filesystem.find(directory) if path.rstrip("/") != directory]

    def raise_unless_absent(error: OSError) -> None:  # `find` skips unreadable directories
        if not isinstance(error, ABSENT_ERRORS):
            raise error

    tree = os.walk(directory, onerror=raise_unless_absent, followlinks=True)
    return sorted(f"{parent}/{name}" for parent, _, names in tree for name in names)


def delete_files(filesystem: AbstractFileSystem, paths: Sequence[str]) -> None:
    """Delete up to MAX_DELETE_BATCH `paths`. One that does not exist counts as deleted."""
    if is_s3(filesystem):
        return _delete_s3_objects(filesystem, paths)
    for path in paths:
        with suppress(FileNotFoundError):
            filesystem.rm_file(path)


def copy_object(filesystem: AbstractFileSystem, source: str, target: str) -> None:
    """Copy an object within a bucket, without downloading it."""
    if not is_s3(filesystem):
        return filesystem.cp_file(source, target)
    # `cp_file` would first request the object's size.
    (bucket, source_key, _), (_, key, _) = map(filesystem.split_path, (source, target))
    copy_source = {"Bucket": bucket, "Key": source_key}
    filesystem.call_s3("copy_object", Bucket=bucket, Key=key, CopySource=copy_source)


def link_or_copy_file(source: str, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # the file system has no hard links; any other fault recurs
        shutil.copyfile(source, target)


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _delete_s3_objects(filesystem: AbstractFileSystem, paths: Sequence[str]) -> None:
    """S3 reports each key's failure inside a successful response, which s3fs's `rm` discards."""
    from s3fs.errors import ERROR_CODE_TO_EXCEPTION

    response = filesystem.call_s3(
        "delete_objects",
        Bucket=filesystem.split_path(paths[0])[0],
        Delete={
            "Objects": [{"Key": filesystem.split_path(path)[1]} for path in paths],
            "Quiet": True,
        },
    )
    if errors := [error for error in response.get("Errors", ()) if error["Code"] != "NoSuchKey"]:
        code, key = errors[0]["Code"], errors[0]["Key"]
        raise ERROR_CODE_TO_EXCEPTION.get(code, OSError)(
            f"s3:DeleteObject failed for {len(errors)} of {len(paths)} keys ({code} for {key})"
        )
