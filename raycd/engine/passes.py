"""The passes of a run: alignment and calibration if they are scheduled, and then the blocks."""

from __future__ import annotations

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from raycd.core.errors import JobError, StoreError
from raycd.core.stopwatch import Stopwatch
from raycd.core.urls import redact_urls
from raycd.cube.chunks import ChunkWriter
from raycd.cube.ledger import Ledger
from raycd.engine.plan import Plan
from raycd.engine.schedule import Schedule, group_tiles
from raycd.engine.tally import HopelessError, Tally
from raycd.engine.tasks import AlignTask, CalibrationTask, Task, TaskResult
from raycd.engine.visibility import local_paths
from raycd.engine.worker import PipelineWorker
from raycd.execution.launcher import RayLauncher
from raycd.execution.local import LocalPool
from raycd.execution.paths import LocalPaths
from raycd.execution.protocol import WorkerLostError, WorkerPool
from raycd.execution.scheduler import Scheduler
from raycd.pipeline.alignment.summary import ShiftSummary
from raycd.pipeline.calibration import find_suspect_dates
from raycd.pipeline.calibration_field import Cell, CellFits
from raycd.progress import Progress

SAMPLED_TILES = 256  # of each date, for the summary's medians

log = logging.getLogger("raycd")


def check_local_paths(plan: Plan, launcher: RayLauncher) -> None:
    """Stop a job on a cluster, before it changes anything, if a node lacks its local paths."""
    if plan.pool_spec.engine == "ray" and launcher.has_cluster:
        from raycd.execution.ray.cluster import check_paths

        with _open_local_paths(plan) as paths:
            check_paths(paths, plan.pool_spec)


def _open_local_paths(plan: Plan) -> AbstractContextManager[LocalPaths]:
    assert plan.ledger
    store = plan.ledger.store
    return local_paths(plan.pipeline, store.root if store.is_local else None)


@contextmanager
def _open_pool(
    plan: Plan, launcher: RayLauncher, ledger: Ledger, blocks: int
) -> Iterator[WorkerPool]:
    make_worker = partial(PipelineWorker, plan.pipeline, ChunkWriter(ledger.store, plan.work.chunk))
    if plan.pool_spec.engine == "local":
        threads = torch.get_num_threads()  # the process is the caller's, so leave it as it was
        try:
            yield LocalPool(partial(make_worker, plan.pool_spec), plan.pool_spec.workers)
        finally:
            torch.set_num_threads(threads)
        return
    from raycd.execution.ray.pool import RayPool

    with _open_local_paths(plan) as paths:
        yield RayPool(
            launcher, make_worker, plan.pool_spec, paths, redact_urls(ledger.store.url), blocks
        )


@dataclass
class Passes:
    """The passes of a run. Each needs what the ones before it found."""

    plan: Plan
    launcher: RayLauncher
    stopwatch: Stopwatch
    tally: Tally
    shifts: dict[int, list[ShiftSummary]] = field(default_factory=lambda: defaultdict(list))
    fits: dict[Cell, CellFits] = field(default_factory=dict)
    workers: int = 0

    @property
    def suspect_dates(self) -> dict[str, float]:
        return find_suspect_dates(self.plan.pipeline, self.fits.values())

    def run_all(self, ledger: Ledger) -> None:
        blocks = int(self.plan.work.blocks_left.sum())
        try:
            with (
                Progress(blocks) as progress,
                _open_pool(self.plan, self.launcher, ledger, blocks) as pool,
                closing(Scheduler(pool, self.plan.pool_spec.slots)) as scheduler,
            ):
                try:
                    self._run(scheduler, progress, partial(self._record_result, pool))
                finally:
                    self.workers = scheduler.worker_count
        except (HopelessError, StoreError, WorkerLostError) as error:
            self.tally.give_up(error)
        except JobError as error:  # found only in the pixels; `status` should know it too
            self.tally.give_up(error)
            ledger.end(self.tally.failures)
            raise

    def _run(
        self, scheduler: Scheduler, progress: Progress, record_result: Callable[..., None]
    ) -> None:
        pipeline, work, spec = self.plan.pipeline, self.plan.work, self.plan.pool_spec
        schedule = Schedule.from_work(pipeline, work, spec)
        cells, tiles = pipeline.find_dependencies(work.blocks())
        scheduler.wait_for_workers()

        if schedule.has_alignment_pass:
            groups, count = group_tiles(pipeline, tiles, spec.device), 0
            random.Random(0).shuffle(groups)  # so that the first are a fair sample of all
            for _, result in scheduler.run(map(AlignTask, groups)):
                record_result(result)
                count += len(result.shifts)
                progress.say(
                    f"aligning: {count} of at most {len(tiles) * (pipeline.step_count + 1)} tiles"
                )

        if schedule.has_calibration_pass:
            for _, result in scheduler.run(map(CalibrationTask, cells)):
                record_result(result)
                progress.say(f"calibrating: {len(self.fits)} of {len(cells)} cells")

        def add_fits(task: Task) -> Task:
            return replace(
                task,
                fits={
                    cell: self.fits[cell]
                    for cell in pipeline.find_cells(pipeline.crop.to_grid(task.block))
                },
            )

        progress.start_clock()
        tasks = work.tasks(spec.workers)
        tasks = map(add_fits, tasks) if schedule.has_calibration_pass else tasks
        for task, result in scheduler.run(tasks, is_last=True):
            record_result(result, blocks := work.count(task, result.steps))
            progress.advance(blocks, 0 if result.failure else len(result.steps) * task.block.area)

    def _record_result(self, pool: WorkerPool, result: TaskResult, blocks: int = 0) -> None:
        pool.publish_metrics(blocks, result.failure is not None, result.seconds)
        self.stopwatch.add(result.seconds)
        self.fits |= result.fits
        for date, shift in result.shifts:
            if len(self.shifts[date]) < SAMPLED_TILES:
                self.shifts[date].append(shift)
        self.tally.add(result, blocks)
