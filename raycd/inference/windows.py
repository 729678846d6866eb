"""The sliding windows that a model sees, fixed to the grid, and their blending weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from raycd.core.box import Box


@dataclass(frozen=True)
class WindowAxis:
    """Windows along one side of the grid. The last moves inwards, so that none needs padding."""

    length: int
    window: int
    overlap: int

    def get_spans(self, low: int, high: int) -> list[tuple[int, int]]:
        """Return the start and end of each window that holds any pixel from `low` to `high`."""
        size, stride = min(self.window, self.length), self.window - self.overlap
        last = self.length - size
        first = max((low - size) // stride + 1, 0) * stride
        starts = [*range(first, min(high, last), stride), *([last] if last < high else [])]
        return [(start, start + size) for start in starts]

    def get_core(self, low: int, high: int) -> tuple[int, int]:
        """Return the part of a window that is nearer its centre than any other window's."""
        starts = [start for start, _ in self.get_spans(low, high)]
        index = starts.index(low)
        first = (starts[index - 1] + high) // 2 if index else low
        return first, (starts[index + 1] + high) // 2 if index + 1 < len(starts) else high

    def get_weights(self, low: int, high: int) -> np.ndarray:
        """Return a window's weight in each of its pixels. The weights of a pixel add up to 1."""
        inwards = np.arange(high - low) + 0.5
        ramp = np.minimum(inwards, inwards[::-1]) / max(self.overlap, 0.5)
        taper = np.sin(np.minimum(ramp, 1) * np.pi / 2) ** 2
        total = np.zeros(high - low)
        for start, end in self.get_spans(low, high):
            a, b = max(start, low), min(end, high)
            total[a - low : b - low] += taper[a - start : b - start]
        return (taper / total).astype(np.float32)


@dataclass(frozen=True)
class WindowGrid:
    shape: tuple[int, int]
    window: int
    overlap: int

    @property
    def axes(self) -> tuple[WindowAxis, WindowAxis]:
        rows, columns = (WindowAxis(length, self.window, self.overlap) for length in self.shape)
        return rows, columns

    def get_windows(self, block: Box) -> list[Box]:
        """Return every window that overlaps `block`, row by row."""
        rows, columns = self._get_spans(block)
        return [Box(top, left, bottom, right) for top, bottom in rows for left, right in columns]

    def add_halo(self, block: Box) -> Box:
        """Return the block with the halo that its windows need."""
        rows, columns = self._get_spans(block)
        return Box(rows[0][0], columns[0][0], rows[-1][1], columns[-1][1])

    def _get_spans(self, block: Box) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        rows, columns = self.axes
        return rows.get_spans(block.top, block.bottom), columns.get_spans(block.left, block.right)
