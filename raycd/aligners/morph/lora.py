"""A LoRA for each of two images, which every latent of a batch mixes in its own proportion.

The two are the halves of one adapter of twice the rank. Weighting the halves between its two
matrices gives exactly (1 - share) * first + share * last, and lets one batch fit both.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor

from raycd.aligners.morph.blends import rewriting
from raycd.aligners.morph.diffusion import Diffusion

RATE = 2e-4
_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]


class Loras:
    """Adds them to the U-Net. They are all zeros, and so without effect, outside `fitted`."""

    def __init__(self, diffusion: Diffusion, rank: int) -> None:
        self._diffusion, self._rank = diffusion, rank
        config = LoraConfig(r=2 * rank, lora_alpha=2 * rank, target_modules=_TARGETS)
        with torch.random.fork_rng(devices=[]):
            inject_adapter_in_model(config, diffusion.unet)
        layers: list[Any] = [
            part for part in diffusion.unet.modules() if isinstance(part, LoraLayer)
        ]
        # Adam's steps are too small for 16 bits.
        self._down = [layer.lora_A["default"].float() for layer in layers]
        self._up = [layer.lora_B["default"].float() for layer in layers]
        self._weights = [matrix.weight for matrix in (*self._down, *self._up)]
        self._clear()

    @contextmanager
    def fitted(self, ends: Tensor, steps: int) -> Iterator[None]:
        """To the latents of the two images, which get the same start and the same noises."""
        try:
            self._fit(ends, steps)
            yield
        finally:
            self._clear()

    @contextmanager
    def mixed(self, shares: Tensor) -> Iterator[None]:
        """`shares` gives the last image's share in each latent of a batch."""
        gains = torch.stack([1 - shares, shares], 1).repeat_interleave(self._rank, 1)[:, None]
        with rewriting(self._down, lambda ranks: ranks * gains):
            yield

    def _fit(self, ends: Tensor, steps: int) -> None:
        random = torch.Generator().manual_seed(0)
        for down in self._down:
            start = torch.randn(self._rank, down.in_features, generator=random) / self._rank
            down.weight.detach().copy_(start.repeat(2, 1))
        optimizer = torch.optim.AdamW(self._weights, RATE, foreach=True)
        with torch.enable_grad(), self.mixed(ends.new_tensor([0, 1])):
            for _ in range(steps):
                optimizer.zero_grad()
                self._diffusion.loss(ends, random).sum().backward()
                optimizer.step()

    def _clear(self) -> None:
        for weight in self._weights:
            weight.detach().zero_()
            weight.grad = None
