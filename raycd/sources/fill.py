"""The rules that recognise untagged fill: constant regions of a value such as 0 or 65535.

`fill_search` applies them to a window of a scene. See "Untagged fill" in docs/grid.md.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raycd.core.box import Box
from raycd.sources.cut import select_values_in_range
from raycd.sources.scene import Band, Scene
from raycd.sources.sensors import SENSORS

# No sensor measures these, so one pixel of one band suffices. The last is netCDF's default.
SENTINEL_VALUES = (-9999, -32767, -32768, -99999, -(2**31), 1e20, -1e20, 9.969209968386869e36)
# Besides the limits of an integer type. They can be measurements, so only regions are fill.
_REGION_VALUES = (0, -999, 9999, 32767, 65535)

# Lengths in source pixels. A region of a maximum length is always fill, which bounds the search.
_MIN_GAP_LENGTH, _MAX_LENGTH, _MAX_WHITE_LENGTH = 32, 128, 256
_MIN_ZERO_AREA = 16
_MIN_EDGE_PIXELS, _MIN_WHITE_EDGE_PIXELS = 8, 64
# A pixel depends on the adjacent region, and a region on its adjacent pixels: 2 px in all.
HALO_SIZES = tuple(2 + length for length in (0, _MIN_GAP_LENGTH, _MAX_LENGTH, _MAX_WHITE_LENGTH))

_MAX_SPARSE_FRACTION = 1 / 64  # of candidates, below which a list of them is faster than a mask
_SENSOR_FILLS: dict[str | None, tuple[float, ...]] = {s.name: s.fill for s in SENSORS}


@dataclass(frozen=True)
class FillRule:
    """When a connected region with `value` in all bands is fill.

    It must have `max_length`, or else border on a pixel beyond `tolerance` and either reach one
    of the minimums or touch two sides of the scene.
    """

    value: float
    tolerance: float  # a pixel this close to `value` indicates a clipped measurement
    max_length: int  # of the longer side of its bounding box
    min_length: float
    min_area: float
    min_edge_pixels: int  # on the border of the scene

    @classmethod
    def from_value(cls, value: float, dtype: np.dtype, band_count: int) -> FillRule:
        is_8_bit = dtype.itemsize == 1
        tolerance = 4 if is_8_bit else 0.0032 if dtype.kind == "f" else 32
        if is_8_bit and value > 0:  # roofs and clouds saturate
            return cls(
                value, tolerance, _MAX_WHITE_LENGTH, math.inf, math.inf, _MIN_WHITE_EDGE_PIXELS
            )
        # Water and shadow clip to 0 in one band or at 8 bits, but rarely otherwise.
        min_area = _MIN_ZERO_AREA if value == 0 and band_count > 1 and not is_8_bit else math.inf
        return cls(value, tolerance, _MAX_LENGTH, _MIN_GAP_LENGTH, min_area, _MIN_EDGE_PIXELS)


class FillMasks(NamedTuple):
    """Disjoint bool (y, x) masks. All other pixels are certain not to be fill."""

    fill: np.ndarray
    undecided: np.ndarray  # depends on pixels outside the box


def has_explicit_nodata(scene: Scene, band: Band) -> bool:
    """Return whether the `nodata` setting or a catalogue adds a value to the sensor's own fill."""
    return any(value not in _SENSOR_FILLS.get(scene.sensor, ()) for value in band.fill)


def find_candidates(pixels: np.ndarray, tagged: Collection[float]) -> dict[FillRule, np.ndarray]:
    """Return where all bands of (band, y, x) have a rule's value, except for `tagged` values."""
    values = set(_REGION_VALUES)
    if pixels.dtype.kind != "f":
        limits = np.iinfo(pixels.dtype)
        values |= {limits.min, limits.max}
    elif len(pixels) == 1:  # an index, a probability or a mask, where 0 is an ordinary value
        values.remove(0)
    candidates = {}
    for value in select_values_in_range(pixels[0], values.difference(tagged)):
        mask = pixels[0] == value
        for plane in pixels[1:]:
            if mask.any():
                mask &= plane == value
        if pixel_count := np.count_nonzero(mask):
            rule = FillRule.from_value(value, pixels.dtype, len(pixels))
            if pixel_count < _MAX_SPARSE_FRACTION * mask.size:
                _remove_small_regions(mask, min(rule.min_area, rule.min_length, rule.max_length))
            candidates[rule] = mask
    return candidates


