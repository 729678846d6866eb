"""A worker: runs tasks through the pipeline, and writes their results."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np

from raycd.aligners.protocol import SPACING
from raycd.core.box import Box
from raycd.core.errors import JobError, LeaseError, RaycdError, ReadError
from raycd.core.urls import redact_urls
from raycd.cube.chunks import ChunkWriter
from raycd.cube.ledger import Failure
from raycd.engine.tasks import AlignTask, CalibrationTask, Task, TaskResult
from raycd.execution.pool_spec import WorkerPoolSpec
from raycd.inference.compilation import get_compilation_progress
from raycd.pipeline.block_task import TaskFindings
from raycd.pipeline.context import WorkerContext
from raycd.pipeline.processor import GetLayers, Processor
from raycd.pipeline.spec import Pipeline

# Steps that are written at once: from a GPU, or to a bucket, where each takes four round trips.
WRITE_BEHIND = 3


class PipelineWorker:
    def __init__(self, pipeline: Pipeline, writer: ChunkWriter, spec: WorkerPoolSpec) -> None:
        self._context = WorkerContext(
            pipeline, spec.device, writer.store, spec.read_ahead, spec.stage_depth
        )
        self._processor, self._pipeline, self._writer = Processor(self._context), pipeline, writer
        is_local = writer.store.is_local
        self._write_behind = 1 if is_local and spec.device.kind == "cpu" else WRITE_BEHIND
        self._step_pool = ThreadPoolExecutor(spec.slots * self._write_behind, "raycd-step")
        put_count = spec.device.threads if is_local else 16
        self._put_pool = ThreadPoolExecutor(put_count, "raycd-write")
        self._map_puts = self._put_pool.map if put_count > 1 else map

    def run(self, task: Task | CalibrationTask | AlignTask) -> Iterator[TaskResult]:
        for result in self._run_task(task):
            yield replace(result, seconds=self._context.stopwatch.take())

    def get_progress_count(self) -> int:
        return self._context.cancellation.progress_count + get_compilation_progress()

    def interrupt(self) -> None:
        self._context.cancellation.set()

    def close(self) -> None:
        self._step_pool.shutdown()
        self._put_pool.shutdown()
        self._processor.close()

    def _run_task(self, task: Task | CalibrationTask | AlignTask) -> Iterable[TaskResult]:
        match task:
            case AlignTask():
                return self._align_tiles(task)
            case CalibrationTask(cell):
                found = self._processor.calibrate_cell(cell)
                error = next(iter(found.errors.values()), None)
                return [
                    TaskResult(
                        fits={cell: found}, failure=error and _make_failure(ReadError(*error))
                    )
                ]
            case _:
                return self._detect_steps(task)

    def _align_tiles(self, task: AlignTask) -> Iterator[TaskResult]:
        try:
            for shifts in self._processor.align_tiles(task.tiles):
                yield TaskResult(shifts=tuple(shifts))
        except ReadError as error:
            yield TaskResult(failure=_make_failure(error))

    def _detect_steps(self, task: Task) -> Iterator[TaskResult]:
        """Report every step of the task, as stored or as failed."""
        remaining, findings = list(task.records), TaskFindings()

        def make_result(steps: list[int], failure: Failure | None) -> TaskResult:
            shifts = tuple(findings.shifts.popleft() for _ in range(len(findings.shifts)))
            return TaskResult(tuple(steps), failure, {} if remaining else findings.fits, shifts)

        while remaining:
            try:
                for step in self._store_steps(task.select_steps(remaining), findings):
                    remaining.remove(step)
                    yield make_result([step], None)
            except (JobError, LeaseError, CancelledError):
                raise
            except Exception as error:
                # Later steps wait for a date that they would be compared with.
                is_alone = (
                    isinstance(error, ReadError) and self._pipeline.pairing.baseline is not None
                )
                failed, remaining = (remaining[:1], remaining[1:]) if is_alone else (remaining, [])
                yield make_result(failed, _make_failure(error))

    def _store_steps(self, task: Task, findings: TaskFindings) -> Iterator[int]:
        """Yield each step once it is stored. Steps are written while the next is computed."""
        writes: deque[Future[int]] = deque()
        try:
            for step, get_layers in self._processor.process_block(
                task.block, task.steps, task.fits, findings
            ):
                if step in task.records:
                    while writes and (len(writes) == self._write_behind or writes[0].done()):
                        yield writes.popleft().result()
                    writes.append(self._step_pool.submit(self._write_step, task, step, get_layers))
                del get_layers
        except Exception:
            yield from _finish_writes(writes)
            raise
        yield from _finish_writes(writes)

    def _write_step(self, task: Task, step: int, get_layers: GetLayers) -> int:
        def get_shifts(square: Box) -> np.ndarray:
            return shifts[:, *(square & area).cells(SPACING).within(area.cells(SPACING))]

        alignment, layers = self._context.alignment, get_layers()
        with self._context.stopwatch("write"):
            if alignment:
                crop = self._pipeline.crop
                squares = self._pipeline.find_shift_squares(crop.to_grid(task.block))
                area, shifts = (
                    crop.to_cube(squares),
                    alignment.records.get_stored_shifts(step + 1, squares),
                )
            self._writer.write(
                task.block,
                layers,
                get_shifts if alignment else None,
                task.records[step],
                self._map_puts,
            )
        return step


def _finish_writes(writes: deque[Future[int]]) -> Iterator[int]:
    """Yield the steps that were stored, and only then raise the error of one that was not."""
    wait(writes)
    return (step.result() for step in sorted(writes, key=lambda step: bool(step.exception())))


def _make_failure(error: Exception) -> Failure:
    if isinstance(error, RaycdError):
        return Failure(*error.arguments) if isinstance(error, ReadError) else Failure(str(error))
    first_line = str(error).strip().partition("\n")[0]
    return Failure(redact_urls(f"{type(error).__name__}: {first_line}"))
