"""The part of a training run that is a detector's own: its crops, its scores and its folder."""

from __future__ import annotations

import math
import time
from pathlib import Path

import numpy as np
import torch

from raycd.core.device import Device
from raycd.cube.store import Store
from raycd.detectors.identity import digest
from raycd.inference.eager import move_module
from raycd.networks import choose, folder
from raycd.networks.about import About
from raycd.networks.protocol import Network
from raycd.training import calibration, crops
from raycd.training.card import Trained, card, scenes
from raycd.training.config import Config
from raycd.training.corpus import Corpus, Tile
from raycd.training.loop import Loop, Schedule
from raycd.training.start import Start

VALIDATION_WINDOWS, VALIDATION_SHARE = 2048, 0.08  # the most, and the most of the time


def fit(
    config: Config, start: Start, store: Store, began: float, device: Device, scratch: Path
) -> Trained | None:
    """One worker's part. The first writes the folder, and reports."""
    earlier = start.saved.about if start.saved else None
    if earlier:
        config = config.model_copy(update={"units": earlier.units})
    corpus = Corpus.read(config, scratch, start.saved)
    leeway = corpus.leeway()
    torch.manual_seed(config.seed)
    network = start.network(len(corpus.bands))
    move_module(network, device.kind, channels_last=start.name in choose.BUILT_IN)
    window = config.window or (earlier.window if earlier else network.window)
    crop = config.window or (network.crop if network.free_window else window)
    batch = config.batch or network.batch
    lessons = crops.Crops(corpus.training, crop, batch)
    subject = digest(corpus.digest, start.code or b"")
    loop = Loop(network, lessons, device, config.seed, store, subject)
    resumed = loop.resume(config.overwrite)

    seconds = 60 * (config.max_minutes or math.inf)
    each = _seconds_to_validate(loop, corpus.validation, window)
    most = min(VALIDATION_WINDOWS, max(VALIDATION_SHARE * seconds / each, 16))
    strata = crops.strata(corpus.validation, window, int(most))
    steps_each = sum(tile.labelled for tile in corpus.training) / crop**2 / batch / loop.workers
    left = seconds - (time.time() - began) - each * sum(len(places) for places, _ in strata)
    schedule = Schedule((config.epochs or math.inf) * steps_each, max(left, seconds / 4))
    if not (resumed or earlier):
        loop.begin(schedule)
    loop.run(schedule)
    if loop.rank:
        return None
    slope, bias, threshold, scores = calibration.calibrate(_validate(loop, strata, window))

    about = About(
        model=start.name, options=start.options, bands=corpus.bands,
        units=config.reading("any").units, mean=corpus.mean, spread=corpus.spread,
        pixel_metres=corpus.metres, window=window, leeway=leeway,
        slope=slope, bias=bias, threshold=threshold,
    )  # fmt: skip
    trained = Trained(
        config.output, loop.step, loop.step / steps_each, loop.seconds / 60, loop.workers,
        threshold, scenes(corpus.training), scenes(corpus.validation), scores,
    )  # fmt: skip
    folder.save(store, network.cpu(), about, card(trained, about, *config.names), start.code)
    return trained


@torch.no_grad()
def _seconds_to_validate(loop: Loop, tiles: list[Tile], window: int) -> float:
    """For one window, twice over: `finish` sees some too."""
    (batch,) = crops.plain([(tiles[0], 0, 0)], window, 1)
    loop.network.eval()
    for _ in range(2):  # the first call sets things up
        start = time.monotonic()
        loop.logits(batch)
    return 2 * (time.monotonic() - start)


@torch.no_grad()
def _validate(loop: Loop, strata: list[tuple[list[crops.Place], float]], window: int) -> np.ndarray:
    """The histogram of the logits, as if all windows had been seen."""
    fewest = max(weight for _, weight in strata)
    fair = [place for places, weight in strata for place in places[:: round(fewest / weight)]]
    network = loop.network.eval()
    assert isinstance(network, Network)
    network.finish(map(loop.placed, crops.plain(fair[:: len(fair) // 128 + 1], window, 4)))
    counts = [
        weight * calibration.histogram(loop.logits(batch).numpy(), batch.truth.numpy())
        for places, weight in strata
        for batch in crops.plain(places, window, 4)
    ]
    return np.sum(counts, axis=0).round().astype(int)
