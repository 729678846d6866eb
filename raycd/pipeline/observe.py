"""Turns a resident date into observations of a block's windows: aligned, masked and calibrated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from raycd.aligners.protocol import SPACING
from raycd.core.box import Box
from raycd.core.image import CLOUD, NO_DATA, NO_EARLIER
from raycd.core.tensors import DeviceImage, cache_on_device, gather_windows, may_contain
from raycd.core.trees import Array
from raycd.detectors.protocol import DateStatus
from raycd.pipeline.alignment.fields import ShiftField
from raycd.pipeline.alignment.tiles import get_node_box
from raycd.pipeline.history import Plane
from raycd.pipeline.resample import (
    ResamplingPlan,
    cut_node_windows,
    plan_resampling,
    resample_windows,
)
from raycd.pipeline.spec import Pipeline


@dataclass(frozen=True)
class BatchPlan:
    """What the host works out for one batch of windows on one date."""

    resampling: ResamplingPlan
    origins: Array  # int64 (window, 2) in the block with its halo
    fit: Array  # float32 (window, parameter)
    geometry: Array | int  # int16 (window, row, column) on the nodes, or one date for all
    phases: Array  # int64 (window, 2): the first pixel after the first of those nodes
    ring_days: Array  # see `WindowHistory.compare`
    rejection: Array = None  # uint8 (window, 1, 1, 1): the quality of clear pixels, if any is not 0
    is_restarted: Array = None  # bool (window, 1, 1, 1), if the date replaces any window's history


@dataclass(frozen=True)
class Footprints:
    """The union of some boxes, as a table over the intervals between their edges."""

    outside: Array  # uint8 (row interval, column interval): NO_DATA where no box covers it
    rows: Array  # int64 (y,): each pixel's interval
    columns: Array  # int64 (x,)

    @classmethod
    def from_boxes(cls, boxes: np.ndarray, area: Box) -> Footprints | None:
        """Return None if (box, 4) covers `area`."""
        boxes = boxes.clip(area[:2] * 2, area[2:] * 2)
        edges = [np.unique([*boxes[:, n::2].flat, *area[n::2]]) for n in (0, 1)]
        outside = np.full((len(edges[0]) - 1, len(edges[1]) - 1), NO_DATA, np.uint8)
        for box in boxes:
            outside[tuple(slice(*edges[n].searchsorted(box[n::2])) for n in (0, 1))] = 0
        rows, columns = (np.repeat(np.arange(len(e) - 1), np.diff(e)) for e in edges)
        return cls(outside, rows, columns) if outside.any() else None

    def rasterise(self) -> Tensor:
        return self.outside.index_select(1, self.columns).index_select(0, self.rows)


def plan_batches(
    pipeline: Pipeline,
    date: int,
    area: Box,
    batches: Sequence[np.ndarray],
    field: ShiftField | None,
    fits: np.ndarray | None,
    ring_days: np.ndarray | None,
) -> list[BatchPlan]:
    """Plan each batch of (window, 4) boxes.

    Args:
        pipeline: The job.
        date: The date's index.
        area: The block with its halo, on whose nodes `field` lies.
        batches: The windows.
        field: None without alignment.
        fits: A row for each window of all the batches, or None.
        ring_days: The same.
    """
    windows, shifts, geometries = np.concatenate(batches), None, None
    if field:
        shifts = cut_node_windows(field.shift, get_node_box(area), windows)
        geometries = field.get_geometry(date).astype(np.int16)
        geometries = cut_node_windows(geometries, get_node_box(area), windows)
    plans, end = [], 0
    for boxes in batches:
        part, end = slice(end, end + len(boxes)), end + len(boxes)
        geometry: Array = 0
        phases = None
        if geometries is not None:
            geometry = int(geometries[part].min())
            if geometry != geometries[part].max():
                geometry, phases = geometries[part], boxes[:, :2] % SPACING
        resampling = plan_resampling(
            boxes, None if shifts is None else shifts[part], pipeline.shape
        )
        fit, days = (None if values is None else values[part] for values in (fits, ring_days))
        plans.append(BatchPlan(resampling, boxes[:, :2] - area[:2], fit, geometry, phases, days))
    return plans


def add_statuses(plan: BatchPlan, statuses: np.ndarray, is_remembered: bool) -> BatchPlan:
    """Return `plan` with the effects of each window's `DateStatus`."""
    statuses = statuses[:, None, None, None]
    rejection = np.where(statuses == DateStatus.REJECTED, CLOUD, 0).astype(np.uint8)
    is_restarted = statuses == DateStatus.RESTARTED
    if not is_remembered:  # an overcast baseline cannot be replaced
        rejection[is_restarted] = NO_EARLIER
    return replace(
        plan,
        rejection=rejection if rejection.any() else None,
        is_restarted=is_restarted if is_remembered and is_restarted.any() else None,
    )


def locate_batch(plan: BatchPlan, image: DeviceImage) -> BatchPlan:
    return replace(plan, resampling=plan.resampling.locate(-np.array(image.box[:2])))


def resample_batch(
    image: DeviceImage, plan: BatchPlan, excluded: Tensor | None, size: int
) -> tuple[Tensor, Tensor | None]:
    """Return the physical pixels and the quality of windows of `size` px.

    `excluded` is uint8 (y, x) on the block with its halo: NO_DATA where no pixel may be, else 0.
    """
    windows = resample_windows(image, plan.resampling)
    pixels, quality = windows.pixels, windows.quality
    if excluded is not None:
        flags = gather_windows(excluded[None], plan.origins, plan.resampling.shape)
        if may_contain(flags):
            quality = flags if quality is None else (quality * (1 - flags)).add_(flags)
    if plan.rejection is not None:
        flags = plan.rejection.expand(-1, -1, *plan.resampling.shape).contiguous()
        quality = flags if quality is None else quality.where(quality.bool(), flags)
    return _mirror(pixels, size), None if quality is None else _mirror(quality, size)


def expand_geometry(plan: BatchPlan, size: int) -> Plane:
    """Return the geometry of each pixel's nearest node."""
    if isinstance(plan.geometry, int):
        return plan.geometry
    (height, width), nodes = plan.resampling.shape, plan.geometry
    steps = torch.arange(max(height, width), device=nodes.device) + SPACING // 2
    indexes = (plan.phases[..., None] + steps) // SPACING
    lines = nodes.gather(2, indexes[:, 1, None, :width].expand(-1, nodes.shape[1], -1))
    return _mirror(
        lines.gather(1, indexes[:, 0, :height, None].expand(-1, -1, width))[:, None], size
    )


def _mirror(windows: Tensor, size: int) -> Tensor:
    """Pad windows where the grid is smaller than `size`."""
    for axis in 2, 3:
        if windows.shape[axis] < size:
            windows = windows.index_select(
                axis, _get_mirror_indexes(windows, windows.shape[axis], size)
            )
    return windows


@cache_on_device
def _get_mirror_indexes(length: int, size: int) -> np.ndarray:
    return np.pad(np.arange(length), (0, size - length), mode="symmetric")
