"""Separates a dominant, uniform cover type, such as sea, from the rest of the ground.

The rest is fitted as if it were alone. The dominant cover gets its own offset and noise.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from raycd.detectors.neighbourhood import measure_roughness
from raycd.detectors.ranks import median, quantiles
from raycd.detectors.unchanged import contrast_of

SEARCH_SAMPLES, SEARCH_CANDIDATES, SEARCH_ROUNDS = 2048, 24, 6
MIN_DOMINANT_FRACTION = 0.25
MIN_OTHER_SAMPLES, ENOUGH_OTHER_SAMPLES = 512, 4096
MAX_UNIFORM_CONTRAST = 0.05  # of the brightness
STEP_STRIDE = 17
# In the cover's spreads: pixels within the first belong to it, and those beyond the second do not.
INNER_DISTANCE, OUTER_DISTANCE = 4, 8
MAX_TRANSITION_RATIO = 0.7  # samples between those distances, for each sample beyond them
MIN_ROUGHNESS_RATIO = 64  # of the other ground to the cover, which is distinct without such a gap
ROUGHNESS_MARGIN = 16  # times the cover's median roughness, that its pixels can have
MIN_CONTRAST_RATIO = 2  # of the other ground to the cover
MIN_RELATIVE_SPREAD = 0.01  # of all samples' standard deviation, for a noise-free cover


@dataclass(frozen=True)
class Cluster:
    centre: np.ndarray  # (band,)
    spread: np.ndarray  # (band,) robust standard deviations

    @classmethod
    def from_samples(cls, values: np.ndarray, min_spread: np.ndarray | float) -> Cluster:
        centre = median(values)
        spread = 1.4826 * median(np.abs(values - centre[:, None]))
        return cls(centre, np.maximum(spread, min_spread))

    def measure_distance(self, values: np.ndarray) -> np.ndarray:
        """Return the RMS over bands, in spreads, for (band, ...) values."""
        return np.sqrt(np.square((values.T - self.centre) / self.spread).mean(-1)).T

    def measure_radius(self, others: np.ndarray) -> np.ndarray:
        """Return the distance at which the (band, sample) values of other ground begin."""
        return np.maximum(quantiles(self.measure_distance(others), 0.05), OUTER_DISTANCE)


class CoverMasks(NamedTuple):
    dominant: np.ndarray  # bool (y, x)
    other: np.ndarray
    max_roughness: float  # of the dominant cover


def find_dominant_cluster(values: np.ndarray) -> Cluster | None:
    """Return the densest cluster of (band, sample) values, if it is large enough."""
    min_spread = _get_min_spread(values)
    scaled = values / np.maximum(contrast_of(values), min_spread)[:, None]
    distances = np.square(scaled[:, None] - scaled[:, :SEARCH_CANDIDATES, None]).sum(0)
    radii = quantiles(distances, MIN_DOMINANT_FRACTION)
    is_member = distances[radii.argmin()] <= radii.min()
    for _ in range(SEARCH_ROUNDS):
        cluster = Cluster.from_samples(values[:, is_member], min_spread)
        distance = cluster.measure_distance(values)
        if (is_member := distance < INNER_DISTANCE).mean() < MIN_DOMINANT_FRACTION:
            return None
    return cluster


def select_samples(mask: np.ndarray, *images: np.ndarray) -> list[np.ndarray]:
    """Return (band, sample) values of each image, at the same random pixels of `mask`."""
    indexes = np.flatnonzero(mask)
    indexes = np.random.default_rng(0).choice(indexes, min(len(indexes), SEARCH_SAMPLES), False)
    return [image.reshape(len(image), -1).take(indexes, 1).astype(float) for image in images]


def split_covers(before: np.ndarray, after: np.ndarray, both: np.ndarray) -> CoverMasks | None:
    """Return where each kind of ground is, or None if no cover is dominant and distinct."""
    if both.sum() < 2 * MIN_OTHER_SAMPLES:
        return None
    old, new = select_samples(both, before, after)
    if not (cluster := find_dominant_cluster(old)):
        return None
    is_member = (old_distance := cluster.measure_distance(old)) < INNER_DISTANCE
    if np.mean(~is_member) * both.sum() < MIN_OTHER_SAMPLES / 2:
        return None
    roughness = measure_roughness(before.mean(0))
    ((sampled,),) = select_samples(both, roughness[None])
    cover_roughness = max(median(sampled[is_member]), _get_min_spread(old).min() ** 2)
    is_distant = old_distance > OUTER_DISTANCE
    has_gap = np.sum(~is_member & ~is_distant) <= MAX_TRANSITION_RATIO * is_distant.sum()
    if not has_gap and median(sampled[~is_member]) < MIN_ROUGHNESS_RATIO * cover_roughness:
        return None

    later = Cluster.from_samples(new[:, is_member], _get_min_spread(new))
    distance, max_roughness = cluster.measure_distance(before), ROUGHNESS_MARGIN * cover_roughness
    is_rough = roughness > max_roughness
    other = both & (is_rough | (distance > OUTER_DISTANCE))
    other &= later.measure_distance(after) > INNER_DISTANCE
    dominant = both & ~is_rough & (distance < INNER_DISTANCE)
    if min(other.sum(), dominant.sum()) < MIN_OTHER_SAMPLES:
        return None
    if np.mean(contrast_of(before[:, other]) / cluster.spread) < MIN_CONTRAST_RATIO:
        return None
    return CoverMasks(dominant, other, float(max_roughness))


def find_uniform_roughness(image: np.ndarray, clear: np.ndarray) -> float | None:
    """If (band, y, x) samples show one featureless cover and little else, return its roughness."""
    image = np.where(clear, image, 0)
    (values,) = select_samples(clear, image)
    brightness = values.mean(0)
    is_flat = contrast_of(brightness) < MAX_UNIFORM_CONTRAST * median(np.abs(brightness))
    steps = np.diff(image.mean(0))[clear[:, 1:] & clear[:, :-1]][::STEP_STRIDE]
    if not len(steps):
        return None
    step = contrast_of(steps)
    if not is_flat and contrast_of(brightness) > step:  # more than white noise
        return None
    is_other = np.abs(steps) > ROUGHNESS_MARGIN**0.5 * step
    return None if is_other.sum() * STEP_STRIDE >= ENOUGH_OTHER_SAMPLES else float(step**2)


def compute_membership(deviation: Tensor, spread: Tensor, radius: Tensor, band_axis: int) -> Tensor:
    """Return weights from 0 to 1. It overwrites `deviation`, each pixel's from the centre.

    They fall over the whole gap to the other ground, as a mixed pixel's share of the cover does.
    """
    distance = deviation.div_(spread + 1e-30).square_().mean(band_axis, keepdim=True).sqrt_()
    radius = radius.clamp(min=OUTER_DISTANCE)
    weight = distance.sub_(radius).div_(INNER_DISTANCE - radius)
    return weight.clamp_(0, 1).nan_to_num_(0)


def _get_min_spread(values: np.ndarray) -> np.ndarray:
    return np.maximum(MIN_RELATIVE_SPREAD * values.std(1), 1e-20)
