"""The colours in which imagery and findings are shown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

LEGEND = {
    "change": (232, 40, 48),
    "cloud, shadow or snow": (140, 190, 240),
    "no data": (52, 56, 64),
    "no earlier observation": (238, 214, 150),
    "not computed": (170, 110, 200),
}
NOT_STORED = 255


def colour_bands(bands: Sequence[object]) -> list[int]:
    """Red, green and blue where they are named, else the first three, else the first as grey."""
    names = [str(name).lower() for name in bands]
    if {"red", "green", "blue"} <= set(names):
        return [names.index(name) for name in ("red", "green", "blue")]
    return [0, 1, 2] if len(names) >= 3 else [0, 0, 0]


def stretch(clear: Iterable[np.ndarray]) -> tuple[float, float]:
    """Black and white, from each date's clear values. With one for all, their light differs."""
    finite = (values[np.isfinite(values)] for values in clear)
    ranges = [np.percentile(values, [0.2, 99.8]) for values in finite if values.size]
    low, high = np.median(ranges, axis=0) if ranges else (0, 1)
    return float(low), float(high if high > low else low + 1)


def true_colour(bands: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    """uint8 (y, x, 3), from (3, y, x) with NaN for no data."""
    low, high = limits
    values = np.moveaxis(bands, 0, -1)
    colours = (255 * np.nan_to_num((values - low) / (high - low)).clip(0, 1) ** 0.7).astype("u1")
    colours[np.isnan(bands).any(axis=0)] = LEGEND["no data"]
    return colours
