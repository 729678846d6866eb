"""Applies a WarpPlan to tensors, in strips of rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from raycd.core.tensors import allocate_tensor, may_contain, to_weights, view_as_signed
from raycd.core.threads import MapFunction
from raycd.sources.warp import (
    CELL_SIZE,
    MAX_UNIT_SIZE,
    MIN_SPREADING_SIZE,
    POSITION_STEPS,
    WarpPlan,
    get_tap_count,
)

_STRIP_PIXELS = {"cpu": 2**17, "cuda": 2**24}  # a CPU is fastest on what fits its cache


def warp_values(
    plan: WarpPlan,
    pixels: Tensor,
    missing: Tensor | None,
    is_nearest: bool,
    map_strips: MapFunction,
) -> tuple[Tensor, Tensor]:
    """Resample (band, y, x) of the plan's window onto its box. Missing pixels have no weight.

    Returns:
        The pixels, as float32 unless `is_nearest`, and the bool (y, x) mask of missing ones.
    """

    def warp_strip(strip: _Strip) -> Tensor:
        return strip.take_nearest(pixels) if is_nearest else strip.average(pixels, missing)

    dtype = pixels.dtype if is_nearest else torch.float32
    return _map_strips(plan, warp_strip, len(pixels), dtype, missing, map_strips)


def warp_flags(
    plan: WarpPlan, flags: Tensor, missing: Tensor | None, map_strips: MapFunction
) -> tuple[Tensor, Tensor]:
    """Resample bool (1, y, x): the nearest flag when magnifying, else any within the footprint."""

    def warp_strip(strip: _Strip) -> Tensor:
        warped = strip.take_nearest(flags)
        if max(plan.max_sizes) > MIN_SPREADING_SIZE:
            spreads = torch.maximum(strip.rows.size, strip.columns.size) > MIN_SPREADING_SIZE
            warped |= spreads & (strip.average(flags.view(torch.uint8), None) > 0.01)
        return warped & ~strip.outside

    return _map_strips(plan, warp_strip, 1, torch.bool, missing, map_strips)


def _map_strips(
    plan: WarpPlan,
    warp_strip: Callable[[_Strip], Tensor],
    plane_count: int,
    dtype: torch.dtype,
    missing: Tensor | None,
    map_strips: MapFunction,
) -> tuple[Tensor, Tensor]:
    device, (height, width) = plan.sizes.device, plan.box.shape
    output = allocate_tensor((plane_count, height, width), dtype, device)
    output_missing = allocate_tensor((height, width), torch.bool, device)
    row_count = max(_STRIP_PIXELS[device.type] // width, 1)

    def fill_strip(top: int) -> None:
        rows = slice(top, min(top + row_count, height))
        strip = _Strip.from_plan(plan, rows)
        output[:, rows] = warp_strip(strip)
        output_missing[rows] = strip.outside
        if missing is not None:
            output_missing[rows] |= strip.take_nearest(missing[None])[0]

    list(map_strips(fill_strip, range(0, height, row_count)))
    return output, output_missing


@dataclass(frozen=True)
class _Axis:
    """Where pixels of the grid lie along one axis of the source window."""

    position: Tensor  # float64 (y, x), or one row or column where the axes are independent
    size: Tensor  # float64, which broadcasts to `position`
    length: int  # of the window
    tap_count: int

    @cached_property
    def nearest(self) -> Tensor:
        return self.position.long().clamp_(0, self.length - 1)

    @cached_property
    def taps(self) -> list[tuple[Tensor, Tensor]]:
        """The index and the weight of each source pixel in the footprint."""
        width = self.size.where(self.size >= MAX_UNIT_SIZE, 1)
        start = self.position - (0.5 if self.tap_count == 2 else width / 2)
        first = start.floor()
        start, width, first = start.sub_(first).float(), width.float(), first.long()
        indexes = [(first + tap).clamp_(0, self.length - 1) for tap in range(self.tap_count)]
        if self.tap_count == 2:
            return [(indexes[0], 1 - start), (indexes[1], start)]
        end = start + width
        return [
            (index, (end.clamp(max=tap + 1) - start.clamp(min=tap)).clamp_(min=0).div_(width))
            for tap, index in enumerate(indexes)
        ]


@dataclass(frozen=True)
class _Strip:
    """Some rows of a plan's box."""

    columns: _Axis
    rows: _Axis
    outside: Tensor  # bool (y, x): beyond the source's extent
    is_separable: bool

    @classmethod
    def from_plan(cls, plan: WarpPlan, rows: slice) -> _Strip:
        positions: Any
        if plan.axes:
            positions, sizes = [plan.axes[0][None], plan.axes[1][rows, None]], plan.sizes
        else:
            positions, sizes = _interpolate_nodes(plan, rows)
        axes, outside = [], []
        extent, window = plan.extent, plan.window
        spans = (extent.left, extent.right, window.left), (extent.top, extent.bottom, window.top)
        for axis, (low, high, origin) in enumerate(spans):
            position = positions[axis]
            outside.append(position.clamp(low, high - 0.5 / POSITION_STEPS) != position)
            tap_count = get_tap_count(plan.max_sizes[axis])
            axes.append(_Axis(position - origin, sizes[axis], window.shape[1 - axis], tap_count))
        return cls(axes[0], axes[1], outside[0] | outside[1], bool(plan.axes))

    def take_nearest(self, planes: Tensor) -> Tensor:
        if self.is_separable:
            lines = view_as_signed(planes).index_select(1, self.rows.nearest[:, 0])
            return _take_columns(lines, self.columns.nearest).view(planes.dtype)
        return _take(planes, self.columns.nearest.add(self.rows.nearest, alpha=planes.shape[2]))

    def average(self, planes: Tensor, missing: Tensor | None) -> Tensor:
        """Return the weighted mean over each footprint, of the pixels that are not missing."""
        if self.is_separable:
            return self._average_by_axes(planes, missing)
        total, lost_weight = _Sum(), _Sum()
        for row, row_weight in self.rows.taps:
            row_start = row * planes.shape[2]
            for column, column_weight in self.columns.taps:
                index, weight = row_start + column, row_weight * column_weight
                gaps = None if missing is None else _take(missing[None], index)
                total.add(_zero_gaps(_take(planes, index), gaps), weight)
                if may_contain(gaps):
                    lost_weight.add(to_weights(gaps), weight)
        return _normalise(total.value, lost_weight.value)

    def _average_by_axes(self, planes: Tensor, missing: Tensor | None) -> Tensor:
        lines, lost_lines = _Sum(), _Sum()
        for row, weight in self.rows.taps:
            gaps = None if missing is None else missing[None].index_select(1, row[:, 0])
            values = view_as_signed(planes).index_select(1, row[:, 0]).view(planes.dtype)
            lines.add(_zero_gaps(values, gaps), weight)
            if may_contain(gaps):
                lost_lines.add(to_weights(gaps), weight)
        total, lost_weight = _Sum(), _Sum()
        for column, weight in self.columns.taps:
            total.add(_take_columns(lines.value, column), weight)
            if lost_lines.value is not None:
                lost_weight.add(_take_columns(lost_lines.value, column), weight)
        return _normalise(total.value, lost_weight.value)


