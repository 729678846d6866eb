"""Files and objects, through fsspec."""

from __future__ import annotations

import errno
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import fsspec

from raycd.core.errors import JobError
from raycd.job import Job
from raycd.settings import Storage

_LASTING_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, JobError)


def is_passing(error: Exception) -> bool:
    """Whether the same request might succeed in a moment."""
    if isinstance(error, _LASTING) or getattr(error, "errno", None) in _LASTING_ERRNOS:
        return False
    if getattr(error, "status", None) in (400, 401, 403, 404, 410):
        return False
    return "Credential" not in type(error).__name__  # botocore's, without importing it


@dataclass(frozen=True)
class Access:
    """How to reach one side's storage, and how patient to be with it."""

    storage: Storage
    retries: int = 8
    timeout: float = 30

    @classmethod
    def to_inputs(cls, job: Job) -> Access:
        return cls(job.input_storage, job.retries, job.timeout)

    @classmethod
    def to_output(cls, job: Job) -> Access:
        return cls(job.output_storage, job.retries, job.timeout)

    def filesystem(self, url: str) -> tuple[fsspec.AbstractFileSystem, str]:
        """The file system that holds `url`, and the path there."""
        try:
            return fsspec.url_to_fs(url, **self.options(url))
        except (ImportError, ValueError) as error:
            raise JobError(f"{url} cannot be opened: {error}.") from None

    def options(self, url: str) -> dict[str, object]:
        """fsspec's storage options for `url`."""
        protocol = fsspec.utils.get_protocol(url)
        if protocol in ("s3", "s3a"):
            return {
                "endpoint_url": self.storage.endpoint,
                "anon": self.storage.anonymous,
                "requester_pays": self.storage.requester_pays,
                "use_listings_cache": False,
                "max_concurrency": 1,  # or each read would first ask for the object's size
                "config_kwargs": {
                    "connect_timeout": self.timeout,
                    "read_timeout": self.timeout,
                    "max_pool_connections": 64,
                    "retries": {"total_max_attempts": 1},  # `retry` does it, for every store
                },
            }
        if protocol in ("http", "https"):
            from aiohttp import ClientTimeout

            timeout = ClientTimeout(sock_connect=self.timeout, sock_read=self.timeout)
            return {"client_kwargs": {"timeout": timeout, "trust_env": True}}
        return {}

    def retry[T](
        self, action: Callable[[], T], passing: Callable[[Exception], bool] = is_passing
    ) -> T:
        """Call `action`, and again with growing pauses while it fails with passing errors."""
        for attempt in range(self.retries):
            try:
                return action()
            except Exception as error:
                if not passing(error):
                    raise
            time.sleep(min(0.05 * 2**attempt, 10) * random.uniform(0.5, 1))
        return action()
