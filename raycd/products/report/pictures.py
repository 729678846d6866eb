"""Imagery for the page: the overview's backdrops, and close-ups of the largest changes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from raycd.core.box import Box
from raycd.core.errors import RaycdError
from raycd.core.image import ALIGNMENT_UNRELIABLE, CLEAR, NO_DATA
from raycd.cube.schema import CONFIDENCE_STEPS
from raycd.engine.errands import MapRunner
from raycd.picture import LEGEND, colour_bands, stretch, true_colour
from raycd.products.report import budget, states
from raycd.products.report.budget import Allowance
from raycd.products.report.census import Census
from raycd.products.report.largest import Change
from raycd.products.report.subject import Subject

# Imagery is read at full size. These many pixels buy a backdrop for each date, or for one.
EVERY_DATE, ONE_DATE, MOST_BACKDROPS = 32_000_000, 128_000_000, 40
BACKDROP, PIECE = 2048, 1024  # pixels a side: of the picture, and of one read
NARROWEST, WIDEST, CONTEXT = 64, 2048, 1.7  # a close-up's pixels, and its size over the change's
PATIENCE = 3  # dates that cannot be read, each after its retries, before no more are tried
SHOWN = 512  # pixels a side of a close-up's pictures, at most

type Colours = tuple[np.ndarray, np.ndarray]  # (3, y, x) with NaN for no data, and what is clear


@dataclass(frozen=True)
class Closeup:
    change: Change
    window: Box
    earlier: int  # the date that most of it was compared with
    confidence: float
    doubtful: bool
    kind: int | None  # its commonest class
    overlay: str  # a data URL
    before: str | None = None
    after: str | None = None
    trouble: str | None = None  # why those two are missing


def backdrops(
    subject: Subject, census: Census, workers: MapRunner[Subject]
) -> tuple[dict[int, str], set[str]]:
    """Data URLs by date, and the reasons why any could not be read."""
    whole, dates = subject.cube.whole, _backdrop_dates(subject, census)
    cell = -(-max(whole.shape) // BACKDROP)
    boxes = _reads(whole, cell)
    allowance, pictures = Allowance(budget.BACKDROPS, len(dates)), {}
    troubles: dict[int, str] = {}
    for date in dates:
        if len(troubles) >= PATIENCE:
            break
        tasks = ((date, box, cell) for box in boxes)
        pieces = []
        for piece in workers.map(
            _piece, itertools.takewhile(lambda t: t[0] not in troubles, tasks)
        ):
            if isinstance(piece, str):
                troubles[date] = piece
            else:
                pieces.append(piece)
        if date not in troubles:
            bands, clear = _joined(pieces, boxes, cell)
            limits = stretch([bands[:, ::3, ::3][:, clear[::3, ::3]]])
            pictures[date] = allowance.picture(_picture(bands, limits))
    return pictures, set(troubles.values())


def closeup(subject: Subject, change: Change) -> Closeup:
    cube, step, window = subject.cube, change.step, _window(subject, change)
    labels, _ = ndimage.label(cube.read("change", step, window) == 1)
    own = labels == labels[change.first[0] - window.top, change.first[1] - window.left]

    def inside(layer: str) -> np.ndarray:
        return cube.read(layer, step, window)[own]

    gap = np.bincount(inside("gap")).argmax()
    earlier = int(np.searchsorted(cube.days, cube.days[step + 1] - gap))
    kind = int(np.bincount(inside("class")).argmax()) if "class" in cube.manifest.layers else None
    confidence = float(inside("confidence").mean()) / CONFIDENCE_STEPS
    doubtful = bool((inside("quality") & ALIGNMENT_UNRELIABLE).any())
    allowance = Allowance(budget.CLOSEUP, 3)
    overlay = allowance.picture(_overlay(own, labels > 0))
    facts = change, window, earlier, confidence, doubtful, kind, overlay
    if not subject.imagery:
        return Closeup(*facts)

    cell = -(-max(window.shape) // SHOWN)
    try:
        pair = [_colours(subject, date, window, cell) for date in (earlier, step + 1)]
    except RaycdError as error:
        return Closeup(*facts, trouble=str(error))
    limits = stretch([np.concatenate([bands[:, clear] for bands, clear in pair], axis=1)])
    before, after = (allowance.picture(_picture(bands, limits)) for bands, _ in pair)
    return Closeup(*facts, before, after)


def _backdrop_dates(subject: Subject, census: Census) -> list[int]:
    steps, pixels = list(itertools.chain(*census.frames)), subject.cube.whole.area
    dates = [steps[0], *(step + 1 for step in steps)]
    if not subject.imagery or pixels > ONE_DATE:
        return []
    if len(dates) <= MOST_BACKDROPS and len(dates) * pixels <= EVERY_DATE:
        return dates
    return [clearest(census, dates[1:])]


def clearest(census: Census, dates: Sequence[int]) -> int:
    """The latest of the dates that show about as much ground as any."""
    hidden = census.areas[:, [states.NO_DATA, states.CLOUD, states.UNCOMPUTED]].sum(axis=1)
    shares = {date: hidden[date - 1] / census.areas[date - 1].sum() for date in dates}
    least = min(shares.values())
    return max(date for date, share in shares.items() if share <= least + 0.01)


def _picture(bands: np.ndarray, limits: tuple[float, float]) -> Image.Image:
    """A small one is enlarged here, since a browser would blur it more."""
    image = Image.fromarray(true_colour(bands, limits))
    times = max(SHOWN // max(image.size), 1)
    return image.resize((times * image.width, times * image.height), Image.Resampling.LANCZOS)


def _piece(subject: Subject, task: tuple[int, Box, int]) -> Colours | str:
    try:
        return _colours(subject, *task)
    except RaycdError as error:
        return str(error)


def _colours(subject: Subject, date: int, box: Box, cell: int) -> Colours:
    """Means over squares of `cell` px, from the corner of `box`."""
    assert subject.imagery
    chosen, boxes, pieces = colour_bands(subject.imagery.bands), _reads(Box.of(box.shape), cell), []
    for part in boxes:
        image = subject.imagery.read(date, part.moved(box.top, box.left))
        bands = np.where(image.quality == NO_DATA, np.float32("nan"), image.pixels[chosen])
        means = np.stack([np.asarray(Image.fromarray(band).reduce(cell)) for band in bands])
        pieces.append((means, image.quality[::cell, ::cell] == CLEAR))
    return _joined(pieces, boxes, cell)


def _reads(box: Box, cell: int) -> list[Box]:
    """Parts of whole cells, each small enough to read at once."""
    side = cell * max(PIECE // cell, 1)
    return list(box.tiled((side, side)))


def _joined(pieces: Sequence[Colours], boxes: Sequence[Box], cell: int) -> Colours:
    shape = boxes[-1].cells(cell)[2:]
    bands, clear = np.empty((3, *shape), np.float32), np.empty(shape, bool)
    for piece, box in zip(pieces, boxes, strict=True):
        bands[:, *box.cells(cell).slices], clear[box.cells(cell).slices] = piece
    return bands, clear


def _window(subject: Subject, change: Change) -> Box:
    """A square on the ground around a change, or around its edge if it is too large for that."""
    box, pixel, whole = change.box, subject.pixel, subject.cube.whole.shape
    side = max(np.multiply(box.shape, pixel).max() * CONTEXT, NARROWEST * min(pixel))
    side = min(side, WIDEST * min(pixel), np.multiply(whole, pixel).min())
    corners = []
    for start, length, first, size, end in zip(
        box[:2], box.shape, change.first, pixel, whole, strict=True
    ):
        count = min(math.ceil(side / size - 1e-6), end)
        middle = start + length // 2 if length <= count else first
        corner = min(max(middle - count // 2, 0), end - count)
        corners.append((corner, corner + count))
    (top, bottom), (left, right) = corners
    return Box(top, left, bottom, right)


def _overlay(own: np.ndarray, changed: np.ndarray) -> Image.Image:
    """This change tinted and outlined, and the others of its date tinted more faintly."""
    cell = -(-max(own.shape) // SHOWN)
    marks, (rows, columns) = changed.astype(np.uint8) + own, states.starts(Box.of(own.shape), cell)
    marks = np.maximum.reduceat(np.maximum.reduceat(marks, columns, 1), rows)
    times = SHOWN // max(marks.shape)
    marks = marks.repeat(times, 0).repeat(times, 1)
    marks[ndimage.binary_dilation(marks == 2, iterations=2) & (marks != 2)] = 3
    image = Image.fromarray(marks)
    red = LEGEND["change"]
    image.putpalette([0, 0, 0, 0, *red, 90, *red, 150, 255, 255, 255, 235], "RGBA")
    return image
