"""Scores a grid of poses: angles, scales and offsets of one image against another.

One image is turned and the other scaled, so each is resampled once for each step of its own axis,
and a pair of steps costs only a product of spectra. A score is a correlation in standard
deviations of what chance gives with the same overlap.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raycd.aligners.harmonics import TINY, Harmonics

PRIOR = 0.3  # the score that a pose loses for each factor of e in its squared movement
SLIGHT = 0.06  # of the side: poses that move pixels by less than this are equally likely
WHITENING = 0.25  # 0.5 would level the spectrum's peaks, which long straight edges make
SHOULDER = (1, 1, 3, 3)  # steps along each axis that belong to one peak


@dataclass(frozen=True)
class Pose:
    """aligned(p) = moving(turn * p + offset), in complex pixels from the centre of the image."""

    angle: float = 0.0
    zoom: float = 0.0  # the logarithm of the scale
    offset: complex = 0j
    scores: tuple[float, ...] = ()  # of each grid that it was found on

    @property
    def turn(self) -> complex:
        return cmath.exp(complex(self.zoom, self.angle))


def handicap(angle: Tensor, zoom: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """What a pose's score loses, since large ones are rarer. Offsets are shares of the side."""
    return PRIOR * torch.log1p(((angle**2 + zoom**2) / 6 + y**2 + x**2) / SLIGHT**2)


class Poses:
    """A grid whose axes are angle, zoom, y and x, each with `reach` steps to either side.

    A step is `step` along the first two, and one cell of the images along the others.
    """

    def __init__(
        self, reference: Harmonics, moving: Harmonics, step: float, reach: Sequence[int]
    ) -> None:
        self.moving, self.step, self.reach = moving, step, reach
        # Padding keeps large offsets from wrapping round. A cell or two may, for a quicker size.
        cells = reference.valid.shape[1:]
        self.size = [(n + r + 12) // 16 * 16 for n, r in zip(cells, reach[2:], strict=True)]
        spectra = self._spectra(reference, [Pose(zoom=-zoom) for zoom in self._steps(1)])
        self.planes, self.valid = (spectrum.conj_physical() for spectrum in spectra)

    def scores(self, about: Pose) -> Tensor:
        """The score of every pose of the grid, when its middle is `about`."""
        down, across = self.reach[2:]
        poses = [Pose(about.angle + angle, about.zoom, about.offset) for angle in self._steps(0)]
        scores = []
        for planes, valid in zip(*self._spectra(self.moving, poses), strict=True):
            cross = self.valid.new_zeros(2, *self.valid.shape)
            for plane, parity in enumerate(self.moving.parities):
                cross[parity].addcmul_(self.planes[:, plane], planes[plane])
            even, odd = torch.fft.irfft2(cross, self.size)
            match = even + odd.abs()  # snow or a season may reverse the contrast
            overlap = torch.fft.irfft2(self.valid * valid, self.size).clamp_(min=0)
            chance = match.square().sum((1, 2), True) / (overlap.sum((1, 2), True) + 1)
            overlap += 0.1 * overlap.amax((1, 2), True)  # a sliver proves nothing
            match *= (chance * overlap + TINY).rsqrt()
            scores.append(match.roll((down, across), (1, 2))[:, : 2 * down + 1, : 2 * across + 1])
        return torch.stack(scores)

    def peaks(self, about: Pose) -> Iterator[Pose]:
        """The peaks of the scores, the likeliest first."""
        scores = self.scores(about)
        units = [self.step] * 2 + [1 / self.moving.side] * 2
        axes = [scores.new_tensor(range(-r, r + 1)) for r in self.reach]
        axes = [axis * unit for axis, unit in zip(axes, units, strict=True)]
        left = scores - handicap(*torch.meshgrid(axes, indexing="ij"))
        while True:
            i, j = divmod(int(left.amax((2, 3)).argmax()), left.shape[1])
            index = (i, j, *divmod(int(left[i, j].argmax()), left.shape[3]))
            near = _shoulder(index)
            *place, score = _summit(scores[near].cpu().numpy()).tolist()
            turns, zooms, down, across = (
                part.start + n - r for part, n, r in zip(near, place, self.reach, strict=True)
            )
            angle, zoom = about.angle + turns * self.step, about.zoom + zooms * self.step
            move = complex(across, down) * self.moving.cell * Pose(angle, about.zoom).turn
            yield Pose(angle, zoom, about.offset + move, (*about.scores, score))
            left[near] = -math.inf

    def _steps(self, axis: int) -> list[float]:
        return [k * self.step for k in range(-self.reach[axis], self.reach[axis] + 1)]

    def _spectra(self, image: Harmonics, poses: list[Pose]) -> tuple[Tensor, Tensor]:
        seen = image.seen([pose.turn for pose in poses], [pose.offset for pose in poses])
        planes, valid = (torch.fft.rfft2(part, self.size) for part in seen)
        power = torch.view_as_real(planes).square().sum(1).sum(-1)
        weight = (power + power.mean((1, 2), True) + TINY) ** -WHITENING
        return planes * weight[:, None], valid


def _shoulder(index: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(max(n - r, 0), n + r + 1) for n, r in zip(index, SHOULDER, strict=True))


def _summit(scores: np.ndarray) -> np.ndarray:
    """The top of a peak: its place along each axis, between whole steps, and then its height.

    Where the likeness lies off centre, the best offset changes with angle and zoom. So each step
    of an axis is judged at its own best along the later axes, and a parabola is laid through those.
    """
    if scores.ndim == 0:
        return scores[None]
    tops = np.array([[n, *_summit(part)] for n, part in enumerate(scores)])
    n = int(tops[:, -1].argmax())
    if n in (0, len(tops) - 1):
        return tops[n]
    before, top, after = tops[n - 1 : n + 2]
    slope, bend = (after - before) / 2, before + after - 2 * top
    step = slope[-1] / max(-bend[-1], TINY)
    return top + slope * step + bend * step**2 / 2
