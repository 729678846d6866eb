"""One common radiometry for all dates, and the noise that is left between them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from raycd.core.tensors import may_contain, multiply_matrices
from raycd.core.trees import Array
from raycd.detectors import cover, samples, screening, tone
from raycd.detectors.neighbourhood import measure_roughness
from raycd.detectors.protocol import DateStatus
from raycd.detectors.ranks import median, quantiles
from raycd.detectors.unchanged import contrast_of, estimate_unfitted_covariance, fit_unchanged

FEWEST_SAMPLES = 8  # fewer cannot tell a change from a difference in lighting
MOST_SAMPLES = 16384
UNMEASURED_NOISE = 0.15  # of the signal, for a date that could not be fitted
MIN_STEADY_FRACTION = 0.15  # of the samples: with less within lighting, they changed as a whole
MIN_COVER_VARIANCE = 0.005  # relative to that of the other ground
# With fewer, a fit can absorb a real change, so the units are trusted. By whether they are known.
MIN_FIT_SAMPLES = {True: 512, False: 64}
MOST_JITTER = 0.5  # what a shift of half a pixel gives
MEDIAN_SQUARE = 0.455  # of a normal variable: a shift shows on edges across it, not along it
MOST_MISFIT = 0.4**2
_FALSE, _TRUE = np.array(0.0), np.array(1.0)
# The order of a stored fit: first the rows of one number for each band, then single numbers, and
# then `scatter`.
_BAND_ROWS = {
    "gain": 1, "offset": 1, "contrast": 1, "floor": 1, "ceiling": 1,
    "knots": tone.SEGMENTS - 1, "slopes": tone.SEGMENTS,
    "cover_centre": 1, "cover_spread": 1, "cover_offset": 1,
}  # fmt: skip
_SCALARS = (
    "noise", "first", "usual", "quiet", "jitter", "middle", "misfit", "texture_change", "strange",
    "unmeasured", "anchored", "rejected", "confirmed", "restarted", "has_cover", "cover_variance",
    "cover_radius", "cover_roughness",
)  # fmt: skip


@dataclass(frozen=True)
class Fit:
    """The parameters of one date by name. Each may be interpolated linearly.

    Noise levels are standard deviations in the common radiometry, as the RMS over bands.
    """

    gain: Array  # (band,): common = tone.bend(physical) * gain + offset
    offset: Array  # (band,)
    contrast: Array  # (band,) a robust spread of the ground, in the common radiometry
    floor: Array  # (band,) what this date or the history cannot fall below
    ceiling: Array  # (band,) or rise above
    knots: Array  # (segment - 1, band) of the tone curve
    slopes: Array  # (segment, band)
    # The dominant cover, in the common radiometry. Its parameters are multiplied by `has_cover`.
    has_cover: Array  # 1 or 0
    cover_centre: Array  # (band,)
    cover_spread: Array  # (band,)
    cover_radius: Array  # in spreads: where its weight has fallen to 0
    cover_roughness: Array  # rougher pixels do not get its noise, whatever their colour
    cover_offset: Array  # (band,) added to its pixels
    cover_variance: Array  # of its differences, relative to that of the other ground, minus 1
    noise: Array  # of this date alone; 0 for the first, which has nothing to be measured by
    first: Array  # what stands in for that 0 on later dates
    usual: Array  # of the history that `scatter` was measured against
    quiet: Array  # of the recent dates at their best
    jitter: Array  # variance for each unit of `roughness`, from shifts and resampling
    middle: Array  # the history's median brightness
    misfit: Array  # variance for each squared unit from `middle`, as of land by a calm sea
    texture_change: Array  # the median of `neighbourhood.measure_texture_change`
    strange: Array  # the share of the ground that moved beyond lighting before this fit
    unmeasured: Array  # 1 if there were too few samples, and the rest is carried over
    anchored: Array  # 1 once two dates have shown the same ground
    rejected: Array  # 1 for that `DateStatus`, and otherwise 0
    confirmed: Array
    restarted: Array
    scatter: Array  # lower triangle of the Cholesky factor of unchanged differences

    @classmethod
    def unpack(cls, packed: Array, bands: int) -> Fit:
        """Return views of an array or a tensor of (parameter, ...)."""
        parts, start = {}, 0
        for name, count in _BAND_ROWS.items():
            rows, start = packed[start : start + count * bands], start + count * bands
            parts[name] = rows if count == 1 else rows.reshape(count, bands, *packed.shape[1:])
        parts |= zip(_SCALARS, packed[start : start + len(_SCALARS)], strict=True)
        return cls(**parts, scatter=packed[start + len(_SCALARS) :])

    @classmethod
    def make_identity(cls, bands: int) -> Fit:
        count = sum(_BAND_ROWS.values()) * bands + len(_SCALARS) + bands * (bands + 1) // 2
        return cls.unpack(np.r_[np.ones(bands), np.zeros(count - bands)], bands)

    def pack(self) -> np.ndarray:
        parts = (getattr(self, name) for name in (*_BAND_ROWS, *_SCALARS, "scatter"))
        return np.hstack([np.ravel(part) for part in parts]).astype(np.float32)


@dataclass(frozen=True)
class Radiometry:
    """A gain, an offset and a tone curve for each band give the common radiometry."""

    def fit(
        self,
        before: np.ndarray,
        after: np.ndarray,
        both: np.ndarray,
        previous: np.ndarray | None,
        alternatives: Iterable[tuple[np.ndarray, np.ndarray]] = (),
        has_known_units: bool = False,
    ) -> np.ndarray:
        """Fit a date to the history's samples. See `Calibration.fit`."""
        bands = len(after)
        last = Fit.make_identity(bands)
        if previous is not None:
            last = Fit.unpack(previous.astype(float), bands)
            last = replace(last, rejected=_FALSE, confirmed=_FALSE, restarted=_FALSE)
        if both.sum() < (1 if has_known_units else FEWEST_SAMPLES):
            return _carried_over(last, before[:bands]).pack()
        history, after = before[:bands], np.where(both, after, 0)
        if covers := cover.split_covers(history, after, both):
            other = covers.other
            if self._is_fittable(history, after, other, last):
                fit = self._fit_ground(before, after, other, last, alternatives, has_known_units)
                return self._fit_cover(fit, last, history, after, covers).pack()
        return self._fit_ground(before, after, both, last, alternatives, has_known_units).pack()

    def _is_fittable(
        self, history: np.ndarray, after: np.ndarray, mask: np.ndarray, last: Fit
    ) -> bool:
        """Return whether the ground in `mask` can be fitted alone without hiding its change."""
        correlation = screening.Correlation.from_images(history, after, mask)
        if correlation.is_strong or not correlation.is_significant:
            return correlation.is_strong
        old, new = cover.select_samples(mask, history, after)
        is_steady = samples.find_steady(old, [self._apply_fit(new, last)], contrast_of(old))
        return bool(is_steady.mean() >= MIN_STEADY_FRACTION)

    def _fit_cover(
        self, fit: Fit, last: Fit, history: np.ndarray, after: np.ndarray, covers: cover.CoverMasks
    ) -> Fit:
        """Add the dominant cover to the `fit` of the other ground."""
        if fit.unmeasured:
            return fit
        old, physical = cover.select_samples(covers.dominant, history, after)
        new = self._apply_fit(physical, fit).astype(float)
        versions = [new, physical, self._apply_fit(physical, last)]
        is_steady = samples.find_steady(old, versions, fit.contrast)
        if is_steady.mean() < MIN_STEADY_FRACTION:
            return fit
        old, new = old[:, is_steady], new[:, is_steady]
        min_spread = cover.MIN_RELATIVE_SPREAD * fit.contrast
        earlier, later = (cover.Cluster.from_samples(part, min_spread) for part in (old, new))
        offset = median(old - new)
        factor = np.zeros((len(old), len(old)))
        factor[np.tril_indices(len(old))] = fit.scatter
        whitened = multiply_matrices(np.linalg.inv(factor), new + offset[:, None] - old)
        variance = median(np.square(whitened).mean(0)) / MEDIAN_SQUARE
        cluster = cover.Cluster(earlier.centre, np.maximum(earlier.spread, later.spread))
        (other,) = cover.select_samples(covers.other, after)
        radius = cluster.measure_radius(self._apply_fit(other, fit) + offset[:, None])
        return replace(
            fit, has_cover=_TRUE, cover_centre=earlier.centre, cover_offset=offset,
            cover_spread=cluster.spread, cover_radius=radius,
            cover_roughness=covers.max_roughness,
            cover_variance=np.maximum(variance, MIN_COVER_VARIANCE) - 1,
        )  # fmt: skip

    def _fit_ground(
        self,
        before: np.ndarray,
        after: np.ndarray,
        both: np.ndarray,
        last: Fit,
        alternatives: Iterable[tuple[np.ndarray, np.ndarray]],
        has_known_units: bool,
    ) -> Fit:
        bands, history = len(after), before[: len(after)]
        steady, strange = both, np.array(0.0)
        is_few = both.sum() < MIN_FIT_SAMPLES[has_known_units]
        if squares := samples.Squares.of(history, after, both):
            prepared = self._apply_fit(squares.after, last)
            excess = np.minimum(*map(squares.measure_relative_excess, (prepared, squares.after)))
            if (fraction := np.mean(excess > 1)) > screening.MAX_OUTLIER_FRACTION:
                mask = squares.select_pixels(both, excess > 1)
                status = screening.classify_outlier(
                    history, after, mask, alternatives,
                    is_anchored=bool(last.anchored), can_fit=not is_few,
                )  # fmt: skip
                if status != DateStatus.ACCEPTED:
                    return _make_outlier_fit(last, history, status, fraction)
        if not last.anchored:
            correlation = screening.Correlation.from_images(history, after, both)
            last = replace(last, anchored=np.array(float(correlation.is_significant)))
        if is_few:
            old, new = history[:, both].astype(float), self._apply_fit(after[:, both], last)
            is_steady = samples.find_steady(old, [new], contrast_of(old))
            return _measure_noise_only(last, old, new, before[bands, both], is_steady)
        if squares:
            expected = squares.excess(prepared)
            # The return from a strange date, or from its fit, is not strange.
            if last.strange < 0.5 and both.sum() >= screening.MIN_SCENE_SAMPLES:
                strange = np.array(np.mean(np.minimum(expected, squares.excess(squares.after)) > 1))
            if np.mean(expected > 1) > screening.MAX_OUTLIER_FRACTION and not squares.are_related:
                return replace(_carried_over(last, history), strange=strange)
            steady = squares.steady(both, last.gain, expected)
        chosen = np.flatnonzero(steady)
        if len(chosen) > MOST_SAMPLES:
            chosen = np.random.default_rng(0).choice(chosen, MOST_SAMPLES, replace=False)
        # Unlike an index, `take` and `compress` keep each band's samples side by side in memory.
        old, new = (i.reshape(len(i), -1).take(chosen, 1).astype(float) for i in (before, after))
        rough = measure_roughness(before[:bands].mean(axis=0)).take(chosen)
        found = _measured(last, old[:bands], new, old[bands], rough)
        prepared = np.where(both, self._apply_fit(after, found), before[:bands])
        usual = samples.measure_usual_texture_change(
            before[:bands], prepared, steady, found.contrast
        )
        return replace(found, texture_change=usual, strange=strange)

    def has_dominant_cover(self, fit: np.ndarray, bands: int) -> bool:
        return bool(Fit.unpack(fit, bands).has_cover)

    def get_outlier_fraction(self, fit: np.ndarray, bands: int) -> float:
        return float(Fit.unpack(fit, bands).strange)

    def get_status(self, fits: np.ndarray, bands: int) -> np.ndarray:
        fit = Fit.unpack(fits.T, bands)
        return np.select(
            [fit.rejected > 0.5, fit.confirmed > 0.5, fit.restarted > 0.5],
            [DateStatus.REJECTED, DateStatus.CONFIRMED, DateStatus.RESTARTED],
            DateStatus.ACCEPTED,
        )

    def prepare(self, pixels: Tensor, fit: Tensor) -> Tensor:
        """Return the bands in the common radiometry, and then one plane of the date's noise."""
        batch_size, bands, height, width = pixels.shape
        named = Fit.unpack(fit.T[..., None, None], bands)
        values = pixels.transpose(0, 1)
        if may_contain(named.slopes):
            values = tone.bend(values, named.knots, named.slopes)
        planes = pixels.new_empty(batch_size, bands + 1, height, width)
        values = planes[:, :bands].transpose(0, 1).copy_(values)
        values.mul_(named.gain).add_(named.offset)
        if may_contain(named.has_cover):
            deviation = torch.addcmul(
                named.cover_offset - named.cover_centre, values, named.has_cover
            )
            weight = cover.compute_membership(deviation, named.cover_spread, named.cover_radius, 0)
            values.addcmul_(weight, named.cover_offset)
        planes[:, bands] = named.noise
        return planes

    def _apply_fit(self, values: np.ndarray, fit: Fit) -> np.ndarray:
        """Return (band, ...) samples in the common radiometry."""
        pixels = torch.from_numpy(values).float().reshape(1, len(values), 1, -1)
        planes = self.prepare(pixels, torch.from_numpy(fit.pack()[None]))
        return planes[0, :-1].numpy().reshape(values.shape)


