"""Traces groups of runs into valid polygons, all at once."""

from __future__ import annotations

import numpy as np
import shapely
from affine import Affine
from scipy.sparse.csgraph import breadth_first_order

from raycd.products.polygons.runs import Places, Runs, beginnings, graph, groups
from raycd.sources.lattice import apply


def trace(runs: Runs, places: Places, transform: Affine) -> np.ndarray:
    """A polygon for each group, with a vertex at each corner and its shell counter-clockwise."""
    runs = _rejoined(runs)
    _, rows, left = places.split(runs.starts)
    # Run n has two upright edges: 2n on its left, and 2n + 1 on its right.
    x = np.column_stack([left, left + runs.lengths]).ravel()
    is_right = np.arange(len(x)) & 1
    leads_up = is_right if transform.determinant < 0 else 1 - is_right
    following = _following(runs, rows, x, is_right, leads_up, places.stride)
    edges, rings = _in_rings(following)

    turns = x[edges] != x[following[edges]]
    edges, rings = edges[turns], rings[turns]
    corner_x = np.column_stack([x[edges], x[following[edges]]]).ravel()
    corner_y = np.repeat(rows[edges // 2] + 1 - leads_up[edges], 2)
    firsts = beginnings(rings)
    offsets = np.append(2 * firsts, len(corner_x))
    closed = np.insert(np.arange(len(corner_x)), offsets[1:], offsets[:-1])
    points = np.column_stack(apply(transform, corner_x[closed], corner_y[closed]))
    # A group's first edge is on its shell, so that ring comes before the holes.
    shells = np.append(beginnings(runs.owners[edges[firsts] // 2]), len(firsts))
    return shapely.from_ragged_array(
        shapely.GeometryType.POLYGON, points, (offsets + np.arange(len(offsets)), shells)
    )


def _rejoined(runs: Runs) -> Runs:
    """Without the breaks at chunk borders."""
    whole = np.flatnonzero(np.append(True, runs.starts[1:] != (runs.starts + runs.lengths)[:-1]))
    return Runs(runs.starts[whole], np.add.reduceat(runs.lengths, whole), runs.owners[whole])


def _following(
    runs: Runs,
    rows: np.ndarray,
    x: np.ndarray,
    is_right: np.ndarray,
    leads_up: np.ndarray,
    stride: int,
) -> np.ndarray:
    """The next upright edge of each.

    Along a line between two rows, the ends of a group's edges pair off from left to right. Where
    the group meets itself at a corner, the left edge goes first. Each ring then keeps to its own
    unchanged pixel, so that it may touch another ring but never itself.
    """
    new_row = np.diff(rows, prepend=rows[0]) != 0
    lines = np.cumsum(new_row) + 2 * runs.owners  # no two groups share one
    tops = (np.repeat(lines, 2) * stride + x) * 2 + is_right
    pairs = np.argsort(np.concatenate([tops, tops + 2 * stride]), kind="stable")
    is_bottom, edges = np.divmod(pairs, len(x))
    leaves = is_bottom != leads_up[edges]
    following = np.empty(len(x), np.int64)
    following[edges[leaves]] = edges[~leaves]
    return following


def _in_rings(following: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All edges in the order of travel, ring after ring, and the ring of each."""
    edges = np.arange(len(following))
    rings = groups(edges, following, len(edges))
    firsts = beginnings(np.maximum.accumulate(rings))
    # Each ring's last edge leads on to the next ring, so that one walk covers them all.
    onward = np.where(following == firsts[rings], np.roll(firsts, -1)[rings], following)
    walk = breadth_first_order(graph(edges, onward, len(edges)), 0, return_predecessors=False)
    return walk, rings[walk]
