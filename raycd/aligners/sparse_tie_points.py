"""Confirms from a fifth of its pixels that one offset aligns a large image.

Most satellite dates differ by no more than that. Any sign of a warp, or of a region that does not
match, rejects the offset, and the image is left to the dense `TiePoints`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raycd.aligners import evidence, fit
from raycd.aligners.protocol import SPACING, FeatureMap, FlowBatch, Reference, nodes
from raycd.aligners.surfaces import Correlator, Surfaces, find_consensus, find_peaks, mark_invalid
from raycd.core.tensors import cache_on_device, to_weights

MAX_OFFSET = 16  # px
MARGIN = 48  # px from the outermost tie points to the edge, which no shifted window crosses
BORDER = 2  # px around each window, which its features are computed from
RADIUS = 7  # px around the rough offset
MIN_POINT_COUNT, MIN_MATCH_COUNT = 30, 10
MIN_OVERLAP = 0.4  # of a window, valid on both dates, for its tie point to be judged
MATCH_SCORE, CERTAIN_SCORE = 2.0, 3.5
MIN_PEAK_FRACTION = 0.7  # of a certain peak that the offset must score: about 0.9 px away
MIN_MATCHED_FRACTION, MAX_UNMATCHED_NEIGHBOURS = 0.9, 2  # the latter among 3 x 3 tie points
MAX_WARP = 0.08  # px: the RMS of a field around its offset
SUPPORT_SIGMA = 0.7  # tie points

# Given int64 (batch, n) rows and (batch, m) columns, returns the features of those n x m pixels.
type SampleFunction = Callable[[Tensor, Tensor], FeatureMap]


@dataclass(frozen=True)
class WindowLattice:
    """Evenly spread windows, which are sampled side by side as one small image."""

    correlator: Correlator
    spacing: int  # px, roughly

    def get_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(len(_make_centres(length, self.spacing)) for length in image_shape)

    def get_indexes(self, like: Tensor, image_shape: tuple[int, ...]) -> list[Tensor]:
        """Return the rows and the columns of all windows with their borders."""
        side = self.correlator.size + 2 * BORDER
        return [_get_window_indexes(like, length, self.spacing, side) for length in image_shape]

    def split_windows(self, mosaic: Tensor) -> Tensor:
        """Convert (batch, y, x, ...) to (batch, row, column, y, x, ...), without the borders."""
        side, inner = self.correlator.size + 2 * BORDER, slice(BORDER, -BORDER)
        windows = mosaic.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
        return windows[:, :, :, inner, inner].contiguous()

    def cut_reference(self, features: Tensor) -> Tensor:
        """Return the windows of whole (batch, y, x, plane) images, as `split_windows` does."""
        rows, columns = self.get_indexes(features, features.shape[1:3])
        return self.split_windows(features.index_select(1, rows).index_select(2, columns))


ROUGH = WindowLattice(Correlator(2 * MAX_OFFSET, is_tapered=False), 256)
FINE = WindowLattice(Correlator(SPACING, is_tapered=True), 128)


def has_enough_points(image_shape: tuple[int, ...]) -> bool:
    is_wide = min(image_shape) >= 2 * MARGIN + FINE.spacing
    return is_wide and math.prod(FINE.get_shape(image_shape)) >= MIN_POINT_COUNT


def prepare_reference(feature_map: FeatureMap) -> Reference:
    rough = ROUGH.cut_reference(feature_map.features).float()
    spectra, norms = ROUGH.correlator.transform_windows(rough.flatten(0, 2))
    valid = FINE.cut_reference(feature_map.valid[..., None])
    fine = FINE.cut_reference(feature_map.features).where(valid, math.nan)
    return Reference(feature_map, (spectra.view(rough.shape), norms.view(rough.shape[:3]), fine))


def match_offsets(
    transforms: tuple[Tensor, ...], sample: SampleFunction, shape: tuple[int, int], max_shift: int
) -> FlowBatch:
    """Return a constant field for each image. Its residual is NaN if that was not confirmed.

    Args:
        transforms: Those of `prepare_reference`.
        sample: Reads the moving images.
        shape: The height and width of an image.
        max_shift: A larger offset, in pixels, is not confirmed.
    """
    spectra, norms, reference = transforms
    centre = norms.new_zeros(len(norms), 2, 1, 1)
    windows = ROUGH.split_windows(_sample_windows(ROUGH, sample, shape, centre).features)
    scores = ROUGH.correlator.correlate_windows(
        spectra.flatten(0, 2), norms.flatten(), windows.flatten(0, 2), MAX_OFFSET
    )
    centre = find_consensus(Surfaces(scores.unflatten(0, norms.shape), centre))[0].round_()

    windows = FINE.split_windows(mark_invalid(_sample_windows(FINE, sample, shape, centre)))
    masked = (windows[..., ::4, ::4, 0] + reference[..., ::4, ::4, 0]).isnan()
    is_observed = to_weights(masked).mean((3, 4)) < 1 - MIN_OVERLAP
    scores = FINE.correlator.compare_windows(
        reference.flatten(0, 2).float(), windows.flatten(0, 2), RADIUS
    )
    surfaces = Surfaces(scores.unflatten(0, is_observed.shape), centre)

    offset, summed = centre, Surfaces(surfaces.scores.sum((1, 2), True), centre)
    for _ in range(2):  # a parabola is unbiased only at the peak
        offset = offset + find_peaks(summed.sample_around(offset, 1))[0]
    near = surfaces.sample_around(offset, RADIUS - 1)
    (lags, peaks), score = find_peaks(near), near[..., RADIUS - 1, RADIUS - 1]
    matched = to_weights(is_observed & (score > MATCH_SCORE))
    residual = fit.compute_median(fit.compute_length(lags), matched)
    match_count = matched.sum((1, 2))

    # Water and flat ground have no features, so they neither confirm nor contradict.
    judged = to_weights(is_observed & (peaks > 0))
    unmatched = judged - matched
    objections = torch.stack(
        [
            ((peaks > CERTAIN_SCORE) & (score < MIN_PEAK_FRACTION * peaks)).flatten(1).any(1),
            _count_neighbours(unmatched).amax((1, 2)) > MAX_UNMATCHED_NEIGHBOURS,
            torch.lerp(matched, -unmatched, MIN_MATCHED_FRACTION).sum((1, 2)) < 0,
            match_count < MIN_MATCH_COUNT,
            _bound_warp_variance(lags, matched) > MAX_WARP**2,
            offset.abs().amax((1, 2, 3)) > max_shift,
        ]
    )
    whole, error = offset.round(), residual * match_count.clamp(min=1).rsqrt_()
    tolerance = error.mul_(evidence.SIGNIFICANCE).clamp_(min=evidence.NEGLIGIBLE_FRACTION)
    is_fractional = (offset - whole).abs_().amax(1, True) > tolerance[:, None, None, None]
    offset = offset.where(is_fractional, whole)
    support = _interpolate_support(score, judged, shape)
    return FlowBatch(
        offset.expand(-1, -1, *support.shape[1:]),
        support,
        residual.masked_fill(objections.any(0), math.nan),
    )


def _sample_windows(
    lattice: WindowLattice, sample: SampleFunction, shape: tuple[int, int], centre: Tensor
) -> FeatureMap:
    (rows, columns), (dx, dy) = lattice.get_indexes(centre, shape), centre[..., 0].long().unbind(1)
    return sample(rows + dy, columns + dx)


def _bound_warp_variance(lags: Tensor, matched: Tensor) -> Tensor:
    """Return the covariance of adjacent lags, plus its standard error.

    A warp makes neighbours agree, and noise does not. The error rejects images that are too noisy
    to tell.
    """
    planes = torch.cat([lags.clamp(-1, 1), torch.ones_like(lags[:, :1])], 1).mul_(matched[:, None])
    across, down = planes[..., 1:] * planes[..., :-1], planes[:, :, 1:] * planes[:, :, :-1]
    x, y, pairs = torch.cat([across.flatten(2), down.flatten(2)], 2).unbind(1)
    products = x + y
    return (products.sum(1) + products.norm(dim=1)) / pairs.sum(1).clamp_(min=1)


def _count_neighbours(flags: Tensor) -> Tensor:
    return functional.avg_pool2d(flags, 3, 1, 1, divisor_override=1)


def _interpolate_support(score: Tensor, observed: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return it on the nodes. A masked tie point takes that of those within about 250 px."""
    planes = torch.stack([(score / MATCH_SCORE).clamp_(0, 1).mul_(observed), observed])
    down, across = (_get_node_weights(score, length) for length in shape)
    total, weight = down @ planes @ across.T
    return total.div_(weight.add_(0.02))


def _make_centres(length: int, spacing: int) -> np.ndarray:
    count = round((length - 2 * MARGIN) / spacing) + 1
    return np.linspace(MARGIN, length - MARGIN, count).astype(int)


@cache_on_device
def _get_window_indexes(length: int, spacing: int, side: int) -> np.ndarray:
    return np.add.outer(_make_centres(length, spacing), np.arange(side) - side // 2).ravel()


@cache_on_device
def _get_node_weights(length: int) -> np.ndarray:
    distance = np.subtract.outer(
        np.arange(nodes(length)) * SPACING, _make_centres(length, FINE.spacing)
    )
    exponent = np.square(distance / (FINE.spacing * SUPPORT_SIGMA))
    return np.exp(-0.5 * exponent) * (exponent < 36)  # denormals are slow
