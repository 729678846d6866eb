"""The overall rotation, scale and offset between two images, by a search over angle and scale.

Much reduced images are correlated at every angle and scale of a grid, which tries every offset at
once. The best few poses are then tried again in twice the detail, where chance matches fade.
"""

from __future__ import annotations

import math
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from raycd.aligners.harmonics import Harmonics, colours, harmonics
from raycd.aligners.poses import Pose, Poses, handicap

MAX_ANGLE = math.radians(45)
MAX_ZOOM = math.log(1.25)
MAX_OFFSET = 0.6  # of each side: along turned axes, which holds 0.4 along both at any angle
SMALLEST = 32  # px: the least side, and the root of the least clear area, that is searched
COARSE, FINE, FINEST = 64, 128, 256  # cells a side: to search, to try again, and to polish
STEP = 3.4  # a step of angle or zoom, times the side: it moves the rim by half as many cells
CANDIDATES = 8
BEHIND = 2.5  # a candidate that trails the best by this score gets no second trial
CLIMBS = 12  # the most steps that the winner takes towards its summit
CHANCE = 4.5  # about the best score that chance gives
CONVINCING = 6.5  # unrelated real places score up to about 6
LIKELY, NEAR = 5.8, 0.15  # enough where a transform is expected, within this share of the side
LEAD = 2.5  # how far a pose must beat another offset that is convincing too
PATCH = 8  # fine cells a side
PATCHES = 14  # the evidence must be worth as much as this many patches that agree alike
BLANK = 0.5  # harmonics with less power than this, where textured ground has about 3, are blank


def overall(
    reference: Tensor,
    reference_clear: Tensor,
    moving: Tensor,
    moving_clear: Tensor,
    expected: bool = False,
) -> Tensor | None:
    """The float64 (2, 3) matrix A with aligned(p) = moving(A @ (x, y, 1)), if one is borne out.

    The images are physical float32 (band, y, x) of one size, and hold anything where not clear.
    Less evidence is enough where a transform is `expected`, as the user has said.
    """
    height, width = reference_clear.shape
    if min(height, width) < SMALLEST:
        return None
    images = []
    for pixels, clear in (reference, reference_clear), (moving, moving_clear):
        clear = clear & ~black(pixels, clear)
        if clear.sum() < SMALLEST**2:
            return None
        images.append(colours(pixels, clear))
    pose = _best(images, LIKELY if expected else CONVINCING)
    if pose is None:
        return None
    centre = complex(width - 1, height - 1) / 2
    turn, origin = pose.turn, centre + pose.offset - pose.turn * centre
    rows = [[turn.real, -turn.imag, origin.real], [turn.imag, turn.real, origin.imag]]
    return torch.tensor(rows, dtype=torch.float64, device=reference.device)


def black(pixels: Tensor, clear: Tensor) -> Tensor:
    """Areas at the darkest value of every band, with their rim: fill that nobody masked."""
    darkest = pixels.where(clear, math.inf).amin((1, 2), keepdim=True)
    lit = (pixels != darkest).any(0, keepdim=True).float()
    return F.avg_pool2d((F.avg_pool2d(lit, 3, 1, 1) == 0).float(), 5, 1, 2)[0] > 0


def _best(images: list[Tensor], bar: float) -> Pose | None:
    candidates = _candidates(*(harmonics(image, COARSE) for image in images))
    if not candidates:
        return None
    reference, moving = (harmonics(image, FINE) for image in images)
    nearby = _nearby(reference, moving)
    pose = max((next(nearby.peaks(c)) for c in candidates), key=lambda p: _merit(p, moving))
    if abs(pose.offset) > NEAR * moving.side * moving.cell:
        bar = CONVINCING  # a wrong match this far off would do great harm
    if not _borne_out(reference, moving, pose, bar):
        return None
    # A pose just beyond the grid shows as a lesser peak at its edge, with a zoom that makes up.
    for _ in range(CLIMBS):
        pose, last = next(nearby.peaks(pose)), pose
        if abs(pose.turn / last.turn - 1) < nearby.step / 2:
            break
    if moving.cell > 2:
        nearby = _nearby(
            *(harmonics(image, min(FINEST, FINE * moving.cell / 2)) for image in images)
        )
    return next(nearby.peaks(pose))


def _candidates(reference: Harmonics, moving: Harmonics) -> list[Pose]:
    if any(i.values.square().sum() <= BLANK * i.valid.sum() for i in (reference, moving)):
        return []
    step = STEP / COARSE
    offsets = (round(MAX_OFFSET * n) for n in reference.valid.shape[1:])
    reach = (round(MAX_ANGLE / step), round(MAX_ZOOM / step), *offsets)
    poses = list(islice(Poses(reference, moving, step, reach).peaks(Pose()), CANDIDATES))
    return [p for p in poses if p.scores[0] > max(CHANCE, poses[0].scores[0] - BEHIND)]


def _nearby(reference: Harmonics, moving: Harmonics) -> Poses:
    return Poses(reference, moving, 0.7 * STEP / moving.side, (1, 1, 3, 3))


def _merit(pose: Pose, image: Harmonics) -> float:
    offset = pose.offset / (image.side * image.cell)
    parts = torch.tensor([pose.angle, pose.zoom, offset.imag, offset.real])
    return sum(pose.scores) / len(pose.scores) - float(handicap(*parts))


def _borne_out(reference: Harmonics, moving: Harmonics, pose: Pose, bar: float) -> bool:
    """Whether a pose beats chance and every other offset, on evidence from many places.

    Any road or shore matches any other, but as well all along its length. Any lone cloud or pond
    matches any other, but in one place only.
    """
    down, across = (n // 4 for n in reference.valid.shape[1:])
    others = Poses(reference, moving, 0, (0, 0, down, across)).scores(pose)[0, 0]
    others[max(down - 6, 0) : down + 7, max(across - 6, 0) : across + 7] = 0
    rival = float(others.max())
    if _merit(pose, moving) < (bar if rival < CONVINCING else rival + LEAD):
        return False

    planes, _ = moving.seen([pose.turn], [pose.offset])
    agreement = reference.values.flatten(0, 1) * planes[0]
    agreement = F.avg_pool2d(agreement, PATCH, ceil_mode=True, divisor_override=1)
    odd = agreement.new_tensor(moving.parities) == 1
    patches = agreement[~odd].sum(0) + agreement[odd].sum(0) * agreement[odd].sum().sign()
    return bool(patches.sum() > math.sqrt(PATCHES) * patches.norm())
