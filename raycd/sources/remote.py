"""Remote files, served to GDAL from fsspec.

Unlike with GDAL's own network code, each request is retried by itself and its failure is known,
also that of a request for a mask. And GDAL sees neither a URL nor a credential.
"""

from __future__ import annotations

import atexit
import contextvars
import io
import re
import uuid
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from rasterio import _vsiopener
from rasterio.abc import FileContainer

from raycd.core.urls import redact_urls
from raycd.sources.downloads import PAGE, Downloads, Page, status_of

_ALWAYS = (".msk", ".aux.xml")  # GDAL looks for these beside any file
_ON_DEMAND = re.compile(r"\.(hdr|prj|wld|\w{2,4}w)$", re.IGNORECASE)  # headers and world files
_MOST_AHEAD = 1 << 14  # pages that one read may hold


class Remote:
    """One file and its sidecars, for one GDAL dataset.

    No exception can pass through GDAL, so the first is kept, and `run` raises it.
    """

    def __init__(self, url: str, version: str, downloads: Downloads) -> None:
        self._url, self._version, self._downloads = url, version, downloads
        self._folder, _, self._name = redact_urls(url).rpartition("/")
        self._failure: Exception | None = None
        self._held: dict[int, Page] = {}
        token = uuid.uuid4().hex
        _REMOTES[token] = self
        self.path = f"{_PREFIX}/{token}/{self._name}"  # what GDAL opens
        # A signature is good for one file only.
        self._sidecars = [] if "?" in url else [self._name + suffix for suffix in _ALWAYS]
        downloads.pages(url, version, [0])
        for name in self._sidecars:
            downloads.size(self._locate(name), version)

    def run[T](self, action: Callable[[], T]) -> T:
        """Call GDAL. A request that failed meanwhile is an error, whatever GDAL made of it."""
        try:
            return _CONTEXT.copy().run(action)
        finally:
            self._held = {}
            if failure := self._failure:
                self._failure = None
                self._downloads.forget(self._url)
                raise failure

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Start fetching the (offset, length) ranges that GDAL is about to read one by one."""
        end = self._downloads.size(self._url, self._version).result()
        numbers = {n for start, length in ranges for n in _pages(start, min(start + length, end))}
        self._held = self._downloads.pages(self._url, self._version, sorted(numbers)[:_MOST_AHEAD])

    def size(self, name: str) -> int | None:
        """The size of a file in the same folder, or None if there is none that counts."""
        beside = name in self._sidecars or (self._sidecars and _ON_DEMAND.search(name))
        if self._failure or not (name == self._name or beside or self._name.endswith(".vrt")):
            return None
        try:
            return self._downloads.size(self._locate(name), self._version).result()
        except Exception as error:
            if name == self._name or not self._means_absent(error):
                self._failure = error
            return None

    def read(self, name: str, start: int, stop: int, ahead: int) -> bytes:
        """Bytes `start` to `stop`. If that takes a request, it reaches as far as `ahead`."""
        numbers = _pages(start, stop)
        pages = self._held if name == self._name else {}
        if self._failure or not numbers:
            return b""
        try:
            if not all(number in pages for number in numbers):
                pages = self._downloads.pages(
                    self._locate(name), self._version, _pages(start, ahead)
                )
            parts = []
            for number in numbers:
                request, offset = pages[number]
                low, high = max(start - number * PAGE, 0), min(stop - number * PAGE, PAGE)
                parts.append(memoryview(request.result())[offset + low : offset + high])
            return b"".join(parts)
        except Exception as error:
            self._failure = error
            return b""

    def get_url(self, path: str) -> str:
        """Return the URL behind one of GDAL's paths, or `path` if this does not serve it."""
        _, prefix, name = path.partition(self.path.removesuffix(self._name))
        return self._locate(name.partition('"')[0]) if prefix else path  # a subdataset is quoted

    def _locate(self, name: str) -> str:
        return self._url if name == self._name else f"{self._url.rpartition('/')[0]}/{name}"

    def _means_absent(self, error: Exception) -> bool:
        if status_of(error) != 403:
            return status_of(error) == 404
        # A bucket that may not be listed answers 403 for all that it lacks, and never 404.
        others = (self._downloads.size(self._locate(n), self._version) for n in self._sidecars)
        return not any(status_of(other.exception() or error) == 404 for other in others)


def _pages(start: int, stop: int) -> range:
    return range(start // PAGE, -(-stop // PAGE)) if stop > start else range(0)


class _Stream(io.RawIOBase):
    def __init__(self, remote: Remote, name: str, size: int) -> None:
        self._remote, self._name, self._size = remote, name, size
        self._position = self._run_start = self._run_end = self._ahead = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._size if size < 0 else min(start + size, self._size)
        # Formats without tiles are read in small steps: the longer the run, the further ahead.
        if start != self._run_end:
            self._run_start = self._ahead = start
        if stop > self._ahead:
            self._ahead = min(stop + min(start - self._run_start, 1 << 23), self._size)
        content = self._remote.read(self._name, start, stop, self._ahead)
        self._position = self._run_end = start + len(content)
        return content


def open_stream(path: str) -> Any:
    """A binary file object for one of GDAL's paths under a `Remote`."""
    token, _, name = path.removeprefix(f"{_PREFIX}/").partition("/")
    remote = _REMOTES.get(token)
    if remote is None or (size := remote.size(name)) is None:
        raise FileNotFoundError(name)
    return _Stream(remote, name, size)


class _Container(FileContainer):
    """What rasterio asks of a file system."""

    def open(self, path: str, mode: str = "r", **options: Any) -> _Stream:
        return open_stream(path)

    def size(self, path: str) -> int:
        return open_stream(path).seek(0, io.SEEK_END)

    def isfile(self, path: str) -> bool:
        return self.size(path) >= 0  # or FileNotFoundError, which rasterio expects

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        raise FileNotFoundError(path)  # so GDAL asks for each sidecar by name

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)


# `rasterio.open(opener=...)` edits GDAL's table of file systems for each file, which is not safe
# among threads. So there is one registration, and the context that rasterio keeps it in.
_REMOTES: weakref.WeakValueDictionary[str, Remote] = weakref.WeakValueDictionary()
_PREFIX = ""
_CONTEXT = contextvars.Context()
_CONTEXT.run(_vsiopener._OPEN_FILE_EXIT_STACKS.set, {})
_REGISTRATION = _vsiopener._opener_registration("", _Container())
_PREFIX = _CONTEXT.run(_REGISTRATION.__enter__).rstrip("/")
atexit.register(_CONTEXT.run, _REGISTRATION.__exit__, None, None, None)
