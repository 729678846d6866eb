"""What the scheduler needs to know of tasks, workers and runners."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self

from raycd.core.errors import RaycdError


class WorkerLostError(RaycdError):
    """A worker's process ended or stalled. Its handle starts a new one."""


class Schedulable(Protocol):
    """An idempotent task, which yields results as it goes."""

    def subtract(self, result: Any) -> Self | None:
        """Return what is left to do after `result`, or None if nothing is."""

    def make_failure(self, error: WorkerLostError) -> Any:
        """Return the result of a task that crashes every worker, or raise `error`."""


class Worker(Protocol):
    def run(self, task: Any) -> Iterator[Any]: ...

    def get_progress_count(self) -> int:
        """Return a number that rises while any task makes progress."""

    def interrupt(self) -> None: ...

    def close(self) -> None: ...


class WorkerHandle(Protocol):
    """The driver's end of one worker."""

    def start(self) -> None:
        """Return once a worker is ready. Call it again after the worker is lost."""

    def run(self, task: Any) -> Iterator[Any]: ...

    def interrupt(self) -> None:
        """Make `start` and `run` return soon, and release the worker's resources."""

    def close(self) -> None: ...


class WorkerPool(Protocol):
    def create_handle(self) -> WorkerHandle: ...

    def get_target_size(self, ready_count: int) -> int:
        """Return how many handles to have by now. Raise if no first worker can ever start."""

    def publish_metrics(
        self, block_count: int, has_failed: bool, seconds: Mapping[str, float]
    ) -> None:
        """Publish the blocks that a result stands for, and its seconds by stage."""
