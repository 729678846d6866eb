"""Decides whether images confirm a field, or whether a simpler one explains them as well."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raycd.aligners import fit
from raycd.aligners.protocol import FeatureMap
from raycd.aligners.surfaces import Surfaces, pool_planes, pool_surfaces
from raycd.core.tensors import cache_on_device

ZERO_SCORE_RATIO = 0.85  # the fraction of a fitted field's score that no shift at all must reach
OFFSET_SCORE_RATIO = 0.96  # and that one offset must reach
NEGLIGIBLE_FRACTION = 0.045  # px
MIN_TOLERANCE = 0.4  # px: a tie point this near is never an outlier
SIGNIFICANCE = 4.0  # standard errors
MIN_WARP_CORRELATION = 0.12  # of neighbours' slopes
SLOPE_SCALE = 0.03  # the slope, relative to the height of a match, at an offset of about 0.1 px
MAX_NODE_SCORE = 3.0  # so that one good match gives little support to its surroundings
FULL_SUPPORT_SCORE = 6.0
IDENTITY_SAMPLE_COUNT = 2**16  # pixels


@dataclass(frozen=True)
class Matches:
    """All that was measured of a batch of pairs."""

    coarse: Surfaces  # at half resolution, on every second node
    fine: Surfaces
    points: Tensor  # (batch, 2, row, column)
    weight: Tensor  # (batch, row, column), 0 for outliers

    def simplify_field(self, field: Tensor) -> Tensor:
        """Return no shift, whole pixels or one offset, where one of these does as well as `field`.

        Each is judged without the tie points that are outliers to it, so a minority of the image
        that has truly moved does not count against it.
        """
        offset = fit.compute_median_offset(self.points, self.weight)
        whole = offset.round()
        is_fractional = (offset - whole).abs_().amax(1, True) > NEGLIGIBLE_FRACTION
        offsets = torch.stack([torch.zeros_like(whole), whole, offset.where(is_fractional, whole)])
        fields = torch.cat([offsets.expand(3, *field.shape), field[None]])
        near = self.fine.sample_around(fields, 1)
        scores = near[..., 1, 1].add(self._sample_coarse(fields, smooth=False), alpha=0.5)

        inliers = fit.compute_tukey_weights(
            self.points - offsets, self.weight, MIN_TOLERANCE, math.inf
        )
        margin = torch.addcmul(scores[:3], _get_score_ratios(field), scores[3], value=-1)
        is_offset, is_warped = _assess_slopes(near[:3], inliers)
        is_offset[2] = False  # nothing simpler than a warp would correct it
        accepted = (margin.mul_(inliers).sum((-2, -1)) >= 0) & ~(is_offset | is_warped)
        for index in 2, 1, 0:
            field = torch.where(accepted[index, :, None, None, None], offsets[index], field)
        return field

    def compute_support(self, field: Tensor) -> Tensor:
        """Return from 0 to 1 how well the images match at the field, at either resolution."""
        near = self.fine.sample_around(field, 4)
        sharp = pool_planes(near[..., 4, 4].clamp(max=MAX_NODE_SCORE), 1.0)
        score = torch.maximum(self._sample_coarse(field, smooth=True), sharp)
        # Broad shapes still match a few pixels off, where fine detail may show the field is wrong.
        near = pool_surfaces(near, 1.0)
        peak = near.amax((-2, -1))
        is_consistent = (peak < FULL_SUPPORT_SCORE) | (near[..., 4, 4] > peak / 2)
        return score.div_(FULL_SUPPORT_SCORE).clamp_(0, 1).mul_(is_consistent)

    def _sample_coarse(self, field: Tensor, smooth: bool) -> Tensor:
        scores = self.coarse.sample_at(fit.downsample_nodes(field).div_(2))
        if smooth:
            scores = pool_planes(scores.clamp_(max=MAX_NODE_SCORE), 0.9)
        return fit.upsample_nodes(scores, field.shape)


def detect_identical(reference: FeatureMap, moving: FeatureMap) -> Tensor:
    """Return bool (batch,): whether most edges of each direction are equal, as in two copies.

    Drawn or very smooth images can have too few tie points to show that in any other way.
    """
    step = max(math.isqrt(moving.valid[0].numel() // IDENTITY_SAMPLE_COUNT) | 1, 3)
    reference, moving = reference[:, ::step, ::step], moving[:, ::step, ::step]
    one, other = (image.features.movedim(3, 1).contiguous() for image in (reference, moving))
    edges = (torch.cat([one, -one], 1) > 0.05) & (reference.valid & moving.valid)[:, None]
    is_equal = other.sub(one).abs_().amax(1, True) < 1e-3
    edge_count, equal_count = edges.sum((2, 3)), (edges & is_equal).sum((2, 3))
    return (edge_count.sum(1) >= 16) & (equal_count >= 0.6 * edge_count).all(1)


def _assess_slopes(near: Tensor, inliers: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether the surfaces slope away from a field all together, and whether by regions.

    Under noise the slopes are independent, whereas an offset makes them all agree, and a warp
    makes neighbours agree. Steep slopes count no more than gentle ones, so a few changed places
    cannot decide the test.

    Args:
        near: (..., row, column, 3, 3) scores around the field.
        inliers: (..., row, column) weights.
    """
    nodes = (-2, -1)
    slope = torch.stack([near[..., 1, 2] - near[..., 1, 0], near[..., 2, 1] - near[..., 0, 1]])
    slope /= torch.hypot(slope, near[..., 1, 1].clamp(min=1).mul_(SLOPE_SCALE))
    weight = near.amax(nodes).clamp_(0, 1).mul_(inliers)
    total, square_total = weight.sum(nodes).add_(1e-9), weight.square().sum(nodes).add_(1e-9)
    count = total.square().div_(square_total)

    mean = (slope * weight).sum(nodes).div_(total)
    slope.sub_(mean[..., None, None]).mul_(weight)
    variance = slope.square().sum(nodes).div_(square_total).add_(0.02)
    # Student's allowance for a variance that is itself estimated from few nodes.
    limit = count.pow(-1.5).mul_(100).add_(SIGNIFICANCE) * (variance / count).sqrt_()

    # Diagonal neighbours, since the windows of the others overlap and share their noise.
    falling = slope[..., :-1, :-1] * slope[..., 1:, 1:]
    rising = slope[..., :-1, 1:] * slope[..., 1:, :-1]
    products = torch.stack([falling, rising], -1).sum(0).flatten(-3)
    noise = torch.maximum(
        variance.sum(0).mul_(square_total).mul_(2 * MIN_WARP_CORRELATION),
        products.norm(dim=-1).mul_(SIGNIFICANCE),
    )
    return (mean.abs_() > limit).any(0), products.sum(-1) > noise


@cache_on_device
def _get_score_ratios() -> np.ndarray:
    return np.reshape([ZERO_SCORE_RATIO, OFFSET_SCORE_RATIO, OFFSET_SCORE_RATIO], (3, 1, 1, 1))
