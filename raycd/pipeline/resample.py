"""Cuts windows out of a date through its shift field, so that they lie on the reference geometry.

The host plans each window from that window's nodes alone, so it rounds alike in any block or batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from raycd.aligners.protocol import SPACING
from raycd.aligners.warp import FlowSampler, TranslationSampler, interpolate_clear
from raycd.core.box import Box
from raycd.core.image import NO_DATA
from raycd.core.tensors import DeviceImage, gather_windows, may_contain
from raycd.core.trees import Array

NEGLIGIBLE_SHIFT = 0.02  # px: less is not applied, and less variation makes a window's shift even
_ROUNDING = 1e-4  # px
_HALO = 3  # source pixels around the positions of a warped window
SOURCE_HALO = _HALO + 1 + 16  # the most that a source window extends beyond the shifted window
_SIZE_STEP = 16  # px: warped windows whose sources round up to the same size share a call


@dataclass(frozen=True)
class Windows:
    pixels: Tensor  # physical float32 (window, band, y, x), meaningful where the quality is CLEAR
    quality: Tensor | None  # uint8 (window, 1, y, x), or None if every pixel is CLEAR

    @property
    def clear(self) -> Tensor | None:
        return None if self.quality is None else ~self.quality.bool()


@dataclass(frozen=True)
class WindowGroup:
    """Windows that one call resamples. Each array has them as its first dimension."""

    method: Literal["copy", "translate", "warp"]
    members: Array  # int64: their indexes in the plan
    source_shape: tuple[int, int]
    corners: Array  # int64 (row, column) of each source window, on the grid
    origins: Array  # the same in the image that holds them
    crosses_grid_edge: bool
    starts: Array  # int64 (row, column) of the first output in the source: nearest, or unshifted
    weights: Array = None  # to translate: see `TranslationSampler`
    nodes: Array = None  # to warp: float32 (2, row, column) shifts
    phases: Array = None  # to warp: (row, column) of the first output after the first node
    has_still_pixels: bool = False


@dataclass(frozen=True)
class ResamplingPlan:
    shape: tuple[int, int]  # of a window
    grid_shape: tuple[int, int]
    groups: list[WindowGroup]

    @property
    def source_boxes(self) -> np.ndarray:
        """The (window, 4) boxes of the grid that the windows need. None is empty."""
        boxes = np.empty((sum(len(group.members) for group in self.groups), 4), np.int64)
        for group in self.groups:
            boxes[group.members] = np.hstack([group.corners, group.corners + group.source_shape])
        return clip_boxes(boxes, self.grid_shape)

    def locate(self, offsets: np.ndarray) -> ResamplingPlan:
        """Return the plan for an image in which a pixel lies at its grid position plus an offset.

        Args:
            offsets: (row, column), for all windows or for each.
        """
        groups = [
            replace(g, origins=g.corners + (offsets if offsets.ndim == 1 else offsets[g.members]))
            for g in self.groups
        ]
        return replace(self, groups=groups)


def clip_boxes(boxes: np.ndarray, grid_shape: tuple[int, int]) -> np.ndarray:
    """Clip (box, 4) to the grid. A box outside it keeps the nearest pixel."""
    return boxes.clip((0, 0, 1, 1), (*np.subtract(grid_shape, 1), *grid_shape))


def cut_node_windows(values: np.ndarray, node_box: Box, boxes: np.ndarray) -> np.ndarray:
    """Return (box, ..., row, column): the nodes that enclose each of the equally sized boxes.

    Args:
        values: (..., row, column) on the nodes of `node_box`.
        node_box: In nodes.
        boxes: (box, 4) in pixels. The last node repeats where a box needs fewer.
    """
    first, last = boxes[:, :2] // SPACING, -(-(boxes[:, 2:] - 1) // SPACING)
    counts = (boxes[0, 2:] - boxes[0, :2] + 2 * SPACING - 3) // SPACING + 1
    rows, columns = (
        np.minimum(first[:, axis, None] + np.arange(counts[axis]), last[:, axis, None])
        - node_box[axis]
        for axis in (0, 1)
    )
    return np.moveaxis(values[..., rows[:, :, None], columns[:, None]], -3, 0)


def plan_resampling(
    boxes: Sequence[Box] | np.ndarray, nodes: np.ndarray | None, grid_shape: tuple[int, int]
) -> ResamplingPlan:
    """Choose the cheapest method for each window.

    Args:
        boxes: Windows of one shape.
        nodes: float32 (window, 2, row, column) dx and dy from each window's first node on, or None
            for no shift.
        grid_shape: Beyond it there is no data.
    """
    boxes = np.asarray(boxes, np.int64)
    corners, shape = boxes[:, :2], Box(*boxes[0].tolist()).shape

    def make_group(
        method: Literal["copy", "translate", "warp"],
        members: np.ndarray,
        moves: np.ndarray,
        margins: Sequence[int],
        starts: np.ndarray,
    ) -> WindowGroup:
        source = corners[members] + moves[members].astype(np.int64)
        height, width = np.add(shape, margins).tolist()
        crosses = bool((source < 0).any() or (np.add(source, (height, width)) > grid_shape).any())
        return WindowGroup(
            method, members, (height, width), source, source, crosses, starts[members].astype(int)
        )

    zeros = np.zeros_like(corners)
    if nodes is None:
        group = make_group("copy", np.arange(len(boxes)), zeros, (0, 0), zeros)
        return ResamplingPlan(shape, grid_shape, [group])
    low, high = nodes.min((2, 3))[:, ::-1], nodes.max((2, 3))[:, ::-1]
    is_still = np.hypot(nodes[:, 0], nodes[:, 1]).max((1, 2)) < NEGLIGIBLE_SHIFT
    is_even = (high - low).max(1) < 2 * NEGLIGIBLE_SHIFT
    offset = np.where(is_still[:, None], 0, (low + high) / 2)
    is_whole = is_even & (np.abs(offset - offset.round()).max(1) < _ROUNDING)
    groups = []
    if len(members := np.flatnonzero(is_whole)):
        groups.append(make_group("copy", members, offset.round(), (0, 0), zeros))
    if len(members := np.flatnonzero(is_even & ~is_whole)):
        moves = np.floor(offset) - 1
        group = make_group("translate", members, moves, (3, 3), np.floor(offset + 0.5) - moves)
        groups.append(replace(group, weights=_get_tap_weights((offset - moves)[members])))
    moves = np.floor(low) - _HALO
    margins = -(-(np.ceil(high) + _HALO - moves).max(1).astype(int) // _SIZE_STEP) * _SIZE_STEP
    for margin in set(margins[~is_even].tolist()):
        members = np.flatnonzero(~is_even & (margins == margin))
        is_near_zero = ((low < NEGLIGIBLE_SHIFT) & (high > -NEGLIGIBLE_SHIFT))[members].all(1)
        group = replace(
            make_group("warp", members, moves, (margin, margin), -moves),
            nodes=np.ascontiguousarray(nodes[members]),
            phases=corners[members] % SPACING,
            has_still_pixels=bool(is_near_zero.any()),
        )
        groups.append(group)
    return ResamplingPlan(shape, grid_shape, groups)


def resample_windows(
    image: DeviceImage, plan: ResamplingPlan, keeps_masked: bool = False
) -> Windows:
    """Apply an uploaded plan that is located in `image`.

    With `keeps_masked`, pixels under a cloud have the values of the nearest source pixel.
    """
    parts = [_resample_group(image, plan, group, keeps_masked) for group in plan.groups]
    if len(parts) == 1:
        return parts[0]
    count = sum(len(part.pixels) for part in parts)
    pixels, quality = parts[0].pixels.new_empty(count, len(image.pixels), *plan.shape), None
    if any(part.quality is not None for part in parts):
        quality = pixels.new_zeros(count, 1, *plan.shape, dtype=torch.uint8)
    for group, part in zip(plan.groups, parts, strict=True):
        pixels.index_copy_(0, group.members, part.pixels)
        if quality is not None and part.quality is not None:
            quality.index_copy_(0, group.members, part.quality)
    return Windows(pixels, quality)


def interpolate_nodes(nodes: Tensor, phases: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return the (window, 2, y, x) shift that is applied to each pixel. See `WindowGroup`."""

    def get_weights(axis: int) -> Tensor:
        pixels = (
            phases[:, axis, None, None, None]
            + torch.arange(shape[axis], device=nodes.device)[:, None]
        )
        distance = pixels / SPACING - torch.arange(nodes.shape[2 + axis], device=nodes.device)
        return (1 - distance.abs_()).clamp_(min=0)

    return get_weights(0) @ (nodes @ get_weights(1).mT)


