"""The overlapping tiles on which shift fields are estimated."""

from __future__ import annotations

import bisect
import itertools
import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from raycd.aligners.protocol import SPACING, nodes
from raycd.core.box import Box
from raycd.inference.windows import WindowGrid

SIDE = 1536  # px: about the distance between tiles
OVERLAP = 4 * SPACING  # px that neighbours share at least, over which their fields are blended
NEIGHBOUR_RANGE = 2  # tiles from which one that is first observed late may take its geometry

type Tile = tuple[int, int]


def get_node_box(box: Box) -> Box:
    """Return the nodes that enclose the pixels of `box`."""
    return Box(box.top // SPACING, box.left // SPACING, nodes(box.bottom), nodes(box.right))


def get_node_windows(shape: tuple[int, int], side: int) -> WindowGrid:
    """Return windows counted in nodes, so that each starts on one. They share a quarter side."""
    height, width = shape
    return WindowGrid((nodes(height), nodes(width)), side // SPACING + 1, side // SPACING // 4 + 1)


@dataclass(frozen=True)
class TileGrid:
    """Tiles of one shape, so that they batch. They start on nodes and are fixed to the grid."""

    shape: tuple[int, int]

    max_side = int(1.5 * SIDE) + 2 * OVERLAP

    @property
    def counts(self) -> tuple[int, int]:
        return len(self._starts[0]), len(self._starts[1])

    def get_box(self, tile: Tile) -> Box:
        return Box.of(self._tile_shape).moved(self._starts[0][tile[0]], self._starts[1][tile[1]])

    def find_tiles(self, box: Box) -> list[Tile]:
        """Return the tiles that have a weight in the field over `box`."""
        node_box, ranges = get_node_box(box), []
        for axis, (starts, side) in enumerate(zip(self._starts, self._tile_shape, strict=True)):
            first, last = node_box[axis] * SPACING, (node_box[axis + 2] - 1) * SPACING
            low = min(bisect.bisect_right(starts, first - side), len(starts) - 1)
            ranges.append(range(low, max(bisect.bisect_left(starts, last), 1)))
        return [(row, column) for row in ranges[0] for column in ranges[1]]

    def find_neighbours(self, box: Box) -> list[Box]:
        """Return the other tiles near the one at `box`, the nearest first."""
        tile = self._starts[0].index(box.top), self._starts[1].index(box.left)
        rows, columns = (
            range(max(index - NEIGHBOUR_RANGE, 0), min(index + NEIGHBOUR_RANGE + 1, count))
            for index, count in zip(tile, self.counts, strict=True)
        )
        nearest = sorted(itertools.product(rows, columns), key=partial(math.dist, tile))
        return list(map(self.get_box, nearest[1:]))

    def count_windows(self, tile: Tile, side: int, within: Box | None = None) -> int:
        """Return how many windows of `side` px cover a tile."""
        box = self.get_box(tile) & (within or Box.of(self.shape))
        if not box.area:
            return 0
        axes = get_node_windows(box.shape, side).axes
        return math.prod(len(axis.get_spans(0, axis.length)) for axis in axes)

    def get_weights(self, tile: Tile) -> np.ndarray:
        """Return the tile's weight on its nodes: 1, falling to 0 where a neighbour takes over."""
        weights = []
        for index, count, side in zip(tile, self.counts, self._tile_shape, strict=True):
            pixels = SPACING * np.arange(nodes(side))
            rise = pixels / OVERLAP if index else np.inf
            fall = (side - pixels) / OVERLAP if index < count - 1 else np.inf
            weights.append(np.broadcast_to(np.minimum(rise, fall), pixels.shape).clip(0, 1))
        return np.outer(*weights)

    @property
    def _tile_shape(self) -> tuple[int, int]:
        return self.shape[0] - self._starts[0][-1], self.shape[1] - self._starts[1][-1]

    @cached_property
    def _starts(self) -> list[list[int]]:
        def get_starts(length: int) -> list[int]:
            count = max(round(length / SIDE), 1)
            stride = (length - OVERLAP - SPACING * (count > 2)) / count
            return [int(index * stride) // SPACING * SPACING for index in range(count)]

        return list(map(get_starts, self.shape))
