"""The one pass over a cube's chunks: the overview's maps, the totals and the largest changes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raycd.aligners.protocol import SPACING
from raycd.cube.chunks import Chunk
from raycd.engine.errands import MapRunner
from raycd.products.report import budget, shifts, states
from raycd.products.report.budget import Allowance
from raycd.products.report.largest import Change, Largest, Parts
from raycd.products.report.states import CHANGED, DOUBTFUL, NO_DATA, UNCHANGED, UNCOMPUTED
from raycd.products.report.subject import Subject
from raycd.products.stored import Stored

FINEST, FEW_FRAMES = 2048, 48  # cells along a map's longer side; half as many for more frames
CHANGED_IN_DOUBT = CHANGED + 1  # a column of the totals


@dataclass(frozen=True)
class Census:
    frames: list[list[int]]  # the steps of each stop of the slider
    maps: list[dict[str, Any]]  # of each frame
    imaged: list[np.ndarray]  # of each frame's last step: bool (row, column) on `shifts.lattice`
    whole: dict[str, Any] | None  # of all of them, if there are several
    areas: np.ndarray  # (step of the cube, state), in square metres or else in pixels
    counts: dict[int, tuple[int, int]]  # changed and answered pixels, of the finished steps
    changes: list[Change]


@dataclass(frozen=True)
class _Seen:
    """What a worker makes of one chunk. The arrays are on the cells that it touches."""

    chunk: Chunk
    pixels: np.ndarray  # by state
    areas: np.ndarray
    ground: np.ndarray  # the state of each cell's first pixel, change aside
    changed: np.ndarray | None  # how many of its pixels
    parts: Parts | None


def take_census(subject: Subject, steps: Sequence[int], workers: MapRunner[Subject]) -> Census:
    cube = subject.cube
    frames = list(map(list, itertools.batched(steps, -(-len(steps) // budget.MOST_FRAMES))))
    cell = -(-max(cube.whole.shape) // (FINEST if len(frames) <= FEW_FRAMES else FINEST // 2))
    chunks = (Chunk(step, *at) for step in steps for at in np.argwhere(cube.done[step]).tolist())
    seen = workers.map(_look, zip(chunks, itertools.repeat(cell)))

    tally, allowance = _Tally(cube, cell), Allowance(budget.MAPS, len(frames))
    maps, imaged, whole = [], [], np.zeros(tally.cells.shape, np.uint8)
    nodes = np.ix_(*(own * SPACING // cell for own in shifts.lattice(cube)))
    for frame in frames:
        shown = np.zeros_like(whole)
        for step in frame:
            own = itertools.islice(seen, int(cube.done[step].sum()))
            latest = tally.step(step, own)
            np.maximum(shown, latest, out=shown)
        imaged.append(latest[nodes] != NO_DATA)
        maps.append(states.packed(shown, cell, allowance))
        np.maximum(whole, shown, out=whole)
    next(seen, None)  # which lets the workers' map end
    together = states.packed(whole, cell, Allowance(budget.WHOLE_MAP, 1)) if maps[1:] else None
    return Census(frames, maps, imaged, together, tally.areas, tally.counts, tally.largest.changes)


def _look(subject: Subject, task: tuple[Chunk, int]) -> _Seen:
    (chunk, cell), cube = task, subject.cube
    box = cube.chunk_box(chunk.row, chunk.column)
    known = states.BY_QUALITY[cube.read("quality", chunk.step, box)]
    rows, columns = states.starts(box, cell)
    ground, areas = known[rows][:, columns], cube.areas.or_pixels.within(box)
    counted, parts = None, None
    if subject.has_change and (changed := cube.read("change", chunk.step, box) == 1).any():
        known[changed] = np.where(known[changed] == DOUBTFUL, CHANGED_IN_DOUBT, CHANGED)
        counted = np.add.reduceat(np.add.reduceat(changed, columns, 1, np.uint32), rows)
        parts = Parts.of(changed, box, areas)
    pixels = np.array([np.count_nonzero(known == state) for state in range(CHANGED_IN_DOUBT + 1)])
    if (each := cube.areas.or_pixels.uniform) is not None:
        return _Seen(chunk, pixels, pixels * each, ground, counted, parts)
    totals = np.bincount(known.ravel(), areas.ravel(), len(pixels))
    return _Seen(chunk, pixels, totals, ground, counted, parts)


class _Tally:
    def __init__(self, cube: Stored, cell: int) -> None:
        self._cube, self._cell = cube, cell
        self.cells = self._cube.whole.cells(cell)
        self.areas = np.zeros((len(self._cube.done), CHANGED_IN_DOUBT + 1))
        self.counts: dict[int, tuple[int, int]] = {}
        self.largest = Largest(cube.has_baseline)
        self._chunk_areas = _chunk_areas(cube)

    def step(self, step: int, seen: Iterable[_Seen]) -> np.ndarray:
        """Add up the computed chunks of a step, and return its map."""
        cube, pixels = self._cube, np.zeros(self.areas.shape[1], int)
        shown = np.zeros(self.cells.shape, np.uint8)
        changed = np.zeros(self.cells.shape, np.float32)
        for row, chunks in itertools.groupby(seen, lambda one: one.chunk.row):
            parts = {}
            for one in chunks:
                cells = self._cells_of(row, one.chunk.column)
                np.maximum(shown[cells], one.ground, out=shown[cells])
                pixels += one.pixels
                self.areas[step] += one.areas
                if one.parts and one.changed is not None:
                    changed[cells] += one.changed
                    parts[one.chunk.column] = one.parts
            if parts:
                self.largest.add_row(step, row, parts)
        self.largest.end_step(step)

        left = cube.covered[step] > cube.done[step]
        self.areas[step, UNCOMPUTED] += self._chunk_areas[left].sum()
        self.areas[step, NO_DATA] += self._chunk_areas[~(left | cube.done[step])].sum()
        for at in np.argwhere(left).tolist():
            shown[self._cells_of(*at)] = UNCOMPUTED
        if not left.any():
            found = int(pixels[CHANGED:].sum())
            self.counts[step] = found, found + int(pixels[[DOUBTFUL, UNCHANGED]].sum())
        return states.with_change(shown, changed / self._cell**2)

    def _cells_of(self, row: int, column: int) -> tuple[slice, slice]:
        return self._cube.chunk_box(row, column).cells(self._cell).slices


def _chunk_areas(cube: Stored) -> np.ndarray:
    """(row, column). Chunks that are not stored are not read, so a few pixels stand for each."""

    def along(length: int) -> tuple[np.ndarray, np.ndarray]:
        first = np.arange(0, length, cube.manifest.chunk)
        sizes = np.diff(first, append=length)
        return sizes, first[:, None] + (sizes[:, None] - 1) * (np.arange(4) + 0.5) / 4

    (heights, rows), (widths, columns) = map(along, cube.manifest.shape)
    samples = cube.areas.or_pixels.at(rows[:, None, :, None], columns[None, :, None, :])
    return samples.mean(axis=(2, 3)) * heights[:, None] * widths
