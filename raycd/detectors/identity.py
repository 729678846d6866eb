"""What tells one model from another: its weights, and the operations that it runs.

Source text is missing in notebooks, and outputs differ between machines in their last bits.
A trace of torch calls has neither fault.
"""

from __future__ import annotations

import hashlib
from collections.abc import Buffer, Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_LEAVING_TORCH = {"item", "tolist", "numpy", "__array__", "__float__"}
_PLAIN = (bool, int, str, torch.dtype, type(None), type(...))


def digest(*parts: Buffer | str) -> str:
    """A hash of the parts, in their order."""
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return total.hexdigest()


def weights_digest(module: nn.Module) -> str:
    """A hash of all parameters and buffers."""
    # Only the state holds quantised weights, and it leaves out buffers that are not persistent.
    state = tree_leaves(list({**module.state_dict(), **dict(module.named_buffers())}.values()))
    return digest(*(_tensor_digest(value) for value in state if isinstance(value, Tensor)))


def _tensor_digest(tensor: Tensor) -> str:
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = values.cpu().flatten().clone(memory_format=torch.contiguous_format)
    return digest(f"{tensor.dtype}{tuple(tensor.shape)}", flat.view(torch.uint8).numpy().data)


class Trace(TorchFunctionMode):
    """Records each torch call, with its constants and with where its tensors came from."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.operations: set[str] = set()
        self._lines: list[str] = []
        self._labels = WeakIdKeyDictionary()
        # Numbers that are computed out of sight return as "constants", whose last bits vary.
        self._exact = not any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
        self.declare("weights", (*module.parameters(), *module.buffers()))

    def declare(self, kind: str, tensors: Iterable[Tensor]) -> None:
        """Name tensors by their place, so that they are not taken for constants."""
        self._lines.append(kind)
        for index, tensor in enumerate(tensors):
            self._labels[tensor] = f"{len(self._lines)}.{index}"

    def note(self, result: object) -> None:
        """Record which tensors were returned."""
        self._lines.append(self._describe(result))

    def digest(self) -> str:
        return digest(*self._lines)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]  # an exported one: conv2d.default
        call = name + self._describe((args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if made or name == "__setitem__":  # a question about a shape changes nothing
            self.operations.add(name)
            self.declare(call, made)
        self._exact &= name not in _LEAVING_TORCH
        return result

    def _describe(self, value: object) -> str:
        match value:
            case Tensor():
                if value not in self._labels:
                    self._labels[value] = self._constant(value)
                return self._labels[value]
            case np.ndarray() | np.generic():
                return self._constant(torch.from_numpy(np.array(value, np.float64)))
            case float():
                return repr(value) if self._exact else f"{value:.4g}"
            case list() | tuple():
                return f"({','.join(map(self._describe, value))})"
            case dict():
                return self._describe(sorted(value.items(), key=lambda item: str(item[0])))
            case slice():
                return "slice" + self._describe((value.start, value.stop, value.step))
        return repr(value) if isinstance(value, _PLAIN) else type(value).__name__

    def _constant(self, tensor: Tensor) -> str:
        if self._exact:
            return _tensor_digest(tensor)
        # Its size, and a projection that tells a change of sign or of order.
        values = tensor.double().flatten().nan_to_num(0, 0, 0)
        weights = torch.from_numpy(np.random.default_rng(0).normal(size=len(values)))
        projection = round(float(values @ weights / values.norm().clamp(min=1e-300)), 2) + 0.0
        return self._describe((float(values.abs().mean()), projection))
