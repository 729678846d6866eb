"""Synthetic COGs that compress about as well as real imagery does."""

from __future__ import annotations

import datetime as dt
from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter

DISTINCT = 4  # further dates are links to these, which saves time and disk but no decoding


def archive(folder: Path, dates: int, side: int, bands: int, dtype: str) -> list[Path]:
    """Make the files that are missing, and return one path for each date."""
    folder = folder / f"{side}-{bands}-{dtype}"
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{dt.date(2020, 1, 1) + dt.timedelta(10 * n)}.tif" for n in range(dates)]
    for position, path in enumerate(paths):
        if path.exists():
            continue
        if position < DISTINCT:
            write_cog(path, picture(position, side, bands, dtype))
        else:
            path.hardlink_to(paths[position % DISTINCT])
    return paths


def picture(date: int, side: int, bands: int, dtype: str) -> np.ndarray:
    land = gaussian_filter(np.random.default_rng(0).normal(size=(bands, 1000, 1000)), (0, 4, 4))
    level = 120 if dtype == "uint8" else 2400
    land = (level * (1 + 0.2 * land / land.std())).clip(1, 1.6 * level).astype(dtype)
    pixels = np.pad(land, [(0, 0), (0, max(side - 1000, 0)), (0, max(side - 1000, 0))], "symmetric")
    pixels = pixels[:, :side, :side]
    rng = np.random.default_rng(date)
    pixels += rng.integers(0, level // 20, pixels.shape, dtype)
    for top, left in rng.integers(0, side, (side // 40, 2)):
        pixels[:, top : top + 60, left : left + 60] //= 3
    return pixels


def write_cog(path: Path, pixels: np.ndarray) -> None:
    bands, height, width = pixels.shape
    partial = path.with_suffix(".partial")
    with rasterio.open(
        partial, "w", "COG", width, height, bands, "EPSG:32633", from_origin(4e5, 5e6, 10, 10),
        pixels.dtype, compress="deflate", predictor=2, overviews="none", num_threads="all_cpus",
    ) as file:  # fmt: skip
        file.write(pixels)
    partial.rename(path)
