"""Joins overlapping windows into one image, on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from raycd.core.box import Box
from raycd.core.trees import Array
from raycd.inference.windows import WindowAxis, WindowGrid

_get_weights = lru_cache(4096)(WindowAxis.get_weights)
_get_core = lru_cache(4096)(WindowAxis.get_core)


@dataclass(frozen=True)
class WindowLayout:
    """Where a batch of windows lies in an image. Upload it before use.

    A CPU takes the windows one by one as slices, and a GPU all at once by their indexes.
    """

    origins: Array  # int64 (window, 2): the row and column in the image
    cores: Array  # int64 (window, axis, 2): the span of each window that no other is nearer to
    row_weights: Array  # float32 (window, 1, y, 1)
    column_weights: Array  # float32 (window, 1, 1, x)

    @classmethod
    def from_windows(cls, grid: WindowGrid, windows: Sequence[Box], image: Box) -> WindowLayout:
        (rows, columns), corners = grid.axes, np.array(windows)[:, :2]
        spans = [((rows, w.top, w.bottom), (columns, w.left, w.right)) for w in windows]
        cores = np.array([[_get_core(*span) for span in pair] for pair in spans])
        down, across = (np.stack([_get_weights(*pair[n]) for pair in spans]) for n in (0, 1))
        cores -= corners[..., None]
        return cls(corners - image[:2], cores, down[:, None, :, None], across[:, None, None])

    def accumulate(self, target: Tensor, values: Tensor) -> None:
        """Add weighted (window, channel, y, x), which may be padded, to a contiguous image."""
        height, width = self.row_weights.shape[2], self.column_weights.shape[3]
        values, weights = values[..., :height, :width], self.row_weights * self.column_weights
        if target.is_cpu:
            for index, (top, left) in enumerate(self.origins.tolist()):
                view = target[:, top : top + height, left : left + width]
                view.addcmul_(values[index], weights[index])
            return
        rows, columns = self._get_pixel_indexes()
        indexes = columns.add(rows, alpha=target.shape[2]).flatten()
        target.flatten(1).index_add_(1, indexes, (values * weights).transpose(0, 1).flatten(1))

    def write_cores(self, target: Tensor, values: Tensor | int) -> None:
        """Copy the core of each (window, 1, y, x) into (y, x), which has a spare last row."""
        height, width = self.row_weights.shape[2], self.column_weights.shape[3]
        if target.is_cpu:
            for index, (corner, core) in enumerate(
                zip(self.origins.tolist(), self.cores.tolist(), strict=True)
            ):
                box = Box(core[0][0], core[1][0], core[0][1], core[1][1])
                part = values[index, 0, *box.slices] if isinstance(values, Tensor) else values
                target[box.moved(*corner).slices] = part
            return
        rows, columns = self._get_pixel_indexes()
        cores = (self.cores + self.origins[..., None])[..., None, None]
        in_rows = (rows >= cores[:, 0, 0]) & (rows < cores[:, 0, 1])
        in_columns = (columns >= cores[:, 1, 0]) & (columns < cores[:, 1, 1])
        rows = rows.where(in_rows & in_columns, len(target) - 1)
        if not isinstance(values, Tensor):
            values = target.new_full((1, 1, 1, 1), values)
        indexes = rows.mul_(target.shape[1]).add_(columns)
        values = values[:, 0, :height, :width].expand_as(indexes)
        target.view(-1).scatter_(0, indexes.flatten(), values.flatten())

    def _get_pixel_indexes(self) -> tuple[Tensor, Tensor]:
        """Return the rows (window, y, 1) and the columns (window, 1, x) in the image."""
        height, width = self.row_weights.shape[2], self.column_weights.shape[3]
        steps = torch.arange(max(height, width), device=self.origins.device)
        indexes = self.origins[..., None] + steps
        return indexes[:, 0, :height, None], indexes[:, 1, None, :width]
