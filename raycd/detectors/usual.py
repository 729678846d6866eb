"""How much of a pair's evidence is left, given what the place usually looks like and does.

Distances here are squared, and in units in which 1 is just enough for a pair to count as change.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from raycd.core.errors import JobError
from raycd.core.tensors import find_above, select_where, take_flat
from raycd.detectors.protocol import ENDED, Past

CHUNK_VALUES = {"cpu": 2**17, "cuda": 2**24}  # pixels times bands that are discounted at once
MEMORY, MOST_MEMORY = 6, 12  # clear observations of each pixel
FAINT = 0.4  # evidence is not discounted below this, so most pixels need no looking up
SURE = 4  # what is left of a change that needs no neighbours to count
STILL = 0.05  # a step between two observations of quiet ground
TOLERANCE = 5  # a change is at least this many times the place's typical step
ALIKE, MOST_ALLOWANCE = 0.2, 6
RESTLESSNESS = 50  # how soon steps beyond STILL make a look from the past count as usual


def memory(args: Mapping[str, object]) -> int:
    """How many observations a detector's `history` argument asks for."""
    history = args.get("history", MEMORY)
    if type(history) is not int or not 1 <= history <= MOST_MEMORY:
        raise JobError(
            f"The detector's history is {history!r}. Give the number of clear observations to "
            f"learn from: up to {MOST_MEMORY}, or 1 to compare plain pairs."
        )
    return history


def discount(evidence: Tensor, new: Tensor, whiten: Tensor, variance: Tensor, past: Past) -> None:
    """Reduce a pair's contiguous (batch, y, x) squared `evidence`, of whatever kind, in place.

    `new` is (batch, band, y, x). The distance between two looks is the sum of squares of their
    difference times `whiten` (batch, band, band), over `variance` (batch, y, x).
    """
    flat, (_, bands, height, width) = evidence.view(-1), new.shape
    indexes = find_above(flat, FAINT)  # the one synchronisation: most pixels have none
    planes = torch.arange(bands, device=new.device)[:, None] * new.stride(1)
    values = new.as_strided(
        (len(new) * new.stride(0) - new.stride(0) + bands * new.stride(1),), (1,)
    )
    for chunk in indexes.split(CHUNK_VALUES[new.device.type] // bands) if len(indexes) else ():
        windows = chunk // (height * width)
        positions = chunk.add(windows, alpha=new.stride(0) - height * width) + planes
        differences = past(chunk).sub_(take_flat(values, positions))
        differences *= variance.reshape(-1).index_select(0, chunk).rsqrt_()
        matrices = (
            whiten.flatten(1).T.gather(1, windows.expand(bands**2, -1)).view(bands, bands, -1)
        )
        looks = differences[:, :1] * matrices[:, 0]
        for band in range(1, bands):  # the matrices are lower triangular
            looks[:, band:].addcmul_(differences[:, band, None], matrices[band:, band])
        left, distances = unusual(looks), _squared(looks[:2])
        # Neighbours add to the evidence, and what is left near the threshold must not gain by it.
        left *= left.maximum(left * distances[0] / SURE).clamp_(max=1).nan_to_num_(1)
        found = flat.index_select(0, chunk)
        has_returned = (4 * distances[-1] < distances[0]) & (found > 1)
        flat.scatter_(
            0, chunk, torch.maximum(left.mul_(found), torch.where(has_returned, ENDED, FAINT))
        )


def unusual(looks: Tensor) -> Tensor:
    """The share of each pixel's distance from its last look that its past does not explain.

    `looks` is (observation, band, pixel), less the new look: the latest first, then NaN.
    """
    lacking = looks.new_full((max(4 - len(looks), 0), *looks.shape[1:]), math.nan)
    looks = torch.cat([looks, lacking])
    distances, steps = _squared(looks), _squared(looks.diff(dim=0))
    pair = distances[0]
    largest = _descending(steps.nan_to_num(0))

    # Back to the look before last, unless the last one was itself a return and so is the usual.
    odd = _squared(looks[0] - looks[2])
    returned = distances[1] + (pair - 2 * odd).clamp_(min=0).nan_to_num_(0)

    # A look from the past is usual at a restless place. A real change is one large step and an odd
    # date two, so it takes a second large step if the look was seen twice, and a third if once.
    nearest = _descending(distances.nan_to_num(math.inf))[-2:]
    restless = 1 + RESTLESSNESS * (largest[1:3] - STILL).clamp_(min=0)
    familiar = nearest.maximum(pair / restless).amin(0)

    # The median step, but never one of the largest two, which a single odd date accounts for.
    # Half the count of finite steps, in arithmetic that a CPU vectorises.
    rank = ((steps * 0 + 0.5).nansum(0, keepdim=True).long()).clamp_(min=2)
    allowance = (TOLERANCE * largest.gather(0, rank)[0]).clamp_(min=1)
    # A place with three looks alike does not always vary, however many clouds the mask missed.
    wide = select_where(allowance > MOST_ALLOWANCE)
    some = looks[..., wide]
    one, other = torch.triu_indices(len(some), len(some), 1, device=some.device)
    alike = (_squared(some[one] - some[other]) < ALIKE).sum(0)
    allowance[wide] = allowance[wide].where(alike < 3, allowance[wide].clamp(max=MOST_ALLOWANCE))

    # Where the looks hardly differ they explain nothing, whatever other evidence there is.
    left = (pair.fmin(returned).fmin(familiar) / allowance).fmax(FAINT**2 / pair)
    return (left / pair).clamp_(max=1).nan_to_num_(1)


def _squared(differences: Tensor) -> Tensor:
    return differences.square().sum(-2)


def _descending(values: Tensor) -> Tensor:
    """Sorted along the first dimension. For so few rows, this is much faster than `sort`."""
    rows = values.clone()
    for turn in range(len(rows)):
        upper, lower = rows[turn % 2 : -1 : 2], rows[turn % 2 + 1 :: 2]
        smaller = upper.minimum(lower)
        torch.maximum(upper, lower, out=upper)
        lower.copy_(smaller)
    return rows
