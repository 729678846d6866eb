"""Quantiles along the last axis. numpy sorts several times as fast as it finds its own."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike


def quantiles(values: np.ndarray, shares: ArrayLike) -> np.ndarray:
    """As `np.quantile` gives them, for one finite value or more."""
    ordered = np.sort(values)
    place = np.multiply(shares, values.shape[-1] - 1)
    low, high = (ordered[..., rounded(place).astype(int)] for rounded in (np.floor, np.ceil))
    return (low + (high - low) * (place % 1)).T


def median(values: np.ndarray) -> np.ndarray:
    return quantiles(values, 0.5)
