"""Tie points, after a search for rotation and scale, as a matcher of frames."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from raycd.aligners.dense import Dense, Frame, positions
from raycd.aligners.nodes import by_pixel
from raycd.aligners.overall import overall
from raycd.aligners.tie_points import TiePoints

SEARCHED = 0.25  # the certainty of a pose that no tie point confirms


@dataclass(frozen=True)
class TieMatcher:
    max_shift: int

    digest = "ties"  # the version of alignment as a whole covers it

    def flops(self, side: int) -> float:
        return 0

    def load(self, device: str) -> TieMatcher:
        return self

    def match(self, reference: Frame, moving: Frame) -> Dense:
        direct = self._ties(reference, moving)
        matrix = overall(reference.pixels, reference.clear, moving.pixels, moving.clear, True)
        if matrix is None:
            return direct
        matrix, here = matrix.float(), positions(reference.clear)
        shift = torch.tensordot(matrix[:, :2], here, 1) + matrix[:, 2, None, None] - here
        after = self._ties(reference, moving.warped(shift))
        turned = Dense(after.shift, after.certainty.clamp(min=SEARCHED)).then(
            Dense(shift, torch.ones_like(shift[0]))
        )
        return max(direct, turned, key=lambda flow: float(flow.certainty.mean()))

    def _ties(self, reference: Frame, moving: Frame) -> Dense:
        aligner = TiePoints((), self.max_shift)
        flow = aligner.match_images(reference.pixels, reference.clear, moving.pixels, moving.clear)
        return by_pixel(flow, reference.clear)
