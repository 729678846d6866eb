"""Applies the fill rules to a window of one scene, with the same result for any window.

Pixels that are decoded already decide nearly all candidates. More are requested only for a
candidate whose region is cut off by the border of the window before it is large enough.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_

import numpy as np

from raycd.core.box import Box
from raycd.core.threads import MapFunction
from raycd.sources.fill import HALO_SIZES, FillRule, classify_pixels, find_candidates
from raycd.sources.sheet import Fetch, Part

_CELL_SIZE = 512  # candidates are classified in cells that fit the CPU's cache

type Prefetch = Callable[[Sequence[tuple[Part, Box]]], Fetch]


@dataclass
class _Query:
    """The undecided candidates of one cell."""

    search: FillSearch
    rule: FillRule
    box: Box
    mask: np.ndarray


class FillSearch:
    """Collects the decoded pixels and the candidates of one scene, from any thread.

    Args:
        parts: The scene's bands on one lattice.
        window: The pixels of the lattice that `missing` holds.
        missing: bool (y, x), which is set where a candidate is fill.
    """

    def __init__(self, parts: Sequence[Part], window: Box, missing: np.ndarray) -> None:
        self.parts, self._window, self._missing = parts, window, missing
        self._scene_box = reduce(and_, (part.box for part in parts))
        self._tagged = reduce(and_, (set(values) for part in parts for values in part.fills))
        self.queries: list[_Query] = []
        self._decoded: list[tuple[Box, np.ndarray]] = []
        self._skipped: list[Box] = []

    def add_pixels(self, box: Box, pixels: np.ndarray, gaps: np.ndarray | None) -> None:
        """Find candidates in the (band, y, x) `pixels`, before `missing` is updated for them.

        `pixels` must not change until `mask_fill` returns. `gaps` are the scene's tagged no data.
        """
        self._decoded.append((box, pixels))
        for rule, mask in find_candidates(pixels, self._tagged).items():
            mask &= self._missing[box.within(self._window)]
            if gaps is not None:
                mask &= ~gaps
            for cell in box.tiled((_CELL_SIZE, _CELL_SIZE)):
                if (cell_mask := mask[cell.within(box)]).any():
                    self.queries.append(_Query(self, rule, cell, cell_mask))

    def add_skipped_box(self, box: Box) -> None:
        """Record a part of the window that was not decoded."""
        self._skipped.append(box)

    def classify_query(self, query: _Query, max_halo: int) -> None:
        """Classify in growing boxes. With a `max_halo` of 0, they stay within the window."""
        available, previous_box = self._window.grown(max_halo) & self._scene_box, None
        for halo in (max_halo,) if max_halo else HALO_SIZES:
            box = self._get_undecided_box(query).grown(halo) & available
            if box == previous_box or any((box & other).area for other in self._skipped):
                continue
            masks = classify_pixels(query.rule, self._get_pixels(box), box, self._scene_box)
            common, previous_box = box & query.box, box
            mask = query.mask[common.within(query.box)]
            # Not `|=`, which would race with another rule's query for the same cell.
            self._missing[common.within(self._window)][mask & masks.fill[common.within(box)]] = True
            mask &= masks.undecided[common.within(box)]
            if not mask.any():
                return

    def get_required_boxes(self, halo: int) -> list[Box]:
        """Return the boxes to decode for the pixels within `halo` of the undecided candidates."""
        required = [self._get_undecided_box(query).grown(halo) for query in self.queries]
        # Fixed boxes, so that the dates of an array's chunk share its cached pixels.
        inner = self._window & self._scene_box
        ring = _subtract_box(inner.grown(halo) & self._scene_box, inner)
        boxes = (box for side in ring for box in side.tiled((_CELL_SIZE, _CELL_SIZE)))
        return [b for b in (*boxes, *self._skipped) if any((b & r).area for r in required)]

    def decode_box(self, box: Box, fetch: Fetch) -> None:
        dtype, planes = self._decoded[0][1].dtype, []
        for part in self.parts:
            out = np.empty((len(part.indexes), *box.shape), dtype)
            planes.append(fetch(part, part.local(box), out).pixels)
        self._decoded.append((box, np.concatenate(planes)))
        self._skipped = [other for other in self._skipped if other != box]

    def _get_undecided_box(self, query: _Query) -> Box:
        return Box.around(query.mask).moved(query.box.top, query.box.left)

    def _get_pixels(self, box: Box) -> np.ndarray:
        first = self._decoded[0][1]
        result = np.empty((len(first), *box.shape), first.dtype)
        for source_box, pixels in self._decoded:
            if (common := source_box & box) == box:
                return pixels[:, *box.within(source_box)]
            if common.area:
                result[:, *common.within(box)] = pixels[:, *common.within(source_box)]
        return result


def mask_fill(searches: Sequence[FillSearch], prefetch: Prefetch, map_queries: MapFunction) -> None:
    """Decide all the candidates. The searches share each round of further reads."""
    for halo in (0, *HALO_SIZES[1:]):
        if not (searches := [search for search in searches if search.queries]):
            return
        if halo:
            boxes = [
                (search, box) for search in searches for box in search.get_required_boxes(halo)
            ]
            fetch = prefetch([(p, p.local(box)) for search, box in boxes for p in search.parts])
            for search, box in boxes:
                search.decode_box(box, fetch)
        queries = [query for search in searches for query in search.queries]
        list(map_queries(partial(_classify_query, max_halo=halo), queries))
        for search in searches:
            search.queries = [query for query in search.queries if query.mask.any()]


def _classify_query(query: _Query, max_halo: int) -> None:
    query.search.classify_query(query, max_halo)


def _subtract_box(outer: Box, inner: Box) -> Iterator[Box]:
    yield Box(outer.top, outer.left, inner.top, outer.right)
    yield Box(inner.top, outer.left, inner.bottom, inner.left)
    yield Box(inner.top, inner.right, inner.bottom, outer.right)
    yield Box(inner.bottom, outer.left, outer.bottom, outer.right)
