"""Feature maps of tiles: of the date in hand, and of the earlier dates that it is matched with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from raycd.aligners.protocol import FeatureMap, Reference
from raycd.core.box import Box
from raycd.core.tensors import DeviceImage, gather_windows, may_contain
from raycd.core.transfer import upload_arrays
from raycd.pipeline.alignment.inputs import extract_features, get_aligner
from raycd.pipeline.alignment.spec import Alignment
from raycd.pipeline.decode import ImageSource
from raycd.pipeline.resample import plan_resampling
from raycd.pipeline.scene_index import REFERENCE

type PrepareFunction = Callable[[FeatureMap], Reference]


@dataclass
class Anchor:
    """The mosaic of a tile's dates, in which the earliest valid pixel wins."""

    dates: tuple[int, ...]
    feature_map: FeatureMap
    transforms: dict[PrepareFunction, tuple[Tensor, ...]] = field(default_factory=dict)


class TileFeatures:
    """Extracts features in batches, and keeps each tile's anchor and its spectra between dates.

    A tile is identified by its box. Threads may share this object if they work on different tiles.
    """

    def __init__(
        self, alignment: Alignment, get_shift: Callable[[Box, int], np.ndarray], is_scattered: bool
    ) -> None:
        """`get_shift` returns a tile's field on a date. See `ImageSource` for `is_scattered`."""
        self._alignment, self._get_shift, self._is_scattered = alignment, get_shift, is_scattered
        self._anchors: dict[Box, Anchor] = {}
        self._recent: dict[Box, dict[int, FeatureMap]] = defaultdict(dict)
        self._origins: tuple[bytes, Tensor] | None = None

    def extract(
        self, source: ImageSource, date: int, boxes: Sequence[Box], shifts: np.ndarray | None = None
    ) -> FeatureMap:
        """Return the features of tiles as they lie, or moved by (tile, 2, row, column) shifts."""
        if shifts is not None:
            plan = plan_resampling(boxes, shifts, source.loader.grid_shape)
            windows = source.resample(date, plan, self._is_scattered)
            return extract_features(self._alignment, date, windows)
        image, origins = self.locate_tiles(source, date, boxes)
        shape, units, clear = boxes[0].shape, image.units, None
        if image.quality is not None:
            quality = gather_windows(image.quality[None], origins, shape)[:, 0]
            clear = ~quality.bool() if may_contain(quality) else None
        if clear is not None and not may_contain(clear):
            return FeatureMap(torch.zeros(2).expand(*clear.shape, 2), clear)
        pixels = gather_windows(image.pixels, origins, shape)
        if self._is_scattered:  # an atlas is physical, and rounding must not depend on the source
            pixels, units = image.to_physical(pixels.float()), None
        return get_aligner(self._alignment, date).extract_features(pixels, clear, units)

    def get_aligned(self, source: ImageSource, dates: Mapping[Box, int]) -> list[FeatureMap]:
        """Return the float16 features of each tile on its date, on the reference geometry."""
        found = {box: self._recent[box].get(date) for box, date in dates.items()}
        batches = defaultdict(list)
        for box, date in dates.items():
            if found[box] is None:
                batches[date, date != REFERENCE and self._get_shift(box, date).any()].append(box)
        for (date, is_shifted), boxes in batches.items():
            shifts = np.stack([self._get_shift(box, date) for box in boxes]) if is_shifted else None
            found.update(zip(boxes, _split(self.extract(source, date, boxes, shifts)), strict=True))
        return [feature_map for feature_map in found.values() if feature_map is not None]

    def remember(self, box: Box, date: int, feature_map: FeatureMap) -> None:
        """Keep aligned features, so that `get_aligned` need not decode their date again."""
        self._recent[box][date] = _split(feature_map)[0]

    def forget_all_but(self, box: Box, dates: Sequence[int | None]) -> None:
        self._recent[box] = {
            date: kept for date, kept in self._recent[box].items() if date in dates
        }

    def get_anchors(
        self, source: ImageSource, anchor_dates: Mapping[Box, tuple[int, ...]]
    ) -> dict[Box, Anchor]:
        """Return each tile's anchor, after adding the dates that it lacks."""
        remaining = {}
        for box, dates in anchor_dates.items():
            if box in self._anchors and dates[: len(held := self._anchors[box].dates)] != held:
                del self._anchors[box]
            remaining[box] = (
                dates[len(self._anchors[box].dates) :] if box in self._anchors else dates
            )
        for depth in range(max(map(len, remaining.values()), default=0)):
            layer = {box: dates[depth] for box, dates in remaining.items() if depth < len(dates)}
            for (box, date), added in zip(
                layer.items(), self.get_aligned(source, layer), strict=True
            ):
                old = self._anchors.get(box)
                self._anchors[box] = (
                    Anchor((*old.dates, date), _overlay(old.feature_map, added))
                    if old
                    else Anchor((date,), added)
                )
        return {box: self._anchors[box] for box in anchor_dates}

    def locate_tiles(
        self, source: ImageSource, date: int, boxes: Sequence[Box]
    ) -> tuple[DeviceImage, Tensor]:
        """Return an image that holds the tiles, and their int64 (tile, 2) origins in it."""
        image, offsets = source.find_windows(date, np.array(boxes), self._is_scattered)
        origins, cached = np.array(boxes)[:, :2] + offsets, self._origins
        if cached is None or cached[0] != origins.tobytes():  # usually those of the last date
            (tensor,) = upload_arrays([origins], source.loader.device)
            cached = self._origins = origins.tobytes(), tensor
        return image, cached[1]


def join_feature_maps(feature_maps: Sequence[FeatureMap]) -> FeatureMap:
    if len(feature_maps) == 1:
        return feature_maps[0]
    features = torch.cat([feature_map.features for feature_map in feature_maps])
    return FeatureMap(features, torch.cat([feature_map.valid for feature_map in feature_maps]))


def join_transforms(anchors: Sequence[Anchor], prepare: PrepareFunction) -> tuple[Tensor, ...]:
    """Return the anchors' transforms as one batch. Each is computed once, when first needed."""
    if missing := [anchor for anchor in anchors if prepare not in anchor.transforms]:
        batch = prepare(join_feature_maps([anchor.feature_map for anchor in missing])).transforms
        for index, anchor in enumerate(missing):
            anchor.transforms[prepare] = tuple(_copy_item(part, index) for part in batch)
    parts = zip(*(anchor.transforms[prepare] for anchor in anchors), strict=True)
    return tuple(items[0] if len(items) == 1 else torch.cat(items) for items in parts)


def join_anchors(anchors: Sequence[Anchor], prepare: PrepareFunction) -> Reference:
    feature_map = join_feature_maps([anchor.feature_map for anchor in anchors])
    return Reference(feature_map, join_transforms(anchors, prepare))


def _split(batch: FeatureMap) -> list[FeatureMap]:
    return [
        FeatureMap(batch.features[index, None].half(), _copy_item(batch.valid, index))
        for index in range(len(batch.valid))
    ]


def _copy_item(batch: Tensor, index: int) -> Tensor:
    """A view would keep the whole batch in memory."""
    return batch if len(batch) == 1 else batch[index, None].clone()


def _overlay(top: FeatureMap, bottom: FeatureMap) -> FeatureMap:
    features = torch.where(top.valid[..., None], top.features, bottom.features)
    return FeatureMap(features, top.valid | bottom.valid)
