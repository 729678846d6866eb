"""FM-ChangeNet's paths between two dates' features, and the losses along them.

Velocities are (time, pair, channel, y, x), and their targets (pair, channel, y, x).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

type Shape = Literal["linear", "squared", "smoothstep", "learned"]
type Sampler = Literal["uniform", "beta"]


class Path(nn.Module):
    """The later date's share in z_t, which rises from 0 at t = 0 to 1 at t = 1."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        if shape == "learned":
            self.bend = nn.Sequential(nn.Linear(1, 16), nn.SiLU(), nn.Linear(16, 1), nn.Tanh())

    def forward(self, times: Tensor) -> Tensor:
        match self.shape:
            case "squared":
                return times**2
            case "smoothstep":
                return times**2 * (3 - 2 * times)
            case "learned":
                return times + times * (1 - times) * self.bend(times[..., None])[..., 0]
        return times


def draw(sampler: Sampler, shape: tuple[int, ...]) -> Tensor:
    if sampler == "beta":
        return torch.distributions.Beta(2.0, 2.0).sample(shape)
    return torch.rand(shape)


def flow_loss(velocities: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """Each coarser scale counts half as much."""
    errors = [
        (found - wanted).square().mean() for found, wanted in zip(velocities, targets, strict=True)
    ]
    return torch.stack([error / 2**scale for scale, error in enumerate(errors)]).sum()


def consistency_loss(velocity: Tensor, target: Tensor, share: Tensor) -> Tensor:
    """The error of both ends, as reached from z_t. `share` is (time, pair).

    z_t + (1 - share) v misses the later end by (1 - share) times v's error, and z_t - share v the
    earlier by `share` times it.
    """
    return (((1 - share) ** 2 + share**2) * (velocity - target).square().mean((2, 3, 4))).mean()


def variation_loss(velocity: Tensor) -> Tensor:
    return velocity.diff(dim=-2).abs().mean() + velocity.diff(dim=-1).abs().mean()
