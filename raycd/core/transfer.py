"""Moves many arrays between the host and the device in one asynchronous copy.

Host memory comes from torch's caching allocator, which reuses a pinned buffer only after the copies
that use it have finished. On a CPU nothing is copied.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raycd.core.trees import allocate_arrays, map_arrays

_ALIGNMENT = 256  # bytes: vectorised kernels need aligned addresses


@dataclass(frozen=True)
class Transfer[T]:
    """The destination of a copy that may still be running."""

    value: T
    event: torch.cuda.Event | None = None

    def wait_on_device(self) -> T:
        """Make later kernels wait for the copy. The host does not block."""
        if self.event:
            torch.cuda.default_stream().wait_event(self.event)
        return self.value

    def wait_on_host(self) -> T:
        if self.event:
            self.event.synchronize()
        return self.value


class StagingBuffer:
    """One pinned buffer that holds all the arrays of a tree. See `raycd.core.trees`."""

    def __init__(self, device: str) -> None:
        self._device = device

    def allocate[T](self, tree: T) -> T:
        """Return `tree` with its arrays copied into the buffer, and its specs allocated there."""
        if self._device == "cpu":
            return allocate_arrays(tree)
        leaves: list[Any] = []
        map_arrays(tree, leaves.append)
        sizes = [math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves]
        *offsets, total_size = _get_offsets(sizes)
        self._buffer = torch.empty(total_size, dtype=torch.uint8, pin_memory=True)
        memory, next_offset = self._buffer.numpy(), iter(offsets).__next__

        def allocate_leaf(leaf: Any) -> np.ndarray:
            array: np.ndarray = np.ndarray(leaf.shape, leaf.dtype, memory, next_offset())
            if isinstance(leaf, np.ndarray):
                array[...] = leaf
            return array

        return map_arrays(tree, allocate_leaf)

    def start_upload[T](self, tree: T) -> Transfer[T]:
        """Upload on the copy stream. The arrays of `tree` must come from `allocate`."""
        if self._device == "cpu":
            return Transfer(self.upload(tree))
        stream = _get_copy_stream("upload")
        with torch.cuda.stream(stream):
            uploaded = self.upload(tree)
        return Transfer(uploaded, _record_event(stream))

    def upload[T](self, tree: T) -> T:
        """Return `tree` with a tensor for each array. The copy is on the current stream."""
        if self._device == "cpu":
            return map_arrays(tree, torch.from_numpy)
        if not self._buffer.numel():
            return tree
        buffer = self._buffer.to(self._device, non_blocking=True)
        buffer.record_stream(torch.cuda.default_stream())

        def get_view(array: np.ndarray) -> Tensor:
            offset = array.ctypes.data - self._buffer.data_ptr() if array.size else 0
            return _view_bytes(buffer, offset, torch.from_numpy(array))

        return map_arrays(tree, get_view)


def upload_arrays(tree: Any, device: str) -> Any:
    """Return a tree of small arrays as tensors, at the cost of one copy."""
    staging = StagingBuffer(device)
    return staging.upload(staging.allocate(tree))


def start_download(tensors: Sequence[Tensor]) -> Transfer[list[np.ndarray]]:
    """Start copying tensors of one device to the host. On a CPU the arrays share their memory."""
    if all(tensor.is_cpu for tensor in tensors):
        return Transfer([tensor.numpy() for tensor in tensors])
    *offsets, total_size = _get_offsets([tensor.nbytes for tensor in tensors])
    layout = list(zip(offsets, tensors, strict=True))
    buffer = tensors[0].new_empty(total_size, dtype=torch.uint8)
    for offset, tensor in layout:
        _view_bytes(buffer, offset, tensor).copy_(tensor)
    host_buffer = torch.empty(total_size, dtype=torch.uint8, pin_memory=True)
    stream = _get_copy_stream("download")
    stream.wait_stream(torch.cuda.default_stream())
    with torch.cuda.stream(stream):
        host_buffer.copy_(buffer, non_blocking=True)
    buffer.record_stream(stream)
    arrays = [_view_bytes(host_buffer, offset, tensor).numpy() for offset, tensor in layout]
    return Transfer(arrays, _record_event(stream))


def download_tensors(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Return copies of small tensors, so that the pinned buffer is free for reuse."""
    return [array.copy() for array in start_download(tensors).wait_on_host()]


def _get_offsets(sizes: Sequence[int]) -> list[int]:
    """Return the offset of each array, and then the total size."""
    return list(accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0))


def _view_bytes(buffer: Tensor, offset: int, template: Tensor) -> Tensor:
    return buffer[offset : offset + template.nbytes].view(template.dtype).view(template.shape)


@cache
def _get_copy_stream(direction: str) -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _record_event(stream: torch.cuda.Stream) -> torch.cuda.Event:
    # A blocking event sleeps. The default spins, and takes a core from decoding.
    return stream.record_event(torch.cuda.Event(blocking=True))
