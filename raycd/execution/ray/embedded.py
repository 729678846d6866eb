"""A Ray of raycd's own. This module holds the private Ray names that running a job needs."""

from __future__ import annotations

import logging
import os
import secrets
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray


@contextmanager
def run_embedded(
    cpu_count: int, gpu_count: int | None, modules: Sequence[str] = ()
) -> Iterator[None]:
    """Run a Ray that listens on loopback alone and makes no connection.

    Args:
        cpu_count: Its logical CPUs. It starts an idle worker process for each.
        gpu_count: None for all of this machine's.
        modules: What each worker process imports when it starts.
    """
    from ray._private import node, ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    environment = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray would write one into the user's home
        "RAY_preload_python_modules": ",".join(modules),
    }
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # The dashboard's process starts even when it is turned off, and then asks cloud metadata
        # services where it is. Ray has no setting for that, nor for the idle autoscaler.
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(node.Node, "start_monitor"),
    ):
        tokens = AuthenticationTokenLoader.instance()  # remembers the first token that it finds
        try:
            tokens.reset_cache()
            init_ray(
                address="local",
                num_cpus=cpu_count,
                num_gpus=gpu_count,
                include_dashboard=False,
            )
            yield
        finally:
            ray.shutdown()
            tokens.reset_cache()


def init_ray(**options: Any) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(logging_level=logging.ERROR, **options)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own would exit without our clean stop
