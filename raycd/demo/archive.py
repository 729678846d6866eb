"""The synthetic archive: the landscape as a satellite would see it, and the true changes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import from_origin

from raycd.demo.landscape import QUARRY, QUARRY_DATE, SIZE, Landscape, clumps, distance

DATES = ("2024-05-04", "2024-05-29", "2024-06-23", "2024-07-18", "2024-08-12", "2024-09-06")
CLOUD_COVER = (0.0, 0.04, 0.10, 0.02, 0.0, 0.07)
SWATH_EDGE_DATE = 4
BANDS = ("blue", "green", "red", "nir", "cloud")
SCALE = 0.0001
NO_DATA = 65535
CLOUD, SHADOW = 1, 2  # values of the cloud band
SHADOW_OFFSET = (34, -26)  # rows and columns from a cloud
NO_ANSWER = 255  # in the truth, as in a cube
LABEL = "Synthetic data from raycd demo. It shows no real place."


def scene_paths(folder: Path) -> list[Path]:
    return [folder / f"synthetic_{date}.tif" for date in DATES]


def write_archive(folder: Path, truth_path: Path) -> np.ndarray:
    """Write a COG for each date and one of the truth, and return the truth as (step, y, x).

    A change is true at the first clear date that shows it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    last_seen = np.full((SIZE, SIZE), NO_ANSWER, np.uint8)
    steps = []
    for path, (scene, cover) in zip(scene_paths(folder), _acquisitions(), strict=True):
        _write(path, scene, BANDS, NO_DATA, scales=(SCALE,) * 4 + (1,))
        clear = scene[-1] == 0
        answered = clear & (last_seen != NO_ANSWER)
        steps.append(np.where(answered, cover != last_seen, np.uint8(NO_ANSWER)))
        np.copyto(last_seen, cover, where=clear)
    truth = np.stack(steps[1:])
    _write(truth_path, truth, DATES[1:], NO_ANSWER, scales=(1,) * len(truth))
    return truth


def _acquisitions() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each date's stored (band, y, x) numbers, with the land cover beneath them."""
    random = np.random.default_rng(7)
    landscape = Landscape(random)
    for date in range(len(DATES)):
        landscape.advance(date)
        light = landscape.reflectance()
        mask = _add_clouds(light, random, date)
        light *= random.uniform(0.85, 1.15) * random.uniform(0.95, 1.05, (4, 1, 1))
        light += random.uniform(0, 0.014) * np.array([1, 0.7, 0.5, 0.2])[:, None, None]  # haze
        light += random.uniform(0.002, 0.005) * random.standard_normal(light.shape, np.float32)
        scene = np.concatenate([(light / SCALE).clip(0).astype(np.uint16), mask[None]])
        if date == SWATH_EDGE_DATE:
            rows, columns = np.ogrid[:SIZE, :SIZE]
            scene[:, columns < 0.24 * (SIZE - rows)] = NO_DATA
        yield scene, landscape.cover


def _add_clouds(light: np.ndarray, random: np.random.Generator, date: int) -> np.ndarray:
    """Draw clouds and their shadows into `light`, and return the band that marks them."""
    mask = np.zeros((SIZE, SIZE), np.uint16)
    if not CLOUD_COVER[date]:
        return mask
    vapour = clumps(random, 200, 70, 24, 8)
    vapour -= np.quantile(vapour[::8, ::8], 1 - CLOUD_COVER[date])
    if date == QUARRY_DATE:
        vapour = np.maximum(vapour, 3.2 + 0.5 * vapour - 24 * distance(*QUARRY))
    cloud = (1.7 * vapour).clip(0, 1)
    rows, columns = SHADOW_OFFSET
    shadow = np.pad(cloud, ((rows, 0), (0, -columns)), "edge")[:SIZE, -SIZE:]
    light *= 1 - 0.65 * shadow
    light += cloud * (0.25 + 0.06 * vapour - light)
    mask[shadow > 0] = SHADOW
    mask[cloud > 0] = CLOUD
    return mask


def _write(
    path: Path, pixels: np.ndarray, names: Sequence[str], nodata: int, scales: Sequence[float]
) -> None:
    with rasterio.open(
        path, "w", driver="COG", width=SIZE, height=SIZE, count=len(pixels), dtype=pixels.dtype,
        crs="EPSG:32630", transform=from_origin(300_000, 5_100_000, 5, 5),  # in the open sea
        nodata=nodata, compress="zstd", level=1, predictor=2, overview_resampling="nearest",
    ) as file:  # fmt: skip
        file.write(pixels)
        file.descriptions = tuple(names)
        file.scales = tuple(scales)
        file.update_tags(TIFFTAG_IMAGEDESCRIPTION=LABEL)
