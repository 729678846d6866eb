"""Imagery with no labels, as pictures whose dates are lined up, kept on disk for cropping."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np
import torch

from raycd.aligners.dense import Frame
from raycd.aligners.protocol import RELIABLE
from raycd.aligners.tie_points import TiePoints
from raycd.core.box import Box
from raycd.core.errors import JobError, some
from raycd.core.image import CLEAR
from raycd.core.urls import redact_urls
from raycd.detectors.identity import digest
from raycd.networks.protocol import picture
from raycd.sources import Stack, open_sources
from raycd.sources.layers import without_previews
from raycd.storage import Access
from raycd.training import datasets, moving
from raycd.training.config import Config
from raycd.training.corpus import HELD_OUT
from raycd.training.pieces import PIECE, boxes, opened, scene_name

MOST_PIECES, MOST_DATES = 256, 6  # that are read of one stack
MAX_SHIFT = 32
LINED_UP = 0.2  # the share of a date's tie points that must be reliable, to pair it with another
SMALLEST = 32  # px: the least side, and the root of the least clear area, that is learnt from

log = logging.getLogger("raycd")


@dataclass(frozen=True)
class Tile:
    scene: str
    file: Path
    clear: int  # pixels, of the clearest date

    @property
    def planes(self) -> np.ndarray:
        """float16 (date, plane, y, x): red, green, blue, and 1 where clear."""
        return np.load(self.file, mmap_mode="r")


@dataclass(frozen=True)
class Pictures:
    training: list[Tile]
    validation: list[Tile]
    metres: float | None
    digest: str  # changes with the pixels and their split

    @classmethod
    def read(cls, config: Config, scratch: Path) -> Pictures:
        stacks, held = _stacks(config)
        tiles: list[Tile] = []
        hashes = []
        for scene, stack, box in _pieces(stacks):
            frames = _frames(stack, box)
            hashes += [digest(frame.pixels.contiguous().numpy().data) for frame in frames]
            for dates in _lined_up(frames):
                planes = torch.stack([picture(date) for date in dates]).half().numpy()
                np.save(file := scratch / f"{len(tiles)}.npy", planes)
                tiles.append(Tile(scene, file, int(dates[0].clear.sum())))
        scenes = list(dict.fromkeys(tile.scene for tile in tiles))
        count = max(round(len(scenes) * HELD_OUT), 1)
        held = held or set(np.random.default_rng(config.seed).permutation(scenes)[:count].tolist())
        training, validation = ([t for t in tiles if (t.scene in held) is v] for v in (False, True))
        for part, name in (training, "train"), (validation, "validate"):
            if not part:
                raise JobError(
                    f"No clear imagery of {SMALLEST} px a side is left to {name} on. Give more "
                    "imagery, or check nodata, mask and validation."
                )
        if all(len(tile.planes) == 1 for tile in training):
            log.warning("No two dates line up, so it cannot learn how this ground changes.")
        metres = next(iter(stacks.values())).pixel_metres
        return cls(training, validation, metres, digest(*hashes, *sorted(held)))


def _stacks(config: Config) -> tuple[dict[str, Stack], set[str]]:
    """Each scene's dates, and the scenes that the user or the dataset names for validation."""
    data, access, val = config.data, config.access, set[str]()
    if not isinstance(data, str):
        stacks = {"The pair": open_sources(config.reading(data.before, data.after))}
    elif pairs := datasets.image_pairs(data, access, config.exclude):
        usable, val = datasets.own_split(data, access, pairs)
        stacks = {name: opened(config, name, *pairs[name]) for name in pairs if name in usable}
    else:
        stacks = _of_rasters(config, data, access)
    if len(stacks) > 1:
        return stacks, datasets.matching(stacks, config.validation) or val
    if config.validation:
        raise JobError("One area has no scenes to choose among. Remove validation.")
    return stacks, set()


def _of_rasters(config: Config, data: str, access: Access) -> dict[str, Stack]:
    """One stack, as a job would read it, or else each file as a scene of its own."""
    try:
        job = config.reading(data).model_copy(update={"exclude": config.exclude})
        return {"The imagery": open_sources(job)}
    except JobError:
        urls = [file.url for file in without_previews(datasets.rasters(data, access))]
        if len(urls) < 2:
            raise
    files = {redact_urls(url).removeprefix(f"{data}/"): url for url in urls}
    left_out = datasets.matching(files, config.exclude)
    names = [name for name in sorted(files) if name not in left_out]
    if not names:
        raise JobError(f"exclude leaves no file of {data}. Exclude fewer.")
    log.info("The files are not one stack, so each is a scene: %s.", some(names))
    return {name: opened(config, PurePath(name).name, files[name]) for name in names}


def _pieces(stacks: dict[str, Stack]) -> Iterator[tuple[str, Stack, Box]]:
    """One area has no other scene to validate on, so its squares stand for scenes."""
    for name, stack in stacks.items():
        side = PIECE
        if alone := len(stacks) == 1:
            side = min(side, max(math.isqrt(math.prod(stack.grid.shape)) // 2, 2 * SMALLEST))
        large = [box for box in boxes(stack, side) if min(box.shape) >= SMALLEST]
        for box in _spread(large, MOST_PIECES):
            yield scene_name(box) if alone else name, stack, box


def _frames(stack: Stack, box: Box) -> list[Frame]:
    """Of some dates that show the box, the clearest first."""
    dates = [
        number
        for number, date in enumerate(stack.dates)
        if any(min((placed.box & box).shape) > 0 for placed in date.scenes)
    ]
    reader, frames = stack.reader(), []
    try:
        for date in _spread(dates, MOST_DATES):
            image = reader.read(date, box).physical()
            pixels, clear = torch.tensor(image.pixels), torch.tensor(image.quality == CLEAR)
            if clear.sum() >= SMALLEST**2:
                frames.append(Frame.of(pixels, clear, stack.bands))
    finally:
        reader.close()
    return sorted(frames, key=lambda frame: -int(frame.clear.sum()))


def _lined_up(frames: list[Frame]) -> Iterator[list[Frame]]:
    """Groups of dates on one geometry. An offset left between them would be learnt as the truth."""
    aligner = TiePoints(("red", "green", "blue"), MAX_SHIFT)
    while frames:
        group, rest = frames[:1], []
        for frame in frames[1:]:
            flow = aligner.match_images(group[0].pixels, group[0].clear, frame.pixels, frame.clear)
            if (flow.support >= RELIABLE).float().mean() >= LINED_UP:
                group.append(frame.warped(moving.dense(flow.shift, frame.clear.shape)))
            else:
                rest.append(frame)
        yield group
        frames = rest


def _spread[T](items: list[T], most: int) -> list[T]:
    chosen = np.linspace(0, len(items) - 1, min(len(items), most)).round().astype(int)
    return [items[index] for index in chosen]
