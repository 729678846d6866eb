"""Thread pools that keep torch from starting more threads than there are cores."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

type MapFunction = Callable[..., Iterable[Any]]  # the built-in `map`, or an executor's


def create_thread_pool(thread_count: int, name: str) -> ThreadPoolExecutor:
    """Return a pool in whose threads each torch operation uses one core."""
    return ThreadPoolExecutor(thread_count, name, set_torch_threads, (1,))


def set_torch_threads(thread_count: int) -> None:
    """Limit torch's intra-op parallelism in the calling thread, which has its own limit."""
    import torch

    torch.get_num_threads()  # or the thread's first operation would inherit another's limit
    torch.set_num_threads(thread_count)
