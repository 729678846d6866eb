"""Small synthetic archives, and an oracle for what the engine should make of them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
import rioxarray  # noqa: F401
import xarray as xr
from affine import Affine

CRS = "EPSG:32633"
TRANSFORM = Affine(10, 0, 500_000, 0, -10, 4_000_000)
ROOT = Path(__file__).resolve().parents[1]


def days(count, every=10):
    return pd.date_range("2020-01-01", periods=count, freq=f"{every}D")


def as_stack(pixels, cloud=None, times=None):
    """A georeferenced DataArray of (time, band, y, x) pixels."""
    count, _, height, width = pixels.shape
    stack = xr.DataArray(
        pixels,
        dims=("time", "band", "y", "x"),
        coords={
            "time": days(count) if times is None else times,
            "y": TRANSFORM.f + (np.arange(height) + 0.5) * TRANSFORM.e,
            "x": TRANSFORM.c + (np.arange(width) + 0.5) * TRANSFORM.a,
        },
    )
    if cloud is not None:
        stack = stack.assign_coords(cloud=(("time", "y", "x"), cloud))
    return stack.rio.write_crs(CRS).rio.write_transform(TRANSFORM)


def patches(rng, shape, share):
    """A bool (time, y, x) of rectangles, which on some dates cover nothing or everything."""
    mask = np.zeros(shape, bool)
    for date in mask:
        while rng.random() < share:
            top, left = (rng.integers(-side // 2, side) for side in date.shape)
            height, width = (rng.integers(1, 2 * side + 1) for side in date.shape)
            date[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)] = True
    return mask


def weathered(seed, count, height, width, bands=2):
    """Random pixels with clouds and holes."""
    rng = np.random.default_rng(seed)
    pixels = rng.random((count, bands, height, width), np.float32)
    holes, cloud = (patches(rng, (count, height, width), share) for share in (0.4, 0.5))
    return as_stack(np.where(holes[:, None], np.float32("nan"), pixels), cloud)


def ground(seed, height, width, bands=3):
    """Smooth, correlated uint16 bands, like land."""
    from scipy.ndimage import gaussian_filter

    rng = np.random.default_rng(seed)
    noise = gaussian_filter(rng.normal(size=(bands + 1, height, width)), (0, 3, 3))
    return (3000 + 400 * (noise[1:] + noise[0]) / noise.std()).astype(np.uint16)


def write_tiff(path, pixels, transform=TRANSFORM, **profile):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = pixels.shape
    profile = {
        "crs": CRS, "tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "deflate"
    } | profile  # fmt: skip
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=pixels.dtype, transform=transform, **profile
    ) as file:
        file.write(pixels)
    return path


def write_series(folder, count=4, height=96, width=96, seed=0):
    """One noisy TIFF a date, each with one more bright square than the last."""
    rng, land = np.random.default_rng(seed), ground(seed, height, width)
    paths = []
    for position, day in enumerate(days(count)):
        if position:
            top, left = rng.integers(0, height - 12), rng.integers(0, width - 12)
            land[:, top : top + 12, left : left + 12] += 3000
        noisy = land + rng.integers(0, 20, land.shape, np.uint16)
        paths.append(write_tiff(Path(folder) / f"{day:%Y-%m-%d}.tif", noisy))
    return paths


def expected(stack, lookback=730, baseline=None):
    """The first band of what each pixel is compared with, its quality and its gap."""
    day = (stack.time - stack.time[0]).dt.days.values
    missing, cloud = stack.isnull().any("band").values, stack.cloud.values
    quality = np.where(missing, 1, np.where(cloud, 2, 4))
    before, gap = np.full((2, *quality.shape), np.nan)
    for date in range(1, len(day)):
        for earlier in range(date):
            recent = day[date] - day[earlier] <= lookback or date - earlier <= 8
            if recent if baseline is None else earlier == baseline:
                both = ~(missing | cloud)[[date, earlier]].any(axis=0)
                before[date][both] = stack.values[earlier, 0][both]
                gap[date][both], quality[date][both] = day[date] - day[earlier], 0
    return before[1:], quality[1:], gap[1:]


def assert_same_cube(a, b):
    """Promise 1's measure: the same but for one stored step of confidence."""
    a, b = a.compute(), b.compute()
    for name in ("time", "y", "x", "quality", "gap"):
        np.testing.assert_array_equal(a[name], b[name], err_msg=name)
    np.testing.assert_allclose(a.confidence, b.confidence, atol=0.0041)
    settled = (a.confidence == b.confidence) | a.confidence.isnull()
    np.testing.assert_array_equal(a.change.where(settled), b.change.where(settled))
    assert settled.mean() > 0.99 or settled.size < 1000


def command(*arguments):
    return [sys.executable, "-m", "raycd", *map(str, arguments)]


def cli(*arguments, cwd=ROOT, **options):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, cwd=cwd, timeout=240, **options
    )


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
