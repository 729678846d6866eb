"""A search for the turn, zoom and offset that most places vote for, by their descriptors."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from raycd.aligners.dense import Frame, positions
from raycd.aligners.likeness import Described
from raycd.networks.descriptors import CELL

ANGLE, ZOOM = math.radians(3), 0.04  # the steps of the search; an offset's is one cell
ANGLES, ZOOMS, OFFSETS = 1, 4, 7  # steps to either side, in each view
EVERY = 2  # neighbouring places say much the same, so one in so many votes along each axis
RIM = 3  # cells beyond the frame from which an offset may lead back into it
LARGEST = 320  # px a side: larger frames are reduced, as each place is compared with every other
APART = 16.0  # px: nearer poses are one peak


@dataclass(frozen=True)
class Votes:
    """Poses moving(turn * p + offset), in complex pixels from the centre, and their scores."""

    places: Tensor  # p, of every pixel
    scores: Tensor
    turns: Tensor
    offsets: Tensor

    @classmethod
    def of(
        cls, reference: Frame, moving: Frame, describe: Callable[[Frame], Described], views: int
    ) -> Votes:
        """Descriptors stand a slight turn only, so the frame is turned to `views` either way."""
        places, factor = _centred(reference.clear), math.ceil(max(moving.clear.shape) / LARGEST)
        ours, moving = describe(_reduced(reference, factor)), _reduced(moving, factor)
        found = []
        for number in range(-views, views + 1):
            view = cmath.rect(1, number * ANGLE * (2 * ANGLES + 1))
            theirs = describe(moving.warped(_shift(_centred(moving.clear), view, 0)))
            scores, turns, offsets = _counted(ours, theirs)
            poses = scores, view * turns[:, None, None], view * offsets * CELL * factor
            found.append(torch.broadcast_tensors(*poses))
        scores, turns, offsets = (torch.cat(parts).flatten() for parts in zip(*found, strict=True))
        return cls(places, scores, turns, offsets)

    def peaks(self) -> Iterator[Tensor]:
        """The shifts of the best poses, the best first."""
        scores, radius = self.scores, self.places.abs().mean()
        while True:
            turn, offset = self.turns[scores.argmax()], self.offsets[scores.argmax()]
            yield _shift(self.places, turn, offset)
            apart = torch.hypot((self.turns - turn).abs() * radius, (self.offsets - offset).abs())
            scores = scores.masked_fill(apart < APART, -math.inf)


def _counted(reference: Described, moving: Described) -> tuple[Tensor, Tensor, Tensor]:
    """The scores (turn, dy, dx) of one view, with its complex turns and its offsets in cells."""
    asked = torch.zeros_like(reference.clear)
    asked[::EVERY, ::EVERY] = reference.clear[::EVERY, ::EVERY]
    # Unlike places are most likely changed, and say less against a pose than like ones say for it.
    gains = F.softplus(reference.values[:, asked].T @ moving.values.flatten(1))
    # With no mean for any place of either frame, a pose gains nothing by how much it overlaps.
    clear = moving.clear.flatten().float()
    gains -= gains @ clear[:, None] / clear.sum().clamp(min=1)
    gains = gains.sub_(gains.mean(0)).mul_(clear).unflatten(1, moving.clear.shape)
    side = 2 * OFFSETS + 1
    windows = F.pad(gains, (OFFSETS + RIM,) * 4).unfold(1, side, 1).unfold(2, side, 1)

    def steps(count: int) -> Tensor:
        return torch.arange(-count, count + 1.0, device=gains.device)

    turns = torch.polar((steps(ZOOMS) * ZOOM).exp(), steps(ANGLES)[:, None] * ANGLE).flatten()
    places, voters = _centred(asked), torch.arange(len(gains), device=gains.device)
    asking, scores = places[asked], []
    for turn in turns:
        x, y = torch.view_as_real(asking * turn - places[0, 0]).round().long().T + RIM
        near = (x >= 0) & (x < windows.shape[2]) & (y >= 0) & (y < windows.shape[1])
        scores.append(windows[voters[near], y[near], x[near]].sum(0))
    return torch.stack(scores), turns, steps(OFFSETS) + 1j * steps(OFFSETS)[:, None]


def _centred(like: Tensor) -> Tensor:
    places = torch.complex(*positions(like))
    return places - places[-1, -1] / 2


def _shift(places: Tensor, turn: complex | Tensor, offset: complex | Tensor) -> Tensor:
    field = places * (turn - 1) + offset
    return torch.stack([field.real, field.imag])


def _reduced(frame: Frame, factor: int) -> Frame:
    planes = (frame.pixels, frame.clear[None].float())
    pixels, clear = (F.avg_pool2d(part, factor, ceil_mode=True) for part in planes)
    return Frame(pixels, clear[0] > 0.99)
