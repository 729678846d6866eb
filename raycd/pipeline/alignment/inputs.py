"""Converts windows of a date to what aligners and matchers take."""

from __future__ import annotations

import torch

from raycd.aligners.dense import Frame
from raycd.aligners.overall import black
from raycd.aligners.protocol import Aligner, FeatureMap
from raycd.aligners.tie_points import TiePoints
from raycd.pipeline.alignment.spec import Alignment
from raycd.pipeline.resample import Windows


def get_aligner(alignment: Alignment, date: int) -> Aligner:
    return TiePoints(alignment.get_bands(date), alignment.max_shift)


def extract_features(alignment: Alignment, date: int, windows: Windows) -> FeatureMap:
    clear = windows.clear
    aligner = get_aligner(alignment, date)
    return aligner.extract_features(windows.pixels, None if clear is None else clear[:, 0])


def make_frame(alignment: Alignment, date: int, window: Windows) -> Frame:
    """Return a batch of one window as a picture."""
    pixels, clear = window.pixels[0], window.clear
    clear = torch.ones_like(pixels[0], dtype=torch.bool) if clear is None else clear[0, 0]
    return Frame.of(pixels, clear & ~black(pixels, clear), alignment.get_bands(date))
