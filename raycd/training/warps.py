"""Pairs of windows that a known warp relates, cut from imagery that has no labels.

Both windows are cut from inside a tile, so a warp leaves no empty corner that would give it away.
The masks that they do get are drawn for each alone.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from raycd.aligners.dense import at, positions
from raycd.networks.protocol import Moves, WarpedPairs
from raycd.training.unlabelled import Tile

MOST_ZOOM = 1.4
TRIES = 8  # to find a place with no holes, since those of the imagery move with the warp
ONE_DATE = 0.15  # of the pairs are one date twice, where the truth is exact
BEND, ERROR = 1.0, 2.0  # px: the spreads of the smooth part of a warp, and of a flow's error
WRONG = 0.3  # of a whole move: the most that a flow to refine is off by
LOST = 0.15  # of the flows are zero, as after an aligner that found nothing
PASTED, MASKED, BLURRED, REVERSED = 0.25, 0.25, 0.3, 0.05  # shares of the windows
GAMMA, MIX, NOISE = 0.35, 0.25, 0.03


class Warps:
    def __init__(self, tiles: Sequence[Tile], window: int, size: int, moves: Moves) -> None:
        self._tiles, self._window, self._size, self._moves = tiles, window, size, moves
        areas = np.array([tile.clear for tile in tiles])
        self._shares = areas / areas.sum()
        self._places = torch.complex(*(positions((window, window)) - (window - 1) / 2))

    def batch(self, *seed: int) -> WarpedPairs:
        """The same for the same seed, so that a resumed run goes on as it would have."""
        random = np.random.default_rng(seed)
        pairs = [self.pair(random) for _ in range(self._size)]
        reference, moving, flow, truth = map(torch.stack, zip(*pairs, strict=True))
        for pictures in reference, moving:
            for picture, other in zip(pictures, pictures.roll(1, 0), strict=True):
                if random.random() < PASTED:
                    picture.lerp_(other, (self._smooth(random, 6).real > 0.4).float())
                self._spoil(picture, random)
        return WarpedPairs(reference, moving, flow, truth)

    def pair(self, random: Generator) -> WarpedPairs:
        """One pair, in the imagery's own colours and with no axis for the batch."""
        truth = self._move(random) + BEND * random.random() * self._smooth(random, 3)
        error = WRONG * self._move(random) + ERROR * self._smooth(random, 4)
        flow = (truth + random.random() * error) * (random.random() > LOST)
        places = torch.stack([self._places + truth, self._places])
        tried = []
        for _ in range(TRIES):
            tried.append(self._cut(places, random))
            if tried[-1][:, 3].all():
                break
        reference, moving = max(tried, key=lambda pictures: float(pictures[:, 3].sum()))
        return WarpedPairs(reference, moving, _planes(flow), _planes(truth))

    def _move(self, random: Generator) -> Tensor:
        degrees, scales, shift = self._moves
        turn = cmath.rect(random.uniform(*scales), math.radians(random.uniform(-degrees, degrees)))
        return self._places * (turn - 1) + complex(*random.uniform(-shift, shift, 2))

    def _smooth(self, random: Generator, knots: int) -> Tensor:
        noise = torch.tensor(random.normal(size=(1, 2, knots, knots)), dtype=torch.float32)
        size = self._places.shape
        return torch.complex(*functional.interpolate(noise, size, mode="bilinear")[0])

    def _cut(self, places: Tensor, random: Generator) -> Tensor:
        """Two dates at complex `places`: turned, mirrored and zoomed alike, to fit in a tile."""
        tile = self._tiles[random.choice(len(self._tiles), p=self._shares)]
        planes = tile.planes
        dates = random.permutation(len(planes))[[0, -1 * (random.random() > ONE_DATE)]]
        turn = cmath.rect(MOST_ZOOM ** random.uniform(-1, 1), random.uniform(0, 2 * math.pi))
        spots = _planes((places.conj() if random.random() < 0.5 else places) * turn)
        spots = spots - spots.amin((1, 2, 3), keepdim=True)
        room, extent = np.array(planes.shape[:1:-1]) - 1, spots.amax((1, 2, 3)).numpy()
        fit = min(1, float((room / extent).min()))
        size = np.minimum(np.ceil(extent * fit).astype(int), room)
        (left, top), (width, height) = random.integers(room - size + 1), size + 1
        part = torch.from_numpy(planes[dates, :, top : top + height, left : left + width]).float()
        pictures = torch.stack([at(part[n], spots[:, n] * fit) for n in (0, 1)])
        pictures[:, 3] = pictures[:, 3] > 0.99
        return pictures

    def _spoil(self, picture: Tensor, random: Generator) -> None:
        """As another season, sensor and sky would."""
        colours = picture[:3].clamp(min=1e-3) ** math.exp(random.normal(0, GAMMA))
        mix = np.eye(3) + random.normal(0, MIX * random.random(), (3, 3))
        mix *= -1 if random.random() < REVERSED else 1
        colours = torch.einsum("ab,byx->ayx", colours.new_tensor(mix), colours)
        if random.random() < BLURRED:
            colours = functional.avg_pool2d(colours, 3, 1, 1, count_include_pad=False)
        noise = torch.from_numpy(random.standard_normal(colours.shape[1:], np.float32))
        picture[:3] = colours + NOISE * random.random() * noise
        if random.random() < MASKED:
            towards = cmath.rect(2 / self._window, random.uniform(0, 2 * math.pi))
            is_cloud = random.random() < 0.3
            height = self._smooth(random, 6) if is_cloud else self._places * towards
            picture[3] *= height.real < random.uniform(0.5, 1)


def _planes(field: Tensor) -> Tensor:
    return torch.stack([field.real, field.imag])
