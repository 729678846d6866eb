"""Convolutions and linear layers in 8-bit integers, on a CPU.

Each input is scaled by its own range. Nothing is calibrated on the archive, so a window's result
depends on that window alone, and imagery unlike any seen before is never clipped.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from raycd.core.errors import JobError

MIN_CHANNELS = 32  # channels: a model's first and last layers have fewer, and need their precision
_ROUNDING = 2.0**23  # added to a float32, it leaves the nearest whole number in the lowest byte
_ONEDNN = torch.ops.onednn
_PACKED = WeakIdKeyDictionary()


class _Weights(NamedTuple):
    packed: Tensor
    scales: Tensor
    zeros: Tensor


class Int8(TorchFunctionMode):
    """Like autocast, it holds for one thread. Give the model one window at a time."""

    def __init__(self) -> None:
        check_cpu()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        layer = _LAYERS.get(func)
        if (
            layer
            and not kwargs
            and _is_quantisable(*args[:2])
            and (out := layer(*args)) is not None
        ):
            return out
        return func(*args, **kwargs or {})


class Unquantised(nn.Module):
    """A linear layer that `Int8` passes over, as it takes only parameters for weights."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.linear(values, self.weight.data, self.bias)


@cache
def has_int8() -> bool:
    """Without VNNI, oneDNN sums in 16 bits, which overflow."""
    abilities = torch.cpu.get_capabilities()
    return any(abilities.get(name) for name in ("avx512_vnni", "avx_vnni"))


def check_cpu() -> None:
    if not has_int8():
        raise JobError("precision: int8 needs an x86 CPU with VNNI. This is none, so use fp32.")


def _is_quantisable(values: Tensor, weight: Tensor) -> bool:
    return (
        isinstance(weight, nn.Parameter)
        and values.dtype == weight.dtype == torch.float32
        and values.numel() > 0
        and weight.ndim > 1
        and min(weight.shape[:2]) >= MIN_CHANNELS
    )


def _run_convolution(
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if values.ndim != 4 or isinstance(padding, str):
        return None
    if not (quantised := _quantise_values(values.permute(0, 2, 3, 1))):
        return None
    stored, scale, zero = quantised
    shape = *(torch.tensor(n).expand(2).tolist() for n in (stride, padding, dilation)), groups
    use = *shape, list(values.shape)  # packed for another size, they are rearranged in every call
    weights = _pack_weights(weight, use, lambda q, s: _ONEDNN.qconv_prepack(q, s, 1.0, 0, *use))
    out = _ONEDNN.qconv_pointwise(
        stored.permute(0, 3, 1, 2), scale, zero, *weights, bias, *shape,
        1.0, 0, torch.float32, "none", [], "",
    )  # fmt: skip
    return out.contiguous() if values.is_contiguous() else out  # it is always channels-last


def _run_linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Each token is scaled by itself, since in a transformer a few are far larger than the rest."""
    sizes = torch.maximum(values.amax(-1, True), -values.amin(-1, True)).clamp_(min=1e-30)
    if values.ndim < 2 or not (quantised := _quantise_values(values / sizes)):
        return None
    weights = _pack_weights(weight, (), lambda q, _: _ONEDNN.qlinear_prepack(q, None))
    out = _ONEDNN.qlinear_pointwise(
        *quantised, *weights, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return out.mul_(sizes) if bias is None else torch.addcmul(bias, out, sizes, out=out)


def _quantise_values(values: Tensor) -> tuple[Tensor, float, int] | None:
    """Bytes, the size of their step, and the byte for 0. None if any value is not finite."""
    values = values.contiguous()
    low, high = map(float, torch.aminmax(values))
    if not math.isfinite(high - low):
        return None
    low, high = min(low, 0), max(high, 0)
    scale = max(high - low, 1e-30) / 254  # one to spare, as the zero is rounded too
    zero = math.ceil(-low / scale)
    rounded = torch.add(values.new_tensor(_ROUNDING + zero), values, alpha=1 / scale)
    return rounded.view(torch.int32).to(torch.uint8), scale, zero


def _pack_weights(weight: Tensor, use: Any, pack: Callable[[Tensor, Tensor], Tensor]) -> _Weights:
    """With a scale for each output channel."""
    known, key = _PACKED.setdefault(weight, {}), repr(use)
    if key not in known:
        rows = weight.detach().flatten(1)
        scales = rows.abs().amax(1).clamp(min=1e-30) / 127
        stored = (rows / scales[:, None]).round().to(torch.int8).reshape(weight.shape).contiguous()
        known[key] = _Weights(
            pack(stored, scales), scales, torch.zeros(len(rows), dtype=torch.long)
        )
    return known[key]


_LAYERS: dict[Any, Callable[..., Tensor | None]] = {
    torch.conv2d: _run_convolution,
    torch.ops.aten.conv2d.default: _run_convolution,
    nn.functional.linear: _run_linear,
    torch.ops.aten.linear.default: _run_linear,
}
