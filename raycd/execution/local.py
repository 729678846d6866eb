"""Runs workers as threads of this process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raycd.execution.protocol import Worker


@dataclass(frozen=True)
class LocalPool:
    make_worker: Callable[[], Worker]
    worker_count: int

    def create_handle(self) -> LocalHandle:
        return LocalHandle(self.make_worker)

    def get_target_size(self, ready_count: int) -> int:
        return self.worker_count

    def publish_metrics(
        self, block_count: int, has_failed: bool, seconds: Mapping[str, float]
    ) -> None:
        """One process has no metrics endpoint."""


class LocalHandle:
    def __init__(self, make_worker: Callable[[], Worker]) -> None:
        self._make_worker = make_worker
        self._worker: Worker | None = None

    def start(self) -> None:
        self._worker = self._make_worker()

    def run(self, task: Any) -> Iterator[Any]:
        assert self._worker
        return self._worker.run(task)

    def interrupt(self) -> None:
        if self._worker:
            self._worker.interrupt()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