def _resample_group(
    image: DeviceImage, plan: ResamplingPlan, group: WindowGroup, keeps_masked: bool
) -> Windows:
    def gather_pixels(origins: Tensor, shape: tuple[int, int]) -> Tensor:
        return image.to_physical(gather_windows(image.pixels, origins, shape, torch.float32))

    source_quality = quality = masked = None
    if image.quality is not None:
        source_quality = gather_windows(image.quality[None], group.origins, group.source_shape)
        source_quality = source_quality if may_contain(source_quality) else None
    if source_quality is not None:
        masked = source_quality.bool()
    has_pixels = len(image.pixels) and (masked is None or keeps_masked or may_contain(~masked))
    if not has_pixels:
        blank = torch.zeros((), device=group.members.device)
        pixels = blank.expand(len(group.members), len(image.pixels), *plan.shape)
    if group.method == "warp" or group.crosses_grid_edge:
        steps = torch.arange(max(plan.shape), device=group.starts.device)
        positions = group.starts[..., None, None, None] + steps
        rows = positions[:, 0, ..., : plan.shape[0]].mT
        columns = positions[:, 1, ..., : plan.shape[1]]

    if group.method == "copy":
        quality = source_quality
        pixels = gather_pixels(group.origins, plan.shape) if has_pixels else pixels
    elif group.method == "translate":
        if image.quality is not None and source_quality is not None:
            quality = gather_windows(image.quality[None], group.origins + group.starts, plan.shape)
        if has_pixels:
            source = gather_pixels(group.origins, group.source_shape)
            pixels = interpolate_clear(TranslationSampler(group.weights), source, masked)
        if keeps_masked and quality is not None:
            nearest = gather_pixels(group.origins + group.starts, plan.shape)
            pixels = nearest.where(quality.bool(), pixels)
    else:
        shift, is_kept = interpolate_nodes(group.nodes, group.phases, plan.shape), None
        if group.has_still_pixels:
            is_kept = shift.square().sum(1, True) < NEGLIGIBLE_SHIFT**2
            shift.masked_fill_(is_kept, 0)
        columns, rows = shift[:, :1].add_(columns), shift[:, 1:].add_(rows)
        sampler = FlowSampler.from_positions(columns, rows, group.source_shape)
        quality = None if source_quality is None else sampler.take_nearest(source_quality)
        if keeps_masked and quality is not None:
            is_kept = quality.bool() if is_kept is None else is_kept | quality.bool()
        if has_pixels:
            source = gather_pixels(group.origins, group.source_shape)
            pixels = interpolate_clear(sampler, source, masked)
            if may_contain(is_kept):  # sampling rounds its coordinates, so these are copied
                pixels = sampler.take_nearest(source).where(is_kept, pixels)
    if group.crosses_grid_edge:
        quality = _mask_outside(quality, rows, columns, group.corners, plan.grid_shape)
    return Windows(pixels, quality if may_contain(quality) else None)


def _mask_outside(
    quality: Tensor | None, rows: Tensor, columns: Tensor, corners: Tensor, shape: tuple[int, int]
) -> Tensor:
    """Set NO_DATA where positions in the source windows lie beyond the grid."""
    outside = []
    for axis, positions in enumerate((rows, columns)):
        low = -0.5 - corners[:, axis, None, None, None]
        outside.append(positions.clamp(low, low + shape[axis]) != positions)
    flags = outside[0] | outside[1]
    return flags.view(torch.uint8) if quality is None else quality.masked_fill(flags, NO_DATA)


def _get_tap_weights(positions: np.ndarray) -> np.ndarray:
    """Return the weights of `TranslationSampler` for (window, axis) positions from 1 to 2."""
    distance = np.abs(positions.astype(float)[..., None] - np.arange(4))
    # Keys's kernel with a = -0.75, which is torch's.
    near = (1.25 * distance - 2.25) * distance**2 + 1
    cubic = np.where(distance < 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)
    return np.stack([np.maximum(1 - distance, 0), cubic], 1).astype(np.float32)
