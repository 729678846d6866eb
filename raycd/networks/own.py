"""A user's own model, as a network that raycd can train."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from raycd.core.device import Device
from raycd.core.errors import JobError
from raycd.detectors.models import Factory, blamed
from raycd.detectors.protocol import Encoding
from raycd.inference.stages import Stages, Traits, has_pair
from raycd.networks.protocol import Batch, Network, mask_loss

RATE, WEIGHT_DECAY = 1e-3, 0.05


class Own(Network):
    """It learns by cross-entropy and Dice, with its own `optimizer()` if it has one."""

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name
        self._stages = Stages(model, Traits(paired=has_pair(model), batched=True, copies=True))

    @classmethod
    def of(cls, factory: Factory) -> Own:
        return cls(factory.build(Device()).module, factory.name)

    def encode(self, image: Tensor) -> Encoding:
        return self._stages.encode(image)

    def compare(self, before: Encoding, after: Encoding, seeds: Tensor | None = None) -> Tensor:
        return self._logit(self._stages.compare(before, after))

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        fact = f"{self.name} fails on a batch of shape {tuple(before.shape)}"
        with blamed(fact, "Set bands and window to what it takes, and have it return one tensor."):
            logits = super().forward(before, after)
        if logits.shape[2:] != before.shape[2:]:
            raise JobError(
                f"{fact}: it returns {tuple(logits.shape)}. Return a logit for each pixel."
            )
        return logits

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return {"mask": mask_loss(self(batch.before, batch.after), batch.truth)}

    def optimizers(self) -> list[Optimizer]:
        if not any(weight.requires_grad for weight in self.parameters()):
            raise JobError(f"{self.name} has nothing to learn. Run it as a detector instead.")
        if callable(own := getattr(self.model, "optimizer", None)):
            return [own()]
        return [torch.optim.AdamW(self.parameters(), RATE, weight_decay=WEIGHT_DECAY)]

    def _logit(self, output: Tensor) -> Tensor:
        output = output[:, None] if output.ndim == 3 else output
        if output.shape[1] > 2:
            raise JobError(f"{self.name} gives {output.shape[1]} channels. Return 1 or 2 logits.")
        return output if output.shape[1] == 1 else output[:, 1:] - output[:, :1]
