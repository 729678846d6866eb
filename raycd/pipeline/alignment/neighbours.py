"""Gives a tile that is first observed on a later date the geometry of the tiles nearby."""

from __future__ import annotations

import itertools

from torch import Tensor

from raycd.aligners.protocol import RELIABLE, match_pair
from raycd.core.box import Box
from raycd.pipeline.alignment.inputs import extract_features, get_aligner
from raycd.pipeline.alignment.spec import Alignment
from raycd.pipeline.decode import ImageSource
from raycd.pipeline.scene_index import REFERENCE

MAX_ATTEMPTS = 3
MIN_COMMON_FRACTION = 0.02  # of a tile, which must be clear on both dates


def find_neighbour_offset(
    alignment: Alignment, source: ImageSource, box: Box, date: int
) -> tuple[int, Tensor] | None:
    """Return the earliest date that a tile near `box` matches `date` with, and the (dx, dy)."""

    def touches(index: int, area: Box) -> bool:
        stack = alignment.reference if index == REFERENCE else alignment.stack
        assert stack
        return any((placed.box & area).area for placed in stack.dates[max(index, 0)].scenes)

    def is_clear_on_both(earlier: int, area: Box) -> bool:
        if (
            not touches(earlier, area)
            or not (clear := source.loader.read_unmasked(earlier, area)).any()
        ):
            return False
        return bool((clear & source.loader.read_unmasked(date, area)).mean() > MIN_COMMON_FRACTION)

    earlier_dates = [REFERENCE] * bool(alignment.reference) + list(range(date))
    areas = [area for area in alignment.tiles.find_neighbours(box) if touches(date, area)]
    candidates = (
        pair for pair in itertools.product(earlier_dates, areas) if is_clear_on_both(*pair)
    )
    for earlier, area in itertools.islice(candidates, MAX_ATTEMPTS):
        maps = (extract_features(alignment, n, source.read_box(n, area)) for n in (earlier, date))
        flow = match_pair(get_aligner(alignment, date), *maps)
        if (reliable := flow.support >= RELIABLE).any():
            return earlier, flow.shift[:, reliable].median(dim=1).values.cpu()
    return None