def _make_outlier_fit(
    last: Fit, history: np.ndarray, status: DateStatus, outlier_fraction: np.floating
) -> Fit:
    """Return the fit of a date that does not show the history's ground."""
    if status == DateStatus.RESTARTED:
        first = _carried_over(Fit.make_identity(len(history)), np.zeros_like(history))
        return replace(first, restarted=_TRUE)
    fit = replace(_carried_over(last, history), strange=outlier_fraction)
    if status == DateStatus.CONFIRMED:
        return replace(fit, confirmed=_TRUE, anchored=_TRUE)
    return replace(fit, rejected=_TRUE)


def _carried_over(last: Fit, history: np.ndarray) -> Fit:
    """The last fit, with noise enough to cover lighting that nobody measured."""
    seen = history[:, history.any(axis=0)].astype(float)
    signal = np.sqrt(np.mean(seen**2)) if seen.size else 0.0
    noise = np.hypot(last.quiet, UNMEASURED_NOISE * signal)
    unclipped = np.full(len(history), tone.UNCLIPPED)
    return replace(
        last, floor=-unclipped, ceiling=unclipped,
        noise=noise, usual=last.quiet, strange=np.array(0.0), unmeasured=np.array(1.0),
    )  # fmt: skip


def _measured(
    last: Fit, before: np.ndarray, after: np.ndarray, levels: np.ndarray, rough: np.ndarray
) -> Fit:
    """Fit (band, sample) values, given the history's noise level and roughness at each."""
    # History mixes dates. Measure against the most usual, and `compare` allows for the rest.
    usual = np.quantile(levels, 0.5, method="lower")
    apart = np.abs(levels - usual)
    alike = apart <= median(apart)
    if alike.sum() >= 4 * FEWEST_SAMPLES:
        before, after, rough = (part.compress(alike, -1) for part in (before, after, rough))
    gain, offset, covariance = fit_unchanged(before, after, last.gain)
    line = gain[:, None], offset[:, None], np.sqrt(covariance.diagonal())[:, None]
    knots, slopes = tone.fit_curve(before, after, *line)
    if slopes.any():
        after = tone.bend(after, knots[..., None], slopes[..., None])
        gain, offset, covariance = fit_unchanged(before, after, gain)
    after, sigmas = after * gain[:, None] + offset[:, None], np.sqrt(covariance.diagonal())
    floor = -np.array([*map(tone.ceiling, -before, -after, sigmas)])
    ceiling = np.array([*map(tone.ceiling, before, after, sigmas)])

    pair = np.sqrt(covariance.diagonal().mean())
    factor = np.linalg.cholesky(covariance)
    whitened = multiply_matrices(np.linalg.inv(factor), after - before)
    excess = (np.square(whitened).mean(axis=0) - 1) * pair**2
    brightness = before.mean(axis=0)
    middle = median(brightness)
    # Ground unlike the rest is given slack only as far as the rest is too flat to fix the line.
    contrast = np.mean(np.square(np.subtract(*quantiles(before, [0.6, 0.4])) / 0.51))
    most_misfit = pair**2 / max(contrast, pair**2 / MOST_MISFIT)
    return replace(
        Fit.make_identity(len(gain)),
        anchored=last.anchored, texture_change=last.texture_change,
        gain=gain, offset=offset, knots=knots, slopes=slopes, floor=floor, ceiling=ceiling,
        contrast=np.maximum(contrast_of(before), sigmas),
        **_divide_noise(pair, usual, last),
        jitter=_growth(excess, rough, MOST_JITTER, change=4) / MEDIAN_SQUARE,
        middle=middle,
        misfit=_growth(excess, (brightness - middle) ** 2, most_misfit, change=0.6),
        scatter=factor[np.tril_indices(len(gain))],
    )  # fmt: skip


