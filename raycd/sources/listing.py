"""The files that an input names, on disk or in any store that fsspec reaches."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from raycd.core.errors import JobError
from raycd.core.hashing import hash_json
from raycd.core.urls import redact_urls
from raycd.storage import Access

type Info = dict[str, Any]  # what fsspec knows of one file or folder

_STORE_MARKS = {"zarr.json", ".zgroup", ".zarray"}
_CUBE_LAYERS = {"quality", "gap", "covered"}
_CHANGE_MARKS = ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "updated", "created")


@dataclass(frozen=True)
class File:
    url: str  # as needed to read it: an absolute path, or a URL that may be signed
    version: str
    is_named: bool = False  # by the job itself, and not found in a folder or by a glob
    is_store: bool = False  # a Zarr store

    @property
    def address(self) -> str:
        return redact_urls(self.url)

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]


def in_parallel[T, R](action: Callable[[T], R], things: Iterable[T]) -> list[R]:
    """Map in threads, for work that mostly waits. The first failure cancels the rest."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(action, things))


def list_files(path: str, access: Access) -> list[File]:
    """The file at `path`, or all that lie below a folder or match a glob."""
    fs, inner = access.filesystem(path)
    try:
        if path.startswith(("http://", "https://")):
            files = [_web_file(fs, path.rstrip("/"), access)]
        elif glob.has_magic(inner) and not (isinstance(fs, LocalFileSystem) and fs.exists(inner)):
            root = _bracketed_folder(fs, inner)
            pattern = glob.escape(root) + inner.removeprefix(root)
            files = _walk(fs, pattern.rstrip("/").split("/"), access, root or None)
        elif (info := access.retry(lambda: fs.info(inner)))["type"] == "directory":
            files = _walk(fs, glob.escape(inner.rstrip("/")).split("/"), access, inner)
        else:
            files = [File(_url(fs, inner), _version(info), is_named=True)]
    except FileNotFoundError:
        raise JobError(f"{path} does not exist. Check the name.") from None
    except Exception as error:  # each store's client has errors of its own
        raise JobError(
            f"{path} could not be listed: {error}. Check the address and your access to it."
        ) from None
    if not files:
        raise JobError(f"There are no files at {path}. Check the name.")
    return sorted(files, key=lambda file: file.url)


def common_folder(paths: Iterable[str]) -> str:
    """The deepest folder that holds all of these paths or URLs."""
    start = os.path.commonprefix(list(paths))  # noqa: RUF071 (commonpath spoils URLs)
    return start.rpartition("/")[0]


def read_text(url: str, access: Access) -> str | None:
    """A small document, or None if there is none that we may read."""
    fs, inner = access.filesystem(url)
    try:
        return access.retry(lambda: fs.cat_file(inner)).decode("utf-8-sig", errors="replace")
    except Exception as error:
        # A bucket that may not be listed answers 403 for what it lacks.
        is_closed = isinstance(error, PermissionError) or getattr(error, "status", None) == 403
        if is_closed or isinstance(error, FileNotFoundError):
            return None
        raise JobError(
            f"{url} could not be read: {error}. Check the address and your access to it."
        ) from None


def get_file_version(url: str, access: Access) -> str | None:
    """Return the version of a file, or of all files in a directory. None if it does not exist."""
    fs, path = access.filesystem(url)
    try:
        info = access.retry(lambda: _get_info(fs, path))
        if info["type"] != "directory":
            return _version(info)
        entries = access.retry(lambda: fs.find(path, detail=True))
        return hash_json([_version(entries[name]) for name in sorted(entries)])
    except Exception as error:  # each store's client has errors of its own
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        if is_missing or getattr(error, "status", None) == 404:
            return None
        raise JobError(
            f"{url} could not be read: {error}. Check the address and your access to it."
        ) from None


def _get_info(fs: AbstractFileSystem, path: str) -> Info:
    try:
        return fs.info(path)
    except FileNotFoundError as error:  # over HTTP, fsspec reports every failure as this
        is_http = path.startswith(("http://", "https://"))
        raise (is_http and error.__cause__) or error from None


