"""Scores of the changed class, from counts that add up over blocks and pairs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from raycd.core.errors import JobError
from raycd.cube.schema import CONFIDENCE_STEPS, stored_threshold

UNSCORED = 255  # in truth, beside 0 for unchanged and 1 for changed
NO_ANSWER = 255  # in stored confidence
RELIABILITY_BINS = 10


@dataclass(frozen=True)
class Bin:
    """A row of the reliability table: the pixels with a confidence from `low` up to `high`."""

    low: float
    high: float
    pixels: int
    confidence: float  # their mean
    changed: float  # the share of them that is labelled as changed


@dataclass(frozen=True)
class Scores:
    """Fractions from 0 to 1, but for the two counts. One with nothing to divide by is 0."""

    precision: float
    recall: float
    f1: float
    iou: float
    average_precision: float
    best_threshold: float
    best_f1: float
    pixels: int  # that are labelled
    changed_pixels: int
    unanswered: float  # of the labelled pixels
    unanswered_change: float  # of the labelled change, which counts as missed
    reliability: tuple[Bin, ...]  # without its empty rows


@dataclass(frozen=True)
class PairScores(Scores):
    name: str
    end_point_error: float | None  # pixels, if the later image was moved


@dataclass(frozen=True)
class Evaluation(Scores):
    """The scores of all pixels together, and of each pair."""

    end_point_error: float | None  # the mean of the pairs'
    pairs: tuple[PairScores, ...]

    @classmethod
    def of(cls, counts: Mapping[str, Counts], errors: Mapping[str, float]) -> Evaluation:
        pooled = sum(counts.values(), Counts()).scores()
        if not pooled.pixels:
            raise JobError("The labels leave no pixel to score. Check their no-data value.")
        pairs = tuple(
            PairScores(**vars(one.scores()), name=name, end_point_error=errors.get(name))
            for name, one in counts.items()
        )
        error = fmean(errors.values()) if errors else None
        return cls(**vars(pooled), end_point_error=error, pairs=pairs)


@dataclass(frozen=True, eq=False)
class Counts:
    """Labelled pixels, the unchanged first and then the changed."""

    by_confidence: np.ndarray = field(default_factory=lambda: np.zeros((2, 256), np.int64))
    marked: np.ndarray = field(default_factory=lambda: np.zeros(2, np.int64))  # as changed

    @classmethod
    def of(cls, truth: np.ndarray, confidence: np.ndarray, marked: np.ndarray) -> Counts:
        """From uint8 truth, stored confidence and a bool map of change, all of one shape."""
        classes = (truth == 0, truth == 1)
        return cls(
            np.stack([np.bincount(confidence[one], minlength=256) for one in classes]),
            np.array([np.count_nonzero(marked & one) for one in classes]),
        )

    def __add__(self, other: Counts) -> Counts:
        return Counts(self.by_confidence + other.by_confidence, self.marked + other.marked)

    def scores(self) -> Scores:
        pixels, changed = self.by_confidence.sum(), self.by_confidence[1].sum()
        alarms, hits = self.marked
        answered = self.by_confidence[:, : CONFIDENCE_STEPS + 1]
        # What each stored step would mark as the threshold. No step marks an unanswered pixel.
        alarms_at, hits_at = answered[:, ::-1].cumsum(axis=1)[:, ::-1]
        precision_at = hits_at / np.maximum(hits_at + alarms_at, 1)
        f1_at = 2 * hits_at / np.maximum(hits_at + alarms_at + changed, 1)
        best = np.flatnonzero(f1_at == f1_at.max())
        return Scores(
            precision=_share(hits, hits + alarms),
            recall=_share(hits, changed),
            f1=_share(2 * hits, hits + alarms + changed),
            iou=_share(hits, alarms + changed),
            average_precision=_share(precision_at @ answered[1], changed),
            best_threshold=int(best[len(best) // 2]) / CONFIDENCE_STEPS,
            best_f1=float(f1_at.max()),
            pixels=int(pixels),
            changed_pixels=int(changed),
            unanswered=_share(self.by_confidence[:, NO_ANSWER].sum(), pixels),
            unanswered_change=_share(self.by_confidence[1, NO_ANSWER], changed),
            reliability=_reliability(answered),
        )


def stored(confidence: np.ndarray) -> np.ndarray:
    """Confidence from 0 to 1, with NaN for no answer, as a cube stores it."""
    return np.nan_to_num(np.round(confidence * CONFIDENCE_STEPS), nan=NO_ANSWER).astype(np.uint8)


def reaches(confidence: np.ndarray, threshold: float) -> np.ndarray:
    """Where a stored confidence counts as changed."""
    return (confidence >= stored_threshold(threshold)) & (confidence != NO_ANSWER)


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def _reliability(answered: np.ndarray) -> tuple[Bin, ...]:
    steps, pixels = np.arange(CONFIDENCE_STEPS + 1), answered.sum(axis=0)
    rows = np.minimum(steps * RELIABILITY_BINS // CONFIDENCE_STEPS, RELIABILITY_BINS - 1)
    sums = [np.bincount(rows, of) for of in (pixels, pixels * steps, answered[1])]
    return tuple(
        Bin(
            low=row / RELIABILITY_BINS,
            high=(row + 1) / RELIABILITY_BINS,
            pixels=int(count),
            confidence=_share(total, count * CONFIDENCE_STEPS),
            changed=_share(changed, count),
        )
        for row, (count, total, changed) in enumerate(zip(*sums, strict=True))
        if count
    )
