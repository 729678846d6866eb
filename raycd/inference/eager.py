"""The runtime that every model has: plain PyTorch, on a CPU or a GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from raycd.core.device import Device
from raycd.detectors.protocol import Detector, Encoding, Past
from raycd.inference.compilation import compile_function
from raycd.inference.int8 import Int8
from raycd.inference.stages import Stages, Traits

_REDUCED = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Eager:
    """A detector that calls `module`, which it takes over."""

    is_thread_safe = False  # a user's module may keep state between calls

    def __init__(self, module: nn.Module, traits: Traits, device: Device, batch_size: int) -> None:
        self.batch_size, self._traits = batch_size, traits
        # Plain arithmetic gains nothing from fewer bits, and 16-bit imagery needs them all.
        self._device = device if traits.neural else Device()
        stages = Stages(move_module(module, device.kind, traits.channels_last), traits)
        compiles = device.compile and self._device.precision != "int8"
        self._encode = compile_function(
            stages.encode, "The model", compiles and traits.paired, batch_size
        )
        self._compare = compile_function(stages.compare, "The model", compiles, batch_size)

    def encode(self, windows: Tensor) -> Encoding:
        layout = torch.channels_last if self._traits.channels_last else torch.contiguous_format
        windows = windows.clone(memory_format=layout)  # the module may write into its input
        with autocast(self._device):
            return self._encode(windows)

    def compare(
        self, before: Encoding, after: Encoding, fit: Tensor | None, past: Past | None = None
    ) -> Tensor:
        with autocast(self._device):
            return self._compare(before, after)


class ThreadLocalDetector:
    """A detector for each thread that calls it, which is faster than dividing each window."""

    is_thread_safe, batch_size = True, 1

    def __init__(self, build: Callable[[], Detector]) -> None:
        self._unused, self._build, self._thread_state = [build()], build, threading.local()
        self._build_lock = threading.Lock()

    def encode(self, windows: Tensor) -> Encoding:
        return self._get_detector().encode(windows)

    def compare(
        self, before: Encoding, after: Encoding, fit: Tensor | None, past: Past | None = None
    ) -> Tensor:
        return self._get_detector().compare(before, after, fit, past)

    def _get_detector(self) -> Detector:
        if not hasattr(self._thread_state, "detector"):
            with self._build_lock:
                self._thread_state.detector = self._unused.pop() if self._unused else self._build()
        return self._thread_state.detector


def autocast(device: Device) -> AbstractContextManager[object]:
    if device.precision == "int8":
        return Int8()
    reduced = _REDUCED.get(device.precision)
    return torch.autocast(device.kind, reduced) if reduced else nullcontext()


def move_module(module: nn.Module, device: str, channels_last: bool) -> nn.Module:
    """Move `module` to a device, and its convolutions' weights to a memory layout."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for part in module.to(device).modules():
        if isinstance(part, nn.Conv2d | nn.ConvTranspose2d):
            part.weight.data = part.weight.data.contiguous(memory_format=layout)
        # `to` leaves behind the tensors that are plain attributes.
        plain = {key: value for key, value in vars(part).items() if isinstance(value, Tensor)}
        vars(part).update({key: value.to(device) for key, value in plain.items()})
    return module
