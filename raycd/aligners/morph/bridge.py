"""The morph of one pair: fit, invert, blend, and denoise."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from threading import Lock
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from raycd.aligners.dense import Frame
from raycd.aligners.morph.blends import adain, attending_to_ends, lerp, slerp
from raycd.aligners.morph.diffusion import Diffusion
from raycd.aligners.morph.lora import Loras

if TYPE_CHECKING:
    from raycd.aligners.morph.settings import Morph

AT_ONCE = 8  # frames in one batch, besides the ends


class DiffusionBridge:
    def __init__(self, morph: Morph, diffusion: Diffusion) -> None:
        self.morph, self.diffusion = morph, diffusion
        with torch.inference_mode(False):
            self.loras = Loras(diffusion, morph.rank) if morph.lora_steps else None
        self._lock = Lock()

    def frames(self, first: Frame, last: Frame) -> list[Frame]:
        """A frame between draws on both ends, so it is clear only where both are."""
        clear, count = first.clear & last.clear, self.morph.frames - 2
        if not count or not clear.any():
            return [first, *[Frame.of(first.pixels, clear)] * count, last]
        with (
            self._lock,
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.diffusion.prompt.device.type, enabled=False),
        ):
            size = self.diffusion.size_for(*clear.shape)
            ends = self.diffusion.encode(_resized(torch.stack([first.pixels, last.pixels]), size))
            pictures = self.diffusion.decode(self._between(ends)).to(first.pixels.device)
            return [first, *(_frame(p, clear) for p in _resized(pictures, clear.shape)), last]

    def _between(self, ends: Tensor) -> Tensor:
        shares = torch.linspace(0, 1, self.morph.frames, device=ends.device)[1:-1]
        with self.loras.fitted(ends, self.morph.lora_steps) if self.loras else nullcontext():
            with self._mixed(ends.new_tensor([0, 1])):
                noises = self.diffusion.invert(ends, self.morph.steps)
            return torch.cat([self._denoised(noises, some) for some in shares.split(AT_ONCE)])

    def _denoised(self, noises: Tensor, shares: Tensor) -> Tensor:
        morph, diffusion = self.morph, self.diffusion
        latents = (slerp if morph.slerp else lerp)(noises, shares)
        if morph.adain:
            latents = adain(latents, noises, shares)
        with_ends = torch.cat([shares.new_zeros(1), shares, shares.new_ones(1)])
        with self._mixed(with_ends), attending_to_ends(diffusion.unet, with_ends):
            latents = torch.cat([noises[:1], latents, noises[1:]])
            latents = diffusion.sample(latents, morph.steps, stop=morph.guided_steps)[1:-1]
        with self._mixed(shares):
            return diffusion.sample(latents, morph.steps, start=morph.guided_steps)

    def _mixed(self, shares: Tensor) -> AbstractContextManager[None]:
        return self.loras.mixed(shares) if self.loras else nullcontext()


def _resized(pictures: Tensor, size: tuple[int, ...]) -> Tensor:
    """The outer edges stay where they are, so there and back shifts nothing."""
    return F.interpolate(pictures, size, mode="bicubic", antialias=True).clamp(0, 1)


def _frame(pixels: Tensor, clear: Tensor) -> Frame:
    return Frame(pixels.where(clear, pixels[:, clear].mean(1)[:, None, None]), clear)
