"""`torch.compile` with a cache for the node, and eager execution where it fails."""

from __future__ import annotations

import logging
import os
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

log = logging.getLogger("raycd")

# Tracing uses global state, and fails if another thread calls a compiled function meanwhile.
_LOCK = threading.RLock()
MAX_COMPILATION_SECONDS = 1200
_call_times: list[float] = []  # when each compiled call in flight began


def get_compilation_progress() -> int:
    """Return a number that changes while a call may be compiling, which reports no progress."""
    elapsed = time.monotonic() - min(_call_times, default=time.monotonic())
    return int(min(elapsed, MAX_COMPILATION_SECONDS))


def get_cache_directory() -> Path:
    return Path(os.environ.get("RAYCD_CACHE") or platformdirs.user_cache_dir("raycd"))


def compile_function[F: Callable[..., Any]](
    function: F, name: str, is_enabled: bool, batch_size: int | None = None
) -> F:
    """Return `function` compiled, so that no batch makes it compile again.

    Args:
        function: It must not modify its arguments, whose tensors have the batch first.
        name: Describes it to a user, in the message that it could not be compiled.
        is_enabled: Without it, `function` is returned as it is.
        batch_size: Compile for this size only, which suits convolutions, and run smaller batches
            eagerly. With None, the size is symbolic.
    """
    if not is_enabled:
        return function
    # torch reads the location only from the environment, and its default is a temporary directory.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(get_cache_directory() / "inductor"))
    compiled: Callable[..., Any] | None = torch.compile(function)

    def call_function(*args: Any) -> Any:
        nonlocal compiled
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        size = len(tensors[0])
        if compiled and (size == batch_size if batch_size else size > 1):  # 1 is never symbolic
            for tensor in () if batch_size else tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            _call_times.append(start_time := time.monotonic())
            try:
                with _LOCK, warnings.catch_warnings(action="ignore"):
                    return compiled(*args)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # if the function itself is at fault, it raises again below
                cause = str(error).strip().partition("\n")[0][:240]
                log.warning("%s runs eagerly, since torch.compile failed: %s", name, cause)
                compiled = None
            finally:
                _call_times.remove(start_time)
        return function(*args)

    return call_function  # type: ignore[return-value]
