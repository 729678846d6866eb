"""What training and the engine ask of a trainable model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from raycd.aligners.dense import Frame
from raycd.detectors.protocol import Encoding


class Batch(NamedTuple):
    before: Tensor  # (batch, band, y, x), with each band about 0 and a spread of about 1
    after: Tensor
    truth: Tensor  # (batch, 1, y, x): 1 changed, 0 unchanged, NaN unlabelled


class WarpedPairs(NamedTuple):
    """What a refiner learns from: reference(p) shows what moving(p + truth(p)) shows."""

    reference: Tensor  # (batch, 4, y, x), each a `picture`
    moving: Tensor
    flow: Tensor  # (batch, 2, y, x): the truth as an aligner might have found it
    truth: Tensor


class Moves(NamedTuple):
    """The range of the known warps."""

    degrees: float = 20
    scales: tuple[float, float] = (0.9, 1.15)
    shift: float = 16  # px along each axis


class Learner[B](nn.Module):
    """What the training loop takes, with batches of the type B."""

    window = 256  # the defaults of a training run
    batch = 8
    crop = 128  # with `free_window` it learns on these, for four times the steps in a given time

    def losses(self, batch: B) -> dict[str, Tensor]:
        """The weighted terms, whose sum is minimised."""
        raise NotImplementedError

    def optimizers(self) -> list[Optimizer]:
        """At their highest learning rates."""
        raise NotImplementedError

    def begin(self, batches: Iterator[B], seconds: float) -> None:
        """Fit what must be in place before training from scratch, in no more than `seconds`."""


class Network(Learner[Batch]):
    """A change model. Its constructor takes the number of bands, its options, and `pretrained`.

    Without `pretrained` it downloads nothing, since a model folder holds all of its weights.
    """

    free_window = True  # whether it runs on windows of another size than it was trained on
    layers: tuple[str, ...] = ()  # what `compare` can give besides the logit

    def encode(self, image: Tensor) -> Encoding:
        """All that depends on one date alone, with the batch as each tensor's first dimension."""
        raise NotImplementedError

    def compare(self, before: Encoding, after: Encoding, seeds: Tensor | None = None) -> Tensor:
        """The logit of change and then the `layers`, as (batch, channel, y, x).

        `seeds` is int64 (batch,) on the CPU. It alone decides each window's noise; None means 0.
        """
        raise NotImplementedError

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        return self.compare(self.encode(before), self.encode(after))[:, :1]

    def finish(self, batches: Iterable[Batch]) -> None:
        """Take statistics from the validation data, in eval mode, after training."""


def picture(frame: Frame) -> Tensor:
    """Red, green, blue, and 1 where clear."""
    return torch.cat([frame.pixels, frame.clear[None]])


def standardised(pictures: Tensor) -> Tensor:
    """The colours of each picture with a mean of 0 and a spread of 1, and 0 where not clear."""
    colours, clear = pictures[:, :3], pictures[:, 3:]
    count = clear.sum((2, 3), keepdim=True).clamp(min=1)
    colours = (colours - (colours * clear).sum((2, 3), keepdim=True) / count) * clear
    colours = colours * (colours.square().sum((2, 3), keepdim=True) / count + 1e-5).rsqrt()
    return colours.contiguous(memory_format=torch.channels_last)


def mask_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Cross-entropy plus Dice, over the labelled pixels of the whole batch."""
    labelled, changed, logits = truth.isfinite(), truth.nan_to_num(0), logits.float()
    entropy = functional.binary_cross_entropy_with_logits(logits, changed, reduction="none")
    chance = logits.sigmoid() * labelled
    dice = 1 - (2 * (chance * changed).sum() + 1) / (chance.sum() + changed.sum() + 1)
    return (entropy * labelled).sum() / labelled.sum().clamp(min=1) + dice


def adamw(
    model: nn.Module, encoder: nn.Module, rate: float, share: float, decay: float
) -> Optimizer:
    """A pretrained `encoder` learns at a `share` of the rate."""
    slow = set(encoder.parameters())
    rest = [weight for weight in model.parameters() if weight not in slow]
    groups: list[dict[str, Any]] = [
        {"params": rest},
        {"params": list(encoder.parameters()), "lr": rate * share},
    ]
    return torch.optim.AdamW(groups, rate, weight_decay=decay, fused=True)
