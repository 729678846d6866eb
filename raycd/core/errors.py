"""Errors that a user can act on: one sentence of fact, and one of remedy."""

import logging
from collections.abc import Iterable
from importlib.util import find_spec

from raycd.core.urls import redact_urls


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_urls(record.getMessage()), ()
    return True


logging.getLogger("raycd").addFilter(_redact_record)


def some(names: Iterable[object], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:most]) + f" and {len(listed) - most:,} more" * (len(listed) > most)


def require(extra: str, purpose: str, *modules: str) -> None:
    """Refuse a job that needs an extra which is not installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise JobError(
            f"{purpose} needs {' and '.join(missing)}, which raycd does not install by default. "
            f"In raycd's folder, run: pip install '.[{extra}]'"
        )


class RaycdError(Exception):
    """An error that is shown without a traceback, and never holds a signed URL."""

    def __str__(self) -> str:
        return redact_urls(super().__str__())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class JobError(RaycdError, ValueError):
    """The job or its input is wrong, so trying again cannot help."""


class ReadError(RaycdError, OSError):
    """The pixels of a scene could not be read, even after retries."""

    def __init__(self, message: str, scene: str = "", in_part: bool = False) -> None:
        super().__init__(message)
        self.scene = scene  # the id that `exclude` takes
        self.in_part = in_part  # the rest of the scene may be sound

    @property
    def arguments(self) -> tuple[str, str, bool]:
        return str(self), self.scene, self.in_part


class StoreError(RaycdError, OSError):
    """The cube's storage refused a request, even after retries."""


class IncompleteCubeError(RaycdError):
    """Part of the cube has not been computed."""


class LeaseError(RaycdError):
    """Another run holds the cube."""
