"""The inputs of `benchmarks.everything`: archives of awkward shapes and layouts."""

from __future__ import annotations

import datetime as dt
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import from_origin
from rasterio.warp import transform
from scipy.ndimage import gaussian_filter, shift, zoom

from benchmarks.imagery import DISTINCT, picture

CRS, NEIGHBOUR, CORNER = "EPSG:32633", "EPSG:32632", (3e5, 5e6)


@dataclass(frozen=True)
class Archive:
    name: str
    dates: int
    height: int
    width: int
    bands: int = 4
    dtype: str = "uint16"
    distinct_dates: int = DISTINCT

    @property
    def megapixels(self) -> float:
        """Of all its steps."""
        return (self.dates - 1) * self.height * self.width / 1e6

    def files(self, folder: Path) -> list[Path]:
        """Those that are missing are made. Later dates are links, as in `imagery`."""
        (folder := folder / self.name).mkdir(parents=True, exist_ok=True)
        days = (dt.date(2020, 1, 1) + dt.timedelta(5 * n) for n in range(self.dates))
        paths = [folder / f"{day}.tif" for day in days]
        for date, path in enumerate(paths):
            if not path.exists() and date < self.distinct_dates:
                self._write(date, folder / "partial").rename(path)
            elif not path.exists():
                path.hardlink_to(paths[date % self.distinct_dates])
        return paths

    def _write(self, date: int, path: Path) -> Path:
        pixels = picture(date, max(self.height, self.width), self.bands, self.dtype)
        pixels, crs, corner = pixels[:, : self.height, : self.width], CRS, CORNER
        profile = {"driver": "COG", "overviews": "none"}
        if self.name == "coast":
            rows, columns = np.ogrid[: self.height, : self.width]
            pixels, profile["nodata"] = pixels * (columns + 400 * np.sin(rows / 500) < rows), 0
        elif self.name == "cloudy":
            noise = np.random.default_rng(date).normal(size=(self.height // 32, self.width // 32))
            height = zoom(gaussian_filter(noise, 4), 32, order=1)
            pixels = np.concatenate([pixels, [height < np.quantile(height, 0.6)]])
        elif self.name == "shifted":
            offset = np.random.default_rng(date).uniform(-4, 4, 2) if date else (0, 0)
            pixels = np.stack([shift(band, offset, order=1, mode="mirror") for band in pixels])
        elif self.name == "striped":
            profile = {"driver": "GTiff"}
        elif self.name == "warped" and date % 2:
            crs, corner = NEIGHBOUR, np.ravel(transform(CRS, NEIGHBOUR, CORNER[:1], CORNER[1:]))
        with rasterio.open(
            path, "w", width=self.width, height=self.height, count=len(pixels), crs=crs,
            transform=from_origin(*corner, 10, 10), dtype=pixels.dtype, compress="deflate",
            predictor=2, num_threads="all_cpus", **profile,
        ) as file:  # fmt: skip
            file.write(pixels)
        return path


ARCHIVES = {
    archive.name: archive
    for archive in (
        Archive("pair", 2, 256, 256, 3, "uint8"),
        Archive("scene", 2, 10_980, 10_980),
        Archive("thin", 400, 256, 2048),
        Archive("coast", 12, 6000, 6000),
        Archive("cloudy", 24, 3200, 3200),
        Archive("striped", 12, 5000, 5000),
        Archive("warped", 6, 5000, 5000),
        Archive("shifted", 7, 6144, 6144, distinct_dates=7),
        Archive("aerial", 10, 3100, 3100, 3, "uint8"),
        Archive("photos", 5, 2100, 2100, 3, "uint8"),
    )
}
