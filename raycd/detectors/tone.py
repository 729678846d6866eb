"""What a gain and an offset leave between two dates: a tone curve, and clipping."""

from __future__ import annotations

import numpy as np

from raycd.core.trees import Array
from raycd.detectors.ranks import median, quantiles

QUANTILES = (0.002, 0.02, 0.15, 0.5, 0.85, 0.98, 0.998)  # the curve is straight between them
SEGMENTS = len(QUANTILES) - 1
FEWEST_SAMPLES = 1000
STEEPEST = 2.5  # times the gain, or less by as much: a flat end would hide what lies beyond it
ROUNDS = 3
SLACK = 0.15  # of the distance from the middle, so that the bent ends are not taken for change
WORTHWHILE = 0.8  # of the straight line's error
UNCLIPPED = 1e30


def bend(values: Array, knots: Array, slopes: Array) -> Array:
    """Add each segment's `slopes` to a slope of 1. The end segments are unbounded.

    It takes arrays or tensors. `knots` and `slopes` have the segment as their first dimension.
    """
    bent = values
    for slope, low, high in zip(slopes, (None, *knots), (*knots, None), strict=True):
        part = values if low is None else values.clip(low, None)
        part = part if high is None else part.clip(None, high)
        part *= slope
        part += bent
        bent = part
    return bent


def fit_curve(
    before: np.ndarray, after: np.ndarray, gain: np.ndarray, offset: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The knots and slopes, each (segment, band), that bend `after` towards `before`.

    Values are (band, sample), and the rest (band, 1). It matches the quantiles of the unchanged
    samples. The slopes are 0 unless that clearly helps, as errors add up along a chain of dates.
    """
    straight = residual = after * gain + offset - before
    knots = quantiles(after, QUANTILES[1:-1])
    slopes = no_slopes = np.zeros((SEGMENTS, len(after)))
    slack = 3 * noise + SLACK * np.abs(before - median(before)[:, None])
    both = np.concatenate([before, after])
    unclipped = ((both > both.min(1, keepdims=True)) & (both < both.max(1, keepdims=True))).all(0)
    for _ in range(ROUNDS):
        keep = unclipped & (np.abs(residual) < slack).all(axis=0)
        if keep.sum() < FEWEST_SAMPLES:
            return knots, no_slopes
        old, new = (quantiles(values.compress(keep, 1), QUANTILES) for values in (before, after))
        # Within the noise, as on a calm sea, quantiles tell nothing of the slope.
        rise, run = np.diff(old, axis=0) + noise.T, np.diff(new, axis=0) * gain.T + noise.T
        knots, slopes = new[1:-1], np.clip(rise / run, 1 / STEEPEST, STEEPEST) - 1
        residual = bend(after, knots[..., None], slopes[..., None]) * gain - before
        residual -= median(residual.compress(keep, 1))[:, None]
    bent, unbent = (np.minimum(np.square(r / noise), 16).mean() for r in (residual, straight))
    return knots, slopes if bent < WORTHWHILE * unbent else no_slopes


def ceiling(one: np.ndarray, other: np.ndarray, noise: float) -> float:
    """The value at which either date's samples of a band are cut off, in the same units."""
    found = UNCLIPPED
    for clipped, free in (one, other), (other, one):
        top = clipped.max()
        beyond = free[clipped == top] - top
        # Ground that is only flat there, or that changed, does not run on from the top.
        if 8 <= len(beyond) < len(free) / 3:
            nearest, middle, furthest = quantiles(beyond, [0.05, 0.5, 0.9])
            if middle > noise / 2 and -furthest / 2 < nearest < furthest / 3:
                found = min(found, top)
    return found
