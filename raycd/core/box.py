"""A rectangle of pixels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Box(NamedTuple):
    """Rows `top` to `bottom` and columns `left` to `right`, the ends excluded."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def of(cls, shape: tuple[int, int]) -> Box:
        return cls(0, 0, *shape)

    @classmethod
    def around(cls, mask: np.ndarray) -> Box:
        """The smallest box that holds all that is true in a (y, x) array."""
        rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
        if not len(rows):
            return cls(0, 0, 0, 0)
        return cls(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)

    @property
    def shape(self) -> tuple[int, int]:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    @property
    def area(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def within(self, outer: Box) -> tuple[slice, slice]:
        """Where this box lies in an array that holds `outer`."""
        return (
            slice(self.top - outer.top, self.bottom - outer.top),
            slice(self.left - outer.left, self.right - outer.left),
        )

    def grown(self, margin: int) -> Box:
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def moved(self, down: int, right: int) -> Box:
        return Box(self.top + down, self.left + right, self.bottom + down, self.right + right)

    def __and__(self, other: Box) -> Box:
        """The shared part, whose area is 0 when there is none."""
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Box(top, left, max(bottom, top), max(right, left))

    def cells(self, size: int) -> Box:
        """Which squares this box touches, of a lattice of `size` px that starts at the origin."""
        return Box(
            self.top // size, self.left // size, -(-self.bottom // size), -(-self.right // size)
        )

    def scaled(self, size: int) -> Box:
        """The pixels of a box that counts in squares of `size` px."""
        return Box(*(edge * size for edge in self))

    def tiled(self, shape: tuple[int, int]) -> Iterator[Box]:
        """Its parts of this shape, from its own corner, row by row."""
        for top in range(self.top, self.bottom, shape[0]):
            for left in range(self.left, self.right, shape[1]):
                yield Box.of(shape).moved(top, left) & self

    def squares(self, size: int) -> Iterator[Box]:
        """The whole squares of `cells`, in pixels, row by row."""
        cells = self.cells(size)
        for row in range(cells.top, cells.bottom):
            for column in range(cells.left, cells.right):
                yield Box(row, column, row + 1, column + 1).scaled(size)


def get_bounding_box(boxes: Iterable[Sequence[int]]) -> Box:
    top, left, bottom, right = zip(*boxes, strict=True)
    return Box(int(min(top)), int(min(left)), int(max(bottom)), int(max(right)))
