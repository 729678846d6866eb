"""Changed pixels as runs along rows, which join across chunk borders without any geometry."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from raycd.core.box import Box


class Runs(NamedTuple):
    """Each lies within one chunk. They are sorted by owner, and then by place."""

    starts: np.ndarray  # places
    lengths: np.ndarray
    owners: np.ndarray  # the 4-connected group, counted from 0 without gaps

    def only(self, kept: np.ndarray) -> Runs:
        """Those of the groups for which `kept` is true."""
        own = kept[self.owners]
        return Runs(self.starts[own], self.lengths[own], (np.cumsum(kept) - 1)[self.owners[own]])

    @property
    def firsts(self) -> np.ndarray:
        """The index of each group's first run."""
        return beginnings(self.owners)


@dataclass(frozen=True)
class Places:
    """Numbers all pixels of all steps. A spare row and column keep steps and rows apart."""

    shape: tuple[int, int]
    chunk: int

    @property
    def stride(self) -> int:
        return self.shape[1] + 1

    def split(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Their steps, rows and columns."""
        lines, columns = np.divmod(places, self.stride)
        return *np.divmod(lines, self.shape[0] + 1), columns

    def find(self, mask: np.ndarray, step: int, box: Box) -> Runs:
        """The runs of the bool (y, x) of one chunk."""
        width, pixels = box.shape[1], np.flatnonzero(mask)
        begins = np.diff(pixels, prepend=-2) != 1
        begins[np.searchsorted(pixels, np.flatnonzero(mask[:, 0]) * width)] = True
        firsts = np.flatnonzero(begins)
        rows, columns = np.divmod(pixels[firsts], width)
        starts = (step * (self.shape[0] + 1) + box.top + rows) * self.stride + box.left + columns
        return self.connect(starts, np.diff(firsts, append=len(pixels)))[0]

    def connect(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[Runs, np.ndarray]:
        """Group runs that share an edge. Also returns where each stood among those given."""
        order = np.argsort(starts, kind="stable")
        starts, ends = starts[order], (starts + lengths)[order]
        first_below = np.searchsorted(ends, starts + self.stride, "right")
        below = np.searchsorted(starts, ends + self.stride) - first_below
        abutting = np.flatnonzero(ends[:-1] == starts[1:])
        owners = groups(
            np.concatenate([np.repeat(np.arange(len(starts)), below), abutting]),
            np.concatenate([ranges(first_below, below), abutting + 1]),
            len(starts),
        )
        by_owner = np.argsort(owners, kind="stable")
        order = order[by_owner]
        return Runs(starts[by_owner], lengths[order], owners[by_owner]), order

    def pixels(self, runs: Runs, box: Box) -> np.ndarray:
        """Indices into the flattened (y, x) of the chunk that holds the runs, in their order."""
        _, rows, columns = self.split(runs.starts)
        return ranges((rows - box.top) * box.shape[1] + columns - box.left, runs.lengths)

    def borders(self, runs: Runs) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Wherever a run lies against another chunk: its owner, and that (step, row, column)."""
        steps, rows, left = self.split(runs.starts)
        found = []
        for y, x in (
            (rows - 1, left),
            (rows + 1, left),
            (rows, left - 1),
            (rows, left + runs.lengths),
        ):
            row, column = y // self.chunk, x // self.chunk
            other = (row != rows // self.chunk) | (column != left // self.chunk)
            other &= (y >= 0) & (y < self.shape[0]) & (x >= 0) & (x < self.shape[1])
            found.append([values[other] for values in (runs.owners, steps, row, column)])
        owners, *chunks = map(np.concatenate, zip(*found, strict=True))
        return owners, tuple(chunks)


def graph(one: np.ndarray, other: np.ndarray, count: int) -> csr_array:
    return csr_array((np.ones(len(one)), (one, other)), (count, count))


def groups(one: np.ndarray, other: np.ndarray, count: int) -> np.ndarray:
    """The group of each of `count` things that are linked in pairs, in order of first members."""
    return connected_components(graph(one, other, count), directed=False)[1].astype(np.int64)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """All of `range(start, start + length)`, one after the other."""
    joined = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    joined += np.arange(len(joined))
    return joined


def beginnings(labels: np.ndarray) -> np.ndarray:
    """Where each label first stands, among sorted ones that count from 0."""
    return np.flatnonzero(np.diff(labels, prepend=-1))
