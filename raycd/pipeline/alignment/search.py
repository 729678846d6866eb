"""The rotation, scale and large offset of a whole date, found on overviews."""

from __future__ import annotations

import math
import threading

import numpy as np
from cachetools import LRUCache
from torch import Tensor
from torch.nn import functional

from raycd.aligners.overall import overall
from raycd.core.box import Box
from raycd.core.tensors import to_weights
from raycd.pipeline.decode import ImageSource

MAX_OVERVIEW_SIDE = 1024
READ_SIDE = 2048  # about so many pixels a side are reduced at once

type Overview = tuple[Tensor, Tensor]  # means of clear pixels, and where most pixels are clear


class PoseSearch:
    """The tiles of an area share a result, and its dates share the reference's overview."""

    def __init__(self, is_expected: bool) -> None:
        """With `is_expected`, the job asked for the search, and less evidence is enough."""
        self._is_expected = is_expected
        self._poses: LRUCache[tuple[Box, int, int], np.ndarray | None] = LRUCache(4096)
        self._overviews: LRUCache[tuple[Box, int], Overview] = LRUCache(2)
        self._lock = threading.Lock()

    def find_pose(
        self, source: ImageSource, area: Box, reference_date: int, date: int
    ) -> np.ndarray | None:
        """Return the (2, 3) matrix with aligned(p) = moving(matrix @ (x, y, 1)), in grid pixels."""
        key = area, reference_date, date
        with self._lock:
            if key not in self._poses:
                reference, moving = (self._get_overview(source, area, n) for n in key[1:])
                matrix = overall(*reference, *moving, self._is_expected)
                self._poses[key] = None if matrix is None else _to_grid_pixels(matrix, area)
            return self._poses[key]

    def _get_overview(self, source: ImageSource, area: Box, date: int) -> Overview:
        if (area, date) not in self._overviews:
            self._overviews[area, date] = _make_overview(source, area, date)
        return self._overviews[area, date]


def _get_factor(area: Box) -> int:
    return min(math.ceil(max(area.shape) / MAX_OVERVIEW_SIDE), *area.shape)


def _to_grid_pixels(matrix: Tensor, area: Box) -> np.ndarray:
    factor = _get_factor(area)
    centre = (factor - 1) / 2
    to_grid = np.array([[factor, 0, area.left + centre], [0, factor, area.top + centre], [0, 0, 1]])
    return (to_grid @ np.vstack([matrix.cpu().numpy(), [0, 0, 1]]) @ np.linalg.inv(to_grid))[:2]


def _make_overview(source: ImageSource, area: Box, date: int) -> Overview:
    factor, side = _get_factor(area), READ_SIDE // _get_factor(area)
    extent = Box.of((area.shape[0] // factor, area.shape[1] // factor))
    means = None
    for part in extent.tiled((side, side)):
        window = source.read_box(date, part.scaled(factor).moved(area.top, area.left))
        if means is None:
            means = window.pixels.new_ones(window.pixels.shape[1] + 1, *extent.shape)
        pixels, clear = window.pixels, window.clear
        if clear is not None:
            pixels = pixels.where(clear, 0)
            means[-1:, *part.slices] = functional.avg_pool2d(to_weights(clear), factor)[0]
        means[:-1, *part.slices] = functional.avg_pool2d(pixels, factor)[0]
    assert means is not None
    return means[:-1] / means[-1].clamp(min=1e-6), means[-1] > 0.5
