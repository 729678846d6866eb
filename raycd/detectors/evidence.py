"""How far each pixel of a pair moved, in the noise of its two dates."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from raycd.core.tensors import collapse_uniform, may_contain
from raycd.detectors import cover, lighting, neighbourhood, tone, usual
from raycd.detectors.protocol import Past
from raycd.detectors.radiometry import UNMEASURED_NOISE, Fit

MIN_TEXTURE_CHANGE = 0.1  # less than this is never unusual
MAX_NEIGHBOUR_DISTANCE = 2.3  # thresholds: what one neighbour can count for
TEXTURE_OFFSET = 0.6  # added to the texture change, so that a strong change counts without any
MAX_THRESHOLD_SIGMA = 2.6
MIN_CONTRAST_FRACTION = 0.55  # where dates match closely, a lower threshold is raised up to this
MIN_THRESHOLD_SIGMA = 1.2  # that a pixel must move, however much changed around it


@dataclass(frozen=True)
class Evidence:
    """A batch of pairs in the common radiometry. Maps are (batch, 1, y, x)."""

    old: Tensor  # (batch, band, y, x), clipped alike
    new: Tensor
    contrast: Tensor  # (batch, band, 1, 1)
    threshold_sigma: float  # times the noise that make a change on ordinary ground
    whiten: Tensor  # (batch, band, band): a difference at the threshold then has a length of 1
    variance: Tensor  # of each pixel, where ordinary ground has 1
    texture_change: Tensor  # for each context cell, where ordinary ground has 1
    level_change: Tensor  # of the noise planes: 0 where one date is filled from the other

    @classmethod
    def from_planes(
        cls, old: Tensor, new: Tensor, packed: Tensor, threshold_sigma: float
    ) -> Evidence:
        """Take what `Radiometry.prepare` returns, and the (batch, parameter) fit of `new`."""
        bands = old.shape[1] - 1
        fit = Fit.unpack(packed.double().T, bands)
        (old, level), (new, new_level) = old.split(bands, 1), new.split(bands, 1)
        level, new_level = collapse_uniform(level), collapse_uniform(new_level)
        scatter = _make_scatter(fit, old)
        sigmas = scatter.norm(dim=2)
        contrast = torch.maximum(fit.contrast.T, sigmas)
        if may_contain(torch.minimum(-fit.floor, fit.ceiling) < tone.UNCLIPPED / 2):
            floor, ceiling = _to_planes(fit.floor.T), _to_planes(fit.ceiling.T)
            old, new = (image.maximum(floor).clamp_(max=ceiling) for image in (old, new))
        noise = (sigmas / contrast).square_().mean(1).sqrt_()
        highest = max(threshold_sigma, MAX_THRESHOLD_SIGMA)
        thresholds = (MIN_CONTRAST_FRACTION / noise).clamp_(threshold_sigma, highest)
        scaling = torch.diag_embed((bands**-0.5 / thresholds)[:, None].expand(-1, bands))
        whiten = torch.linalg.solve_triangular(scatter, scaling, upper=False).float()
        variance = _compute_variance(fit, sigmas.square_().mean(1), old, level)
        contrast = _to_planes(contrast)
        texture_change = neighbourhood.measure_texture_change(old, new, contrast)
        texture_change /= _to_planes(fit.texture_change.clamp(min=MIN_TEXTURE_CHANGE))
        return cls(
            old, new, contrast, threshold_sigma, whiten, variance, texture_change, new_level - level
        )

    def compute_odds(self) -> Tensor:
        """Return the odds of change at each pixel: its difference, weighted by its surroundings."""
        difference, hidden = self.new - self.old, None
        if may_contain(self.level_change.abs().amin() == 0):
            hidden = ~(self.level_change.bool() | difference[:, :1].bool())
        light = lighting.Lighting.of(self.old, difference, self.contrast, hidden)
        whitened = self.whiten.bmm(light.remove(self.old, difference).flatten(2)).square_()
        energy = whitened.sum(1).view_as(self.variance).div_(self.variance).nan_to_num_(0)
        neighbours = neighbourhood.context(energy.sqrt().clamp_(max=MAX_NEIGHBOUR_DISTANCE))
        pattern = (self.texture_change + TEXTURE_OFFSET) / (1 + TEXTURE_OFFSET)
        square = self.threshold_sigma**2
        weight = (neighbours * pattern).square_().clamp_(max=square / MIN_THRESHOLD_SIGMA**2)
        weight = neighbourhood.spread(weight, neighbourhood.CELL, energy)
        if may_contain(light.swept):
            weight += neighbourhood.spread(light.swept * square, lighting.CELL, energy)
        return energy.mul_(weight)


def discount_odds(odds: Tensor, evidence: Evidence, past: Past | None) -> Tensor:
    """Reduce `odds` in place by what each pixel's past explains."""
    if past:
        usual.discount(odds[:, 0], evidence.new, evidence.whiten, evidence.variance[:, 0], past)
    return odds


