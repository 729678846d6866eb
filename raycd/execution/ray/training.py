"""Runs a training function on several workers, through Ray Train."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import ray
import torch
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2.api import data_parallel_trainer
from ray.util.queue import Queue
from torch import distributed

from raycd.core.errors import JobError, RaycdError
from raycd.execution.pool_spec import get_local_node, has_cluster
from raycd.execution.ray.cluster import get_cluster_nodes
from raycd.execution.ray.embedded import run_embedded


def on_workers[T](work: Callable[[], T | None], workers: int, device: str) -> T:
    """Call `work` on each, with torch.distributed set up. One of them returns the result."""
    cluster = has_cluster()
    nodes = get_cluster_nodes() if cluster else [get_local_node()]
    gpus = sum(node.gpus for node in nodes)
    on_gpu = device == "cuda" or (device == "auto" and gpus > 0)
    if on_gpu and not cluster and gpus < workers:
        raise JobError(f"{workers} workers need a GPU each, and there are {gpus}. Lower workers.")
    if on_gpu:
        cores = min((node.cores // node.gpus for node in nodes if node.gpus), default=1)
    else:
        cores = min(sum(n.cores for n in nodes) // workers, max(n.cores for n in nodes))
    cores = max(cores, 1)

    with ExitStack() as stack:
        # Ray Train stores nothing of ours there: checkpoints go to the model's folder.
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        if not cluster:
            stack.enter_context(_alone(workers * cores, None if on_gpu else 0))
        results = Queue(actor_options={"num_cpus": 0})
        stack.callback(results.shutdown)
        # TorchTrainer's workers meet at a port that is open on every interface, so on one machine
        # they meet in a file instead.
        meeting = None if cluster else ("nccl" if on_gpu else "gloo", f"file://{scratch}/meeting")
        trainer = (TorchTrainer if cluster else data_parallel_trainer.DataParallelTrainer)(
            partial(_work, ray.put(work), cores, meeting, results),
            scaling_config=ScalingConfig(
                num_workers=workers, use_gpu=on_gpu, resources_per_worker={"CPU": cores}
            ),
            run_config=RunConfig(storage_path=scratch),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            if results.empty():
                cause = str(error).strip().rpartition("\n")[2]
                raise RaycdError(
                    f"A training worker failed: {cause}. Run the same command again to resume."
                ) from error
        outcome: Any = results.get()
    if isinstance(outcome, RaycdError):
        raise outcome
    return outcome


@contextmanager
def _alone(cpu_count: int, gpu_count: int | None) -> Iterator[None]:
    """An embedded Ray, with Ray Train and torch kept to loopback too."""
    interface = "lo" if sys.platform == "linux" else "lo0"
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface),
        # This helper asks the machine's default Ray about us, and ours leaves nothing to clean.
        mock.patch.object(
            data_parallel_trainer, "PlacementGroupCleanerCallback", ControllerCallback
        ),
        run_embedded(cpu_count, gpu_count),
    ):
        yield


def _work(
    shipped: ray.ObjectRef, cores: int, meeting: tuple[str, str] | None, results: Queue
) -> None:
    torch.set_num_threads(cores)
    log = logging.getLogger("raycd")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    if meeting:
        context = ray.train.get_context()
        rank, size = context.get_world_rank(), context.get_world_size()
        distributed.init_process_group(*meeting, rank=rank, world_size=size)
    try:
        if (outcome := ray.get(shipped)()) is not None:
            results.put(outcome)
    except RaycdError as error:
        results.put(error)
        raise
