"""Aligns a batch of image pairs by tie points on a lattice, coarse to fine.

1. At half resolution, search for the shift that most of the image agrees on, and let a smooth
   field grow from it towards the tie points.
2. At full resolution, match again around that field and refine it.
3. Replace it by no shift, or by one offset, if the images confirm that as well.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from raycd.aligners import fit
from raycd.aligners.evidence import Matches, detect_identical
from raycd.aligners.orientation import compute_orientation, find_land
from raycd.aligners.protocol import (
    RELIABLE,
    SPACING,
    FeatureMap,
    Flow,
    FlowBatch,
    Reference,
    match_pair,
    nodes,
)
from raycd.aligners.surfaces import (
    Correlator,
    Surfaces,
    find_consensus,
    find_peaks,
    penalise_distance,
    pool_planes,
    pool_surfaces,
)
from raycd.core.tensors import may_contain

MIN_SIDE = 12  # px: a narrower image holds too little to tell a match from chance
LOCAL_RANGE = 32  # px: how far a warp is followed from the offset of the whole image
LOCK_SCORE = 5.0  # shows that two images are of one place; chance gives about 3
MAX_BANDS = 6
FINE_RADIUS = 7  # px


@dataclass(frozen=True)
class Level:
    """How tie points are found and fitted at one resolution, in its own pixels and nodes."""

    correlator: Correlator
    pooling_width: float  # nodes: the Gaussian over which surfaces are pooled into a tie point
    min_score: float  # at which a tie point begins to count
    score_weight: float  # for each unit of score above that
    tolerance: tuple[float, float]  # px: bounds on how far a tie point may lie from the field
    reach: float  # nodes: the field's correlation length
    round_count: int

    def compute_weights(self, residual: Tensor, score: Tensor) -> Tensor:
        """Return the weight of each tie point, which is 0 for an outlier."""
        weight = (score - self.min_score).clamp_(0, 7).mul_(self.score_weight).add_(1e-4)
        return weight.mul_(fit.compute_tukey_weights(residual, weight, *self.tolerance))

    def find_tie_points(self, surfaces: Surfaces, field: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tie points next to a field, and their weights."""
        scores = pool_surfaces(surfaces.sample_around(field, 3), self.pooling_width)
        residual, score = find_peaks(scores)
        return field + residual, self.compute_weights(residual, score)


COARSE = Level(Correlator(SPACING, False), 1.05, 1.5, 1.8, (1.2, 8.0), reach=2.0, round_count=5)
FINE = Level(Correlator(SPACING, True), 1.0, 2.0, 0.3, (0.4, 3.0), reach=3.5, round_count=2)


