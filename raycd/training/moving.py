"""Known fields to move an image by, to measure what an aligner is worth.

A field is (2, y, x) and holds (dx, dy), with aligned(p) = image(p + field(p)). An image is moved
by the inverse of a field, so that the field itself is what an aligner should find.
"""

from __future__ import annotations

from typing import Literal

import numpy as np
import torch
import xarray as xr
from scipy.ndimage import distance_transform_edt, map_coordinates
from torch import Tensor

from raycd.aligners.dense import at, inside, positions
from raycd.aligners.protocol import SPACING

WAVE = 1 / 6  # of the largest offset


def draw(shape: tuple[int, ...], size: float | Literal["severe"], seed: int) -> Tensor:
    """The field for the `move` setting."""
    return similarity(shape, seed) if size == "severe" else wave(shape, size, size * WAVE, seed)


def with_last_moved(stack: xr.DataArray, field: Tensor) -> xr.DataArray:
    """A stack as `open_stack` gives it, in memory. Holes and clouds move with the last date."""
    stack = stack.compute()
    pixels, cloud = stack.values[-1], stack["cloud"].values[-1]
    holes = np.isnan(pixels).any(axis=0)
    if holes.any():  # a spline would spread them
        rows, columns = distance_transform_edt(holes, return_distances=False, return_indices=True)
        pixels[:] = np.nan_to_num(pixels[:, rows, columns])
    layers = torch.from_numpy(np.concatenate([pixels, [holes, cloud]], dtype=np.float32))
    moved, shown = (part.numpy() for part in move(layers, field))
    pixels[:] = np.where(shown & (moved[-2] < 0.5), moved[:-2], np.nan)
    cloud[:] = moved[-1] >= 0.5
    return stack


def wave(shape: tuple[int, ...], offset: float, amplitude: float, seed: int) -> Tensor:
    """A random offset within `offset` on each axis, plus a sine with a period of 400 to 800 px.

    dx waves down the rows, and dy along the columns.
    """
    rng = np.random.default_rng(seed)
    shift, period, phase = (
        torch.tensor(rng.uniform(low, high, (2, 1, 1)), dtype=torch.float32)
        for low, high in [(-offset, offset), (400, 800), (0, 2 * np.pi)]
    )
    return shift + amplitude * torch.sin(2 * np.pi * positions(shape).flip(0) / period + phase)


def similarity(shape: tuple[int, ...], seed: int) -> Tensor:
    """Within 20 degrees about the centre, a scale of 0.90 to 1.15, and 16 px on each axis."""
    rng = np.random.default_rng(seed)
    turn = rng.uniform(0.9, 1.15) * np.exp(1j * np.radians(rng.uniform(-20, 20)))
    place = torch.complex(*positions(shape))
    field = (place - place.mean()) * complex(turn - 1) + complex(*rng.uniform(-16, 16, 2))
    return torch.stack([field.real, field.imag])


def move(image: Tensor, field: Tensor) -> tuple[Tensor, Tensor]:
    """The image that `field` moves back onto this one, and where it has data."""
    here = source = positions(image.shape)
    for _ in range(12):  # solves source + field(source) = here
        source = here - at(field, source)
    # A spline, so that the truth owes nothing to the resampler under test.
    moved = [
        map_coordinates(band, source.flip(0).numpy(), mode="nearest") for band in image.numpy()
    ]
    clear = inside(source, source)
    return torch.from_numpy(np.stack(moved)) * clear, clear


def dense(shift: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A field on the nodes, at every pixel."""
    return at(shift, positions(shape) / SPACING)


def error(found: Tensor, truth: Tensor) -> float:
    """The mean end-point error, over the pixels that the moved image still shows."""
    return float(torch.hypot(*(found - truth))[inside(positions(truth) + truth, truth)].mean())
