"""Where a worker computes, and how."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

type Precision = Literal["fp32", "fp16", "bf16", "int8"]

# Of the windows that a GPU takes through the stages at once: a third of the largest block.
GPU_BATCH_PIXELS = 2**26


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"] = "cpu"
    threads: int = 1
    precision: Precision = "fp32"
    batch_size: int | None = None  # windows for each model call; None lets the detector choose
    compile: bool = False  # whether to use `torch.compile`
    memory: int = 0  # bytes of a GPU that the worker may use
