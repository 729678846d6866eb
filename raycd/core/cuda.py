"""The process-wide state of torch's CUDA backend, and its errors."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from raycd.core.device import Device

_LOCK = threading.Lock()
# cuBLAS, cuSOLVER and cuFFT allocate outside torch's allocator, and raise plain RuntimeErrors.
_ALLOCATION_ERRORS = ("ALLOC_FAILED", "CUFFT_INTERNAL_ERROR", "CUDA error: out of memory")


@contextmanager
def prepare_cuda(device: Device) -> Iterator[None]:
    """Make CUDA safe for the stages' threads, and make fp32 convolutions exact."""
    with _LOCK:  # torch loads its linear algebra on first use, and fails if two threads race
        torch.linalg.cholesky_ex(torch.eye(2, device=device.kind))
    allowed_tf32 = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = allowed_tf32 and device.precision != "fp32"
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed_tf32


def is_out_of_memory(error: RuntimeError) -> bool:
    is_library_error = any(text in str(error) for text in _ALLOCATION_ERRORS)
    return isinstance(error, torch.OutOfMemoryError) or is_library_error
