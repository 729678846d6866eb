"""Holds the patches that reach a chunk border until all that they could join has been read."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from raycd.cube.chunks import Chunk
from raycd.products.polygons.patches import Patches
from raycd.products.polygons.runs import Places

FEWEST_RUNS, MOST_PARTS = 50_000, 1024  # that are gathered before they are joined


class Seams:
    """Chunks may come in any order. Row by row, it holds only what lies along one row's border."""

    def __init__(self, places: Places, unread: np.ndarray) -> None:
        self._places = places
        self._unread = unread  # bool (step, row, column) of chunks that may hold change
        self._parts: list[Patches] = []
        self._runs = self._kept = 0
        self._step = 0

    def add(self, chunk: Chunk, cut: Patches | None) -> Iterator[Patches]:
        """Take a chunk's cut patches. Now and then, yield those that have become whole."""
        # Waiting until there is twice as much keeps a vast patch from being joined over and over.
        is_full = self._runs > max(2 * self._kept, FEWEST_RUNS) or len(self._parts) > MOST_PARTS
        if is_full or chunk.step != self._step:
            yield from self.settle()
        self._unread[chunk], self._step = False, chunk.step
        if cut:
            self._parts.append(cut)
            self._runs += len(cut.runs.starts)

    def settle(self) -> Iterator[Patches]:
        if not self._parts:
            return
        patches = Patches.joined(self._parts, self._places)
        owners, chunks = self._places.borders(patches.runs)
        waits = np.bincount(owners[self._unread[chunks]], minlength=len(patches)) > 0
        self._parts = [patches.only(waits)] if waits.any() else []
        self._runs = self._kept = sum(len(part.runs.starts) for part in self._parts)
        yield patches.only(~waits)

    def wanted(self) -> np.ndarray:
        """Once settled: the unread chunks into which a patch may run on from inside the region."""
        wanted = np.zeros_like(self._unread)
        for part in self._parts:
            owners, chunks = self._places.borders(part.runs)
            wanted[tuple(axis[part["inside"][owners]] for axis in chunks)] = True
        return wanted & self._unread
