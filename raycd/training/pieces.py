"""The scenes of a training run, opened and cut into pieces that are read one at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.core.image import CLEAR
from raycd.engine.imagery import with_own_bands
from raycd.networks.folder import Saved
from raycd.sources import Stack, open_sources
from raycd.training.config import Config, LabelledRasters
from raycd.training.datasets import find_pairs, matching, own_split
from raycd.training.labels import pair_labels, truth_on

PIECE = 1024  # pixels a side that are read at once
FEWEST_PIECES = 7  # of one pair of rasters, which then stand for scenes


@dataclass(frozen=True)
class Piece:
    """Part of a scene, not read yet."""

    scene: str
    stack: Stack
    box: Box
    truth: Callable[[Box], np.ndarray]

    def read(self) -> np.ndarray:
        """Physical (date, band, y, x), with NaN where either date is not clear."""
        reader = self.stack.reader()
        try:
            images = [reader.read(date, self.box).physical() for date in (0, 1)]
        finally:
            reader.close()
        clear = (images[0].quality == CLEAR) & (images[1].quality == CLEAR)
        return np.where(clear, np.stack([image.pixels for image in images]), np.float32(np.nan))


def labelled_pieces(config: Config, earlier: Saved | None) -> tuple[list[Piece], set[str]]:
    """All pieces, and the scenes that the user or the dataset names for validation."""
    access = config.access
    if isinstance(config.data, LabelledRasters):
        return list(_of_rasters(config, config.data, earlier)), set()
    pairs = find_pairs(config.data, access, exclude=config.exclude)
    usable, val = own_split(config.data, access, [pair.name for pair in pairs])
    pairs = [pair for pair in pairs if pair.name in usable]
    if len(pairs) == 1:
        only = LabelledRasters(before=pairs[0].before, after=pairs[0].after, labels=pairs[0].label)
        return list(_of_rasters(config, only, earlier)), set()
    pieces = []
    for pair, label in zip(pairs, pair_labels(pairs, access), strict=True):
        stack = _two_dates(config, pair.name, pair.before, pair.after, earlier)
        truth = label.on(stack.grid)
        pieces += [Piece(pair.name, stack, box, truth) for box in boxes(stack, PIECE)]
    return pieces, matching(usable, config.validation) or val


def _of_rasters(config: Config, data: LabelledRasters, earlier: Saved | None) -> Iterator[Piece]:
    """One area has no other scene to validate on, so its squares stand for scenes."""
    if config.validation or (config.exclude and data is config.data):
        raise JobError("One pair has no scenes to choose among. Remove validation and exclude.")
    if data.labels is None:
        raise JobError("data has no labels, which only a refiner can do without. Add labels.")
    stack = _two_dates(config, "The pair", data.before, data.after, earlier)
    truth = truth_on(stack.grid, data.labels, config.access, "the imagery")
    side = min(PIECE, math.ceil(math.sqrt(math.prod(stack.grid.shape) / FEWEST_PIECES)))
    for box in boxes(stack, side):
        yield Piece(scene_name(box), stack, box, truth)


def _two_dates(config: Config, name: str, before: str, after: str, earlier: Saved | None) -> Stack:
    stack = opened(config, name, before, after, earlier=earlier)
    if len(stack.dates) != 2:
        raise JobError(f"{name} holds {len(stack.dates)} dates. Give one before and one after.")
    return stack


def opened(config: Config, name: str, *inputs: str, earlier: Saved | None = None) -> Stack:
    """With the bands of a model that is being fine-tuned, if it has them. Errors give `name`."""
    try:
        job = config.reading(*inputs)
        return (earlier and with_own_bands(job, None, earlier)) or open_sources(job)
    except JobError as error:
        raise JobError(f"{name}: {error}") from None


def scene_name(box: Box) -> str:
    """Of a square that stands for a scene."""
    return f"rows from {box.top}, columns from {box.left}"


def boxes(stack: Stack, most: int) -> list[Box]:
    """Equal boxes that divide the grid."""
    rows, columns = (
        np.linspace(0, side, math.ceil(side / most) + 1).astype(int).tolist()
        for side in stack.grid.shape.yx
    )
    return [
        Box(top, left, bottom, right)
        for top, bottom in pairwise(rows)
        for left, right in pairwise(columns)
    ]
