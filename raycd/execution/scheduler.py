"""Dispatches tasks to workers, a bounded number at a time, and resubmits those of a lost one."""

from __future__ import annotations

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from raycd.execution.protocol import Schedulable, WorkerHandle, WorkerLostError, WorkerPool

MAX_CRASHES = 4  # of workers on one task, with no result in between, before the task fails
RESIZE_INTERVAL = 2  # seconds

log = logging.getLogger("raycd")


@dataclass(eq=False)
class _WorkerState:
    handle: WorkerHandle
    threads: ThreadPoolExecutor
    task_count: int = 0
    restart_count: int = 0
    last_alive_time: float = 0


@dataclass
class _Attempt:
    task: Schedulable
    remaining: Schedulable | None
    crash_count: int = 0
    last_crash_time: float = 0
    has_results: bool = False


type _Outcome = tuple[Any, Any] | None  # a task and one of its results


class Scheduler:
    """Each call to a handle blocks a thread of its own. Only the caller's thread decides."""

    def __init__(self, pool: WorkerPool, slots: int) -> None:
        """`slots` is how many tasks a worker runs at once."""
        self._pool, self._slots = pool, slots
        self._events: SimpleQueue[Callable[[], _Outcome]] = SimpleQueue()
        self._queue: deque[_Attempt] = deque()
        self._workers: list[_WorkerState] = []
        self._ready: set[_WorkerState] = set()
        self._released: set[_WorkerState] = set()
        self._running_count, self._next_resize_time = 0, 0.0

    @property
    def worker_count(self) -> int:
        """How many handles have had a worker."""
        return sum(worker.last_alive_time > 0 for worker in self._workers)

    def wait_for_workers(self, count: int = 1) -> None:
        while len(self._ready) < count:
            self._handle_event()

    def run[T: Schedulable](
        self, tasks: Iterable[T], is_last: bool = False
    ) -> Iterator[tuple[T, Any]]:
        """Yield each task with each of its results, as they arrive.

        With `is_last`, workers are released as they run out of work.
        """
        attempts = (_Attempt(task, task) for task in tasks)
        while True:
            capacity = len(self._workers) * (self._slots + 1) + 1 - len(self._queue)
            self._queue.extend(itertools.islice(attempts, max(capacity, 0)))
            if not self._queue and not self._running_count:
                return
            if is_last and not self._queue:
                self._release_idle_workers()
            if not self._dispatch_task() and (outcome := self._handle_event()):
                yield outcome

    def close(self) -> None:
        for worker in self._workers:
            worker.handle.interrupt()
        for worker in self._workers:
            worker.threads.shutdown(cancel_futures=True)
            worker.handle.close()

    def _handle_event(self) -> _Outcome:
        if time.monotonic() >= self._next_resize_time:
            self._next_resize_time = time.monotonic() + RESIZE_INTERVAL
            target_size = self._pool.get_target_size(len(self._ready))
            while len(self._workers) < target_size and not self._released:
                threads = ThreadPoolExecutor(self._slots + 1, "raycd-worker")
                self._workers.append(worker := _WorkerState(self._pool.create_handle(), threads))
                worker.threads.submit(self._start_worker, worker)
        event = None
        with suppress(Empty):
            event = self._events.get(timeout=RESIZE_INTERVAL)
        return event() if event else None

    def _dispatch_task(self) -> bool:
        if not self._queue or not self._ready:
            return False
        worker = min(self._ready, key=lambda worker: worker.task_count)
        # Near the end, a task that is queued at one worker could be running at another.
        slots = self._slots if len(self._queue) >= len(self._workers) else 1
        if worker.task_count >= slots:
            return False
        worker.task_count += 1
        self._running_count += 1
        worker.threads.submit(self._run_task, worker, worker.restart_count, self._queue.popleft())
        return True

    def _release_idle_workers(self) -> None:
        for worker in self._workers:
            if not worker.task_count and worker not in self._released:
                self._released.add(worker)
                self._ready.discard(worker)
                worker.handle.interrupt()

    # These two run in the workers' threads, and leave it to the caller's thread to act.

    def _start_worker(self, worker: _WorkerState) -> None:
        try:
            worker.handle.start()
        except BaseException as error:
            self._events.put(partial(self._on_error, worker, error))
        else:
            self._events.put(partial(self._on_started, worker))

    def _run_task(self, worker: _WorkerState, restart_count: int, attempt: _Attempt) -> None:
        try:
            for result in worker.handle.run(attempt.task):
                self._events.put(partial(self._on_result, worker, attempt, result))
        except WorkerLostError as error:
            self._events.put(partial(self._on_lost, worker, restart_count, attempt, error))
        except BaseException as error:
            self._events.put(partial(self._on_error, worker, error))
        else:
            self._events.put(partial(self._on_finished, worker))

    def _on_started(self, worker: _WorkerState) -> None:
        if worker not in self._released:
            worker.last_alive_time = time.monotonic()
            self._ready.add(worker)

    def _on_error(self, worker: _WorkerState, error: BaseException) -> None:
        if worker not in self._released:
            raise error

    def _on_result(self, worker: _WorkerState, attempt: _Attempt, result: Any) -> _Outcome:
        worker.last_alive_time = time.monotonic()
        attempt.remaining = attempt.remaining and attempt.remaining.subtract(result)
        attempt.has_results = True
        return attempt.task, result

    def _on_finished(self, worker: _WorkerState) -> None:
        worker.task_count -= 1
        self._running_count -= 1

    def _on_lost(
        self, worker: _WorkerState, restart_count: int, attempt: _Attempt, error: WorkerLostError
    ) -> _Outcome:
        self._on_finished(worker)
        if restart_count == worker.restart_count:
            log.warning("A worker was lost. Its work goes to another.")
            worker.restart_count += 1
            self._ready.remove(worker)
            worker.threads.submit(self._start_worker, worker)
        if (task := attempt.remaining) is None:
            return None
        # A lost node takes many workers with it, and a task may meet them one after the other.
        is_at_fault = worker.last_alive_time > attempt.last_crash_time
        crash_count = 1 if attempt.has_results else attempt.crash_count + is_at_fault
        if crash_count < MAX_CRASHES:
            self._queue.appendleft(_Attempt(task, task, crash_count, time.monotonic()))
            return None
        return task, task.make_failure(error)
