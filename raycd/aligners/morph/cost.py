"""The operations of a morph, counted on networks that have shapes and no weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.utils.flop_counter import FlopCounterMode

from raycd.aligners.morph.bridge import AT_ONCE
from raycd.aligners.morph.diffusion import Diffusion
from raycd.aligners.morph.lora import Loras

if TYPE_CHECKING:
    from raycd.aligners.morph.settings import Morph


def flops(morph: Morph, side: int) -> float:
    """Of convolutions and matrix products, with a multiplication and an addition as two."""
    if not (between := morph.frames - 2):
        return 0.0
    with torch.inference_mode(False), torch.enable_grad():
        diffusion = Diffusion.hollow(morph.weights.folder())
        picture = torch.empty(1, 3, *diffusion.size_for(side, side), device="meta")
        latent, encoding = _counted(lambda: diffusion.encode(picture))
        _, decoding = _counted(lambda: diffusion.decode(latent))
        if morph.lora_steps:
            Loras(diffusion, morph.rank)
        predicted, forward = _counted(lambda: diffusion.predict(latent, torch.tensor(0)))
        backward = _counted(predicted.sum().backward)[1] if morph.lora_steps else 0
    guides = 2 * morph.guided_steps * math.ceil(between / AT_ONCE)
    passes = (2 + between) * morph.steps + guides
    fitting = 2 * morph.lora_steps * (forward + backward)
    return float(2 * encoding + fitting + passes * forward + between * decoding)


def _counted[T](work: Callable[[], T]) -> tuple[T, int]:
    with FlopCounterMode(display=False) as counter:
        result = work()
    return result, counter.get_total_flops()