def _bracketed_folder(fs: AbstractFileSystem, pattern: str) -> str:
    """The start of a local pattern that only looks like one, such as `copy [2]`, or nothing."""
    folders = map(str, Path(pattern).parents if isinstance(fs, LocalFileSystem) else ())
    return next((folder for folder in folders if glob.has_magic(folder) and fs.isdir(folder)), "")


def _web_file(fs: AbstractFileSystem, url: str, access: Access) -> File:
    if redact_urls(url).lower().endswith(".zarr"):  # a web server lists no folders
        return File(url, "", is_named=True, is_store=True)
    return File(url, _version(access.retry(lambda: _get_info(fs, url))), is_named=True)


def _walk(
    fs: AbstractFileSystem, pattern: list[str], access: Access, root: str | None = None
) -> list[File]:
    """Descend one level at a time: fsspec's own walks skip a folder that fails to list."""
    fixed = next((n for n, part in enumerate(pattern) if glob.has_magic(part)), len(pattern))
    stages = ["/".join(pattern[:n]) for n in range(fixed, len(pattern) + 1)]
    on_the_way = re.compile("|".join(map(glob_translate, stages)))
    wanted = re.compile(f"{glob_translate(stages[-1])}|{glob_translate(stages[-1] + '/**')}")

    files: list[File] = []
    folders = [root or stages[0] or "/"]
    while folders:
        listings = zip(folders, in_parallel(lambda f: _list(fs, f, access), folders), strict=True)
        folders = []
        for folder, entries in listings:
            if _STORE_MARKS & entries.keys():
                # An earlier result may lie among the inputs.
                if wanted.match(folder) and not entries.keys() >= _CUBE_LAYERS:
                    files.append(File(_url(fs, folder), "", folder == root, is_store=True))
                continue
            for name, info in entries.items():
                path = info["name"].rstrip("/")
                if name.startswith(".") or name == "__MACOSX":
                    continue
                linked = info.get("islink") and Path(path).is_dir()
                if info["type"] == "directory" or linked:
                    if (wanted.match(path) or on_the_way.match(path)) and not (
                        linked and _leads_back(Path(path), wanted)
                    ):
                        folders.append(path)
                elif wanted.match(path):
                    files.append(File(_url(fs, path), _version(_follow_symlink(info))))
    return files


def _follow_symlink(info: Info) -> Info:
    """A listing has a symlink's own mtime. Use the target's once that has changed since."""
    if info.get("islink"):
        with suppress(OSError):
            target = Path(info["name"]).stat()
            if target.st_ctime > info["mtime"]:
                return info | {"mtime": target.st_mtime}
    return info


def _leads_back(link: Path, wanted: re.Pattern[str]) -> bool:
    """Whether a link is only another name for a wanted folder beside it, or one that holds it."""
    target = link.resolve()
    beside = target.parent == link.parent.resolve() and wanted.match(
        str(link.with_name(target.name))
    )
    return bool(beside) or any(parent.resolve().is_relative_to(target) for parent in link.parents)


def _list(fs: AbstractFileSystem, folder: str, access: Access) -> dict[str, Info]:
    infos = {info["name"].rstrip("/"): info for info in access.retry(lambda: fs.ls(folder, True))}
    if isinstance(fs, LocalFileSystem):  # it leaves out links that lead nowhere
        infos = {path: {"name": path, "type": "file"} for path in fs.ls(folder)} | infos
    infos.pop(folder.rstrip("/"), None)  # some tools mark a folder in a bucket with an empty object
    return {path.rpartition("/")[2]: info for path, info in infos.items()}


def _url(fs: AbstractFileSystem, path: str) -> str:
    return path if isinstance(fs, LocalFileSystem) else fs.unstrip_protocol(path)


def _version(info: Info) -> str:
    mark = next((info[key] for key in _CHANGE_MARKS if info.get(key)), "")
    return f"{info.get('size')}-{mark}".replace('"', "")
