"""Starts the embedded Ray in the background, so that planning hides its start-up."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

from raycd.execution.pool_spec import has_cluster


class RayLauncher:
    """Close it to shut down the Ray that it started, if any."""

    def __init__(self) -> None:
        self.has_cluster = has_cluster()  # later, the embedded Ray would pass for one
        # Ray's processes end with the thread that started them.
        self._thread = ThreadPoolExecutor(1, "raycd-ray")
        self._stack = ExitStack()
        self._started: Future[None] | None = None

    def start(self, process_count: int, modules: Sequence[str] = ()) -> None:
        """Start Ray with idle worker processes that import `modules`, unless there is one."""
        if self.has_cluster or self._started:
            return
        from raycd.execution.ray.embedded import run_embedded

        context = run_embedded(process_count, None, modules)
        self._started = self._thread.submit(self._stack.enter_context, context)

    def wait_until_started(self) -> None:
        if self._started:
            self._started.result()

    def close(self) -> None:
        self._thread.submit(self._stack.close).result()
        self._thread.shutdown()
