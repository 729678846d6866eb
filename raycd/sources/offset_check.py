"""Checks the offset that a Sentinel-2 scene's metadata gives against a sample of its pixels."""

from __future__ import annotations

import json
from collections.abc import Callable

import numpy as np

from raycd.core.box import Box
from raycd.core.errors import JobError, ReadError
from raycd.core.image import CLEAR, Image
from raycd.sources.provenance import from_names
from raycd.sources.scene import Scene
from raycd.sources.sensors import BASELINE_OFFSET

SIDE = 128  # of a window, in the scene's own pixels
_WINDOWS = 4
# Cells of a 4 x 4 lattice, in an order that spreads them over rows and columns.
_CELLS = (1, 7, 8, 14, 2, 4, 11, 13, 0, 6, 9, 15, 3, 5, 10, 12)


def check_offset(
    scene: Scene, area: Box, read: Callable[[Box], Image], unmasked: Callable[[Box], np.ndarray]
) -> None:
    """Stop if clear pixels in `area` plainly belie the offset. `read` gives the witnesses."""
    pixels = _sample(area, read, unmasked)
    if len(pixels) < 1000:
        return
    bands = {str(band.common): row for band, row in zip(scene.witnesses, pixels.T, strict=True)}
    offset = scene.witnesses[0].offset

    def stop(finding: str, right: float) -> JobError:
        return JobError(
            f"With an offset of {offset:g}, {finding} in {scene.id}. Add this to the job, and "
            f"likewise for other scenes from that source: offset: {json.dumps({scene.id: right})}"
        )

    if offset and _is_sunk(bands):
        raise stop("reflectance is far below zero", 0)
    predates_offset = from_names(f"{scene.id} {scene.address}").offset == 0
    if not (offset or predates_offset) and _is_lifted(bands):
        raise stop("not even plants or water are darker than 0.1", BASELINE_OFFSET)


def _sample(
    area: Box, read: Callable[[Box], Image], unmasked: Callable[[Box], np.ndarray]
) -> np.ndarray:
    """(n, band): the clear pixels of the first few windows that have any."""
    found, errors = [], []
    for window in _windows(area):
        try:
            if unmasked(window).any():
                image = read(window).physical()
                if (clear := image.quality == CLEAR).any():
                    found.append(image.pixels[:, clear].T)
        except ReadError as error:  # one bad tile should fail only the blocks that need it
            errors.append(error)
            if len(errors) == _WINDOWS:
                break
        if len(found) == _WINDOWS:
            break
    if errors and not found:
        raise errors[0]
    return np.concatenate(found) if found else np.empty(0)


def _windows(area: Box) -> list[Box]:
    height, width = (max(-(-side // 4), SIDE) for side in area.shape)
    middle = Box(0, 0, SIDE, SIDE).moved((height - SIDE) // 2, (width - SIDE) // 2)
    first = middle.moved(area.top, area.left)
    windows = (first.moved(cell // 4 * height, cell % 4 * width) & area for cell in _CELLS)
    return [window for window in windows if window.area]


def _is_sunk(bands: dict[str, np.ndarray]) -> bool:
    """Atmospheric correction overshoots over water and shadow, but not far, and not over plants."""
    if any(np.mean(row < -0.04) > 0.2 for row in bands.values()):
        return True
    if not bands.keys() >= {"red", "nir"}:
        return False
    return bool(np.mean((bands["nir"] > 0.1) & (bands["red"] < -0.02)) > 0.05)


def _is_lifted(bands: dict[str, np.ndarray]) -> bool:
    """Whether things that must be dark are there, yet nothing is. Sand and snow prove nothing."""
    if not bands.keys() >= {"green", "red", "nir"}:
        return False
    if min(np.quantile(row, 0.001) for row in bands.values()) < 0.095:
        return False
    green, red, nir = bands["green"], bands["red"], bands["nir"]
    plants = (nir - red > 0.2) & (green > red) & (red < 0.16)
    water = (green - nir > 0.02) & (nir < 0.115)
    return bool(np.mean(plants | water) > 0.1)
