"""How far each date was moved, and how well that went."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raycd.aligners.protocol import RELIABLE
from raycd.pipeline.alignment.fields import ShiftField


@dataclass(frozen=True)
class ShiftSummary:
    """Medians over one date, in pixels."""

    dx: float
    dy: float
    shift: float  # its length
    residual: float | None  # of the matches from the field; None if nothing was matched
    reliable: float  # the fraction of the field

    @classmethod
    def from_field(cls, field: ShiftField, residual: float) -> ShiftSummary:
        dx, dy, length = (float(np.median(part)) for part in (*field.shift, np.hypot(*field.shift)))
        reliable = float((field.support >= RELIABLE).mean())
        return cls(dx, dy, length, None if math.isnan(residual) else residual, reliable)

    @classmethod
    def from_tiles(cls, tiles: Sequence[ShiftSummary]) -> ShiftSummary:
        """Of the tiles that matched, if any did."""
        matched = [tile for tile in tiles if tile.residual is not None]

        def get_median(name: str) -> float:
            return round(statistics.median(getattr(tile, name) for tile in matched or tiles), 3)

        reliable = round(statistics.fmean(tile.reliable for tile in tiles), 3)
        residual = get_median("residual") if matched else None
        return cls(get_median("dx"), get_median("dy"), get_median("shift"), residual, reliable)
