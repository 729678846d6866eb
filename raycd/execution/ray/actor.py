"""One actor, and the driver's end of it."""

from __future__ import annotations

import gc
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import ray
from ray.exceptions import (
    GetTimeoutError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayTaskError,
)

from raycd.core.device import Device
from raycd.core.errors import JobError, RaycdError
from raycd.execution.paths import LocalPaths
from raycd.execution.pool_spec import WorkerPoolSpec
from raycd.execution.protocol import WorkerLostError
from raycd.execution.scheduler import MAX_CRASHES

POLLS_PER_TIMEOUT = 4
LOAD_TIMEOUT_FACTOR = 5  # times the stall timeout, for an actor to load its model
MAX_TIMEOUT_FACTOR = 16  # times the job's `stall`

log = logging.getLogger("raycd")


class _PollResult(NamedTuple):
    results: list[Any]
    has_ended: bool
    progress_count: int


class _Actor:
    def start(
        self,
        path: list[str],
        factory: list[ray.ObjectRef],
        pool_spec: WorkerPoolSpec,
        paths: LocalPaths,
    ) -> Device:
        # A model's class may lie in any directory that the driver imports from.
        sys.path += [directory for directory in path if directory not in sys.path]
        sys.stdout = sys.stderr  # Ray passes both on to the driver, whose stdout is for results
        node = ray.util.get_node_ip_address()
        paths.check_visible(node)
        if pool_spec.device.kind == "cuda" and not _has_cuda():
            if pool_spec.requires_gpu:
                raise JobError(
                    f"Ray gave a worker on {node} a GPU, but torch cannot use it. Install the "
                    "driver and a CUDA build of torch there, or use --device cpu."
                )
            pool_spec = replace(pool_spec, device=Device(threads=pool_spec.device.threads))
        gc.set_threshold(200_000)  # or unpickling an archive's scenes takes four times as long
        self._worker = ray.get(factory[0])(pool_spec)
        self._threads = ThreadPoolExecutor(pool_spec.slots, "raycd-task")
        self._tasks: dict[int, tuple[Future[None], SimpleQueue[Any]]] = {}
        return pool_spec.device

    def poll(self, key: int, task: Any, seconds: float) -> _PollResult:
        """Begin `task`, if one is given, and wait up to `seconds` for its results.

        Unlike a streaming generator, this also tells whether a silent task makes progress.
        """
        if task:
            queue: SimpleQueue[Any] = SimpleQueue()
            self._tasks[key] = self._threads.submit(self._run, task, queue), queue
        work, queue = self._tasks[key]
        items = []
        with suppress(Empty):
            items.append(queue.get(timeout=seconds))
            while items[-1]:
                items.append(queue.get_nowait())
        results = [item for item in items if item]
        if has_ended := len(results) < len(items):
            del self._tasks[key]
            work.result()
        return _PollResult(results, has_ended, self._worker.get_progress_count())

    def _run(self, task: Any, queue: SimpleQueue[Any]) -> None:
        try:
            for result in self._worker.run(task):
                queue.put(result)
        finally:
            queue.put(None)


@dataclass
class StallTimeout:
    """How long an actor may make no progress. It grows, in case the work is only that slow."""

    initial_seconds: float
    stall_count: int = 0

    @property
    def seconds(self) -> float:
        return self.initial_seconds * min(2**self.stall_count, MAX_TIMEOUT_FACTOR)


class RayHandle:
    """Keeps one actor, with its own GPU or cores, and replaces it when it dies or stalls."""

    def __init__(
        self,
        factory: ray.ObjectRef,
        pool_spec: WorkerPoolSpec,
        paths: LocalPaths,
        stall_timeout: StallTimeout,
        cpu_count: int,
    ) -> None:
        self._factory = factory
        self._pool_spec = pool_spec
        self._paths = paths
        self._stall_timeout = stall_timeout
        self._class = ray.remote(_Actor).options(
            num_cpus=cpu_count,
            num_gpus=pool_spec.gpus,
            max_concurrency=pool_spec.slots,
            enable_task_events=False,  # they would be kept for millions of tasks
        )
        self._actor: Any = None
        self._keys = itertools.count()
        self._lock = threading.Lock()
        self._interrupted = False

    def start(self) -> None:
        path = [os.path.abspath(directory) for directory in sys.path]  # noqa: PTH100
        for attempts_left in reversed(range(MAX_CRASHES)):
            with self._lock:
                if self._interrupted:
                    raise CancelledError
                self._kill()
                self._actor = self._class.remote()
            try:
                with _translate_errors():
                    ray.get(self._actor.__ray_ready__.remote())  # once a node has room
                    loaded = self._actor.start.remote(
                        path, [self._factory], self._pool_spec, self._paths
                    )
                    timeout = LOAD_TIMEOUT_FACTOR * self._stall_timeout.seconds
                    if not ray.wait([loaded], timeout=timeout)[0]:
                        raise self._kill_stalled(self._actor, timeout)
                    if ray.get(loaded) != self._pool_spec.device:
                        log.warning("torch cannot use a worker's GPU, so it computes on the CPU.")
                    return
            except WorkerLostError:
                if not attempts_left:
                    raise

    def run(self, task: Any) -> Iterator[Any]:
        """Yield the task's results, and give up on an actor that makes no progress."""
        actor, key, timeout = self._actor, next(self._keys), self._stall_timeout.seconds
        progress_count, progress_time = -1, time.monotonic()
        with _translate_errors():
            pending = actor.poll.remote(key, task, timeout / POLLS_PER_TIMEOUT)
            while time.monotonic() - progress_time < timeout:
                try:
                    polled = ray.get(pending, timeout=timeout / POLLS_PER_TIMEOUT * 2)
                except GetTimeoutError:
                    continue
                yield from polled.results
                if polled.has_ended:
                    return
                if polled.results or polled.progress_count != progress_count:
                    progress_count, progress_time = polled.progress_count, time.monotonic()
                pending = actor.poll.remote(key, None, timeout / POLLS_PER_TIMEOUT)
        raise self._kill_stalled(actor, timeout)

    def interrupt(self) -> None:
        with self._lock:
            self._interrupted = True
            self._kill()

    def close(self) -> None:
        self._actor = None

    def _kill_stalled(self, actor: Any, seconds: float) -> WorkerLostError:
        ray.kill(actor)  # before its task goes to another
        self._stall_timeout.stall_count += 1
        log.warning("A worker made no progress for %.0f s, and was stopped.", seconds)
        return WorkerLostError(
            "Workers kept stalling, in the model or on storage. If loading, one window or one "
            f"read really takes over {seconds:.0f} s, raise --stall."
        )

    def _kill(self) -> None:
        if self._actor:
            ray.kill(self._actor)


def _has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (RayActorError, OutOfMemoryError, ObjectLostError) as error:
        raise WorkerLostError(
            "Workers kept dying, which most often means too little memory or a crash in the model. "
            "Try a smaller --block or fewer --workers."
        ) from error
    except RayTaskError as error:
        if isinstance(error.cause, RaycdError):
            raise error.cause from None
        raise
