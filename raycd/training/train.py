"""`train`: from a config to a model folder."""

from __future__ import annotations

import json
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from raycd.core.device import Device
from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.cube.lease import lease
from raycd.cube.store import Store
from raycd.engine.output import wrong_output
from raycd.execution.pool_spec import get_local_node
from raycd.networks import choose, folder
from raycd.networks.about import About
from raycd.storage import Access
from raycd.training import detecting, refining
from raycd.training.card import Trained, TrainedRefiner
from raycd.training.config import Config
from raycd.training.loop import CHECKPOINT, other_run
from raycd.training.start import Start

RUN = "run.json"  # the settings of a run that has not ended
OF_A_RUN = {"model", "data", "validation", "exclude", "window", "seed"}


def train(config: Config) -> Trained | TrainedRefiner:
    began = time.time()
    start = Start.of(config)
    store = Store.at(config.output, Access(config.output_storage))
    with wrong_output():
        _check_output(config, store)
    with lease(store) as held:
        if not _continues(config, held):
            held.delete([CHECKPOINT])
            held.put(RUN, _settings(config))
        work = partial(fit, config, start, held, began)
        if config.workers == 1:
            trained = work()
        else:
            from raycd.execution.ray.training import on_workers

            trained = on_workers(work, config.workers, config.device)
        assert trained
        held.delete([CHECKPOINT, RUN])
    folder.tidy(store)
    return trained


def fit(
    config: Config, start: Start, store: Store, began: float
) -> Trained | TrainedRefiner | None:
    """One worker's part. The first writes the folder, and reports."""
    device, work = _device(config), refining.fit if start.name == choose.REFINER else detecting.fit
    with tempfile.TemporaryDirectory(prefix="raycd-train-") as scratch, torch.random.fork_rng([]):
        return work(config, start, store, began, device, Path(scratch))


def _device(config: Config) -> Device:
    machine = get_local_node()
    if config.device == "cuda" and not machine.gpus:
        raise JobError("The run asks for a GPU, but torch finds none here. Use device: cpu.")
    on_gpu = bool(machine.gpus) and config.device != "cpu"
    # Without the instructions, bf16 is emulated, and slower.
    native = (
        torch.cuda.is_bf16_supported(including_emulation=False)
        if on_gpu
        else torch.cpu._is_avx512_bf16_supported()
    )
    reduced = config.precision == "bf16" or (config.precision == "auto" and native)
    return Device(
        "cuda" if on_gpu else "cpu", torch.get_num_threads(), "bf16" if reduced else "fp32"
    )


def _check_output(config: Config, store: Store) -> None:
    if config.model.name == config.output:
        raise JobError("The output is the model to fine-tune. Write to another folder.")
    unfinished = bool(store.get(RUN)) and store.exists(CHECKPOINT)
    if config.overwrite and (unfinished or _holds_a_model(store)):
        return
    if unfinished and not _continues(config, store):
        raise other_run(store)
    if not unfinished and _holds_a_model(store):
        raise JobError(
            f"{config.output} holds a model. Choose another output, or replace it with --overwrite."
        )
    if not (store.get(RUN) or store.is_vacant(["records"])):
        raise JobError(
            f"{config.output} exists and is not a model folder, so it is left as it is. "
            "Choose another output."
        )


def _holds_a_model(store: Store) -> bool:
    with suppress(JobError):  # a config.json of another kind
        return bool(About.parse(store.get(folder.CONFIG) or b"", store.url))
    return False


def _continues(config: Config, store: Store) -> bool:
    return store.get(RUN) == _settings(config)


def _settings(config: Config) -> bytes:
    """A run may go on with more time, or on other machines."""
    return redact_urls(json.dumps(config.model_dump(mode="json", include=OF_A_RUN))).encode()
