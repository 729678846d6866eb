"""Decodes the scenes of a layer into one window of its lattice, in jobs that threads can share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from raycd.core.box import Box, get_bounding_box
from raycd.sources.cut import either, find_missing
from raycd.sources.fill_search import FillSearch
from raycd.sources.sheet import Fetch, Layer, Part

_JOB_PIXELS = 2**21  # few enough to stay in GDAL's cache until the mask band is read


@dataclass(frozen=True)
class PasteTarget:
    """The arrays that receive a window of a layer's lattice. The first valid pixel wins."""

    layer: Layer
    window: Box
    pixels: np.ndarray  # (band, y, x)
    missing: np.ndarray  # bool (y, x), true until a scene has supplied the pixel

    def get_overlap(self, scene_index: int) -> Box:
        overlap = self.window
        for part in self.layer.tiles[scene_index]:
            overlap &= part.box
        return overlap

    def create_fill_search(self, scene_index: int) -> FillSearch | None:
        parts = self.layer.tiles[scene_index]
        if not all(part.detects_fill for part in parts):
            return None
        return FillSearch(parts, self.window, self.missing)

    def paste_scene(
        self, scene_index: int, region: Box, fetch: Fetch, search: FillSearch | None
    ) -> None:
        rows, columns = region.within(self.window)
        missing, target = self.missing[rows, columns], self.pixels[:, rows, columns]
        if not missing.any():
            if search:
                search.add_skipped_box(region)
            return
        out = target if missing.all() else np.empty_like(target)
        gaps, start = None, 0
        for part in self.layer.tiles[scene_index]:
            cut = fetch(part, part.local(region), out[start : start + len(part.indexes)])
            gaps = either(gaps, find_missing(cut, part.fills, part.colour))
            start += len(part.indexes)
        if search:
            search.add_pixels(region, out, gaps)
        if out is not target:
            np.copyto(target, out, where=missing)
        if gaps is None:
            missing[:] = False
        else:
            missing &= gaps


@dataclass(frozen=True)
class PasteJob:
    """Whole chunks of one scene, for all the layers that share their lattice."""

    scene_index: int
    regions: list[tuple[PasteTarget, Box, FillSearch | None]]

    @property
    def requests(self) -> list[tuple[Part, Box]]:
        return [
            (part, part.local(region))
            for target, region, _ in self.regions
            for part in target.layer.tiles[self.scene_index]
        ]

    def run(self, fetch: Fetch) -> None:
        for target, region, search in self.regions:
            target.paste_scene(self.scene_index, region, fetch, search)


def get_fill_searches(jobs: Iterable[PasteJob]) -> list[FillSearch]:
    """Return the searches that must be passed to `mask_fill` after `jobs` have run."""
    return list(dict.fromkeys(search for job in jobs for *_, search in job.regions if search))


def make_paste_waves(sheets: Sequence[Sequence[PasteTarget]]) -> list[list[PasteJob]]:
    """Return lists of jobs to run in order. The jobs of one list write disjoint pixels.

    Args:
        sheets: For each sheet, the targets of its layers.
    """
    waves: dict[int, list[PasteJob]] = defaultdict(list)
    for targets in sheets:
        by_lattice = defaultdict(list)
        for target in targets:
            warp = target.layer.warp
            by_lattice[warp and id(warp.source)].append(target)
        for group in by_lattice.values():
            for wave, job in _make_jobs(group):
                waves[wave].append(job)
    return [waves[wave] for wave in sorted(waves)]


def _make_jobs(targets: Sequence[PasteTarget]) -> Iterator[tuple[int, PasteJob]]:
    """A scene runs one wave after the earlier scenes that it overlaps."""
    scenes = targets[0].layer.tiles
    boxes, waves = np.zeros((4, len(scenes)), int), np.full(len(scenes), -1)
    for index, parts in enumerate(scenes):
        overlaps = [(t, box) for t in targets if (box := t.get_overlap(index)).area]
        if not overlaps:
            continue
        area, (top, left, bottom, right) = get_bounding_box(box for _, box in overlaps), boxes
        meets = (top < area.bottom) & (bottom > area.top) & (left < area.right)
        waves[index] = waves[meets & (right > area.left)].max(initial=-1) + 1
        boxes[:, index] = area
        searches = [(target, box, target.create_fill_search(index)) for target, box in overlaps]
        for piece in _split_by_chunks(area, parts[0]):
            regions = [
                (t, box & piece, search) for t, box, search in searches if (box & piece).area
            ]
            yield int(waves[index]), PasteJob(index, regions)


def _split_by_chunks(area: Box, part: Part) -> list[Box]:
    if part.chunk_shape is None:
        return [area]
    height, width = part.chunk_shape
    width *= max(_JOB_PIXELS // (height * width), 1) if width < part.box.shape[1] else 1
    height *= max(_JOB_PIXELS // (height * min(width, area.shape[1])), 1)

    def get_spans(low: int, high: int, origin: int, step: int) -> Iterator[tuple[int, int]]:
        return pairwise([low, *range(low + step - (low - origin) % step, high, step), high])

    rows = get_spans(area.top, area.bottom, part.box.top, height)
    columns = get_spans(area.left, area.right, part.box.left, width)
    return [
        Box(top, left, bottom, right) for (top, bottom), (left, right) in product(rows, columns)
    ]