def _remove_small_regions(mask: np.ndarray, min_area: float) -> None:
    """Clear the regions below `min_area` that do not touch the border of a sparse mask.

    They cannot be fill. 8-bit imagery has them throughout, and dense labelling would be slow.
    """
    from scipy.sparse import coo_array, csgraph

    (height, width), indexes = mask.shape, np.flatnonzero(mask)
    rows, columns = np.divmod(indexes, width)
    # Offsets that wrap around a row only join regions that touch the border anyway.
    neighbours = indexes[:, None] + (1, width - 1, width, width + 1)
    positions = np.searchsorted(indexes, neighbours).clip(max=len(indexes) - 1)
    is_edge = indexes[positions] == neighbours
    edges = np.nonzero(is_edge)[0], positions[is_edge]
    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(indexes),) * 2)
    _, labels = csgraph.connected_components(graph, directed=False)
    is_kept = np.bincount(labels) >= min_area
    is_kept[labels[np.isin(rows, (0, height - 1)) | np.isin(columns, (0, width - 1))]] = True
    mask[rows, columns] = is_kept[labels]


def classify_pixels(rule: FillRule, pixels: np.ndarray, box: Box, scene_box: Box) -> FillMasks:
    """Classify the (band, y, x) `pixels` of `box`, which lies within `scene_box`.

    Every criterion is monotonic in the visible part of a region, so a decided pixel has the same
    result in any other box.
    """
    is_equal = (pixels == rule.value).all(axis=0)
    if max(box.shape) >= rule.max_length + 2 and min(box.shape) > 2 and is_equal.all():
        return FillMasks(is_equal, ~is_equal)
    is_close = ~is_equal
    for plane in pixels:
        is_close &= (plane >= rule.value - rule.tolerance) & (plane <= rule.value + rule.tolerance)

    # The neighbours of these pixels are all in `box`, or outside the scene.
    inner = Box(*(
        edge if edge == limit else edge + step
        for edge, limit, step in zip(box, scene_box, (1, 1, -1, -1), strict=True)
    ))  # fmt: skip
    is_unknown = np.ones(box.shape, bool)
    if inner.area:
        is_unknown[inner.within(box)] = False
    # Clipped measurements alternate with close values, and must not connect into regions.
    is_core = is_equal & ~_dilate(is_close) & ~is_unknown

    fill = np.zeros(box.shape, bool)
    if is_core.any():
        is_abrupt, is_open = _dilate(~is_equal), _dilate(is_unknown)
        fill, is_incomplete = _classify_regions(rule, is_core, is_abrupt, is_open, box, scene_box)
        fill = _dilate(fill) & is_equal
        is_unknown |= is_incomplete
    return FillMasks(fill, _dilate(is_unknown) & is_equal & ~fill)


def _classify_regions(
    rule: FillRule,
    is_core: np.ndarray,
    is_abrupt: np.ndarray,
    is_open: np.ndarray,
    box: Box,
    scene_box: Box,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the regions of `is_core` that are fill, and the others that touch `is_open`."""
    from scipy import ndimage  # slow to import, and most imagery never gets here

    labels, region_count = ndimage.label(is_core, np.ones((3, 3)))

    def count_pixels(selected_labels: np.ndarray) -> np.ndarray:
        return np.bincount(selected_labels, minlength=region_count + 1)

    spans = ndimage.find_objects(labels)
    lengths = np.array([0, *(max(y.stop - y.start, x.stop - x.start) for y, x in spans)])
    sides = labels[0], labels[:, 0], labels[-1], labels[:, -1]
    # A scene of one row or column would otherwise touch two sides with every pixel.
    edge_counts = np.array([
        count_pixels(side) * (edge == limit and size > 1)
        for side, edge, limit, size in zip(sides, box, scene_box, scene_box.shape * 2, strict=True)
    ])  # fmt: skip
    core_labels = labels[is_core]
    is_fill = (
        (lengths >= rule.min_length)
        | (count_pixels(core_labels) >= rule.min_area)
        | (edge_counts.sum(axis=0) >= rule.min_edge_pixels)
        | (np.count_nonzero(edge_counts, axis=0) > 1)
    )
    is_fill &= count_pixels(labels[is_core & is_abrupt]) > 0
    is_fill |= lengths >= min(rule.max_length, max(scene_box.shape))
    is_incomplete = ~is_fill & (count_pixels(labels[is_core & is_open]) > 0)
    fill, incomplete = np.zeros_like(is_core), np.zeros_like(is_core)
    fill[is_core], incomplete[is_core] = is_fill[core_labels], is_incomplete[core_labels]
    return fill, incomplete


def _dilate(mask: np.ndarray) -> np.ndarray:
    """Dilate by a 3 x 3 square, many times faster than scipy.ndimage does."""
    rows = mask.copy()
    rows[1:] |= mask[:-1]
    rows[:-1] |= mask[1:]
    result = rows.copy()
    result[:, 1:] |= rows[:, :-1]
    result[:, :-1] |= rows[:, 1:]
    return result
