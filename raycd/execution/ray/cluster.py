"""Joins a Ray cluster, and queries its nodes."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raycd.core.errors import JobError
from raycd.execution.paths import LocalPaths
from raycd.execution.pool_spec import DEFAULT_GPU_MEMORY, GPU_MEMORY_QUERY, Node, WorkerPoolSpec
from raycd.execution.ray.embedded import init_ray

GPU_QUERY_TIMEOUT = 10  # seconds
PATH_CHECK_TIMEOUT = 120  # seconds; a node that is slower is checked when an actor starts there


def get_cluster_nodes() -> list[Node]:
    """Join the cluster, if this process has not, and return its nodes."""
    if not ray.is_initialized():
        try:
            init_ray()
        except (ConnectionError, RayError, ValueError) as error:
            raise JobError(
                f"Could not join the Ray cluster at {os.environ['RAY_ADDRESS']}: {error} "
                "Correct RAY_ADDRESS, or unset it to run on this machine."
            ) from None
    return [_make_node(node) for node in ray.nodes() if node["Alive"]]


def check_paths(paths: LocalPaths, pool_spec: WorkerPoolSpec) -> None:
    """Refuse local paths that any other node with room for a worker cannot see."""

    def find_missing(names: list[str]) -> list[str]:  # sent by value, so the node imports nothing
        return [name for name in names if not os.path.exists(name)]  # noqa: PTH110

    driver_node, pending = ray.get_runtime_context().get_node_id(), {}
    for node in ray.nodes() if paths.descriptions else []:
        is_other = node["Alive"] and node["NodeID"] != driver_node
        if is_other and pool_spec.count_fitting_workers(_make_node(node)):
            reply = _run_on_node(node, find_missing, [*paths.descriptions])
            pending[reply] = node["NodeManagerAddress"]
    for reply in ray.wait([*pending], num_returns=len(pending), timeout=PATH_CHECK_TIMEOUT)[0]:
        with suppress(RayError):  # the node has gone since
            paths.refuse_missing(ray.get(reply), pending[reply])


def _make_node(node: dict[str, Any]) -> Node:
    return Node(*(int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU", "memory")))


def query_cluster_gpu_memory() -> int:
    """Return the bytes of the smallest GPU, asking one node of each accelerator type."""

    def read_mebibytes(command: tuple[str, ...]) -> int:  # sent by value: see `check_paths`
        return min(map(int, subprocess.check_output(command, text=True).split()))

    nodes = [node for node in ray.nodes() if node["Alive"] and _make_node(node).gpus]
    kinds = {node["Labels"].get("ray.io/accelerator-type"): node for node in nodes}
    pending = [_run_on_node(node, read_mebibytes, GPU_MEMORY_QUERY) for node in kinds.values()]
    with suppress(RayError, ValueError):
        return min(ray.get(pending, timeout=GPU_QUERY_TIMEOUT)) * 2**20
    return DEFAULT_GPU_MEMORY


def _run_on_node(
    node: dict[str, Any], function: Callable[[Any], Any], argument: Any
) -> ray.ObjectRef:
    strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(function).options(num_cpus=0, scheduling_strategy=strategy).remote(argument)
