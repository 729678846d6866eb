"""A model folder as a refiner, which improves the flow of any aligner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from raycd.aligners.dense import Dense, Frame, Refiner
from raycd.aligners.described import DescriptorRefiner
from raycd.aligners.overall import black
from raycd.detectors.identity import digest
from raycd.inference.eager import move_module
from raycd.inference.folding import fold_batch_norms
from raycd.networks.descriptors import Descriptors
from raycd.networks.protocol import picture

if TYPE_CHECKING:
    from raycd.networks.folder import Saved
    from raycd.storage import Access

VERSION = 1  # raise it when the same weights give another flow
SMALLEST = 32  # px: the least side, and the root of the least clear area, that is refined


@dataclass(frozen=True)
class Recipe:
    """It holds the weights, so that a worker need not reach the folder."""

    saved: Saved
    digest: str
    window: int

    def load(self, device: str) -> Refiner:
        with torch.random.fork_rng(devices=[]):  # the caller's random numbers are not ours to draw
            network = self.saved.network()
        fold_batch_norms(network)
        return Trained(move_module(network, device, channels_last=True))


def find(name: str, access: Access) -> Recipe:
    """`name` is a local folder, a bucket URL or a Hugging Face id."""
    from raycd.networks import folder  # it brings the stores with it

    saved = folder.read(name, access, use="refiner")
    config = saved.about.model_dump_json()
    recipe = Recipe(saved, digest(str(VERSION), config, saved.weights), saved.about.window)
    recipe.load("cpu")  # weights that do not fit are the job's error, and not a worker's
    return recipe


@dataclass(frozen=True)
class Trained:
    """A refiner from either network, in eval mode. It answers on the device of the flow."""

    network: nn.Module

    @torch.inference_mode()
    def refine(self, reference: Frame, moving: Frame, flow: Dense) -> Dense:
        device, home = next(self.network.parameters()).device, flow.shift.device
        frames = [_without_fill(frame, device) for frame in (reference, moving)]
        if min(reference.clear.shape) < SMALLEST or any(
            frame.clear.sum() < SMALLEST**2 for frame in frames
        ):
            return Dense(flow.shift, torch.zeros_like(flow.certainty))
        flow = Dense(flow.shift.to(device), flow.certainty.to(device))
        if isinstance(self.network, Descriptors):
            flow = DescriptorRefiner(self.network).refine(frames[0], frames[1], flow)
        else:
            shift, logit = self.network(*(picture(f)[None] for f in frames), flow.shift[None])
            flow = Dense(shift[0], logit[0].sigmoid())
        return Dense(flow.shift.to(home), flow.certainty.to(home)).between(reference, moving)


def _without_fill(frame: Frame, device: torch.device) -> Frame:
    """The black corners of a turned image are no ground, and must not tell how it was turned."""
    pixels, clear = frame.pixels.to(device), frame.clear.to(device)
    return Frame(pixels, clear & ~black(pixels, clear))
