"""Correlation surfaces: for each node of a lattice, how well two images match at each lag.

Scores are in units of their own noise. They can be summed over neighbouring nodes, so one pass
over the pixels serves windows of every size. Images are features (batch, y, x, 2).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raycd.aligners.fit import get_pooling_matrix
from raycd.aligners.protocol import FeatureMap
from raycd.core.tensors import allocate_tensor, cache_on_device, select_rows, select_where

CHUNK_PIXELS = {"cpu": 2**17, "cuda": 2**26}  # of the windows that are transformed at once
HIGH_PASS_SIGMA = 7.0  # px: similarity over more than this says little about position
MIN_NOISE = 0.3  # of a surface, relative to the norm of its emptier window
INTERPOLATION_SIGMA = 0.7  # px


@dataclass(frozen=True)
class Surfaces:
    scores: Tensor  # (batch, row, column, lag y, lag x)
    centre: Tensor  # (batch, 2, row, column): the shift at the middle of each surface

    def sample_around(self, field: Tensor, radius: int) -> Tensor:
        """Return (..., batch, row, column, y, x): the scores at whole steps from a field."""
        steps = _get_lag_differences(field, radius, self.scores.shape[-1] // 2)
        distance = (field - self.centre)[..., None, None] + steps
        exponent = distance.square_().clamp_(max=16)  # denormals are slow
        weights = exponent.mul_(-0.5 / INTERPOLATION_SIGMA**2).exp_()
        across, down = weights.unbind(-5)
        return (down @ self.scores @ across.mT).div_(2 * torch.pi * INTERPOLATION_SIGMA**2)

    def sample_at(self, field: Tensor) -> Tensor:
        return self.sample_around(field, 0)[..., 0, 0]

    def sum_nodes(self) -> Tensor:
        """Return one surface for each image, to whose noise empty nodes add nothing."""
        variance = self.scores.square().sum((1, 2, 3, 4)) / self.scores[0, 0, 0].numel()
        return self.scores.sum((1, 2)) * variance.clamp_(min=1).rsqrt_()[:, None, None]


@dataclass(frozen=True)
class Correlator:
    """Correlates a window around each node of two images.

    Tapered windows share one taper, so that where the images agree the surface is symmetric.
    Otherwise the reference's cell is searched for in a window twice as wide, which favours no lag.
    """

    spacing: int  # px between nodes
    is_tapered: bool

    @property
    def size(self) -> int:
        return self.spacing * 3 // 2 if self.is_tapered else 2 * self.spacing

    def transform_reference(
        self, features: Tensor, shape: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """Return the float16 spectra (batch, node, y, x, 2) and the norms, on `shape` nodes."""
        centre = features.new_zeros(len(features), 2, *shape)
        spectra_shape = (len(features), centre[0, 0].numel(), self.size, self.size, 2)
        spectra = allocate_tensor(spectra_shape, torch.float16, features.device)
        norms = features.new_empty(spectra_shape[:2])
        for nodes, windows in self._cut_windows(features, centre):
            spectra.flatten(0, 1)[nodes], norms.view(-1)[nodes] = self.transform_windows(windows)
        return spectra, norms

    def transform_windows(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the spectra and the norms of a reference's (node, y, x, 2), and overwrite that."""
        windows.mul_(_get_window_weights(windows, self.size, self.is_tapered))
        spectra = torch.view_as_real(torch.fft.fft2(torch.view_as_complex(windows)))
        spectra.mul_(_get_conjugate_filter(windows, self.size))
        return spectra, windows.flatten(1).norm(dim=1)

    def correlate(
        self, spectra: Tensor, norms: Tensor, features: Tensor, centre: Tensor, radius: int
    ) -> Surfaces:
        """Return the surfaces up to `radius` px, at most half the spacing, around `centre`.

        Args:
            spectra: From `transform_reference`.
            norms: The same.
            features: The moving images.
            centre: (batch, 2, row, column) shifts, which are rounded.
            radius: The largest lag.
        """
        centre, spectra, norms = centre.round(), spectra.flatten(0, 1), norms.flatten()
        chunks = [
            self.correlate_windows(spectra[nodes], norms[nodes], windows, radius)
            for nodes, windows in self._cut_windows(features, centre)
        ]
        return _join_chunks(chunks, centre)

    def compare(
        self, reference: FeatureMap, moving: FeatureMap, centre: Tensor, radius: int
    ) -> Surfaces:
        """Like `correlate`, through `compare_windows`."""
        centre = centre.round()
        pairs = zip(
            self._cut_windows(mark_invalid(reference), torch.zeros_like(centre), math.nan),
            self._cut_windows(mark_invalid(moving), centre, math.nan),
            strict=True,
        )
        chunks = [self.compare_windows(first, second, radius) for (_, first), (_, second) in pairs]
        return _join_chunks(chunks, centre)

    def compare_windows(self, reference: Tensor, moving: Tensor, radius: int) -> Tensor:
        """Correlate (node, y, x, 2) where neither is NaN, and overwrite `moving`.

        Unless both have one mask, the edge of a cloud pulls the peak aside. So this reference's
        spectra cannot be kept between dates.
        """
        shared = (moving * reference).mul_(0)
        moving.add_(shared).nan_to_num_(0)
        spectra, norms = self.transform_windows(shared.add_(reference).nan_to_num_(0))
        return self.correlate_windows(spectra, norms, moving, radius)

    def correlate_windows(
        self, spectra: Tensor, norms: Tensor, windows: Tensor, radius: int
    ) -> Tensor:
        """Return the scores (node, lag y, lag x) of moving (node, y, x, 2), and overwrite that."""
        if self.is_tapered:
            windows.mul_(_get_window_weights(windows, self.size, True))
        norms = torch.minimum(norms, windows.flatten(1).norm(dim=1))
        used = select_where(norms > 0)  # clouds and the sea leave many windows empty
        if isinstance(used, slice) or len(used) == len(norms):
            return self._compute_scores(spectra, windows, norms, radius)
        scores = norms.new_zeros(len(norms), 2 * radius + 1, 2 * radius + 1)
        if len(used):
            scores[used] = self._compute_scores(spectra[used], windows[used], norms[used], radius)
        return scores

    def _compute_scores(
        self, spectra: Tensor, windows: Tensor, norm: Tensor, radius: int
    ) -> Tensor:
        cross = torch.fft.fft2(torch.view_as_complex(windows))
        cross.mul_(torch.view_as_complex(spectra.float()))
        surfaces = torch.view_as_real(torch.fft.ifft2(cross, norm="forward")).flatten(1)
        kept = _get_lag_indexes(norm, self.size, radius)
        score = surfaces.gather(1, kept.expand(len(norm), -1)).div_(self.size**2)
        # A peak adds to its own noise, which keeps a few strong nodes from outvoting the rest.
        variance = score.square().mean(1).addcmul_(norm, norm, value=MIN_NOISE**2).add_(1)
        score = score.mul_(variance.rsqrt_()[:, None]).view(-1, 2 * radius + 1, 2 * radius + 1)
        if self.is_tapered:  # tapers overlap less at a lag, which would pull peaks to the centre
            score /= _get_taper_overlap(score, self.size, radius)
        return score

    def _cut_windows(
        self, features: Tensor, shift: Tensor, fill: float = 0
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield chunks (node, y, x, 2) of the windows at `shift` from each node, `fill` outside."""
        (batch_size, height, width, _), size = features.shape, self.size
        shape = (batch_size, height + 2 * size, width + 2 * size, 2)
        padded = allocate_tensor(shape, torch.float32, features.device).fill_(fill)
        padded[:, size:-size, size:-size] = features
        rows, columns = shift.shape[2:]
        corners = shift.long() + _get_corners(shift, rows, columns, self.spacing, size)
        starts = corners[:, 0].clamp(0, width + size)
        starts.add_(corners[:, 1].clamp(0, height + size), alpha=shape[2])
        starts += torch.arange(batch_size, device=shift.device)[:, None, None] * shape[1] * shape[2]
        pixels = torch.view_as_complex(padded).flatten()
        start_count = len(pixels) - (size - 1) * (shape[2] + 1)
        every_window = pixels.as_strided((start_count, size, size), (1, shape[2], 1))
        chunk_size = -(-CHUNK_PIXELS[features.device.type] // size**2)
        for first in range(0, starts.numel(), chunk_size):
            nodes = slice(first, first + chunk_size)
            yield nodes, torch.view_as_real(select_rows(every_window, starts.flatten()[nodes]))


def mark_invalid(feature_map: FeatureMap) -> Tensor:
    """Return the features with NaN where they are not valid."""
    return feature_map.features.where(feature_map.valid[..., None], math.nan)


def _join_chunks(chunks: list[Tensor], centre: Tensor) -> Surfaces:
    scores = chunks[0] if len(chunks) == 1 else torch.cat(chunks)
    return Surfaces(scores.unflatten(0, (len(centre), *centre.shape[2:])), centre)


def pool_planes(planes: Tensor, width: float) -> Tensor:
    """Sum scores (..., row, column) over neighbouring nodes, again in units of their noise."""
    down, across = (get_pooling_matrix(planes, n, width) for n in planes.shape[-2:])
    return down @ planes @ across.T


def pool_surfaces(scores: Tensor, width: float) -> Tensor:
    """The same for (batch, row, column, y, x)."""
    down, across = (get_pooling_matrix(scores, n, width) for n in scores.shape[1:3])
    return (down @ (across @ scores.flatten(3)).flatten(2)).view(scores.shape)


def find_peaks(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lag (batch, 2, ...) and the height of the maximum of each (batch, ..., y, x).

    The lag comes from a parabola along each axis.
    """
    size, flat = scores.shape[-1], scores.flatten(-2)
    height, index = flat.max(-1)
    before, after = flat.gather(-1, _get_neighbours(flat, size)[index]).chunk(2, -1)
    curvature = torch.add(before + after, height[..., None], alpha=-2).clamp_(max=-1e-6)
    lag = torch.addcdiv(_get_lags(flat, size)[index], after - before, curvature, value=-0.5)
    return lag.movedim(-1, 1), height


def find_consensus(surfaces: Surfaces) -> tuple[Tensor, Tensor]:
    """Return the one lag (batch, 2, 1, 1) that suits each whole image best, and its score."""
    summed = surfaces.sum_nodes()
    maxima = penalise_distance(summed * (summed == functional.max_pool2d(summed, 3, 1, 1)), 0.4)
    chosen = functional.max_pool2d((maxima == maxima.amax((1, 2), True)).float(), 3, 1, 1)
    lag, score = find_peaks(summed * chosen)
    return lag[..., None, None], score


def penalise_distance(scores: Tensor, penalty: float) -> Tensor:
    """A repeating pattern matches at many lags, of which the smallest should win."""
    return scores * _get_distance_factor(scores, scores.shape[-1], penalty)


def _make_taper(size: int) -> np.ndarray:
    rise = np.sin((np.arange(size // 3) + 0.5) * np.pi / (2 * size // 3))
    return np.r_[rise, np.ones_like(rise), rise[::-1]]


@cache_on_device
def _get_window_weights(size: int, is_tapered: bool) -> np.ndarray:
    edge = _make_taper(size) if is_tapered else np.pad(np.ones(size // 2), size // 4)
    return np.outer(edge, edge)[..., None].repeat(2, 2)


@cache_on_device
def _get_taper_overlap(size: int, radius: int) -> np.ndarray:
    edge = _make_taper(size)
    overlap = np.array([edge @ np.roll(edge, lag) for lag in range(-radius, radius + 1)])
    return np.outer(overlap, overlap) / (edge @ edge) ** 2


@cache_on_device
def _get_conjugate_filter(size: int) -> np.ndarray:
    low_pass = np.exp(-0.5 * (HIGH_PASS_SIGMA * 2 * np.pi * np.fft.fftfreq(size)) ** 2)
    return (1 - np.outer(low_pass, low_pass))[..., None] * [1, -1]


@cache_on_device
def _get_lag_indexes(size: int, radius: int) -> np.ndarray:
    """Return where the real part of each lag lies in a flattened (y, x, 2)."""
    lags = np.arange(-radius, radius + 1) % size
    return 2 * (lags[:, None] * size + lags).ravel()


@cache_on_device
def _get_corners(rows: int, columns: int, spacing: int, size: int) -> np.ndarray:
    """Return the (x, y) of each node's window in an image that is padded by `size`."""
    return np.indices((rows, columns))[::-1] * spacing + size // 2


@cache_on_device
def _get_lag_differences(radius: int, known_radius: int) -> np.ndarray:
    return np.subtract.outer(*(np.arange(-r, r + 1.0) for r in (radius, known_radius)))


@cache_on_device
def _get_lags(size: int) -> np.ndarray:
    return np.indices((size, size))[::-1].reshape(2, -1).T - float(size // 2)


@cache_on_device
def _get_neighbours(size: int) -> np.ndarray:
    """Return the flat indexes left of, above, right of and below each lag. An edge has its own."""
    y, x = np.indices((size, size)).reshape(2, -1)
    steps = np.stack([(x > 0) & (x < size - 1), size * ((y > 0) & (y < size - 1))], 1)
    return np.arange(size**2)[:, None] + np.hstack([-steps, steps])


@cache_on_device
def _get_distance_factor(size: int, penalty: float) -> np.ndarray:
    distance = np.hypot(*(np.indices((size, size)) - size // 2))
    return 1 - penalty * distance / (distance + 3)
