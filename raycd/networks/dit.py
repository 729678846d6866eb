"""A diffusion transformer with adaLN-Zero (arXiv 2212.09748), for a latent and its condition."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

PATCH = 2  # latent cells a side of a token
TIME_WIDTH = 64
TIME_SCALE = 30  # slow waves, as sampling starts at t = 0, which training only comes near


class DiT(nn.Module):
    """Joining the condition to the latent and embedding both is the sum of two embeddings.

    So `context` embeds the condition once, for all steps and samples.
    """

    def __init__(self, latent: int, condition: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.latent = nn.Conv2d(latent, width, PATCH, PATCH)
        self.condition = nn.Conv2d(condition, width, PATCH, PATCH, bias=False)
        self.time = nn.Sequential(
            nn.Linear(TIME_WIDTH, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(depth))
        self.modulation = zeroed(nn.Linear(width, 2 * width))
        self.output = zeroed(nn.Linear(width, latent * PATCH**2))

    def context(self, condition: Tensor) -> Tensor:
        """(batch, token, width): the condition and the place of each token."""
        tokens = self.condition(condition).permute(0, 2, 3, 1)
        rows, columns = (
            _waves(torch.arange(side, device=tokens.device), tokens.shape[-1] // 2)
            for side in tokens.shape[1:3]
        )
        places = torch.cat(torch.broadcast_tensors(rows[:, None], columns[None]), dim=-1)
        return (tokens + places.to(tokens.dtype)).flatten(1, 2)

    def forward(self, latent: Tensor, times: Tensor, context: Tensor) -> Tensor:
        """Shaped like `latent`. `times` has one value for each of the batch, or one for all."""
        patches = self.latent(latent)
        tokens = patches.flatten(2).mT + context
        time = self.time(_waves(TIME_SCALE * times, TIME_WIDTH))[:, None]
        for block in self.blocks:
            tokens = block(tokens, time)
        tokens = self.output(_modulated(tokens, *self.modulation(time).chunk(2, dim=-1)))
        return functional.pixel_shuffle(tokens.mT.unflatten(2, patches.shape[2:]), PATCH).float()


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = zeroed(nn.Linear(width, 6 * width))
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, time: Tensor) -> Tensor:
        modulation = self.modulation(time).chunk(6, dim=-1)
        for layer, (shift, scale, gate) in (
            (self._attend, modulation[:3]),
            (self.mlp, modulation[3:]),
        ):
            tokens = torch.addcmul(tokens, gate, layer(_modulated(tokens, shift, scale)))
        return tokens

    def _attend(self, tokens: Tensor) -> Tensor:
        parts = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*parts)
        return self.merge(attended.transpose(1, 2).flatten(2))


def zeroed[Layer: nn.Module](layer: Layer) -> Layer:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def _modulated(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, functional.layer_norm(tokens, tokens.shape[-1:]), 1 + scale)


def _waves(values: Tensor, width: int) -> Tensor:
    """Sines and cosines of (n,) values, as (n, width)."""
    angles = values[:, None] * torch.logspace(0, -3, width // 2, device=values.device)
    return torch.cat([angles.sin(), angles.cos()], dim=1)
