"""Spreads the pieces of an export over the same runners as a job's blocks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
from dask.system import CPU_COUNT

from raycd.core.device import Device
from raycd.engine.tasks import IndivisibleTask
from raycd.execution.launcher import RayLauncher
from raycd.execution.local import LocalPool
from raycd.execution.paths import LocalPaths
from raycd.execution.pool_spec import WorkerPoolSpec, has_cluster
from raycd.execution.protocol import WorkerPool
from raycd.execution.scheduler import Scheduler
from raycd.job import Job
from raycd.progress import Progress

MOST_THREADS = 8  # of one process, beyond which they only wait for the interpreter
SLOTS = 2  # so that a worker has something to do while the driver writes


@dataclass(frozen=True)
class MapTask(IndivisibleTask):
    """A piece of an export: a call whose result goes back to the driver."""

    number: int
    function: Callable[[Any, Any], Any]
    argument: Any


@dataclass(frozen=True)
class MapRunner[S]:
    """Workers that each hold one shared value. Finish one `map` before starting another."""

    _scheduler: Scheduler
    _progress: Progress

    def map[A, R](self, function: Callable[[S, A], R], arguments: Iterable[A]) -> Iterator[R]:
        """Yield `function(shared, argument)` in order. Only a few arguments are drawn ahead."""
        early: dict[int, Any] = {}
        due = 0
        tasks = map(MapTask, itertools.count(), itertools.repeat(function), arguments)
        for task, (value,) in self._scheduler.run(tasks):
            early[task.number] = value
            while due in early:
                yield early.pop(due)
                due += 1
                self._progress.say(f"exporting: {due} pieces done")


@contextmanager
def errands[S](shared: S, job: Job, name: str, local: str | None) -> Iterator[MapRunner[S]]:
    """The job says which engine to use. `local` is a path that every worker must see."""
    cluster = job.engine != "local" and has_cluster()
    on_ray = cluster or job.engine == "ray"
    workers = job.workers or (CPU_COUNT if on_ray else min(CPU_COUNT, MOST_THREADS))
    memory = psutil.virtual_memory().total // workers
    with ExitStack() as stack:
        pool: WorkerPool = LocalPool(partial(_Worker, shared), workers)
        if on_ray:
            from raycd.execution.ray.pool import RayPool

            max_workers = 2**16 * (cluster and not job.workers)
            spec = WorkerPoolSpec(
                "ray", workers, 0, Device(), memory, SLOTS, max_workers=max_workers
            )
            paths = LocalPaths({local: f"The cube {local}"} if local else {})
            launcher = stack.enter_context(closing(RayLauncher()))
            pool = RayPool(launcher, partial(_Worker, shared), spec, paths, name, 0)
        scheduler = stack.enter_context(closing(Scheduler(pool, SLOTS)))
        yield MapRunner(scheduler, stack.enter_context(Progress(None)))


class _Worker:
    def __init__(self, shared: Any, pool_spec: WorkerPoolSpec | None = None) -> None:
        self._shared, self._done = shared, 0

    def run(self, task: MapTask) -> Iterator[tuple[Any]]:
        result = task.function(self._shared, task.argument)
        self._done += 1
        yield (result,)

    def get_progress_count(self) -> int:
        return self._done

    def interrupt(self) -> None:
        """An errand is short enough to wait for."""

    def close(self) -> None:
        pass