def compute_confidence(odds: Tensor) -> Tensor:
    # Bounded before it is smoothed, so that a strong change spreads no further than a weak one.
    against = neighbourhood.smooth((odds + 1).reciprocal_())
    in_favour = (1 - against).square_()
    return in_favour.div_(against.square_().add_(in_favour))


def _to_planes(values: Tensor) -> Tensor:
    """Shape values of each window, or of each of its bands, to broadcast over its pixels."""
    return values.float().reshape(len(values), -1, 1, 1)


def _compute_variance(fit: Fit, pair_variance: Tensor, old: Tensor, level: Tensor) -> Tensor:
    """Return the variance relative to that of ordinary ground. `level` is the history's noise."""
    excess = 1 - (fit.usual.square() / pair_variance).clamp_(max=1)
    rows = torch.stack([fit.first, 1.1 * fit.usual, fit.middle, excess, 1 / pair_variance])
    first, max_ordinary, middle, excess, scale = rows.float()[..., None, None, None]
    # History from a noisier date than the usual one adds its excess to the pair's variance. The
    # signs select without `where`, which a CPU does not vectorise.
    level = torch.addcmul(level, 1 - level.sign(), first)
    is_noisy = (level - max_ordinary).clamp_(min=0).sign_()
    variance = level.square_().mul_(scale).add_(excess - 1).mul_(is_noisy).add_(1)
    has_cover = may_contain(fit.has_cover)
    if has_cover or may_contain(fit.jitter + fit.misfit):
        brightness = old.mean(1, keepdim=True)
        roughness = neighbourhood.measure_roughness(brightness)
        distance = brightness.sub_(middle).square_()
        if has_cover:
            membership = _compute_cover_membership(fit, old, roughness)
            variance = variance.addcmul(variance * _to_planes(fit.cover_variance), membership)
            distance.addcmul_(distance * membership, _to_planes(fit.has_cover), value=-1)
        variance = variance.addcmul(roughness, _to_planes(fit.jitter / pair_variance))
        variance.addcmul_(distance, _to_planes(fit.misfit / pair_variance))
    return variance.expand_as(old[:, :1])


def _compute_cover_membership(fit: Fit, old: Tensor, roughness: Tensor) -> Tensor:
    """Return how far each pixel of the history has the dominant cover's colour and smoothness."""
    has_cover = _to_planes(fit.has_cover)
    deviation = torch.addcmul(-_to_planes(fit.cover_centre.T), old, has_cover)
    spread, radius = _to_planes(fit.cover_spread.T), _to_planes(fit.cover_radius)
    excess = roughness * _to_planes(fit.has_cover / (fit.cover_roughness + 1e-30))
    return cover.compute_membership(deviation, spread, radius, 1).mul_((2 - excess).clamp_(0, 1))


def _make_scatter(fit: Fit, pixels: Tensor) -> Tensor:
    """Return each window's (band, band) Cholesky factor of the differences that are only noise."""
    batch_size, bands = pixels.shape[:2]
    scatter = fit.scatter.new_zeros(batch_size, bands, bands)
    rows, columns = torch.tril_indices(bands, bands, device=pixels.device)
    scatter[:, rows, columns] = fit.scatter.T
    guess = scatter.new_zeros(batch_size, bands)
    if may_contain(fit.unmeasured):
        magnitude = pixels.abs()
        signal = magnitude.sum((2, 3)) / magnitude.sign_().sum((2, 3)).clamp_(min=1)
        signal = signal.where(signal > 0, signal.amax(1, keepdim=True))
        guess = UNMEASURED_NOISE * fit.unmeasured[:, None] * signal
    return scatter + torch.diag_embed(guess.clamp_(min=1e-18))
