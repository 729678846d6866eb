"""Writes a co-registered image as a GeoTIFF, block by block."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import rasterio
from rasterio.errors import RasterioError
from rasterio.windows import Window

from raycd.core.box import Box
from raycd.core.errors import JobError, StoreError
from raycd.core.prefetch import prefetch
from raycd.core.threads import create_thread_pool
from raycd.engine.registration.pair import Registration
from raycd.sources import gdal

BLOCK = 2048
AT_ONCE = 2  # blocks


def check_target(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".tif", ".tiff") or ":/" in str(path)[2:]:
        raise JobError(f"{path} is not a local GeoTIFF. Name an output such as aligned.tif.")
    if path.exists() and not overwrite:
        raise JobError(f"{path} exists. Choose another output, or replace it with --overwrite.")


def write_geotiff(registration: Registration, path: Path) -> None:
    """The file keeps the moving image's type, and appears whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            _write(registration, Path(scratch, path.name))
            Path(scratch, path.name).replace(path)
    except (RasterioError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise StoreError(
            f"Could not write {path}: {error}. Check the path and the space."
        ) from None


def _write(registration: Registration, path: Path) -> None:
    stack, grid = registration.alignment.stack, registration.grid
    bands, whole = stack.dates[0].scenes[0].scene.bands, Box.of(grid.shape.yx)
    files = [band.raster.address for band in bands if isinstance(band.raster, gdal.FileRaster)]
    headers = [gdal.describe(address, stack.access) for address in files]
    if any("palette" in header.colors for header in headers):
        raise JobError(f"{files[0]} has a palette, which cannot be resampled. Convert it to RGB.")
    dtype = np.result_type(*(band.dtype or "float32" for band in bands))
    stated = (*bands[0].fill, *(header.nodata for header in headers[:1]), None)[0]
    nodata = np.nan if stated is None and dtype.kind == "f" else stated
    blocks = list(whole.tiled((BLOCK, BLOCK)))
    with (
        rasterio.open(
            path, "w", "GTiff", whole.right, whole.bottom, len(bands),
            grid.crs and grid.crs.to_wkt(), grid.transform, dtype, nodata, alpha="unspecified",
            tiled=True, blockxsize=512, blockysize=512, compress="deflate", bigtiff="if_safer",
        ) as file,
        create_thread_pool(AT_ONCE, "raycd-resample") as threads,
    ):  # fmt: skip
        for name in ("scales", "offsets", "descriptions") if headers else ():
            own = zip(headers, bands, strict=True)
            setattr(file, name, [getattr(header, name)[band.index - 1] for header, band in own])
        made = prefetch(
            threads, lambda n: registration.pixels(blocks[n]), range(len(blocks)), AT_ONCE
        )
        for block in blocks:
            pixels, window = next(made).result(), Window.from_slices(*block.slices)
            if nodata is None:
                file.write_mask(~np.isnan(pixels[0]), window)
            file.write(_stored(pixels, dtype, nodata), window=window)


def _stored(pixels: np.ndarray, dtype: np.dtype, nodata: float | None) -> np.ndarray:
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        pixels = pixels.round().clip(limits.min, limits.max)
        if nodata is not None:  # interpolation overshoots at edges, and must not make holes there
            pixels[pixels == nodata] += 1 if nodata < limits.max else -1
    return np.where(np.isnan(pixels), nodata or 0, pixels).astype(dtype)
