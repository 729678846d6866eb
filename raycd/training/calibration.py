"""From a network's logits to a confidence that is a probability, and the best cut of it."""

from __future__ import annotations

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from raycd.cube.schema import CONFIDENCE_STEPS
from raycd.training.metrics import Counts, Scores, reaches, stored

EDGES = np.linspace(-16, 16, 8193)
LOGITS = (EDGES[1:] + EDGES[:-1]) / 2
DOUBTFUL = 3  # calibrated logits within this: a confidence from 0.05 to 0.95
FEWEST_DOUBTFUL = 1000  # pixels of each kind
NEAR_BEST = 0.005  # of F1: the middle of such thresholds carries over better than the best one


def histogram(logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Counts by logit of the unchanged pixels, and of the changed."""
    clipped = logits.clip(EDGES[0], EDGES[-1])
    return np.stack([np.histogram(clipped[truth == kind], EDGES)[0] for kind in (0, 1)])


def calibrate(counts: np.ndarray) -> tuple[float, float, float, Scores]:
    """Platt's slope and bias, the threshold, and the scores that they give."""
    slope, bias = _platt(counts)
    # Most pixels are certain, and would make the line too steep for the doubtful ones.
    doubtful = counts * (np.abs(slope * LOGITS + bias) < DOUBTFUL)
    if doubtful.sum(axis=1).min() >= FEWEST_DOUBTFUL:
        slope, bias = _platt(doubtful)
    confidence = stored(expit(slope * LOGITS + bias))
    by_confidence = np.stack([np.bincount(confidence, kind, 256) for kind in counts]).astype(int)
    alarms, hits = by_confidence[:, ::-1].cumsum(axis=1)[:, ::-1]
    f1 = (2 * hits / (hits + alarms + counts[1].sum()))[1 : CONFIDENCE_STEPS + 1]
    good = np.flatnonzero(f1 >= f1.max() - NEAR_BEST) + 1
    threshold = int(good[len(good) // 2]) / CONFIDENCE_STEPS
    marked = counts[:, reaches(confidence, threshold)].sum(axis=1)
    return float(slope), float(bias), threshold, Counts(by_confidence, marked).scores()


def _platt(counts: np.ndarray) -> np.ndarray:
    unchanged, changed = counts / counts[1].sum()

    def loss(line: np.ndarray) -> float:
        logits = line[0] * LOGITS + line[1]
        return -(changed @ log_expit(logits) + unchanged @ log_expit(-logits))

    return minimize(loss, [1, 0], bounds=[(0.05, 20), (-20, 20)]).x
