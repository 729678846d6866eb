"""Any model as two stages, from plain tensors to plain tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from raycd.detectors.protocol import Encoding


@dataclass(frozen=True)
class Traits:
    """How a model must be called, and how its output is read. The defaults suit any model."""

    output: Literal["change", "classes", "values"] = "values"
    logits: bool = False
    paired: bool = False  # its own encode and compare stand in for forward
    batched: bool = False  # windows can share a batch, and batches of encodings can be cut up
    copies: bool = False  # it must be given copies, as it writes into what it compares
    channels_last: bool = False
    neural: bool = False

    def read(self, output: Tensor) -> Tensor:
        """Probabilities or values, in a new tensor: the model's may be a view of an encoding."""
        output = (output[:, None] if output.ndim == 3 else output).float()
        if self.output == "values":
            return output.clone(memory_format=torch.contiguous_format)
        if self.output == "classes":
            return output.softmax(1) if self.logits else output.clamp(0, 1)
        if not self.logits:
            return output[:, -1:].clamp(0, 1)
        return (output if output.shape[1] == 1 else output[:, 1:] - output[:, :1]).sigmoid()


def has_pair(module: nn.Module) -> bool:
    return all(callable(getattr(module, name, None)) for name in ("encode", "compare"))


def has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def forward(module: nn.Module, before: Tensor, after: Tensor) -> Any:
    """Call the whole model, also one that has only the pair."""
    model: Any = module
    if has_forward(module):
        return model(before, after)
    return model.compare(model.encode(before), model.encode(after))


class Stages:
    """The encode and compare of a model, with flat encodings and probabilities."""

    def __init__(self, module: nn.Module, traits: Traits) -> None:
        self.module: Any = module
        self.traits = traits

    def encode(self, windows: Tensor) -> Encoding:
        if not self.traits.paired:
            return (windows,)
        leaves, self._nesting = tree_flatten(self.module.encode(self._apply_layout(windows)))
        # What is no tensor, such as a size, is the same for every window.
        self._plain = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor))
        # In a batch of one, any tensor can be given the batch as its first dimension.
        return tuple(tensors if self.traits.batched else (tensor[None] for tensor in tensors))

    def compare(self, before: Encoding, after: Encoding) -> Tensor:
        if self.traits.copies:
            before, after = (tuple(part.clone() for part in side) for side in (before, after))
        if self.traits.paired:
            output = self.module.compare(
                self._unflatten_encoding(before), self._unflatten_encoding(after)
            )
        else:
            output = forward(self.module, self._apply_layout(*before), self._apply_layout(*after))
        return self.traits.read(output)

    def _apply_layout(self, windows: Tensor) -> Tensor:
        if self.traits.channels_last:
            return windows.contiguous(memory_format=torch.channels_last)
        return windows.contiguous()

    def _unflatten_encoding(self, encoding: Encoding) -> Any:
        tensors = (part if self.traits.batched else part[0] for part in encoding)
        leaves = [next(tensors) if leaf is Tensor else leaf for leaf in self._plain]
        return tree_unflatten(leaves, self._nesting)
