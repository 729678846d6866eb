"""How unchanged ground maps from one date to another, fitted to samples of which many changed."""

from __future__ import annotations

import numpy as np

from raycd.core.tensors import multiply_matrices
from raycd.detectors.ranks import median, quantiles

CANDIDATES = 96  # lines through two samples; with 40% changed, a third of them are good
JUDGES = 1024  # samples that choose among the candidates
ROUNDS = 8
CUTOFF = 2.0  # in sigmas: rarer residuals are taken for change
SHRINKAGE = 0.5  # of the covariance towards its diagonal, or a change in brightness would hide
USUAL_LOG_GAIN = 0.2
FLOOR_OF_CONTRAST = 0.02
FLOOR_OF_LEVEL = 0.003
TRIFLE = 0.18  # of the contrast
UNFITTED_NOISE = 0.1  # of the level: the least that is assumed without a fit
UNFITTED_NOISE_SAMPLES = 16  # with more, that minimum falls as their square root grows
UNFITTED_QUANTILE = 0.4  # of the samples: those that moved least give the noise without a fit
UNFITTED_INFLATION = 4  # of their variance, as they were chosen for being small
UNFITTED_SHRINKAGE = 0.1


def fit_unchanged(
    before: np.ndarray, after: np.ndarray, expected_gain: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit `before = after * gain + offset` to (band, sample) values.

    Returns the gain, the offset and the covariance of the unchanged samples' residuals.
    A band without contrast keeps `expected_gain`.
    """
    bands, samples = before.shape
    floor, trifle = noise_floor(before), TRIFLE * contrast_of(before)
    gain, offset = _consensus(before, after, expected_gain, floor)
    residual = after * gain[:, None] + offset[:, None] - before
    covariance = np.diag((1.4826 * median(np.abs(residual))) ** 2 + floor**2)
    shrinkage = max(SHRINKAGE, min(1.0, 4 * bands / samples))
    # Few samples can be trimmed until they fit by chance, so their noise is taken for larger.
    caution = 1 + 12 / samples
    for _ in range(ROUNDS):
        whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        distance = np.square(multiply_matrices(whiten, residual)).sum(axis=0)
        keep = distance <= max(_chi_squared(bands, CUTOFF), median(distance))
        old, new = before.compress(keep, axis=1), after.compress(keep, axis=1)
        gain = _gain(old, new, gain, floor)
        offset = old.mean(axis=1) - gain * new.mean(axis=1)
        residual = after * gain[:, None] + offset[:, None] - before
        kept = residual.compress(keep, axis=1)
        covariance = caution * multiply_matrices(kept, kept.T) / (kept.shape[1] - 2)
        variance = covariance.diagonal()
        # Or the better two dates match, the more trifles would count as change.
        slack = floor**2 + np.minimum(trifle**2, variance)
        covariance = (1 - shrinkage) * covariance + np.diag(shrinkage * variance + slack)
    return gain, offset, covariance


def estimate_unfitted_covariance(
    before: np.ndarray, after: np.ndarray, is_steady: np.ndarray
) -> np.ndarray:
    """Return the covariance of unchanged differences, for (band, sample) values in one unit.

    It is taken about 0, so that haze or light which moved all samples counts as noise.
    `is_steady` selects the samples that may be unchanged.
    """
    level = median(np.abs(before))
    fraction = UNFITTED_NOISE * min(1, UNFITTED_NOISE_SAMPLES / before.shape[1]) ** 0.5
    floor = np.hypot(fraction * np.hypot(level, level.mean()), noise_floor(before))
    residual = after - before
    size = np.square(residual / floor[:, None]).sum(0)
    kept = residual[:, is_steady & (size <= quantiles(size, UNFITTED_QUANTILE))]
    moments = UNFITTED_INFLATION * multiply_matrices(kept, kept.T) / max(kept.shape[1], 1)
    diagonal = UNFITTED_SHRINKAGE * moments.diagonal() + floor**2
    return (1 - UNFITTED_SHRINKAGE) * moments + np.diag(diagonal)


def _gain(old: np.ndarray, new: np.ndarray, rough: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """The ratio of spreads. Regression would shrink it by the noise, more with every date."""
    spread = old.var(axis=1) + floor**2
    gain = np.sqrt(spread / (new.var(axis=1) + (floor / rough) ** 2))
    # Errors add up along a chain of dates, so an uncertain gain leans towards the physical units.
    error = (new * gain[:, None] - old).var(axis=1) / spread / old.shape[1]
    plausible = USUAL_LOG_GAIN**2 + np.log(gain) ** 2 / 4
    return gain ** (plausible / (plausible + error))


def contrast_of(values: np.ndarray) -> np.ndarray:
    """A robust standard deviation of each band."""
    low, high = quantiles(values, [0.1, 0.9])
    return (high - low) / 2.56


def noise_floor(values: np.ndarray) -> np.ndarray:
    """The least noise of each band, so that rounding in a noise-free pair is no change."""
    level, contrast = median(np.abs(values)), contrast_of(values)
    # Heights or kelvins lie far from 0, which says nothing of their noise.
    of_level = np.minimum(FLOOR_OF_LEVEL * level, np.where(contrast > 0, contrast / 10, np.inf))
    floor = np.hypot(FLOOR_OF_CONTRAST * contrast, of_level)
    # A band of zeros has no scale of its own.
    return np.where(floor > 0, floor, FLOOR_OF_LEVEL * np.abs(values).mean() or 1e-6)


def _consensus(
    before: np.ndarray, after: np.ndarray, expected_gain: np.ndarray, floor: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A rough gain and offset: of the lines through two samples, the one that most agree with."""
    random = np.random.default_rng(0)
    judges = random.permutation(before.shape[1])[:JUDGES]
    old, new = before[:, judges], after[:, judges]
    one, other = random.integers(len(judges), size=(2, CANDIDATES))
    rise, run = old[:, one] - old[:, other], new[:, one] - new[:, other]
    gains = np.repeat(expected_gain[:, None], CANDIDATES, axis=1)  # (band, candidate)
    sloped = rise * run > 0
    sloped[:, : CANDIDATES // 8] = False  # some try the expected gain
    np.divide(rise, run, out=gains, where=sloped)

    offsets = np.empty_like(gains)
    least = floor * noise_floor(after)
    loss = np.zeros((CANDIDATES, len(judges)))
    for band, gain in enumerate(gains[:, :, None]):
        residual = old[band] - gain * new[band]
        offsets[band] = (residual[np.arange(CANDIDATES), np.stack([one, other])]).mean(axis=0)
        # Dividing by the gain treats both dates alike: flattening one of them explains nothing.
        error = (residual - offsets[band, :, None]) ** 2 / gain + least[band]
        loss += error / median(error).min()
    # Unlike a median, this also prefers the line that fits the land to one that fits only the sea.
    best = np.log1p(np.minimum(loss / median(loss).min(), 100) / 2).sum(axis=1).argmin()
    return gains[:, best], offsets[:, best]


def _chi_squared(freedom: int, sigmas: float) -> float:
    """The quantile as rare as `sigmas` of a normal variable (Wilson and Hilferty)."""
    spread = 2 / (9 * freedom)
    return freedom * (1 - spread + sigmas * spread**0.5) ** 3
