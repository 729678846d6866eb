"""FM-ChangeNet (arXiv 2607.04750): change as the velocity along a path between two dates' features.

Scales are listed from the finest. Where several times are decoded, they are the batch's outer part.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from raycd.detectors.protocol import Encoding
from raycd.networks import transport
from raycd.networks.protocol import Batch, Network, adamw, mask_loss
from raycd.networks.pyramid import Pyramid, convolution, layer_norm
from raycd.settings import Settings

TIME_WIDTH = 256
HEADS = 4
PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    "paper": {
        "encoder": "pvt_v2_b0.in1k", "widths": (64, 128, 256, 448), "skips": False,
        "rate": 1e-4, "encoder_share": 1, "weight_decay": 1e-4,
    },
}  # fmt: skip

Width = Annotated[int, Field(ge=8, le=2048, multiple_of=8)]
Weight = Annotated[float, Field(ge=0, le=1000)]


class Options(Settings):
    preset: Literal["small", "paper"] = "small"
    encoder: str = "resnet18.a1_in1k"
    widths: tuple[Width, Width, Width, Width] = (32, 48, 64, 96)
    skips: bool = (
        True  # our extension: each scale of the decoder also sees the features' difference
    )
    path: transport.Shape = "linear"
    sampler: transport.Sampler = "uniform"
    draws: int = Field(4, ge=1, le=64)  # of t, for each pair in training
    times: int = Field(4, ge=1, le=64)  # evenly spaced, at inference
    flow: Weight = 0.3
    consistency: Weight = 0.1
    variation: Weight = 0.1
    mask: Weight = 0.5
    rate: float = Field(4e-3, gt=0, le=1)
    encoder_share: Weight = 0.4
    weight_decay: Weight = 0.05

    @model_validator(mode="before")
    @classmethod
    def _preset(cls, given: Any) -> Any:
        return PRESETS.get(str(given.get("preset")), {}) | given


class FMChangeNet(Network):
    layers = ("velocity",)
    percentiles: Tensor

    def __init__(self, bands: int, options: Options, pretrained: bool = True) -> None:
        super().__init__()
        self.options, widths = options, options.widths
        self.encoder = Pyramid(options.encoder, bands, pretrained)
        self.narrow = nn.ModuleList(map(_pointwise, self.encoder.widths, widths))
        self.path = transport.Path(options.path)
        self.attention = nn.MultiheadAttention(widths[-1], HEADS, batch_first=True)
        self.merge = convolution(3 * widths[-1], widths[-1], 1)
        self.skips = nn.ModuleList(convolution(2 * w, w) for w in widths if options.skips)
        self.time = nn.Sequential(
            nn.Linear(1, TIME_WIDTH), nn.SiLU(), nn.Linear(TIME_WIDTH, TIME_WIDTH)
        )
        self.stages = nn.ModuleList(map(_Stage, widths, (*widths[1:], 0)))
        self.velocity = nn.ModuleList(map(_pointwise, widths, widths))
        self.head = nn.Sequential(
            convolution(2 * widths[0] + 1, widths[0], 1),
            nn.Conv2d(widths[0], self.encoder.strides[0] ** 2, 3, padding=1),
        )
        self.register_buffer("percentiles", torch.tensor([0, (2 * widths[0]) ** 0.5]))

    def encode(self, image: Tensor) -> Encoding:
        # Normalised, or the encoder could shrink the flow loss to nothing.
        levels = zip(self.narrow, self.encoder(image), strict=True)
        return tuple(layer_norm(narrow(level)) for narrow, level in levels)

    def compare(self, before: Encoding, after: Encoding, seeds: Tensor | None = None) -> Tensor:
        count = self.options.times
        times = torch.arange(1, count + 1, device=before[0].device) / (count + 1)
        cells, velocities = self.decode(before, after, times[:, None].expand(-1, len(before[0])))
        magnitude = velocities[0].float().norm(dim=1, keepdim=True)
        logits, magnitude = (x.unflatten(0, (count, -1)).mean(0) for x in (cells, magnitude))
        logits = functional.pixel_shuffle(logits.float(), self.encoder.strides[0])
        magnitude = functional.interpolate(magnitude, logits.shape[2:], mode="bilinear")
        return torch.cat([logits, magnitude], dim=1)

    def decode(
        self, before: Encoding, after: Encoding, times: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits, still folded into cells, and the velocities at (time, pair) `times`."""
        context = self._context(before, after)  # the same for every t
        share = self.path(times)[..., None, None, None]
        embedding = self.time(times.reshape(-1, 1))
        state: Any = None
        velocities: list[Tensor] = []
        for scale in reversed(range(len(before))):
            one, other = before[scale], after[scale]
            between = (one + context[scale]) + share.to(one.dtype) * (other - one)
            state = self.stages[scale](between.flatten(0, 1), state, embedding)
            if self.training or not scale:  # only the losses use the coarser ones
                velocities.insert(0, self.velocity[scale](state))
        magnitude = velocities[0].float().norm(dim=1, keepdim=True)
        if self.training:  # they follow the model until the validation data fixes them
            self.percentiles.lerp_(_percentiles(magnitude.detach()), 0.05)
        low, high = self.percentiles.clone()
        normalised = ((magnitude - low) / (high - low + 1e-6)).clamp(0, 1).to(velocities[0].dtype)
        return self.head(torch.cat([velocities[0], normalised, state], dim=1)), velocities

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        options, pairs = self.options, len(batch.before)
        levels = self.encode(torch.cat([batch.before, batch.after]))
        before, after = zip(*(level.split(pairs) for level in levels), strict=True)
        times = transport.draw(options.sampler, (options.draws, pairs)).to(batch.truth.device)
        cells, velocities = self.decode(before, after, times)
        velocities = [velocity.unflatten(0, times.shape) for velocity in velocities]
        targets = [(b.detach() - a.detach()).float() for a, b in zip(before, after, strict=True)]
        logits = functional.pixel_shuffle(cells, self.encoder.strides[0])
        return {
            "flow": options.flow * transport.flow_loss(velocities, targets),
            "consistency": options.consistency
            * transport.consistency_loss(velocities[0], targets[0], self.path(times).detach()),
            "variation": options.variation * transport.variation_loss(velocities[0]),
            "mask": options.mask * mask_loss(logits, batch.truth.repeat(options.draws, 1, 1, 1)),
        }

    def optimizers(self) -> list[Optimizer]:
        options = self.options
        return [
            adamw(self, self.encoder, options.rate, options.encoder_share, options.weight_decay)
        ]

    def finish(self, batches: Iterable[Batch]) -> None:
        magnitudes = [
            self.compare(self.encode(batch.before), self.encode(batch.after))[:, 1, ::8, ::8]
            for batch in batches
        ]
        self.percentiles.copy_(_percentiles(torch.cat(magnitudes)))

    def _context(self, before: Encoding, after: Encoding) -> list[Any]:
        """What is added to z_t at each scale."""
        context: list[Any] = [0] * len(before)
        for scale, skip in enumerate(self.skips):
            difference = after[scale] - before[scale]
            context[scale] = skip(torch.cat([difference, difference.abs()], dim=1))
        one, other = (side[-1].flatten(2).mT for side in (before, after))
        queries, keys = torch.cat([one, other]), torch.cat([other, one])
        aligned = queries + self.attention(queries, keys, keys, need_weights=False)[0]
        one, other = aligned.mT.unflatten(2, before[-1].shape[2:]).chunk(2)
        context[-1] = context[-1] + self.merge(torch.cat([one, other, (one - other).abs()], dim=1))
        return context


class _Stage(nn.Module):
    """One scale of the decoder. The time shifts and scales its features."""

    def __init__(self, width: int, coarser: int) -> None:
        super().__init__()
        self.up = _pointwise(coarser, width) if coarser else None
        self.first, self.second = convolution(width, width), convolution(width, width)
        self.modulation = nn.Linear(TIME_WIDTH, 2 * width)

    def forward(self, between: Tensor, coarser: Tensor | None, embedding: Tensor) -> Tensor:
        state = between.contiguous(memory_format=torch.channels_last)
        if self.up is not None:
            state = state + functional.interpolate(
                self.up(coarser), state.shape[2:], mode="bilinear"
            )
        scale, shift = self.modulation(embedding)[..., None, None].chunk(2, dim=1)
        return state + self.second(torch.addcmul(shift, self.first(state), 1 + scale))


def _pointwise(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 1)


def _percentiles(magnitudes: Tensor) -> Tensor:
    sample = magnitudes.flatten()[:: magnitudes.numel() // 20_000 + 1]
    return sample.quantile(sample.new_tensor([0.01, 0.99]))
