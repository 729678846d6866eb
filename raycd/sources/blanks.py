"""Chunks of a Zarr array that hold nothing but its fill value."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import xarray as xr

from raycd.core.box import Box


@dataclass(frozen=True, eq=False)
class Blanks:
    """Zarr stores no such chunk, so it cannot be told from one that was lost or never written.

    They are found by value, since no listing shows the inside of a shard, or a web server.
    """

    variable: xr.Variable  # lazy, as it is stored
    dims: tuple[Hashable, ...]  # its names for time, band, y and x; it may lack the first two
    chunks: tuple[int, ...]  # along those
    fill: Any

    @classmethod
    def of(cls, image: xr.DataArray, dims: tuple[Hashable, ...]) -> Self | None:
        """None where the fill value means no data anyway, or is as good a value as the other."""
        declared = image.attrs.get("_FillValue")  # in Zarr v2, this is the fill value
        fill = image.encoding.get("fill_value", declared or 0)
        if fill == declared or np.isnan(fill) or image.dtype == bool:
            return None
        sizes = dict(zip(image.dims, image.encoding["chunks"], strict=True))
        return cls(image.variable, dims, tuple(sizes.get(dim, 1) for dim in dims), fill)

    def within(self, time: int, band: int, window: Box, plane: np.ndarray) -> np.ndarray | None:
        """Where a window lies in such chunks, if anywhere. `plane` is what was read from it."""
        filled = plane == self.fill
        if not filled.any():
            return None
        depth, count, height, width = self.chunks
        blank = np.zeros(window.shape, bool)
        for top in range(window.top // height * height, window.bottom, height):
            for left in range(window.left // width * width, window.right, width):
                part = (Box(top, left, top + height, left + width) & window).within(window)
                corner = time // depth * depth, band // count * count, top, left
                blank[part] = filled[part].all() and _is_blank(self, corner)
        return blank


@lru_cache(4096)
def _is_blank(blanks: Blanks, corner: tuple[int, ...]) -> bool:
    spans = zip(blanks.dims, corner, blanks.chunks, strict=True)
    chunk = {dim: slice(start, start + size) for dim, start, size in spans}
    return bool((blanks.variable.isel(chunk, missing_dims="ignore").values == blanks.fill).all())