def _measure_noise_only(
    last: Fit, before: np.ndarray, after: np.ndarray, levels: np.ndarray, is_steady: np.ndarray
) -> Fit:
    """Keep the radiometry of `last`, which the few (band, sample) values are in already."""
    covariance = estimate_unfitted_covariance(before, after, is_steady)
    usual = np.quantile(levels, 0.5, method="lower")
    return replace(
        _carried_over(last, before),
        **_divide_noise(np.sqrt(covariance.diagonal().mean()), usual, last),
        contrast=np.maximum(contrast_of(before), np.sqrt(covariance.diagonal())),
        unmeasured=_FALSE,
        scatter=np.linalg.cholesky(covariance)[np.tril_indices(len(before))],
    )


def _divide_noise(pair: np.ndarray, usual: np.ndarray, last: Fit) -> dict[str, np.ndarray]:
    """Return the noise levels of a `Fit`, given that of the `pair` and the history's `usual`."""
    # Only the sum of two dates' variances is observed. Taking away the history's would leave
    # every other date with none, so no date counts as quieter than the recent best.
    even = pair / np.sqrt(2)
    quiet = np.minimum(even, 1.25 * last.quiet) if last.quiet else even
    # Either of the first two dates may be the noisy one, so both get more than an even share.
    earlier = usual or pair / 2
    noise = np.sqrt(max(pair**2 - earlier**2, quiet**2))
    first = last.first if usual else pair
    return {"noise": noise, "first": first, "usual": usual or first, "quiet": quiet}


def _growth(excess: np.ndarray, cause: np.ndarray, most: float, change: float) -> np.ndarray:
    """The excess variance for each unit of a cause, in the tenth of samples with the most of it.

    A ratio above `change` is too large for that cause, and does not count.
    """
    telling = (cause > quantiles(cause, 0.9)) & (excess < change * cause)
    if telling.sum() < FEWEST_SAMPLES:
        return np.array(0.0)
    return np.clip(median(excess[telling] / cause[telling]), 0, most)