class _Sum:
    """A weighted sum, which is None until it has a term."""

    value: Any = None

    def add(self, values: Tensor, weight: Tensor) -> None:
        """Overwrite `values`. Separate rounding of the product makes every device agree."""
        values.mul_(weight)
        self.value = values if self.value is None else self.value.add_(values)


def _interpolate_nodes(plan: WarpPlan, rows: slice) -> tuple[Tensor, Tensor]:
    """Return the rounded positions and the footprints of some rows, each (2, y, x)."""
    box, nodes = plan.box, plan.nodes

    def get_cells(first: int, span: slice) -> tuple[Tensor, Tensor]:
        pixels = torch.arange(span.start, span.stop, device=nodes.device) + first % CELL_SIZE
        return pixels // CELL_SIZE, ((pixels % CELL_SIZE).double() + 0.5) / CELL_SIZE

    first_cell = (box.top % CELL_SIZE + rows.start) // CELL_SIZE
    last_cell = (box.top % CELL_SIZE + rows.stop - 1) // CELL_SIZE
    nodes = nodes[:, first_cell : last_cell + 2]
    row, down = get_cells(box.top, rows)
    column, across = get_cells(box.left, slice(0, box.shape[1]))
    lines = _take_columns(nodes, column) + _take_columns(nodes.diff(dim=2), column) * across
    positions = lines.diff(dim=1).index_select(1, row - first_cell).mul_(down[:, None])
    positions += lines.index_select(1, row - first_cell)
    if plan.exact_row_starts:
        exact = slice(plan.exact_row_starts[rows.start], plan.exact_row_starts[rows.stop])
        indexes = plan.exact_indexes[exact] - rows.start * box.shape[1]
        positions.flatten(1)[:, indexes] = plan.exact_positions[:, exact].nan_to_num(
            -1e9, -1e9, -1e9
        )
    sizes = plan.sizes
    if sizes.shape[1:] != (1, 1):
        sizes = _take_columns(sizes.index_select(1, row), column)
    return positions.mul_(POSITION_STEPS).round_().mul_(1 / POSITION_STEPS), sizes


def _take(planes: Tensor, index: Tensor) -> Tensor:
    """Return (plane, y, x) at the flat (y, x) `index`."""
    flat = view_as_signed(planes).flatten(1)
    values = flat.gather(1, index.flatten().expand(len(flat), -1))
    return values.view(planes.dtype).unflatten(1, index.shape)


def _take_columns(planes: Tensor, columns: Tensor) -> Tensor:
    return planes.gather(2, columns.expand(*planes.shape[:2], -1))


def _zero_gaps(values: Tensor, gaps: Tensor | None) -> Tensor:
    """Convert new `values` to float32, with 0 in the gaps, where they may be NaN."""
    return values.float().masked_fill_(gaps, 0) if may_contain(gaps) else values.float()


def _normalise(total: Tensor, lost_weight: Tensor | None) -> Tensor:
    return total if lost_weight is None else total.div_((1 - lost_weight).clamp_(min=1e-12))
