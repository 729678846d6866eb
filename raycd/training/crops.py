"""Batches of windows: augmented ones to learn from, and plain ones to validate on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raycd.inference.windows import WindowAxis
from raycd.networks.protocol import Batch
from raycd.training.corpus import Tile

ON_CHANGE = 0.6  # of the crops hold a changed pixel, however rare those are
MOST_ZOOM = 1.3
MISALIGNMENT = 1.5  # the spread of the earlier date's shift, in pixels
GAIN, TINT, OFFSET = 0.25, 0.08, 0.3  # spreads, for each date: of all bands, of each, and of all
PASTED = 0.4  # of the crops get the changes of another
UNCHANGED = 0.1  # of the crops are one date twice, so that what is merely there is no change

type Place = tuple[Tile, int, int]  # and the top and the left of a window


class Crops:
    def __init__(self, tiles: Sequence[Tile], window: int, size: int) -> None:
        self._tiles, self._window, self._size = tiles, window, size
        self._by_area = _shares([tile.labelled for tile in tiles])
        self._by_change = _shares([tile.changed**0.5 for tile in tiles])

    def batch(self, *seed: int) -> Batch:
        """The same for the same seed, so that a resumed run goes on as it would have."""
        random = np.random.default_rng(seed)
        crops = torch.stack([self._crop(random) for _ in range(self._size)])
        bands, own = crops.shape[1] // 2 - 1, crops.clone()
        for crop, other in zip(crops, own.roll(1, 0), strict=True):
            if random.random() < UNCHANGED:
                crop[:bands], crop[-2] = crop[bands:-2].roll(1, -1), 0
            elif random.random() < PASTED:
                near = functional.avg_pool2d(other[-2:-1], 4)
                near = functional.avg_pool2d(near, 3, 1, 1).mul_(9).clamp_(max=1)
                crop.lerp_(
                    other, functional.interpolate(near[None], scale_factor=4, mode="bilinear")[0]
                )
        dates = crops[:, :-2].unflatten(1, (2, bands))
        overall, each = (self._size, 2, 1, 1, 1), (self._size, 2, bands, 1, 1)
        gain = np.exp(random.normal(0, GAIN, overall) + random.normal(0, TINT, each))
        offset = random.normal(0, OFFSET, overall) + random.normal(0, TINT, each)
        dates.mul_(crops.new_tensor(gain)).add_(crops.new_tensor(offset))
        return _batch(crops)

    def _crop(self, random: np.random.Generator) -> Tensor:
        """Turned, mirrored and zoomed, with the dates a little apart."""
        on_change = random.random() < ON_CHANGE
        tile = self._tiles[
            random.choice(len(self._tiles), p=self._by_change if on_change else self._by_area)
        ]
        half = self._window / 2 * MOST_ZOOM ** random.uniform(-1, 1)
        shape = np.array(tile.shape)
        centre = random.uniform(0, shape)
        if on_change:
            centre = random.choice(tile.marks) + random.uniform(-0.8 * half, 0.8 * half, 2)
        inset = np.minimum(0.7 * half, shape / 2)
        centre = centre.clip(inset, shape - inset)
        low = np.maximum(centre - 1.5 * half, 0).astype(int)
        high = np.minimum(centre + 1.5 * half + 1, shape).astype(int)
        planes = torch.from_numpy(np.array(tile.planes[:, low[0] : high[0], low[1] : high[1]]))

        angle = (
            random.uniform(0, 2 * math.pi)
            if random.random() < 0.5
            else random.integers(4) * math.pi / 2
        )
        cosine, sine, mirror = math.cos(angle), math.sin(angle), random.choice([-1, 1])
        turn = half * np.array([[mirror * cosine, -sine], [mirror * sine, cosine]])
        unit = 2 / (high - low)[::-1]  # from pixels to the -1 to 1 of `grid_sample`
        matrix = np.c_[turn * unit[:, None], (centre - low)[::-1] * unit - 1]
        size = [1, 1, self._window, self._window]
        grid = functional.affine_grid(torch.tensor(matrix[None]).float(), size, align_corners=False)
        slip = grid.new_tensor(random.normal(0, MISALIGNMENT, 2) * random.random() * unit)
        before, rest = planes.float()[None].tensor_split([len(planes) // 2 - 1], dim=1)
        parts = [
            functional.grid_sample(part, places, padding_mode="reflection", align_corners=False)
            for part, places in ((before, grid + slip), (rest, grid))
        ]
        return torch.cat(parts, dim=1)[0]


def strata(tiles: Sequence[Tile], window: int, most: int) -> list[tuple[list[Place], float]]:
    """Up to `most` windows, those with change apart from the rest, and how many each stands for.

    Rare change would otherwise be missing from a sample.
    """
    found: dict[bool, list[Place]] = {True: [], False: []}
    for tile in tiles:
        changed = tile.planes[-2]
        rows, columns = (WindowAxis(side, window, 0).get_spans(0, side) for side in tile.shape)
        for (top, bottom), (left, right) in product(rows, columns):
            found[bool(changed[top:bottom, left:right].any())].append((tile, top, left))
    random, sampled = np.random.default_rng(0), []
    for kind, places in found.items():
        count = min(len(places), max(most // 2, most - len(found[not kind])))
        if chosen := sorted(random.permutation(len(places))[:count]):
            sampled.append(([places[index] for index in chosen], len(places) / count))
    return sampled


def plain(places: Sequence[Place], window: int, size: int) -> Iterator[Batch]:
    """Windows as they are. A small tile is mirrored, as the engine mirrors a small grid."""
    for start in range(0, len(places), size):
        crops = []
        for tile, top, left in places[start : start + size]:
            part = tile.planes[:, top : top + window, left : left + window]
            height, width = part.shape[1:]
            crop = np.pad(part, [(0, 0), (0, window - height), (0, window - width)], "symmetric")
            crop[-1, height:] = crop[-1, :, width:] = 0
            crops.append(crop)
        yield _batch(torch.from_numpy(np.stack(crops)).float())


def _batch(crops: Tensor) -> Batch:
    before, after = crops[:, :-2].chunk(2, dim=1)
    truth = crops[:, -2:-1].round().masked_fill_(crops[:, -1:] < 0.5, math.nan)
    before, after = (date.contiguous(memory_format=torch.channels_last) for date in (before, after))
    return Batch(before, after, truth)


def _shares(weights: Sequence[float]) -> np.ndarray:
    return np.divide(weights, sum(weights))
