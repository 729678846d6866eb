"""Reads the fixed patches of a cell that calibration is fitted to, on one geometry."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from raycd.aligners.protocol import RELIABLE
from raycd.core.box import Box, get_bounding_box
from raycd.core.image import NO_DATA
from raycd.core.transfer import download_tensors
from raycd.detectors import cover
from raycd.detectors.neighbourhood import measure_roughness
from raycd.pipeline.alignment.tiles import get_node_box
from raycd.pipeline.alignment.tracker import AlignmentContext, TileTracker
from raycd.pipeline.calibration_field import MAX_PATCHES, PATCH_SIDE, Cell
from raycd.pipeline.decode import Atlas, ImageSource
from raycd.pipeline.resample import (
    ResamplingPlan,
    Windows,
    clip_boxes,
    cut_node_windows,
    plan_resampling,
)
from raycd.pipeline.spec import MAX_SITE_SHIFT, Pipeline

DENSE_PATCHES_PER_SIDE = 48
SCAN_BATCH_SIZE = 8 * DENSE_PATCHES_PER_SIDE  # patches
MIN_TEXTURED_FRACTION = 0.1  # of a patch: more than a ship or a wake covers
# A site lies in the middle of a source tile, as most COGs have them, with room to be shifted.
SITE_SIDE, SITE_SPACING = 160, 512


class PatchSampler:
    """Samples patches through the fields of the grid's tiles, or as they lie without alignment."""

    def __init__(
        self, pipeline: Pipeline, context: AlignmentContext | None, patches: Sequence[Box]
    ) -> None:
        self.patches, self._pipeline, self._context = np.array(patches), pipeline, context

    @classmethod
    def from_cell(
        cls, pipeline: Pipeline, context: AlignmentContext | None, cell: Cell
    ) -> PatchSampler:
        box = pipeline.cells.get_box(cell)
        per_side = min(max(max(box.shape) // 1024, 6), 8)
        if context and pipeline.uses_sites:
            return SiteSampler(pipeline, context, cell, per_side)
        return cls(pipeline, context, _spread_squares(box, per_side))

    def make_dense(self, source: ImageSource, cell: Box, date: int) -> PatchSampler | None:
        """Return a sampler of where a date has data, for a corridor or a sliver between patches."""
        if not len(squares := self._find_dense_squares(cell, date)):
            return None
        plan = plan_resampling(squares, None, self._pipeline.shape)
        quality = source.resample(date, plan, is_scattered=True).quality
        if quality is not None:
            squares = squares[(quality != NO_DATA).flatten(1).any(1).cpu().numpy()]
        if not len(squares := squares[:: len(squares) // MAX_PATCHES + 1]):
            return None
        return self._make_aligned(source, squares, date)

    def make_textured(
        self, source: ImageSource, cell: Box, date: int, sample: Windows
    ) -> PatchSampler | None:
        """If `sample` shows only a uniform cover, return a sampler of other ground and its border.

        This finds an island or a coast that lies between the patches.
        """
        clear = np.ones(sample.pixels.shape[2:], bool)
        clear = clear if sample.clear is None else sample.clear[0, 0].numpy()
        if clear.size >= cell.area or clear.sum() < PATCH_SIDE**2:
            return None
        roughness = cover.find_uniform_roughness(sample.pixels[0].numpy(), clear)
        if roughness is None or not len(squares := self._find_dense_squares(cell, date)):
            return None
        batches = np.split(squares, range(SCAN_BATCH_SIZE, len(squares), SCAN_BATCH_SIZE))
        min_roughness = cover.ROUGHNESS_MARGIN * roughness
        fractions = [self._measure_fractions(source, b, date, min_roughness) for b in batches]
        rough_fraction, clear_fraction = np.concatenate(fractions, 1)
        is_textured = rough_fraction > MIN_TEXTURED_FRACTION
        if not len(textured := squares[is_textured]):
            return None
        textured = textured[:: 2 * len(textured) // MAX_PATCHES + 1]
        uniform = squares[~is_textured & (clear_fraction > 0.5)]
        distances = np.abs(uniform[:, None] - textured).max(2).min(1)
        nearest = uniform[np.argsort(distances, kind="stable")[: max(len(textured), 8)]]
        return self._make_aligned(source, np.concatenate([textured, nearest]), date)

    def _find_dense_squares(self, cell: Box, date: int) -> np.ndarray:
        squares = np.array(_spread_squares(cell, DENSE_PATCHES_PER_SIDE))
        return squares[self._pipeline.scenes.touches_each(date, squares)]

    def _measure_fractions(
        self, source: ImageSource, squares: np.ndarray, date: int, min_roughness: float
    ) -> np.ndarray:
        """Return (2, square): the fractions above `min_roughness`, and those that are clear."""
        plan = plan_resampling(squares, None, self._pipeline.shape)
        windows = source.resample(date, plan, is_scattered=True)
        brightness = windows.pixels.mean(1, keepdim=True)
        if windows.clear is not None:
            brightness = brightness.where(windows.clear, torch.nan)
        masks = [measure_roughness(brightness) > min_roughness, brightness.isfinite()]
        return torch.stack(masks).flatten(2).float().mean(2).cpu().numpy()

    def _make_aligned(self, source: ImageSource, squares: np.ndarray, date: int) -> PatchSampler:
        if self._context:
            find_tiles = self._context.alignment.tiles.find_tiles
            tiles = sorted({tile for box in squares.tolist() for tile in find_tiles(Box(*box))})
            TileTracker.from_tiles(self._context, tiles, date).align_until(source, date + 1)
        return PatchSampler(self._pipeline, self._context, squares.tolist())

    def load_atlas(self, source: ImageSource, date: int) -> Atlas:
        """Load what `advance` and `sample` read of a date."""
        return source.loader.load_atlas(date, self._plan(date).source_boxes)

    def advance(self, source: ImageSource, date: int) -> None:
        """Prepare for sampling a date and the earlier ones. Call it for each date in order."""

    def sample(self, source: ImageSource, date: int) -> Windows:
        """Return the patches on the host, one below the other as a single window."""
        windows = source.resample(date, self._plan(date), is_scattered=True)
        tensors = [windows.pixels] if windows.quality is None else [windows.pixels, windows.quality]
        stacked = download_tensors(
            [tensor.transpose(0, 1).flatten(1, 2)[None] for tensor in tensors]
        )
        pixels, *quality = map(torch.from_numpy, stacked)
        return Windows(pixels, quality[0] if quality else None)

    def _plan(self, date: int) -> ResamplingPlan:
        return plan_resampling(self.patches, self._get_shifts(date), self._pipeline.shape)

    def _get_shifts(self, date: int) -> np.ndarray | None:
        if not self._context:
            return None
        records = self._context.records
        if self._pipeline.uses_sites:  # only the tiles under the patches are aligned
            parts = [(Box(*box), np.array([box])) for box in self.patches.tolist()]
        else:
            parts = [(get_bounding_box(self.patches), self.patches)]
        return np.concatenate(
            [
                cut_node_windows(records.get_field(date, area).shift, get_node_box(area), boxes)
                for area, boxes in parts
            ]
        )


class SiteSampler(PatchSampler):
    """Aligns a small site around each patch, so that a large cell is sampled without reading it."""

    def __init__(
        self, pipeline: Pipeline, context: AlignmentContext, cell: Cell, per_side: int
    ) -> None:
        box, grid = pipeline.cells.get_box(cell), Box.of(pipeline.shape)
        self._sites = _spread_sites(box, per_side, grid)
        margins = np.maximum(np.subtract(self._sites[0].shape, PATCH_SIDE), 0) // 2 // 32 * 32
        patch = Box.of((PATCH_SIDE, PATCH_SIDE)).moved(*margins.tolist())
        super().__init__(pipeline, context, [patch.moved(*site[:2]) & grid for site in self._sites])
        self._records, self._patch = context.records, patch & Box.of(self._sites[0].shape)
        self._series = context.records.make_series(
            "records/sites/{}-{}".format(*cell), self._sites, box
        )
        self._tracker = TileTracker(context, [self._series], pipeline.step_count, is_sampling=True)

    def load_atlas(self, source: ImageSource, date: int) -> Atlas:
        boxes = np.array([site.grown(MAX_SITE_SHIFT + 32) for site in self._sites])
        return source.loader.load_atlas(date, clip_boxes(boxes, self._pipeline.shape))

    def advance(self, source: ImageSource, date: int) -> None:
        self._tracker.align_until(source, date + 1)

    def _get_shifts(self, date: int) -> np.ndarray:
        """A site that did not match takes the median shift of those that share its anchor."""
        results, nodes = self._records.get(self._series, date), get_node_box(self._patch).slices
        shifts = np.stack([result.field.shift[:, *nodes] for result in results])
        is_locked = np.array([result.field.support.max() >= RELIABLE for result in results])
        anchors = np.array([(*result.state.anchors, date)[0] for result in results])
        for anchor in set(anchors[~is_locked]) & set(anchors[is_locked]):
            median = np.median(shifts[is_locked & (anchors == anchor)], (0, 2, 3))
            shifts[~is_locked & (anchors == anchor)] = median[:, None, None]
        return shifts


def _spread_starts(low: int, high: int, count: int, step: int) -> list[int]:
    centres = low + (np.arange(count) + 0.5) * (high - low) / count
    return [int(centre) // step * step for centre in centres]


def _spread_squares(cell: Box, per_side: int) -> list[Box]:
    """Return evenly spread patches of one size, which straddle no tile of a source on the grid."""

    def get_starts(low: int, high: int) -> list[int]:
        starts, last = _spread_starts(low, high, per_side, PATCH_SIDE), max(high - PATCH_SIDE, low)
        return sorted({min(max(start, low), last) for start in starts})

    return [
        Box.of((PATCH_SIDE, PATCH_SIDE)).moved(top, left) & cell
        for top in get_starts(cell.top, cell.bottom)
        for left in get_starts(cell.left, cell.right)
    ]


def _spread_sites(cell: Box, per_side: int, grid: Box) -> list[Box]:
    def get_starts(axis: int) -> list[int]:
        last = max(grid.shape[axis] - SITE_SIDE, 0) // 32 * 32
        margin = (SITE_SPACING - SITE_SIDE) // 2 // 32 * 32
        starts = _spread_starts(cell[axis], cell[axis + 2], per_side, SITE_SPACING)
        return sorted({min(start + margin, last) for start in starts})

    site = Box.of((SITE_SIDE, SITE_SIDE))
    return [site.moved(top, left) & grid for top in get_starts(0) for left in get_starts(1)]
