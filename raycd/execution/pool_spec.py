"""The available machines, and the workers that a run has on them."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import psutil

from raycd.core.device import Device

DEFAULT_GPU_MEMORY = 15 * 2**30  # where it cannot be queried, as before an autoscaler adds a node
GPU_MEMORY_QUERY = ("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits")


@dataclass(frozen=True)
class Node:
    cores: int
    gpus: int
    memory: int


@dataclass(frozen=True)
class WorkerPoolSpec:
    engine: Literal["local", "ray"]
    workers: int
    gpus: float  # of each
    device: Device
    memory: int  # bytes that each may use
    slots: int = 1  # tasks that each has at once: the second decodes while the first computes
    read_ahead: int = 1  # dates
    stage_depth: int = 0  # dates that are aligned and calibrated ahead, besides those
    max_workers: int = 0  # to grow to, as a cluster gains nodes
    requires_gpu: bool = False  # no fallback, where Ray declares a GPU that torch cannot use
    stall: float = 120  # as in the job
    wait: float = 900

    def count_fitting_workers(self, node: Node) -> int:
        by_cores = node.cores // self.device.threads
        return min(by_cores, node.gpus * int(1 / self.gpus)) if self.gpus else by_cores

    def limit_to_tasks(self, task_count: int) -> WorkerPoolSpec:
        """On one machine, give the cores of workers that would have no task to those that do."""
        workers = min(self.workers, task_count)
        device = replace(self.device, threads=self.device.threads * (self.workers // workers))
        return replace(self, workers=workers, device=device)


def get_local_node() -> Node:
    import torch
    from dask.system import CPU_COUNT  # honours a container's limit

    memory = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return Node(CPU_COUNT, torch.cuda.device_count(), memory)


def query_gpu_memory() -> int:
    """Return the bytes of this machine's smallest GPU, without initialising CUDA."""
    try:
        mebibytes = subprocess.check_output(GPU_MEMORY_QUERY, text=True, timeout=30).split()
        return min(map(int, mebibytes)) * 2**20
    except (OSError, ValueError, subprocess.SubprocessError):
        return DEFAULT_GPU_MEMORY


def has_cluster() -> bool:
    ray = sys.modules.get("ray")
    return bool(os.environ.get("RAY_ADDRESS") or (ray and ray.is_initialized()))
