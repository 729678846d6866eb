"""Ways between two ends. `ends` holds the first and the last, `shares` the last's part in each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor, nn

_STRAIGHT = 1e-3  # the sine of an angle too small to divide by


def lerp(ends: Tensor, shares: Tensor) -> Tensor:
    return ends[0].lerp(ends[-1], shares.to(ends).view(-1, *[1] * (ends.ndim - 1)))


def slerp(ends: Tensor, shares: Tensor) -> Tensor:
    """Along the great circle, where noise keeps the variance that a straight line would lose."""
    first, last = ends.flatten(1).double()
    angle = torch.cosine_similarity(first, last, dim=0).clamp(-1, 1).acos()
    if angle.sin() < _STRAIGHT:
        return lerp(ends, shares)
    weights = (torch.stack([1 - shares, shares], 1) * angle).sin() / angle.sin()
    return torch.tensordot(weights.to(ends), ends, 1)


def adain(latents: Tensor, ends: Tensor, shares: Tensor) -> Tensor:
    """Give each channel a mean and a spread between those of the ends."""
    spread, mean = torch.std_mean(latents, (2, 3), correction=0, keepdim=True)
    spreads, means = torch.std_mean(ends, (2, 3), correction=0, keepdim=True)
    return (latents - mean) / spread.clamp(min=1e-6) * lerp(spreads, shares) + lerp(means, shares)


def attending_to_ends(unet: nn.Module, shares: Tensor) -> AbstractContextManager[None]:
    """Self-attention in the up blocks takes its keys and values from a batch's first and last.

    The ends are denoised in step with the frames between, so no attention is ever stored.
    """
    projections = [
        part
        for name, part in unet.named_modules()
        if name.startswith("up_blocks.") and name.endswith(("attn1.to_k", "attn1.to_v"))
    ]
    return rewriting(projections, lambda batch: lerp(batch, shares))


@contextmanager
def rewriting(modules: Iterable[nn.Module], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Pass the output of each module through `change`."""
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: change(output)))
        yield
