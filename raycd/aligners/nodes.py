"""Between flows at every pixel and the smooth fields on nodes that the engine stores."""

from __future__ import annotations

import torch
from torch import Tensor

from raycd.aligners import fit
from raycd.aligners.dense import Dense, at, positions
from raycd.aligners.protocol import SPACING, Flow, nodes

STRIDE = 4  # px between the samples of a flow
ROUNDS = 10
LEAST = 0.02  # the mean certainty under which a flow says nothing
SCALE = 2.0  # a sample that misses the plane by this many median misses counts half


def by_pixel(flow: Flow, like: Tensor) -> Dense:
    planes = at(torch.cat([flow.shift, flow.support[None]]), positions(like) / SPACING)
    return Dense(planes[:2], planes[2])


def then(first: Tensor, second: Tensor) -> Tensor:
    """Two fields on the same nodes, composed. Past its rim the second goes on as its plane."""
    here = positions(first)
    there, weight = here + first / SPACING, torch.ones_like(first[0])
    slope = _slope(here, second, weight)
    return first + at(second - _times(slope, here), there) + _times(slope, there)


def on_nodes(flow: Dense) -> Flow | None:
    """A robust plane, plus the mean of what is left around each node. None without matches.

    A matcher also follows leaning roofs and makes wild guesses, which the ground must not.
    """
    shift, certainty = flow.shift[:, ::STRIDE, ::STRIDE], flow.certainty[::STRIDE, ::STRIDE]
    if not certainty.mean() > LEAST * certainty.max() > 0:
        return None
    places = positions(certainty) * STRIDE
    lattice = positions(shift.new_empty([nodes(n) for n in flow.certainty.shape])) * SPACING
    weight = certainty = certainty / certainty.max()
    for _ in range(ROUNDS):
        centre, level = fit.compute_mean(places, weight), fit.compute_mean(shift, weight)
        slope = _slope(places, shift, weight)
        rest = shift - level - _times(slope, places - centre)
        miss = torch.hypot(*rest)
        weight = (
            certainty / (1 + (miss / (SCALE * fit.compute_median(miss, certainty) + 0.5)) ** 2) ** 2
        )

    down = _bells(lattice[1, :, 0], places[1, :, 0])
    across = _bells(lattice[0, 0], places[0, 0]).T
    local = down @ (rest * weight) @ across / (down @ weight @ across + 0.01)
    support = down @ flow.certainty[::STRIDE, ::STRIDE] @ across
    field = level + _times(slope, lattice - centre) + local
    return Flow(field, support, float(fit.compute_median(miss, certainty)))


def _slope(places: Tensor, shift: Tensor, weight: Tensor) -> Tensor:
    """The (2, 2) gradient of the plane of least squares."""
    places = (places - fit.compute_mean(places, weight)).flatten(1)
    weighted = places * weight.flatten() / weight.sum()
    spread = weighted @ places.T + 1e-3 * torch.eye(2, device=shift.device)
    return torch.linalg.solve(spread, weighted @ shift.flatten(1).T).T


def _times(matrix: Tensor, places: Tensor) -> Tensor:
    return torch.tensordot(matrix, places, 1)


def _bells(centres: Tensor, places: Tensor) -> Tensor:
    """(centre, place) weights, of which each row adds up to 1."""
    distance = (centres[:, None] - places) / (SPACING / 2)
    return (-0.5 * distance.square().clamp(max=64)).softmax(1)
