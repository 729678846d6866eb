"""Decides whether a date shows the same ground as another. Images are (band, y, x) samples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from raycd.detectors.protocol import DateStatus
from raycd.detectors.samples import Squares

MAX_OUTLIER_FRACTION = 0.85  # of the squares: with more, there may be nothing to fit
MIN_SCENE_SAMPLES = 1024  # fewer may lie within one real change
MIN_CORRELATION = 0.1  # beyond chance, of two dates of the same ground
CHANCE_SIGMAS = 4
STRONG_CORRELATION = 0.7  # haze that leaves this much of the pattern can be fitted
SCALES = (1, 2, 4, 8, 16)  # px
MIN_GRADIENT_COUNT = 24
MIN_BRIGHTENING = 0.1  # of the level, in every band
MAX_CLOUD_TEXTURE = 0.5  # of the ground's, each relative to its brightness
MAX_CLOUD_GRADIENT = 2  # times the ground's
MAX_NOISE_STRUCTURE = 1.5  # times the gradient that white noise leaves at a coarser scale


@dataclass(frozen=True)
class Correlation:
    """Of two images' gradients, in the band and at the scale where it is highest."""

    value: float
    lower_bound: float

    @classmethod
    def from_images(cls, one: np.ndarray, other: np.ndarray, mask: np.ndarray) -> Correlation:
        value = lower_bound = 0.0
        for gradients in _compute_gradients(np.concatenate([one, other]), mask):
            first, second = np.split(gradients - gradients.mean(1, keepdims=True), 2)
            norms = np.sqrt(np.square(first).sum(1) * np.square(second).sum(1))
            best = float(((first * second).sum(1) / np.maximum(norms, 1e-300)).max())
            value = max(value, best)
            lower_bound = max(lower_bound, best - CHANCE_SIGMAS / np.sqrt(first.shape[1]))
        return cls(value, lower_bound)

    @property
    def is_significant(self) -> bool:
        return bool(self.lower_bound > MIN_CORRELATION)

    @property
    def is_strong(self) -> bool:
        return self.is_significant and self.value > STRONG_CORRELATION


def classify_outlier(
    history: np.ndarray,
    image: np.ndarray,
    mask: np.ndarray,
    alternatives: Iterable[tuple[np.ndarray, np.ndarray]],
    is_anchored: bool,
    can_fit: bool,
) -> DateStatus:
    """Return the status of a date of which nearly all moved by more than lighting explains.

    Args:
        history: The last clear observations.
        image: The date.
        mask: bool (y, x), where it moved.
        alternatives: See `Calibration.fit`.
        is_anchored: Whether any two earlier dates have shown the same ground.
        can_fit: Whether a fit will remove a difference that keeps the ground's pattern.
    """
    correlation = Correlation.from_images(history, image, mask)
    if can_fit and correlation.is_strong:
        return DateStatus.ACCEPTED
    # A flood after the first date is darker too, but it has no pattern.
    if not is_anchored and is_overcast(history, image, mask) and not is_white_noise(image, mask):
        return DateStatus.RESTARTED
    is_bright = is_brighter(image, history, mask)
    if mask.sum() < MIN_SCENE_SAMPLES * MAX_OUTLIER_FRACTION:
        if not is_bright and not is_brighter(history, image, mask):  # neither haze nor shadow
            return DateStatus.ACCEPTED
    elif correlation.is_significant and not is_overcast(image, history, mask):
        return DateStatus.ACCEPTED
    agrees = (is_same_surface(old, image, mask & clear, is_bright) for old, clear in alternatives)
    return DateStatus.CONFIRMED if any(agrees) else DateStatus.REJECTED


def is_brighter(image: np.ndarray, other: np.ndarray, mask: np.ndarray) -> bool:
    level, other_level = image[:, mask].mean(1), other[:, mask].mean(1)
    return bool((level - other_level > MIN_BRIGHTENING * np.abs(other_level)).all())


def is_overcast(image: np.ndarray, ground: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether `image` is brighter than `ground` in every band, and smoother."""
    if not is_brighter(image, ground, mask):
        return False
    # The third scale averages out the noise, which is all the texture that water has.
    scales = [*_compute_gradients(np.stack([image.mean(0), ground.mean(0)]), mask)][:3]
    if not scales:
        return False
    gradient, ground_gradient = np.abs(scales[-1]).mean(1)
    level, ground_level = (np.abs(part[:, mask]).mean() for part in (image, ground))
    is_smoother = gradient * ground_level < MAX_CLOUD_TEXTURE * ground_gradient * level
    return bool(is_smoother and gradient < MAX_CLOUD_GRADIENT * ground_gradient)


def is_same_surface(one: np.ndarray, other: np.ndarray, mask: np.ndarray, is_bright: bool) -> bool:
    """Return whether two dates, in physical units, show one lasting surface within `mask`.

    Any two overcast dates have like levels. So with `is_bright`, like levels count only if the
    difference is white noise.
    """
    one, other = (np.where(mask, image, 0) for image in (one, other))
    if not (squares := Squares.of(one, other, mask)):
        return False
    correlation = Correlation.from_images(one, other, mask)
    if correlation.is_strong or (correlation.is_significant and not is_bright):
        return True
    if np.mean(squares.measure_relative_excess(squares.after) > 1) > 0.5:
        return False
    return not is_bright or is_white_noise(other - one, mask)


def is_white_noise(image: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether `image` has no spatial structure within `mask`."""
    spreads = [np.abs(gradients).mean() for gradients in _compute_gradients(image, mask)]
    return all(
        spread * scale <= MAX_NOISE_STRUCTURE * spreads[0]
        for spread, scale in zip(spreads, SCALES[:3], strict=False)
    )


def _compute_gradients(image: np.ndarray, mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield (band, sample) horizontal gradients within `mask`, at each scale that has enough.

    Patches are stacked vertically, so a vertical gradient could span two of them.
    """
    image = np.where(mask, image, 0).astype(float)
    for _ in SCALES:
        is_valid = mask[:, 1:] & mask[:, :-1]
        if is_valid.sum() < MIN_GRADIENT_COUNT:
            return
        yield np.diff(image)[:, is_valid]
        height, width = (side // 2 * 2 for side in mask.shape)
        corners = [np.s_[..., y:height:2, x:width:2] for y, x in np.ndindex(2, 2)]
        image = np.mean([image[corner] for corner in corners], 0)
        mask = np.logical_and.reduce([mask[corner] for corner in corners])
