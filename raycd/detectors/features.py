"""The `features` detector: a pretrained encoder's distance, fused with the spectral evidence."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from raycd.core.device import Device
from raycd.detectors import encoders, neighbourhood, spectral
from raycd.detectors.encoders import Encoder
from raycd.detectors.evidence import Evidence, compute_confidence, discount_odds
from raycd.detectors.identity import weights_digest
from raycd.detectors.protocol import Encoding, Past, Recipe
from raycd.inference.compilation import compile_function
from raycd.inference.eager import autocast

if TYPE_CHECKING:
    from raycd.job import Job

VERSION = 2  # raise it when the results change
WINDOW = 392
OVERLAP = 28
GPU_BATCH_PIXELS = 2**24
COLOUR, PATTERN = 0.18, 0.3  # the powers of the spectral evidence, where the features have 1
PATTERN_KEPT = 0.3  # added to the texture_change, so that features count without any
STEEPNESS = 2.5  # the power that makes odds of their product
SPECTRAL = 0.2  # of the spectral odds count alone, for what changes in colour and keeps its shape
VISIBLE = 0.15  # of the contrast: a pixel that moved less did not change, whatever is beside it
FLAT = 0.05  # of the brightness: less contrast than this is not stretched, as it is mostly noise
DARK = 0.1  # of the brightness: darker pixels count less in a window's statistics
_TINY = 1e-20


@torch.no_grad()
def recipe(job: Job, bands: tuple[str, ...], memory: int, metres: float, side: int) -> Recipe:
    encoder = encoders.pretrained(str(job.detector.args.get("encoder", encoders.DINOV2)))
    coarsest = 2 * encoders.PATCH
    window = job.window or min(WINDOW, math.ceil(side / coarsest) * coarsest)
    if not job.window and job.overlap:
        window = max(window, 2 * job.overlap)
    overlap = min(OVERLAP, window // 2) if job.overlap is None else job.overlap
    plain = spectral.recipe(len(bands), window, overlap, memory, metres)
    # The encoder travels with the job, so workers need no hub.
    load = partial(Features, encoder, _colours(bands), spectral.bar_for(metres), window)
    identity = {"name": "features", "features": VERSION, "weights": weights_digest(encoder)}
    if job.precision == "int8" and isinstance(encoder, encoders.Transformer):
        identity["unquantised"] = "first"  # which layers keep their bits changes only int8 results
    sample = load(Device()).encode(torch.zeros(1, plain.planes, window, window))
    return replace(
        plain,
        name="features",
        identity={**plain.identity, **identity},
        load=load,
        encoding_bytes=sum(part.nbytes for part in sample),
        neural=True,
    )


def _colours(bands: tuple[str, ...]) -> list[slice]:
    """The bands to average into each of red, green and blue."""
    names = [band.lower() for band in bands]
    if {"red", "green", "blue"} <= set(names):
        return [slice(at, at + 1) for at in map(names.index, ("red", "green", "blue"))]
    ends = [len(bands) * third // 3 for third in range(4)]
    return [slice(start, max(stop, start + 1)) for start, stop in pairwise(ends)]


class Features:
    """An encoding is the prepared planes, and then unit vectors at each scale."""

    def __init__(
        self, encoder: Encoder, colours: list[slice], bar: float, window: int, device: Device
    ) -> None:
        on_gpu, self.is_thread_safe = device.kind == "cuda", not device.compile
        self.batch_size = device.batch_size or (
            max(GPU_BATCH_PIXELS // window**2, 1) if on_gpu else 1
        )
        self._encoder = copy.deepcopy(encoder).cuda() if on_gpu else encoder
        compiles = device.compile and device.precision != "int8"
        self._run_encoder = compile_function(
            self._encoder.forward, "The encoder", compiles, self.batch_size
        )
        self._colours, self._bar, self._device = colours, bar, device

    def encode(self, windows: Tensor) -> Encoding:
        image = _standardised(torch.stack([windows[:, part].mean(1) for part in self._colours], 1))
        with autocast(self._device):
            levels = self._run_encoder(image)
        return windows, *(functional.normalize(level.float()) for level in levels)

    def compare(
        self, before: Encoding, after: Encoding, fit: Tensor | None, past: Past | None = None
    ) -> Tensor:
        assert fit is not None
        evidence = Evidence.from_planes(before[0], after[0], fit, self._bar)
        difference = (evidence.new - evidence.old).div_(evidence.contrast)
        moved = difference.square().mean(1, keepdim=True)
        colour = neighbourhood.context(moved.sqrt())
        support = colour**COLOUR * (evidence.texture_change + PATTERN_KEPT) ** PATTERN
        odds = neighbourhood.spread(support, neighbourhood.CELL, moved) / self._encoder.cut
        levels = zip(before[1:], after[1:], self._encoder.shares, strict=True)
        for level, (one, other, share) in enumerate(levels):
            odds *= self._encoder.enlarged(_distance(one, other) ** share, level, moved.shape[-1])
        # Features are coarse, so the pixels themselves give the outline.
        lasting = neighbourhood.smooth(difference).square_().mean(1, keepdim=True)  # unlike noise
        odds = odds.pow_(STEEPNESS).minimum(moved.minimum(lasting).div_(VISIBLE**2))
        odds = odds.maximum(evidence.compute_odds() * SPECTRAL).nan_to_num_(0).contiguous()
        return compute_confidence(discount_odds(odds, evidence, past))


def _distance(one: Tensor, other: Tensor) -> Tensor:
    """The cosine distance to the likest cell nearby, both ways, as roofs lean and shadows move."""
    height, width = one.shape[2:]

    def likeness(cells: Tensor, others: Tensor) -> Tensor:
        padded = functional.pad(others, (1, 1, 1, 1), "replicate")
        near = (padded[..., y : y + height, x : x + width] for y, x in product(range(3), repeat=2))
        return torch.stack([(cells * moved).sum(1, keepdim=True) for moved in near]).amax(0)

    return (1 - likeness(one, other).minimum(likeness(other, one))).clamp_(min=1e-3)


def _standardised(image: Tensor) -> Tensor:
    """Each colour of each window without its units: about its mean, over its contrast."""

    def mean(values: Tensor, weight: Tensor) -> Tensor:
        total = (values * weight).mean((2, 3), keepdim=True)
        return total / (weight.mean((2, 3), keepdim=True) + _TINY)

    brightness = image.abs().mean(1, keepdim=True)
    level = mean(brightness, brightness)
    # Unseen pixels are 0 and must not count. A hard mask would treat real black on one date
    # otherwise than near-black on the next.
    weight = (brightness / (DARK * level + _TINY)).clamp(max=1).square()
    centred = image - mean(image, weight)
    contrast = mean(centred.square(), weight).sqrt()
    return (centred / (contrast + FLAT * level + _TINY)).clamp_(-2.5, 3)
