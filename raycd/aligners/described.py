"""Our small refiner: it matches learnt descriptors about a flow, and searches where that fails."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from raycd.aligners.dense import Dense, Frame, at, compose, positions
from raycd.aligners.fit import get_blur_matrices
from raycd.aligners.likeness import PATCH, Described, Likeness
from raycd.aligners.protocol import RELIABLE
from raycd.aligners.votes import Votes
from raycd.networks.descriptors import CELL
from raycd.networks.protocol import picture

VIEWS = 2  # to either side, which reaches 22 degrees
CANDIDATES = 2
# Scores are in standard deviations of what chance gives.
CONVINCING = 7.0  # unrelated places score up to about this, after a search
ENOUGH = 10.0  # with this there is no need to search
AS_WELL = 0.98  # a trusted flow that gains this share of the fitted one's is left as it is
AROUND = 4.0  # patches over which evidence vouches for a place


@dataclass(frozen=True)
class Trial:
    """A flow that was fitted from a start, and the evidence in each patch."""

    shift: Tensor
    gains: Tensor
    chance: Tensor  # the variance of a gain
    start: float  # the gain before the fit

    @property
    def gain(self) -> float:
        return float(self.gains.sum())

    @property
    def score(self) -> float:
        return self.gain / float(self.chance.sum() + 1e-6) ** 0.5

    @property
    def certainty(self) -> Tensor:
        down, across = get_blur_matrices(self.gains, AROUND)
        scores = down @ self.gains @ across / (down**2 @ self.chance @ across**2 + 1e-6).sqrt()
        places = (positions(self.shift) + 0.5) / (PATCH * CELL) - 0.5
        return (at(scores[None], places)[0] - CONVINCING).sigmoid()


@dataclass(frozen=True)
class DescriptorRefiner:
    network: Callable[[Tensor], Tensor]

    def refine(self, reference: Frame, moving: Frame, flow: Dense) -> Dense:
        ours = self._described(reference)
        best = given = self._tried(ours, moving, flow.shift)
        if given.score < ENOUGH:
            votes = Votes.of(reference, moving, self._described, VIEWS)
            starts = list(islice(votes.peaks(), CANDIDATES))
            if flow.shift.any():
                near = Votes.of(reference, moving.warped(flow.shift), self._described, 0)
                starts.append(compose(flow.shift, next(near.peaks())))
            trials = (self._tried(ours, moving, start) for start in starts)
            best = max(given, *trials, key=lambda trial: trial.gain)
        if best.score < CONVINCING:  # most imagery lies nearly right, so a guess would do harm
            return Dense(flow.shift, best.certainty.clamp(max=0.9 * RELIABLE))
        bent = self._tried(ours, moving, best.shift, bends=True)
        stands = flow.certainty.mean() >= RELIABLE / 2 and given.start >= AS_WELL * bent.gain
        return Dense(flow.shift if stands else bent.shift, best.certainty)

    def _described(self, frame: Frame) -> Described:
        return Described(self.network(picture(frame)[None])[0], frame.clear[::CELL, ::CELL])

    def _tried(self, ours: Described, moving: Frame, shift: Tensor, bends: bool = False) -> Trial:
        likeness = Likeness(ours, self._described(moving.warped(shift)))
        field = likeness.fit(bends)
        fitted = compose(shift, at(field, positions(shift) / CELL) * CELL)
        start = float(likeness.gains(torch.zeros_like(field)).sum())
        return Trial(fitted, likeness.gains(field), likeness.chance(), start)
