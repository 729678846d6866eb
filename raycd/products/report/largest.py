"""The largest connected changes, joined across chunks while only one row of them is held."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from raycd.core.box import Box
from raycd.products.report.budget import MOST_CHANGES

WIDEST = 2**31  # so that row * WIDEST + column orders the pixels of any grid
# `least` holds what merges by its minimum: top, left, -bottom, -right and the first pixel.
PART = np.dtype([("area", float), ("least", np.int64, 5)])


class Change(NamedTuple):
    area: float
    step: int
    first: tuple[int, int]  # the row and column of its first pixel
    box: Box


@dataclass(frozen=True)
class Parts:
    """Of one chunk: its largest changes, and all that reach its edges."""

    parts: np.ndarray  # of PART
    top: np.ndarray  # along each edge, an index of `parts` or -1
    bottom: np.ndarray
    left: np.ndarray
    right: np.ndarray

    @classmethod
    def of(cls, changed: np.ndarray, box: Box, areas: np.ndarray) -> Parts:
        labels, count = ndimage.label(changed)
        rows, columns = np.divmod(np.flatnonzero(changed), box.shape[1])
        groups, weights = labels[rows, columns] - 1, areas[rows, columns]
        rows, columns = rows + box.top, columns + box.left
        least = rows, columns, -rows - 1, -columns - 1, rows * WIDEST + columns
        parts = _merged(groups, count, weights, least)
        edges = labels[0], labels[-1], labels[:, 0], labels[:, -1]
        kept = np.setdiff1d(np.concatenate([_largest(parts) + 1, *edges]), [0])
        index = np.full(count + 1, -1, np.int32)
        index[kept] = np.arange(len(kept))
        return cls(parts[kept - 1], *(index[edge] for edge in edges))


class Largest:
    """Give it each step's rows of chunks from the top down, and then call `end_step`."""

    def __init__(self, repeats: bool) -> None:
        self.changes: list[Change] = []
        self._repeats = repeats  # against a baseline, every later date shows a change again
        self._open = np.empty(0, PART)
        self._above: dict[tuple[int, int], np.ndarray] = {}  # bottom edges, as indices of `_open`

    def add_row(self, step: int, row: int, chunks: Mapping[int, Parts]) -> None:
        tables = [self._open, *(chunk.parts for chunk in chunks.values())]
        offsets = dict(zip(chunks, np.cumsum([len(table) for table in tables]), strict=False))
        links = [np.empty((2, 0), int)]

        def link(one: np.ndarray, other: np.ndarray, *by: int) -> None:
            links.append(np.stack([one + by[0], other + by[1]])[:, (one >= 0) & (other >= 0)])

        for column, chunk in chunks.items():
            if (row - 1, column) in self._above:
                link(self._above[row - 1, column], chunk.top, 0, offsets[column])
            if column - 1 in chunks:
                link(chunks[column - 1].right, chunk.left, offsets[column - 1], offsets[column])
        parts, ends = np.concatenate(tables), np.concatenate(links, axis=1)
        graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (len(parts),) * 2)
        count, groups = connected_components(graph, directed=False)
        parts = _merged(groups, count, parts["area"], parts["least"].T)

        below = {
            (row, column): np.where(chunk.bottom < 0, -1, groups[chunk.bottom + offsets[column]])
            for column, chunk in chunks.items()
        }
        is_open = np.isin(np.arange(count), np.concatenate([*below.values()]))
        index = np.append(np.cumsum(is_open) - 1, -1)
        self._open, self._above = parts[is_open], {at: index[edge] for at, edge in below.items()}
        self._rank(step, parts[~is_open])

    def end_step(self, step: int) -> None:
        self._rank(step, self._open)
        self._open, self._above = np.empty(0, PART), {}

    def _rank(self, step: int, parts: np.ndarray) -> None:
        found = [
            Change(area, step, divmod(int(first), WIDEST), Box(*map(int, (top, left, -down, -end))))
            for area, (top, left, down, end, first) in parts[_largest(parts)].tolist()
        ]
        ranked = sorted([*self.changes, *found], key=lambda change: (-change.area, *change[1:]))
        self.changes = []
        for change in ranked:
            if not (self._repeats and any(_is_same(change, other) for other in self.changes)):
                self.changes.append(change)
        del self.changes[MOST_CHANGES:]


def _merged(
    groups: np.ndarray, count: int, areas: np.ndarray, least: Iterable[np.ndarray]
) -> np.ndarray:
    parts = np.empty(count, PART)
    parts["area"] = np.bincount(groups, areas, count)
    for position, values in enumerate(least):
        minima = np.full(count, np.iinfo(np.int64).max)
        np.minimum.at(minima, groups, values)
        parts["least"][:, position] = minima
    return parts


def _largest(parts: np.ndarray) -> np.ndarray:
    return np.lexsort((parts["least"][:, -1], -parts["area"]))[:MOST_CHANGES]


def _is_same(one: Change, other: Change) -> bool:
    shared = (one.box & other.box).area
    return one.step != other.step and 2 * shared > min(one.box.area, other.box.area)
