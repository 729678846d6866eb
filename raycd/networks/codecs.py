"""From a mask to a latent of about unit variance, with cells of 8 px, and back to logits.

Masks are (batch, 1, y, x), from 0 to 1. A codec does not learn along with the model that uses it.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from raycd.detectors.encoders import weights_file
from raycd.networks.dit import zeroed

CELL = 8


class SmallCodec(nn.Module):
    """The lowest cosines of each cell. The decoder inverts them, and learns to restore corners."""

    WAVES = ((0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0))  # half periods down and across
    GAIN = 8  # the logit of a cell that is all change, before fitting
    WIDTH = 48
    STEPS, RATE, BATCHES = 300, 3e-3, 16  # of `fit`, at the most
    NOISE = 0.1  # on the latents while fitting, as generated ones are never exact
    channels = len(WAVES)
    basis: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        angles = (torch.arange(CELL) + 0.5) * math.pi / CELL
        waves = [torch.outer((y * angles).cos(), (x * angles).cos()) for y, x in self.WAVES]
        basis = functional.normalize(torch.stack(waves).flatten(1))
        self.register_buffer("basis", basis)
        self.register_buffer("mean", torch.zeros(self.channels, 1, 1))
        self.register_buffer("spread", torch.ones(()))
        self.detail = nn.Sequential(
            nn.Conv2d(self.channels, self.WIDTH, 3, padding=1, padding_mode="replicate"),
            nn.ReLU(),
            nn.Conv2d(self.WIDTH, self.WIDTH, 1),
            nn.ReLU(),
            zeroed(nn.Conv2d(self.WIDTH, CELL**2, 1)),
        )
        self.requires_grad_(False)

    def encode(self, masks: Tensor) -> Tensor:
        with torch.autocast(masks.device.type, enabled=False):
            return (self._cosines(masks) - self.mean) / self.spread

    def decode(self, latents: Tensor) -> Tensor:
        cosines = latents * self.spread + self.mean
        smooth = functional.conv2d(cosines, self.basis.T[..., None, None])
        cells = self.GAIN * (2 * smooth.float() - 1 + self.detail(latents))
        return functional.pixel_shuffle(cells, CELL)

    def fit(self, masks: Iterator[Tensor], seconds: float) -> None:
        """On `masks`, and on as many synthetic ones."""
        start, seen = time.monotonic(), [next(masks)]
        while len(seen) < self.BATCHES and time.monotonic() - start < seconds / 4:
            seen.append(next(masks))
        real, random = torch.cat(seen), torch.Generator().manual_seed(0)
        pool = torch.cat([real, synthetic_masks(len(real), real.shape[-1], random).to(real)])
        cosines = self._cosines(pool)
        self.mean.copy_(cosines.mean((0, 2, 3))[:, None, None])
        # One spread for all, so that an error in the latent weighs what it does in the mask.
        self.spread.copy_((cosines - self.mean).std())
        latents = self.encode(pool)
        optimizer = torch.optim.Adam(self.requires_grad_().parameters())
        for step in range(self.STEPS):
            progress = max(step / self.STEPS, (time.monotonic() - start) / seconds)
            if progress >= 1:
                break
            chosen = torch.randint(len(pool), (len(seen[0]),), generator=random)
            noise = torch.randn(latents[chosen].shape, generator=random).to(latents)
            logits = self.decode(latents[chosen] + self.NOISE * noise)
            functional.binary_cross_entropy_with_logits(logits, pool[chosen]).backward()
            optimizer.param_groups[0]["lr"] = self.RATE * (1 - progress)
            optimizer.step()
            optimizer.zero_grad()
        self.requires_grad_(False)

    def _cosines(self, masks: Tensor) -> Tensor:
        return functional.conv2d(masks, self.basis.view(-1, 1, CELL, CELL), stride=CELL)


class Vae(nn.Module):
    """Stable Diffusion XL's, which sees a mask as a grey picture. In fp16 it would give NaN."""

    REPOSITORY = "stabilityai/sdxl-vae"
    SCALE = 0.13025
    AT_ONCE = 4  # masks, as each takes hundreds of megabytes
    channels = 4

    def __init__(self, pretrained: bool) -> None:
        from diffusers import AutoencoderKL
        from safetensors.torch import load_file

        super().__init__()
        self.vae: Any = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
            latent_channels=self.channels,
        )
        if pretrained:
            name = "diffusion_pytorch_model.safetensors"
            file = weights_file(self.REPOSITORY, "set codec: small", name)
            self.load_state_dict({f"vae.{key}": value for key, value in load_file(file).items()})
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def encode(self, masks: Tensor) -> Tensor:
        pictures = (2 * masks - 1).expand(-1, 3, -1, -1).split(self.AT_ONCE)
        with torch.autocast(masks.device.type, enabled=False):
            return self.SCALE * torch.cat([self.vae.encode(p).latent_dist.mode() for p in pictures])

    def decode(self, latents: Tensor) -> Tensor:
        parts = (latents / self.SCALE).split(self.AT_ONCE)
        with torch.autocast(latents.device.type, enabled=False):
            grey = torch.cat([self.vae.decode(part).sample.mean(1, keepdim=True) for part in parts])
        return ((grey + 1) / 2).logit(eps=1e-3)


def synthetic_masks(count: int, size: int, random: torch.Generator) -> Tensor:
    """Rectangles and ellipses, at any angle and from 4 to 64 px across."""
    shapes = max(size**2 // 2500, 2)
    places = torch.arange(size)
    masks = torch.zeros(count, 1, size, size, dtype=torch.bool)
    for shape in range(shapes):
        row, column, turn, *sides = torch.rand(5, count, 1, 1, 1, generator=random)
        y, x = places[:, None] - row * size, places - column * size
        cosine, sine = (math.pi * turn).cos(), (math.pi * turn).sin()
        along = ((x * cosine + y * sine) / (2 * 16 ** sides[0])).abs_()
        across = ((y * cosine - x * sine) / (2 * 16 ** sides[1])).abs_()
        masks |= (along.hypot(across) if shape % 2 else along.maximum(across)) < 1
    return masks.float()
