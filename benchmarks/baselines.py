"""The classic label-free methods, in numpy. Images are (band, y, x), and distances (y, x)."""

from __future__ import annotations

import numpy as np
from scipy.linalg import eigh
from scipy.special import chdtrc

RIDGE = 1e-6  # or the weights can close in on a few 8-bit colours that agree exactly


def cva(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Change vector analysis: the length of the difference, with each band standardised."""
    return np.linalg.norm(_standardised(after) - _standardised(before), axis=0)


def ir_mad(
    before: np.ndarray, after: np.ndarray, rounds: int = 30, settled: float = 1e-3
) -> np.ndarray:
    """The root of the chi-square of the iteratively reweighted MAD variates.

    Nielsen, "The regularized iteratively reweighted MAD method for change detection in multi- and
    hyperspectral data", IEEE Transactions on Image Processing 16(2), 2007.
    """
    bands = len(before)
    pixels = np.concatenate([_standardised(before), _standardised(after)]).reshape(2 * bands, -1)
    weights, last = np.ones(pixels.shape[1]), np.zeros(bands)
    for _ in range(rounds):
        centred = pixels - (pixels @ weights / weights.sum())[:, None]
        covariance = (centred * weights) @ centred.T / weights.sum()
        covariance += RIDGE * np.eye(2 * bands)
        (xx, xy), (yx, yy) = (np.hsplit(half, 2) for half in np.vsplit(covariance, 2))
        regression = np.linalg.solve(yy, yx)
        squares, a = eigh(xy @ regression, xx)  # canonical variates, each with a variance of 1
        correlations = np.sqrt(squares)
        b = regression @ a / correlations
        variates = np.vstack([a, -b]).T @ centred
        chi_square = (1 / (2 * (1 - correlations))) @ variates**2
        if np.abs(correlations - last).max() < settled:
            break
        weights, last = chdtrc(bands, chi_square), correlations  # the chance of no change
    return np.sqrt(chi_square).reshape(before.shape[1:])


def otsu(values: np.ndarray, bins: int = 256) -> float:
    """The cut with the largest variance between the two classes."""
    counts, edges = np.histogram(values, bins)
    shares, centres = counts / counts.sum(), (edges[1:] + edges[:-1]) / 2
    below, moment = shares.cumsum()[:-1], (shares * centres).cumsum()
    between = (moment[-1] * below - moment[:-1]) ** 2 / (below * (1 - below))
    return float(edges[1 + between.argmax()])


def _standardised(image: np.ndarray) -> np.ndarray:
    image = image.astype(np.float64)
    return (image - image.mean((1, 2), keepdims=True)) / image.std((1, 2), keepdims=True)