@dataclass(frozen=True)
class TiePoints:
    """An `Aligner`."""

    bands: tuple[str, ...]
    max_shift: int

    def extract_features(
        self, pixels: Tensor, clear: Tensor | None, units: Tensor | None = None
    ) -> FeatureMap:
        land = None
        if {"green", "nir"} <= set(self.bands) and min(pixels.shape[2:]) >= MIN_SIDE:
            green, nir = self.bands.index("green"), self.bands.index("nir")
            band_units = None if units is None else torch.stack([units[:, green], units[:, nir]], 1)
            # Water stays valid: it has been observed, and no other date would show more there.
            land = find_land(pixels[:, green], pixels[:, nir], clear, band_units)
        band_step = math.ceil(pixels.shape[1] / MAX_BANDS)
        return compute_orientation(pixels[:, ::band_step], clear, land)

    def prepare_reference(self, feature_map: FeatureMap) -> Reference:
        """Keep the features and the coarse spectra in float16, which halves an anchor's memory."""
        stored = FeatureMap(feature_map.features.half(), feature_map.valid)
        if min(stored.valid.shape[1:]) < MIN_SIDE:
            return Reference(stored, ())
        features, shape = stored.features.float(), _get_node_shape(stored)
        coarse_shape = tuple(count // 2 + 1 for count in shape)
        coarse = COARSE.correlator.transform_reference(_halve_resolution(features), coarse_shape)
        return Reference(stored, coarse)

    def match(self, reference: Reference, moving: FeatureMap) -> FlowBatch:
        zero = moving.features.new_zeros(len(moving.valid), 2, *_get_node_shape(moving))
        if not reference.transforms:
            return FlowBatch(zero, zero[:, 0], zero[:, 0, 0, 0] + math.nan)
        is_identical = detect_identical(reference.feature_map, moving)
        field, support, residual, is_matched = zero, zero[:, 0], zero[:, 0, 0, 0], ~is_identical
        if may_contain(is_matched):
            coarse, rough, is_locked = self._match_coarse(reference, moving, zero)
            is_matched &= is_locked
        if may_contain(is_matched):
            field, support, residual = self._match_fine(reference, moving, coarse, rough)
            is_matched &= support.amax((1, 2)) >= RELIABLE
        return FlowBatch(
            field.where(is_matched[:, None, None, None], 0),
            support.where(is_matched[:, None, None], is_identical[:, None, None]),
            residual.where(is_matched, torch.where(is_identical, 0.0, math.nan)),
        )

    def match_images(
        self, reference: Tensor, reference_clear: Tensor, moving: Tensor, moving_clear: Tensor
    ) -> Flow:
        """Return the field of one pair of physical (band, y, x) images with their bool masks."""
        images = (reference, reference_clear), (moving, moving_clear)
        feature_maps = (
            self.extract_features(pixels[None], clear[None]) for pixels, clear in images
        )
        return match_pair(self, *feature_maps)

    def _match_coarse(
        self, reference: Reference, moving: FeatureMap, zero: Tensor
    ) -> tuple[Surfaces, Tensor, Tensor]:
        """Return the surfaces and the field at half resolution, and which images match at all."""
        halved, centre = _halve_resolution(moving.features), fit.downsample_nodes(zero)
        if self.max_shift > LOCAL_RANGE:
            halved_reference = _halve_resolution(reference.feature_map.features.float())
            first, second = map(_halve_resolution, (halved_reference, halved))
            centre += 2 * _find_far_offset(first, second, self.max_shift // 4 + 1)
        spectra, norms = reference.transforms
        radius = min(self.max_shift + 4, LOCAL_RANGE) // 2
        surfaces = COARSE.correlator.correlate(spectra, norms, halved, centre, radius)
        offset, overall_score = find_consensus(surfaces)
        field = start = surfaces.centre + offset
        scores = pool_surfaces(surfaces.sample_around(start, 9), COARSE.pooling_width)
        lag, score = find_peaks(penalise_distance(scores, 0.15))
        for _ in range(2):
            weight = COARSE.compute_weights((start + lag).sub_(field), score)
            field = fit.fit_smooth_field(lag, weight, COARSE.reach).add_(start)
        # Chance has many more tries at a single tie point than at the whole image.
        best_score = (score * (weight > 0)).amax((1, 2))
        is_locked = (overall_score > LOCK_SCORE) | (best_score > LOCK_SCORE + 2)
        for _ in range(COARSE.round_count if may_contain(is_locked) else 0):
            points, weight = COARSE.find_tie_points(surfaces, field)
            field = fit.fit_smooth_field(points.sub_(start), weight, COARSE.reach).add_(start)
        return surfaces, field, is_locked

    def _match_fine(
        self, reference: Reference, moving: FeatureMap, coarse: Surfaces, rough: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the field, its support and the median residual."""
        shape = _get_node_shape(moving)
        prior = field = fit.upsample_nodes(rough, shape).mul_(2)
        centre = _choose_centres(coarse, rough, prior)
        fine = FINE.correlator.compare(reference.feature_map, moving, centre, FINE_RADIUS)
        for _ in range(FINE.round_count):
            points, weight = FINE.find_tie_points(fine, field)
            total = weight + 0.02  # where fine detail does not match, the coarse field stands
            correction = (points - prior).mul_((weight / total)[:, None])
            field = fit.fit_smooth_field(correction, total, FINE.reach).add_(prior)

        matches = Matches(coarse, fine, points, weight)
        field = matches.simplify_field(field)
        support = matches.compute_support(field).mul_(field.abs().amax(1) < self.max_shift + 0.25)
        field = field.clamp(-self.max_shift, self.max_shift)
        for axis, length in enumerate(moving.valid.shape[1:], 1):
            if (1 - length) % SPACING > SPACING // 4:  # the last nodes lie well outside the image
                support.select(axis, -1).clamp_(min=support.select(axis, -2))
        return field, support, fit.compute_median(fit.compute_length(points - field), weight)


def _get_node_shape(feature_map: FeatureMap) -> tuple[int, ...]:
    return tuple(map(nodes, feature_map.valid.shape[1:]))


def _find_far_offset(reference: Tensor, moving: Tensor, radius: int) -> Tensor:
    batch_size, height, width, _ = reference.shape
    radius = min(radius, max(height, width))
    correlator = Correlator(2 * SPACING * math.ceil(radius / SPACING), is_tapered=False)
    shape = height // correlator.spacing + 2, width // correlator.spacing + 2
    centre = reference.new_zeros(batch_size, 2, *shape)
    transforms = correlator.transform_reference(reference, shape)
    return find_consensus(correlator.correlate(*transforms, moving, centre, radius))[0]


def _choose_centres(coarse: Surfaces, rough: Tensor, prior: Tensor) -> Tensor:
    """Return where to correlate at full resolution: at one offset wherever that is about as good.

    Only there can the correlation prove that the images differ by no more than whole pixels.
    """
    scores = coarse.sample_at(rough)
    offset = fit.compute_median_offset(rough, scores.clamp(min=0))
    at_zero, at_offset = coarse.sample_at(torch.stack([torch.zeros_like(offset), offset]))
    is_shifted = at_zero.sum((1, 2), True) < 0.96 * at_offset.sum((1, 2), True)
    loss = pool_planes(0.9 * scores - at_offset.where(is_shifted, at_zero), COARSE.pooling_width)
    uses_offset = fit.upsample_nodes(loss, prior.shape)[:, None] < 0
    return torch.where(uses_offset, 2 * offset * is_shifted[:, None], prior)


def _halve_resolution(features: Tensor) -> Tensor:
    """Scale the means so that noise keeps its strength."""
    _, height, width, _ = features.shape
    rows = torch.view_as_complex(features[:, : height - 1 : 2] + features[:, 1::2])
    return torch.view_as_real(rows[..., : width - 1 : 2] + rows[..., 1::2]).mul_(0.5)
