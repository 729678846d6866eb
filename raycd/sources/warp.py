"""Plans the warp of a source onto the grid, on the host. `warp_kernels` applies the plan.

A pixel of the grid is the mean of the source over a rectangle of its own size, but of at least
one source pixel. That is bilinear interpolation when magnifying and averaging when reducing.
Each value depends only on the pixel's position in the grid. GDAL's warper cannot promise that:
it fits its approximations and its kernel to the requested window.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from odc.geo.geobox import GeoBox
from rasterio.control import GroundControlPoint
from rasterio.transform import GCPTransformer

from raycd.core.box import Box
from raycd.core.trees import Array
from raycd.sources.lattice import apply, centre, is_geographic, project, same_crs, unwrap

CELL_SIZE = 32  # grid pixels between the nodes, which are projected exactly
POSITION_STEPS = 65536  # positions are rounded to this fraction of a source pixel
# Footprints in source pixels. Nearly equal sizes, as of two UTM zones, take four taps and not nine.
MIN_SPREADING_SIZE, MAX_UNIT_SIZE = 0.9, 1.02
_MAX_INTERPOLATION_ERROR = 0.02  # source pixels
_MAX_INTERPOLATED_SIZE = 16  # beyond it, a cell's source window is too large to read whole


@dataclass(frozen=True)
class WarpPlan:
    """Where the pixels of `box` lie in a source. The first axis of an array is (column, row)."""

    box: Box
    window: Box  # the source pixels that it needs, which may extend beyond `extent`
    extent: Box  # of the source
    max_sizes: tuple[float, float]  # of the footprints within `extent`
    sizes: Array  # float64 footprints in source pixels: (2, 1, 1), or (2, cell row, cell column)
    # Where the axes are independent: float64 positions of the columns, and of the rows.
    axes: list[Array] | None = None
    # Otherwise: float64 (2, row, column) positions of the cells' corners,
    nodes: Array = None
    # and int64 flat indexes and float64 (2, pixel) positions where interpolation is too coarse.
    exact_indexes: Array = None
    exact_positions: Array = None
    exact_row_starts: tuple[int, ...] = ()  # the first of `exact_indexes` in each row, and the end


def get_tap_count(size: float) -> int:
    """Return how many source pixels a footprint of `size` can overlap along one axis."""
    return 2 if size < MAX_UNIT_SIZE else math.ceil(size) + 1


@dataclass(frozen=True)
class Warp:
    """The mapping from the pixels of the grid to those of a source."""

    grid: GeoBox
    source: GeoBox  # with `gcps`, only its CRS and its approximate location count
    gcps: tuple[GroundControlPoint, ...] = ()

    def make_plan(self, box: Box, extent: Box) -> WarpPlan | None:
        """Return None if `box` misses the source's `extent`."""
        if self.gcps or not same_crs(self.grid.crs, self.source.crs):
            return self._plan_by_nodes(box, extent)
        a, b, _, d, e, _ = (~self.source.transform @ self.grid.transform)[:6]
        if b or d:
            return self._plan_by_nodes(box, extent)
        x, y = np.arange(box.left, box.right) + 0.5, np.arange(box.top, box.bottom) + 0.5
        columns, rows = (_round_positions(axis.ravel()) for axis in self._project(x, y))
        inside_columns = columns[(columns >= extent.left) & (columns < extent.right)]
        inside_rows = rows[(rows >= extent.top) & (rows < extent.bottom)]
        if not (inside_columns.size and inside_rows.size):
            return None
        sizes = _round_positions(np.abs([[[a]], [[e]]], dtype=float))
        max_sizes = float(sizes[0, 0, 0]), float(sizes[1, 0, 0])
        window = _get_window(inside_columns, inside_rows, max_sizes)
        return WarpPlan(box, window, extent, max_sizes, sizes, axes=[columns, rows])

    def _plan_by_nodes(self, box: Box, extent: Box) -> WarpPlan | None:
        nodes, sizes, is_exact = self._project_cells(box.cells(CELL_SIZE))
        bounds = np.array([[extent.left, extent.top], [extent.right, extent.bottom]])[..., None]
        corners = np.stack(
            [nodes[:, :-1, :-1], nodes[:, :-1, 1:], nodes[:, 1:, :-1], nodes[:, 1:, 1:]]
        )
        low, high = corners.min(axis=0), corners.max(axis=0)
        overlaps = ((high >= bounds[0, ..., None]) & (low < bounds[1, ..., None])).all(axis=0)
        used = overlaps & ~is_exact
        points, used_sizes = [low[:, used], high[:, used]], [sizes[:, used]]

        exact_indexes = exact_positions = None
        row_starts: tuple[int, ...] = ()
        if is_exact.any():
            cell_rows = np.arange(box.top, box.bottom) // CELL_SIZE - box.top // CELL_SIZE
            cell_columns = np.arange(box.left, box.right) // CELL_SIZE - box.left // CELL_SIZE
            i, j = np.nonzero(is_exact[cell_rows][:, cell_columns])
            exact_positions = np.stack(self._project(j + box.left + 0.5, i + box.top + 0.5))
            exact_indexes = i * box.shape[1] + j
            row_starts = tuple(np.searchsorted(i, range(box.shape[0] + 1)).tolist())
            rounded = _round_positions(exact_positions)
            inside = ((rounded >= bounds[0]) & (rounded < bounds[1])).all(axis=0)
            points.append(rounded[:, inside])
            used_sizes.append(sizes[:, cell_rows[i[inside]], cell_columns[j[inside]]])

        columns, rows = _round_positions(np.concatenate(points, axis=1).clip(*bounds))
        if not columns.size:
            return None
        found_sizes = np.concatenate(used_sizes, axis=1)
        max_sizes = float(found_sizes[0].max()), float(found_sizes[1].max())
        if found_sizes.min() > MIN_SPREADING_SIZE and max(max_sizes) < MAX_UNIT_SIZE:
            sizes = np.ones((2, 1, 1))
        return WarpPlan(
            box, _get_window(columns, rows, max_sizes), extent, max_sizes, sizes, None, nodes,
            exact_indexes, exact_positions, row_starts,
        )  # fmt: skip

    def _project(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source's columns and rows at the grid's columns `x` and rows `y`."""
        x, y = project(*apply(self.grid.transform, x, y), self.grid.crs, self.source.crs)
        if is_geographic(self.source.crs):
            x = unwrap(x, centre(self.source)[0])
        if not self.gcps:
            return apply(~self.source.transform, x, y)
        x, y = np.broadcast_arrays(x, y)
        with GCPTransformer(self.gcps) as fit:
            rows, columns = fit.rowcol(x.ravel(), y.ravel(), op=np.positive)
        return np.reshape(columns, x.shape), np.reshape(rows, x.shape)

    def _project_cells(self, cells: Box) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the nodes, each cell's footprint, and whether its pixels need exact positions."""

        def project_points(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return np.stack(np.broadcast_arrays(*self._project(x, y)))

        node_x = np.arange(cells.left, cells.right + 1.0)[None, :] * CELL_SIZE
        node_y = np.arange(cells.top, cells.bottom + 1.0)[:, None] * CELL_SIZE
        nodes = project_points(node_x, node_y)
        mid_x, mid_y = node_x[:, :-1] + CELL_SIZE / 2, node_y[:-1] + CELL_SIZE / 2
        middles = project_points(mid_x, mid_y)
        # The shorter of two steps, since one may cross the antimeridian or leave the Earth.
        steps = [
            np.hypot(
                project_points(mid_x + step, mid_y) - middles,
                project_points(mid_x, mid_y + step) - middles,
            )
            for step in (-1, 1)
        ]
        sizes = _round_positions(np.nan_to_num(np.fmin(*steps), nan=1))

        # Along the top and left too, since opposite curvatures cancel in the middle of a cell.
        tops = (nodes[:, :, :-1] + nodes[:, :, 1:]) / 2
        lefts = (nodes[:, :-1, :-1] + nodes[:, 1:, :-1]) / 2
        errors = [
            (tops[:, :-1] + tops[:, 1:]) / 2 - middles,
            tops[:, :-1] - project_points(mid_x, node_y[:-1]),
            lefts - project_points(node_x[:, :-1], mid_y),
        ]
        is_linear = (np.abs(errors) <= _MAX_INTERPOLATION_ERROR).all(axis=(0, 1))
        return nodes, sizes, ~is_linear | (sizes > _MAX_INTERPOLATED_SIZE).any(axis=0)


def _round_positions(values: np.ndarray) -> np.ndarray:
    """Remove the rounding noise that differs between a tile and the image it was cut from."""
    return np.rint(values * POSITION_STEPS) / POSITION_STEPS


def _get_window(columns: np.ndarray, rows: np.ndarray, max_sizes: tuple[float, float]) -> Box:
    def get_span(positions: np.ndarray, size: float) -> tuple[int, int]:
        half = 0.5 if size < MAX_UNIT_SIZE else size / 2
        return math.floor(positions.min() - half), math.floor(positions.max() + half) + 1

    (left, right), (top, bottom) = map(get_span, (columns, rows), max_sizes)
    return Box(top, left, bottom, right)
