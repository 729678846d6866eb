"""Fits smooth fields to tie points, of which many may be wrong.

Fields and tie points are (..., 2, row, column) in pixels, and their weights (..., row, column).
Leading dimensions are a batch. Widths are in nodes.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from raycd.core.tensors import cache_on_device

OUTLIER_RATIO = 7.0  # tie points with this many times the median residual are ignored
MIN_EIGENVALUE = 0.003  # of the kernel along one axis: weaker components cannot shape a field


def _make_gaussian(length: int, sigma: float) -> np.ndarray:
    distance = np.square(np.subtract.outer(np.arange(length), np.arange(length)) / sigma)
    return np.exp(-0.5 * distance) * (distance < 36)  # denormals are slow


_get_gaussian = cache_on_device(_make_gaussian)


@cache_on_device
def get_pooling_matrix(length: int, sigma: float) -> np.ndarray:
    """Return a Gaussian blur along one axis that keeps the variance of white noise."""
    kernel = _make_gaussian(length, sigma)
    return kernel / np.linalg.norm(kernel, axis=1, keepdims=True)


def get_blur_matrices(planes: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """Return the matrices that blur the last two axes, from the left and from the right."""
    rows, columns = planes.shape[-2:]
    return _get_gaussian(planes, rows, sigma), _get_gaussian(planes, columns, sigma)


def compute_median(values: Tensor, weight: Tensor) -> Tensor:
    """Return the weighted median over the last two axes. `weight` broadcasts to `values`."""
    ordered, order = values.flatten(-2).sort(stable=True)
    cumulative = weight.expand_as(values).flatten(-2).gather(-1, order).cumsum(-1)
    rank = (cumulative < cumulative[..., -1:] / 2).sum(-1, keepdim=True)
    return ordered.gather(-1, rank)[..., 0]


def compute_median_offset(points: Tensor, weight: Tensor) -> Tensor:
    """Return (..., 2, 1, 1)."""
    return compute_median(points, weight[..., None, :, :])[..., None, None]


def compute_mean(points: Tensor, weight: Tensor) -> Tensor:
    weight = weight[..., None, :, :]
    return (points * weight).sum((-2, -1), True) / (weight.sum((-2, -1), True) + 1e-9)


def compute_length(vectors: Tensor) -> Tensor:
    return torch.hypot(*vectors.unbind(-3))


def compute_tukey_weights(residual: Tensor, weight: Tensor, low: float, high: float) -> Tensor:
    """Weigh residuals with a tolerance that follows their median, from `low` to `high` px."""
    distance = compute_length(residual)
    tolerance = compute_median(distance, weight).mul_(OUTLIER_RATIO).clamp_(low, high)
    return (1 - distance.div_(tolerance[..., None, None]).square_()).clamp_(min=0).square_()


def fit_smooth_field(points: Tensor, weight: Tensor, reach: float) -> Tensor:
    """Return a plane, plus what a Gaussian process makes of the rest (kriging).

    A weight is the expected variance of the field over that of the tie point. So the field follows
    good points closely, averages poor ones, and returns to the plane far from any. The process is
    solved directly in the kernel's eigenbasis, which takes a tenth of the kernel launches of
    conjugate gradients.
    """
    plane = _fit_plane(points, weight, reach)
    down, across = (_get_eigenbasis(weight, length, reach) for length in weight.shape[-2:])
    down_pairs, across_pairs = (_get_basis_pairs(weight, n, reach) for n in weight.shape[-2:])
    ranks = down.shape[1], across.shape[1]
    normal = (down_pairs.T @ weight @ across_pairs).view(-1, ranks[0], ranks[0], ranks[1], ranks[1])
    normal = normal.transpose(2, 3).reshape(-1, ranks[0] * ranks[1], ranks[0] * ranks[1])
    normal.diagonal(0, 1, 2).add_(1)
    factor = torch.linalg.cholesky_ex(normal.mT).L  # symmetric, and LAPACK is column-major
    projected = down.T @ (points - plane).mul_(weight[..., None, :, :]) @ across
    solution = projected.reshape(len(factor), 2, -1).mT
    solution = torch.linalg.solve_triangular(factor, solution, upper=False)
    solution = torch.linalg.solve_triangular(factor.mT, solution, upper=True)
    return plane.add_(down @ solution.mT.reshape(projected.shape) @ across.T)


def downsample_nodes(planes: Tensor) -> Tensor:
    """Keep every second node, up to the first that is on or beyond the last."""
    rows, columns = planes.shape[-2:]
    return _get_selection(planes, rows) @ planes @ _get_selection(planes, columns).T


def upsample_nodes(planes: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Interpolate from every second node to all the nodes of `shape`."""
    return _get_interpolation(planes, shape[-2]) @ planes @ _get_interpolation(planes, shape[-1]).T


def _fit_plane(points: Tensor, weight: Tensor, reach: float) -> Tensor:
    """Return the plane of least squares, held level unless the points span well over `reach`."""
    design = _get_plane_design(weight, *weight.shape[-2:])
    weight = weight.flatten(-2)[..., None, :]
    weighted = design * (weight / weight.sum(-1, True).add_(1e-9))
    normal = (weighted @ design.T).add_(_get_plane_prior(weight, reach))
    coefficients = torch.linalg.solve_ex(normal, weighted @ points.flatten(-2).mT).result
    return (coefficients.mT @ design).view(points.shape)


@cache_on_device
def _get_plane_design(rows: int, columns: int) -> np.ndarray:
    y, x = np.indices((rows, columns)).reshape(2, -1)
    return np.stack([np.ones(rows * columns), y - y.mean(), x - x.mean()])


@cache_on_device
def _get_plane_prior(reach: float) -> np.ndarray:
    return np.diag([1e-9, 2 * reach**2, 2 * reach**2])


def _make_eigenbasis(length: int, sigma: float) -> np.ndarray:
    """Return (node, rank), whose product with its transpose approximates the kernel."""
    values, vectors = np.linalg.eigh(_make_gaussian(length, sigma))
    kept = values > MIN_EIGENVALUE
    return vectors[:, kept] * np.sqrt(values[kept])


_get_eigenbasis = cache_on_device(_make_eigenbasis)


@cache_on_device
def _get_basis_pairs(length: int, sigma: float) -> np.ndarray:
    basis = _make_eigenbasis(length, sigma)
    return (basis[:, :, None] * basis[:, None]).reshape(length, -1)


@cache_on_device
def _get_selection(length: int) -> np.ndarray:
    return np.eye(length)[np.minimum(np.arange(0, length + 1, 2), length - 1)]


@cache_on_device
def _get_interpolation(length: int) -> np.ndarray:
    distance = np.subtract.outer(np.arange(length) / 2, np.arange(length // 2 + 1))
    return np.maximum(1 - np.abs(distance), 0)
