"""Labelled scenes, split for validation, normalised, and kept on disk for cropping."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from raycd.aligners.protocol import RELIABLE
from raycd.aligners.tie_points import TiePoints
from raycd.core.errors import JobError
from raycd.detectors.identity import digest
from raycd.detectors.trained import check_bands
from raycd.networks.folder import Saved
from raycd.training.config import Config
from raycd.training.metrics import UNSCORED
from raycd.training.pieces import Piece, labelled_pieces

HELD_OUT = 1 / 7  # of the scenes, and as nearly as may be of the change
TRIED_SPLITS = 32
MARKS = 4096  # changed pixels of each piece that crops may be centred on
MATCHED_TILES, MOST_LEEWAY = 16, 8
SAME_RANGE = 1.5  # in spreads between the means, and in the log of the spreads
SAMPLED_PIECES = 32  # for the bands' means and spreads


@dataclass(frozen=True)
class Tile:
    """A piece that has been read."""

    scene: str
    file: Path
    shape: tuple[int, int]
    labelled: int
    changed: int
    marks: np.ndarray  # (pixel, 2) rows and columns of some changed pixels

    @property
    def planes(self) -> np.ndarray:
        """float16 (plane, y, x): the bands before, the bands after, the change, and what counts."""
        return np.load(self.file, mmap_mode="r")


@dataclass(frozen=True)
class Corpus:
    training: list[Tile]
    validation: list[Tile]
    bands: tuple[str, ...]
    mean: tuple[float, ...]
    spread: tuple[float, ...]
    metres: float | None

    @classmethod
    def read(cls, config: Config, scratch: Path, earlier: Saved | None) -> Corpus:
        """A model that is being fine-tuned keeps its means and spreads, if they suit the data."""
        pieces, named = labelled_pieces(config, earlier)
        first = pieces[0]
        if odd := next((p for p in pieces if p.stack.bands != first.stack.bands), None):
            raise JobError(
                f"{odd.scene} has the bands {', '.join(odd.stack.bands)}, and {first.scene} has "
                f"{', '.join(first.stack.bands)}. Choose those that all have with bands."
            )
        mean, spread = _scaling(pieces[:: len(pieces) // SAMPLED_PIECES + 1])
        if earlier:
            check_bands(earlier, first.stack.bands)
            kept = earlier.about
            apart = np.abs(
                [np.subtract(mean, kept.mean) / kept.spread, np.log(np.divide(spread, kept.spread))]
            )
            if apart.max() < SAME_RANGE:
                mean, spread = list(kept.mean), list(kept.spread)
        tiles = [_stored(p, scratch / f"{n}.npy", mean, spread) for n, p in enumerate(pieces)]
        tiles = [tile for tile in tiles if tile.labelled]
        if not any(tile.changed for tile in tiles):
            raise JobError("The labels mark no change on clear imagery. Check them, and their CRS.")
        held = named or _held_out(tiles, config.seed)
        training, validation = ([t for t in tiles if (t.scene in held) is v] for v in (False, True))
        for part, name in (training, "training"), (validation, "validation"):
            if not any(tile.changed for tile in part):
                raise JobError(
                    f"The {name} scenes hold no change. Label change in more places, or, with "
                    "several pairs, choose others with validation."
                )
        metres = first.stack.pixel_metres
        return cls(training, validation, first.stack.bands, tuple(mean), tuple(spread), metres)

    @property
    def digest(self) -> str:
        """Changes with the scenes, their split, their labels or their range."""
        parts = [
            [(t.scene, t.labelled, t.changed) for t in p] for p in (self.training, self.validation)
        ]
        return digest(repr((parts, self.bands, [f"{x:.5g}" for x in self.mean + self.spread])))

    def leeway(self) -> float:
        """How far apart the dates lie in all but a tenth of the training area, in pixels."""
        aligner, lengths = TiePoints(self.bands, MOST_LEEWAY * 2), []
        for tile in self.training[:: len(self.training) // MATCHED_TILES + 1]:
            planes = torch.from_numpy(np.array(tile.planes, np.float32))
            mean, spread = (torch.tensor(part)[:, None, None] for part in (self.mean, self.spread))
            dates = [date * spread + mean for date in planes[:-2].chunk(2)]
            clear = planes[-1] > 0
            flow = aligner.match_images(dates[0], clear, dates[1], clear)
            lengths += flow.shift.norm(dim=0)[flow.support >= RELIABLE].tolist()
        return round(min(float(np.quantile(lengths or [0], 0.9)), MOST_LEEWAY), 2)


def _scaling(pieces: Sequence[Piece]) -> tuple[list[float], list[float]]:
    """The mean and the spread of each band."""
    samples = [np.moveaxis(piece.read()[..., ::5, ::5], 1, 0) for piece in pieces]
    values = np.hstack([sample.reshape(len(sample), -1) for sample in samples]).astype(float)
    values = values[:, np.isfinite(values[0])]
    if not values.size:
        raise JobError("No sampled pixel is clear on both dates. Check nodata and mask.")
    return values.mean(axis=1).tolist(), [spread or 1 for spread in values.std(axis=1).tolist()]


def _stored(piece: Piece, file: Path, mean: Sequence[float], spread: Sequence[float]) -> Tile:
    pixels, truth = piece.read(), piece.truth(piece.box)
    pixels -= np.float32(mean)[:, None, None]
    pixels /= np.float32(spread)[:, None, None]
    counts = np.isfinite(pixels[0, 0]) & (truth != UNSCORED)
    changed = counts & (truth == 1)
    planes = np.concatenate([*np.nan_to_num(pixels).clip(-1e3, 1e3), [changed, counts]])
    np.save(file, planes.astype(np.float16))
    marks = np.argwhere(changed)
    marks = marks[:: len(marks) // MARKS + 1].copy()
    return Tile(piece.scene, file, piece.box.shape, int(counts.sum()), int(changed.sum()), marks)


def _held_out(tiles: Sequence[Tile], seed: int) -> set[str]:
    """Of some random choices of whole scenes, the one with the fairest share of the change."""
    change = Counter[str]()
    for tile in tiles:
        change[tile.scene] += tile.changed
    random, count = np.random.default_rng(seed), max(round(len(change) * HELD_OUT), 1)
    choices = [random.permutation(list(change))[:count].tolist() for _ in range(TRIED_SPLITS)]

    def unfairness(scenes: list[str]) -> float:
        share = sum(change[scene] for scene in scenes) / change.total()
        return abs(math.log(share / HELD_OUT)) if 0 < share < 1 else math.inf

    return set(min(choices, key=unfairness))
