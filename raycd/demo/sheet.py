"""A contact sheet of a cube: each date's imagery, and below it what was found there."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from raycd.core.image import CLOUD, NO_DATA, NO_EARLIER
from raycd.picture import LEGEND, NOT_STORED, colour_bands, stretch, true_colour

if TYPE_CHECKING:
    import xarray as xr

MOST_DATES = 18
COLUMNS = 6
SHEET = 2304  # pixels across, when all the columns are used
LARGEST_PANEL = 720
GAP, CAPTION, HEADER = 12, 34, 92
PAPER, INK, FAINT_INK = (255, 255, 255), (30, 34, 40), (105, 112, 122)


def save_sheet(
    stack: xr.DataArray, cube: xr.Dataset, path: str | Path, title: str = "Change by date"
) -> None:
    """Draw a cube from `open_cube` with its stack from `open_stack`, and save it as a PNG.

    Pixels are subsampled, and a long series is shown by evenly spread dates.
    """
    count, height, width = (stack.sizes[name] for name in ("time", "y", "x"))
    shown = np.linspace(0, count - 1, min(count, MOST_DATES)).round().astype(int)
    columns = min(len(shown), COLUMNS)
    side = min(SHEET // columns, LARGEST_PANEL)
    zoom = side / max(height, width)
    size = max(round(width * zoom), 1), max(round(height * zoom), 1)
    every = slice(None, None, math.ceil(0.5 / zoom))  # twice the panel's detail, to smooth from
    stack = stack.isel(time=shown, band=colour_bands(list(stack.band.values)), y=every, x=every)
    cube = cube.isel(y=every, x=every)
    dates = [stack.isel(time=index).compute() for index in range(len(shown))]
    limits = stretch(date.values[:, ~date.cloud.values.astype(bool)] for date in dates)

    across, down = max(size[0], 260) + GAP, CAPTION + size[1]
    rows = math.ceil(len(shown) / columns)
    extent = max(GAP + columns * across, 1000), HEADER + rows * (2 * down + GAP)
    sheet = Image.new("RGB", extent, PAPER)
    pen = ImageDraw.Draw(sheet)
    _draw_header(pen, title, f"{width:,} x {height:,} px, {len(shown)} of {count} dates")
    resampling = Image.Resampling.NEAREST if zoom > 1 else Image.Resampling.LANCZOS
    for index, date in enumerate(dates):
        row, column = divmod(index, columns)
        left, top = GAP + column * across, HEADER + row * (2 * down + GAP)
        colours = true_colour(date.values, limits)
        panels = [(_name(date.time.values), colours), _findings(cube, date, colours)]
        for (caption, pixels), y in zip(panels, (top, top + down), strict=True):
            _write(pen, left, y + CAPTION // 2 + 2, caption, 18, INK)
            sheet.paste(Image.fromarray(pixels).resize(size, resampling), (left, y + CAPTION))
    text = PngInfo()
    text.add_text("Title", title)
    sheet.save(path, "PNG", pnginfo=text, compress_level=3)


def _findings(cube: xr.Dataset, date: xr.DataArray, colours: np.ndarray) -> tuple[str, np.ndarray]:
    """A caption, and the cube's step in the legend's colours over a pale copy of the imagery."""
    pixels = np.repeat(175 + 0.3 * colours.mean(axis=-1, keepdims=True), 3, axis=-1).astype("u1")
    if date.time.values not in cube.time.values:
        pixels[date.cloud.values.astype(bool)] = LEGEND["cloud, shadow or snow"]
        pixels[np.isnan(date.values).any(axis=0)] = LEGEND["no data"]
        return "The starting point", pixels

    step = cube.sel(time=date.time.values)
    quality = step.quality.values
    flags = {NO_EARLIER: "no earlier observation", CLOUD: "cloud, shadow or snow"}
    for flag, meaning in (flags | {NO_DATA: "no data"}).items():
        pixels[quality & flag > 0] = LEGEND[meaning]
    pixels[quality == NOT_STORED] = LEGEND["not computed"]
    if "change" not in step:
        return "The model gives values, not change", pixels
    change = step.change.values
    pixels[change == 1] = LEGEND["change"]
    if answered := np.isfinite(change).sum():
        return f"{(change == 1).sum() / answered:.1%} changed", pixels
    return "No answer", pixels


def _name(time: np.ndarray) -> str:
    return str(time.astype("datetime64[D]")) if time.dtype.kind == "M" else f"Step {time}"


def _draw_header(pen: ImageDraw.ImageDraw, title: str, facts: str) -> None:
    right = _write(pen, GAP, 30, title, 24, INK)
    _write(pen, right + 24, 32, facts, 18, FAINT_INK)
    left = GAP
    for meaning, colour in LEGEND.items():
        pen.rounded_rectangle((left, 59, left + 20, 79), 4, colour)
        left = _write(pen, left + 28, 69, meaning, 18, INK) + 28


def _write(
    pen: ImageDraw.ImageDraw, left: int, middle: int, text: str, size: int, ink: tuple[int, ...]
) -> int:
    """Write a line of text, and return where it ends."""
    font = ImageFont.load_default(size)
    pen.text((left, middle), text, ink, font, anchor="lm")
    return left + round(pen.textlength(text, font))
