"""Windows of a tile's dates, as the frames that bridges, matchers and refiners take."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from raycd.aligners.dense import Frame
from raycd.aligners.protocol import FeatureMap
from raycd.core.box import Box
from raycd.pipeline.alignment.inputs import extract_features, make_frame
from raycd.pipeline.alignment.spec import Alignment
from raycd.pipeline.alignment.tiles import get_node_box
from raycd.pipeline.decode import Atlas, ImageSource
from raycd.pipeline.resample import Windows

MIN_CLEAR_FRACTION = 0.8  # of a window, for a date to be part of a bridge
CANDIDATES_PER_FRAME = 3  # dates that are tried for each frame of a bridge


class WindowViews:
    """For one date. Windows start on a node, and count from the tile's corner."""

    def __init__(
        self,
        alignment: Alignment,
        source: ImageSource,
        tile: Box,
        date: int,
        anchor_shifts: Mapping[int, np.ndarray | None],
    ) -> None:
        self.alignment, self.date = alignment, date
        self._source, self._tile, self._anchor_shifts = source, tile, anchor_shifts
        # The part of the tile that the windows cover.
        self.area = (tile & (alignment.requested_box or tile)).moved(-tile.top, -tile.left)

    def get_reference_frame(self, window: Box) -> Frame:
        """Return the mosaic of the anchors."""
        mosaic = None
        for date, shift in self._anchor_shifts.items():
            shift = None if shift is None else shift[:, *get_node_box(window).slices]
            frame = make_frame(self.alignment, date, self._read_window(date, window, shift))
            if mosaic:
                pixels = mosaic.pixels.where(mosaic.clear | ~frame.clear, frame.pixels)
                frame = Frame(pixels, mosaic.clear | frame.clear)
            if (mosaic := frame).clear.all():
                break
        assert mosaic
        return mosaic

    def get_moving_frame(self, window: Box, shift: Tensor) -> Frame:
        pixels = self._read_window(self.date, window, shift.cpu().numpy())
        return make_frame(self.alignment, self.date, pixels)

    def get_moving_features(self, window: Box, shift: Tensor) -> FeatureMap:
        pixels = self._read_window(self.date, window, shift.cpu().numpy())
        return extract_features(self.alignment, self.date, pixels)

    def find_frames_between(self, window: Box, count: int) -> list[Frame]:
        """Return up to `count` clear dates, unaligned and evenly spread from the anchor to this."""
        box, dates = self.to_grid(window), self.alignment.stack.dates
        earlier = [
            date
            for date in range(next(iter(self._anchor_shifts)) + 1, self.date)
            if any((placed.box & box).area for placed in dates[date].scenes)
        ]
        frames = []
        for span in np.array_split(np.array(earlier, int), count):
            middle_first = sorted(span.tolist(), key=lambda date: abs(date - span.mean()))
            for date in middle_first[:CANDIDATES_PER_FRAME]:
                frame = make_frame(self.alignment, date, self._source.read_box(date, box))
                if frame.clear.float().mean() >= MIN_CLEAR_FRACTION:
                    frames.append(frame)
                    break
        return frames

    def to_grid(self, window: Box) -> Box:
        return window.moved(self._tile.top, self._tile.left)

    def _read_window(self, date: int, window: Box, shift: np.ndarray | None) -> Windows:
        if date not in self._source.resident:
            image, _ = self._source.find_windows(date, np.array([self._tile]))
            self._source = self._source.with_resident(date, Atlas.from_image(image))
        return self._source.read_box(date, self.to_grid(window), shift)
