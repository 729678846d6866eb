"""Cuts the work that is left into tasks: a block and some dates."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from raycd.core.box import Box
from raycd.cube.chunks import Chunk, Record, in_blocks
from raycd.cube.ledger import Failure
from raycd.execution.protocol import WorkerLostError
from raycd.inference.windows import WindowGrid
from raycd.pipeline.alignment.summary import ShiftSummary
from raycd.pipeline.alignment.tiles import Tile
from raycd.pipeline.calibration_field import Cell, CellFits
from raycd.pipeline.pairing import MIN_HISTORY_DATES


@dataclass(frozen=True)
class TaskResult:
    """The outcome of some steps of a block, of a date of some tiles, or of a cell."""

    steps: tuple[int, ...] = ()
    failure: Failure | None = None
    fits: Mapping[Cell, CellFits] = field(default_factory=dict)
    shifts: tuple[tuple[int, ShiftSummary], ...] = ()  # by date, for each tile
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    block: Box
    records: Mapping[int, tuple[Record, ...]]  # the chunks to write, by step in order
    fits: Mapping[Cell, CellFits] | None = None  # None: the task calibrates as it goes

    @property
    def steps(self) -> range:
        return range(min(self.records), max(self.records) + 1)

    def select_steps(self, steps: Iterable[int]) -> Task:
        return replace(self, records={step: self.records[step] for step in steps})

    def subtract(self, result: TaskResult) -> Task | None:
        remaining = self.select_steps(step for step in self.records if step not in result.steps)
        return remaining if remaining.records else None

    def make_failure(self, error: WorkerLostError) -> TaskResult:
        return TaskResult(tuple(self.records), Failure(str(error)))


class IndivisibleTask:
    """It is resubmitted whole, and the run cannot go on without it."""

    def subtract(self, result: object) -> Self:
        return self

    def make_failure(self, error: WorkerLostError) -> None:
        raise error


@dataclass(frozen=True)
class CalibrationTask(IndivisibleTask):
    cell: Cell


@dataclass(frozen=True)
class AlignTask(IndivisibleTask):
    tiles: tuple[Tile, ...]


@dataclass(frozen=True)
class Work:
    """The chunks of a cube, as (step, row, column), and which of them are left."""

    windows: WindowGrid
    span: Box  # of a task: a block, or a row of them
    chunk: int
    digests: np.ndarray
    done: np.ndarray
    left: np.ndarray

    @property
    def block(self) -> int:
        return self.span.shape[0]

    @property
    def blocks_left(self) -> np.ndarray:
        return in_blocks(self.left, self.block // self.chunk)

    @property
    def spans_left(self) -> np.ndarray:
        left, across = self.blocks_left, self.span.shape[1] // self.block
        return np.logical_or.reduceat(left, range(0, left.shape[2], across), 2)

    def blocks(self) -> Iterator[Box]:
        """The spans with work left, each cut down to the chunks that have it."""
        grid, left = Box.of(self.windows.shape), self.left.any(axis=0)
        for span in Box.of(left.shape).tiled(self.span.cells(self.chunk).shape):
            chunks = Box.around(left[span.slices]).moved(span.top, span.left)
            if chunks.area:
                yield chunks.scaled(self.chunk) & grid

    def tasks(self, workers: int) -> Iterable[Task]:
        """All tasks. A few come as a list, with their dates split so that no worker is idle."""
        tasks = (task for block in self.blocks() for task in self._runs(block))
        few = list(itertools.islice(tasks, 8 * workers))
        if len(few) == 8 * workers:
            return itertools.chain(few, tasks)
        splits = (self._split(few, parts) for parts in range(1, min(workers, len(self.left)) + 1))
        return min(splits, key=lambda split: self._duration(split, workers))

    def count(self, task: Task, steps: Iterable[int]) -> int:
        """How many blocks some steps of a task are."""
        per_side = self.block // self.chunk
        return len({(n, r.chunk.column // per_side) for n in steps for r in task.records[n]})

    def _runs(self, block: Box) -> Iterator[Task]:
        """One task for each run of steps that no finished step interrupts."""
        chunks = block.cells(self.chunk)
        left, done = self.left[:, *chunks.slices], self.done[:, *chunks.slices]
        needed = left.any(axis=(1, 2))
        runs = np.cumsum(done.any(axis=(1, 2)) > needed)
        for _, steps in itertools.groupby(np.flatnonzero(needed).tolist(), runs.__getitem__):
            yield Task(block, {step: self._records(step, chunks) for step in steps})

    def _records(self, step: int, chunks: Box) -> tuple[Record, ...]:
        places = np.argwhere(self.left[step, *chunks.slices]) + chunks[:2]
        left = (Chunk(step, row, column) for row, column in places.tolist())
        return tuple(Record(chunk, int(self.digests[chunk])) for chunk in left)

    def _split(self, tasks: list[Task], parts: int) -> list[Task]:
        pieces = [
            task.select_steps(steps.tolist())
            for task in tasks
            for steps in np.array_split(list(task.records), min(parts, len(task.records)))
        ]
        return sorted(pieces, key=self._cost, reverse=True)

    def _cost(self, task: Task) -> int:
        # It also encodes the date before its first, and under clouds or at sea reads further back.
        dates = len(task.records) + 1 + min(task.steps.start, MIN_HISTORY_DATES) / 4
        return round(self.windows.add_halo(task.block).area * dates)

    def _duration(self, tasks: list[Task], workers: int) -> int:
        ends = [0] * workers
        for task in tasks:
            heapq.heapreplace(ends, ends[0] + self._cost(task))
        return max(ends)
