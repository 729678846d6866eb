"""Byte ranges of remote files: fetched side by side, each retried, and kept for a while."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from urllib.parse import urlsplit

from fsspec import AbstractFileSystem

from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.storage import Access, is_passing

PAGE = 1 << 14  # bytes
_KEPT, _IN_ONE_REQUEST = 4096, 256  # pages
_AZURE = ".blob.core.windows.net"

type Page = tuple[Future[bytes], int]  # a request, and where the page starts in its answer


def status_of(error: BaseException) -> int | None:
    """The HTTP status that a store's error stands for."""
    if isinstance(error, PermissionError):
        return 403
    return 404 if isinstance(error, FileNotFoundError) else getattr(error, "status", None)


class Downloads:
    """Shared by all the open files of a reader."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._pool = ThreadPoolExecutor(32, "raycd-download")
        self._lock = threading.Lock()
        self._connecting = threading.Lock()
        self._sizes: OrderedDict[tuple[str, str], Future[int]] = OrderedDict()
        self._pages: OrderedDict[tuple[str, str, int], Page] = OrderedDict()
        self._signed: set[str] = set()  # hosts that need a Planetary Computer token

    def size(self, url: str, version: str) -> Future[int]:
        with self._lock:
            known = self._sizes.pop((url, version), None)
            if known is None or _may_mend(known):
                known = self._pool.submit(self._ask, url, _size)
            self._sizes[url, version] = known
            if len(self._sizes) > _KEPT:
                self._sizes.popitem(last=False)
            return known

    def pages(self, url: str, version: str, numbers: Iterable[int]) -> dict[int, Page]:
        """Ask for those pages that are not at hand, neighbours in one request. Does not wait."""
        size, pages = self.size(url, version), dict[int, Page]()
        with self._lock:
            runs: list[list[int]] = []
            for number in sorted(numbers):
                page = self._pages.pop((url, version, number), None)
                if page and not (page[0].done() and page[0].exception()):
                    pages[number] = page
                elif runs and runs[-1][-1] == number - 1 and len(runs[-1]) < _IN_ONE_REQUEST:
                    runs[-1].append(number)
                else:
                    runs.append([number])
            for run in runs:
                read = _range(run[0] * PAGE, (run[-1] + 1) * PAGE, size)
                request = self._pool.submit(self._ask, url, read)
                pages |= {number: (request, (number - run[0]) * PAGE) for number in run}
            self._pages |= {(url, version, number): page for number, page in pages.items()}
            while len(self._pages) > _KEPT:
                self._pages.popitem(last=False)
        return pages

    def forget(self, url: str) -> None:
        """Drop what is known of a file that failed, so that it is seen when it has been mended."""
        with self._lock:
            self._sizes = OrderedDict(i for i in self._sizes.items() if not i[0][0].startswith(url))
            self._pages = OrderedDict(i for i in self._pages.items() if not i[0][0].startswith(url))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _ask[T](self, url: str, request: Callable[[AbstractFileSystem, str], T]) -> T:
        host = urlsplit(url).hostname or ""

        def attempt() -> T:
            target = _sign(url) if host in self._signed else url
            with self._connecting:  # or each thread would make a client of its own
                filesystem, path = self._access.filesystem(target)
            return request(filesystem, path)

        was_signed = host in self._signed
        try:
            return self._access.retry(attempt, _is_passing)
        except Exception as error:
            if was_signed or not host.endswith(_AZURE) or _is_passing(error):
                raise
        # Only now, so that Azure files which are not the Planetary Computer's never involve it.
        self._signed.add(host)
        return self._access.retry(attempt, _is_passing)


def _is_passing(error: Exception) -> bool:
    return is_passing(error) and status_of(error) not in (409, 416)  # Azure's refusal; a bad range


def _may_mend(size: Future[int]) -> bool:
    error = size.exception() if size.done() else None
    return error is not None and status_of(error) not in (403, 404)


def _sign(url: str) -> str:
    """With a token, which the library keeps until it is about to expire."""
    try:
        import planetary_computer
    except ImportError:
        raise JobError(
            f"{url} is refused without a signature. If it is the Planetary Computer's, "
            'install the extra that signs it: pip install ".[planetary-computer]"'
        ) from None
    return planetary_computer.sign_url(redact_urls(url))


def _size(filesystem: AbstractFileSystem, path: str) -> int:
    try:
        size = filesystem.info(path)["size"]
    except FileNotFoundError as error:  # fsspec reports any failure over HTTP as this
        raise error.__cause__ or error from None
    if size is None:
        raise JobError(f"The server does not tell the size of {path}. Download it first.")
    return size


def _range(start: int, stop: int, size: Future[int]) -> Callable[[AbstractFileSystem, str], bytes]:
    def read(filesystem: AbstractFileSystem, path: str) -> bytes:
        content = filesystem.cat_file(path, start=start, end=stop)
        if size.exception():  # whoever waits for the size reports it
            return b""
        if len(content) == size.result():  # a plain web server sends it all
            content = content[start:stop]
        if len(content) != min(stop, size.result()) - start:
            raise OSError("the answer was cut short")
        return content

    return read
