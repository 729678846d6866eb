"""The actors of a run: as many as the cluster has room for, while it grows and shrinks."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import ray
from ray.util.metrics import Counter, Gauge

from raycd.execution.launcher import RayLauncher
from raycd.execution.paths import LocalPaths
from raycd.execution.pool_spec import Node, WorkerPoolSpec
from raycd.execution.protocol import Worker, WorkerLostError
from raycd.execution.ray.actor import RayHandle, StallTimeout
from raycd.execution.ray.cluster import get_cluster_nodes

FIRST_WARNING_DELAY, WARNING_INTERVAL = 10, 60  # seconds without any worker

log = logging.getLogger("raycd")


class RayPool:
    def __init__(
        self,
        launcher: RayLauncher,
        make_worker: Callable[[WorkerPoolSpec], Worker],
        spec: WorkerPoolSpec,
        paths: LocalPaths,
        cube: str,
        block_count: int,
    ) -> None:
        """`cube` and `block_count` are for the metrics."""
        launcher.start(spec.workers)
        launcher.wait_until_started()
        self._is_embedded = not launcher.has_cluster
        self._factory = ray.put(make_worker)  # sent once, however many actors there are
        self._spec, self._paths, self._metrics = spec, paths, _Metrics(cube, block_count)
        self._stall_timeout = StallTimeout(spec.stall)
        self._last_ready_time, self._next_warning = time.monotonic(), FIRST_WARNING_DELAY

    def create_handle(self) -> RayHandle:
        # The embedded Ray may have started before the workers were sized, and nobody shares it.
        cpu_count = 0 if self._is_embedded else self._spec.device.threads
        return RayHandle(self._factory, self._spec, self._paths, self._stall_timeout, cpu_count)

    def get_target_size(self, ready_count: int) -> int:
        """An actor that waits for resources is what makes an autoscaler add a node."""
        spec, nodes = self._spec, get_cluster_nodes()
        if self._is_embedded:
            nodes = [replace(node, cores=spec.workers * spec.device.threads) for node in nodes]
        self._metrics.workers.set(ready_count)
        if ready_count:
            self._last_ready_time, self._next_warning = time.monotonic(), FIRST_WARNING_DELAY
        else:
            self._explain_delay(time.monotonic() - self._last_ready_time, nodes)
        return max(spec.workers, min(sum(map(spec.count_fitting_workers, nodes)), spec.max_workers))

    def publish_metrics(
        self, block_count: int, has_failed: bool, seconds: Mapping[str, float]
    ) -> None:
        self._metrics.add(block_count, has_failed, seconds)

    def _explain_delay(self, elapsed: float, nodes: list[Node]) -> None:
        spec = self._spec
        needs = f"A worker needs {spec.device.threads} cores and {spec.gpus:g} GPUs"
        if any(map(spec.count_fitting_workers, nodes)):
            if elapsed > self._next_warning + WARNING_INTERVAL:
                self._next_warning += WARNING_INTERVAL
                log.warning(
                    "%s. None is ready: they are loading, or other jobs have the room.", needs
                )
            return
        cores, gpus = max(n.cores for n in nodes), max(n.gpus for n in nodes)
        shortage = f"{needs}, but no node has that: the most are {cores} cores and {gpus} GPUs."
        remedy = "Add a node, or lower --cpus-per-worker or --gpus-per-worker"
        if elapsed > spec.wait:
            raise WorkerLostError(f"{shortage} {remedy}, or raise --wait for a slow autoscaler.")
        if elapsed > self._next_warning:
            self._next_warning += WARNING_INTERVAL
            log.warning(
                "%s Waiting up to %.0f s for an autoscaler. %s.", shortage, spec.wait, remedy
            )


class _Metrics:
    """What the driver publishes through Ray, which adds `ray_` to each name."""

    def __init__(self, cube: str, blocks: int) -> None:
        self._blocks = Counter("raycd_blocks", "Steps of blocks, by outcome.", ("cube", "outcome"))
        self._seconds = Counter("raycd_seconds", "Workers' time, by stage.", ("cube", "stage"))
        self._left = Gauge("raycd_blocks_left", "Steps of blocks to do.", ("cube",))
        self.workers = Gauge("raycd_workers", "Actors that are ready.", ("cube",))
        for metric in self._blocks, self._seconds, self._left, self.workers:
            metric.set_default_tags({"cube": cube})
        self._count = blocks
        self._left.set(blocks)

    def add(self, blocks: int, has_failed: bool, seconds_by_stage: Mapping[str, float]) -> None:
        if blocks:
            self._count -= blocks
            self._left.set(self._count)
            self._blocks.inc(blocks, {"outcome": "failed" if has_failed else "computed"})
        for stage, seconds in seconds_by_stage.items():
            if seconds > 0:  # Ray refuses 0
                self._seconds.inc(seconds, {"stage": stage})
