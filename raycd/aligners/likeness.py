"""How alike two frames' descriptors are at small offsets, and the smooth field that fits best.

Places and offsets are complex, x + iy, and count cells: one for each descriptor.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from raycd.aligners.dense import positions
from raycd.networks.descriptors import REACH

CHANGED = 0.5  # the share of places that are taken to have no match
BLURS = (1.5, 1.2, 1.0, 0.8, 0.6, 0.6, 0.6, 0.6)  # cells, for each step of a fit
KNOT = 16  # cells between the bumps that a field is made of
# What it costs to move by one cell: in all, by turn or zoom, by shear, and by one bump.
STIFFNESS = (1.0, 1.0, 1000.0, 300.0)
PATCH = 8  # cells a side whose matches are not independent


@dataclass(frozen=True)
class Described:
    values: Tensor  # (feature, row, column)
    clear: Tensor  # bool (row, column)


class Likeness:
    def __init__(self, reference: Described, moving: Described) -> None:
        self.shape = rows, columns = reference.clear.shape
        side = 2 * REACH + 1
        ours, theirs, we_see, they_see = (
            F.pad(part, (REACH,) * 4)
            for part in (reference.values, moving.values, reference.clear, moving.clear)
        )
        shifts = [
            (..., slice(y, y + rows), slice(x, x + columns))
            for y, x in product(range(side), repeat=2)
        ]
        # Both ways round, so that a frame is never pulled away from its own copy.
        pairs = list(zip(shifts, shifts[::-1], strict=True))
        logits = torch.stack(
            [
                (reference.values * theirs[on]).addcmul_(moving.values, ours[back]).sum(0) / 2
                for on, back in pairs
            ]
        )
        seen = torch.stack([they_see[on] & we_see[back] for on, back in pairs])
        seen &= reference.clear & moving.clear
        self.seen = seen[len(seen) // 2]
        chances = logits.masked_fill_(~seen, -1e4).softmax(0)
        odds = chances.mul_((1 - CHANGED) * seen.sum(0)).add_(CHANGED).masked_fill_(~seen, 1)
        self._odds = odds.view(side, side, -1)  # (dy, dx, cell): of each match, against chance
        self._logs = self._odds.log()
        self._logs -= self._logs.mean((0, 1))
        self._offsets = torch.arange(-REACH, REACH + 1.0, device=logits.device)[:, None]

    def fit(self, bends: bool) -> Tensor:
        """The likeliest field (2, row, column), by Newton's steps on ever less blurred odds."""
        basis, stiffness = _basis(self.seen, bends)
        weights = basis.new_zeros(basis.shape[1])
        for blur in BLURS:
            pull, firmness = self._pulls(basis @ weights, blur)
            system = (basis.mH * firmness) @ basis + stiffness.diag()
            weights += torch.linalg.solve(system, basis.mH @ pull - stiffness * weights)
        return torch.view_as_real(basis @ weights).T.reshape(2, *self.shape)

    def gains(self, field: Tensor) -> Tensor:
        """The log odds of a field in each patch, above those of any offset."""
        across, down = self._bells(torch.complex(*field.flatten(1)), BLURS[-1])
        gains = ((self._logs * across).sum(1) * down).sum(0)
        return _patches(gains.view(1, *self.shape))[0]

    def chance(self) -> Tensor:
        """The variance of each patch's gain, as the farthest offsets show it."""
        far = self._offsets.abs() >= REACH - 1
        return _patches(self._logs[far | far.T].view(-1, *self.shape)).var(0)

    def _bells(self, field: Tensor, blur: float) -> tuple[Tensor, Tensor]:
        across, down = (
            ((self._offsets - part).square() / (-2 * blur**2)).softmax(0)
            for part in (field.real, field.imag)
        )
        return across, down

    def _pulls(self, field: Tensor, blur: float) -> tuple[Tensor, Tensor]:
        """The slope of each cell's log odds, and how sharply they bend."""
        across, down = self._bells(field, blur)
        belief = self._odds * across * down[:, None]
        belief /= belief.sum((0, 1))
        moves, narrowing = [], torch.zeros_like(field.real)
        for before, after in (across, belief.sum(0)), (down, belief.sum(1)):
            (start, wide), (end, narrow) = map(self._moments, (before, after))
            moves.append(end - start)
            narrowing += (wide - narrow).clamp(min=0)
        return torch.complex(*moves) / blur**2, 0.5 * narrowing / blur**4

    def _moments(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        mean = (shares * self._offsets).sum(0)
        return mean, (shares * (self._offsets - mean).square()).sum(0)


def _patches(cells: Tensor) -> Tensor:
    return F.avg_pool2d(cells, PATCH, ceil_mode=True, divisor_override=1)


def _basis(like: Tensor, bends: bool) -> tuple[Tensor, Tensor]:
    """Complex fields (cell, field) whose sums are smooth, and the stiffness of each."""
    places = torch.complex(*positions(like)).flatten()
    centred = (places - places.mean()) / (max(like.shape) / 2)
    fields, stiffness = [torch.ones_like(places), centred, centred.conj()], list(STIFFNESS[:3])
    for y, x in product(*(range(0, n + KNOT // 2, KNOT) for n in like.shape)) if bends else ():
        apart = torch.view_as_real(places - complex(x, y)).square().sum(1)
        fields.append((-apart / KNOT**2).exp() + 0j)
        stiffness.append(STIFFNESS[3])
    return torch.stack(fields, 1), places.new_tensor(stiffness)
