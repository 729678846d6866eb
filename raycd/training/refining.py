"""The part of a training run that is a refiner's own: its lessons, its scores and its folder."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from raycd.aligners.dense import COLOURS, Dense, Frame
from raycd.aligners.refiner import Trained as Refiner
from raycd.core.device import Device
from raycd.cube.store import Store
from raycd.inference.eager import move_module
from raycd.networks import folder
from raycd.networks.about import About
from raycd.networks.choose import REFINER
from raycd.networks.protocol import Learner, Moves
from raycd.training import moving
from raycd.training.card import FlowErrors, TrainedRefiner, refiner_card, scenes
from raycd.training.config import Config
from raycd.training.loop import Loop, Schedule
from raycd.training.start import Start
from raycd.training.unlabelled import Pictures
from raycd.training.warps import Warps

FEWEST_PAIRS, MOST_PAIRS, VALIDATION_SHARE = 2, 64, 0.08  # the last of the time

log = logging.getLogger("raycd")


def fit(
    config: Config, start: Start, store: Store, began: float, device: Device, scratch: Path
) -> TrainedRefiner | None:
    """One worker's part. The first writes the folder, and reports."""
    pictures = Pictures.read(config, scratch)
    torch.manual_seed(config.seed)
    network = start.network(len(COLOURS))
    move_module(network, device.kind, channels_last=True)
    window = config.window or (start.saved.about.window if start.saved else network.window)
    crop, batch = config.window or network.crop, config.batch or network.batch
    lessons = Warps(pictures.training, crop, batch, network.moves)
    loop = Loop(network, lessons, device, config.seed, store, pictures.digest)
    loop.resume(config.overwrite)

    seconds = 60 * (config.max_minutes or math.inf)
    steps_each = sum(tile.clear for tile in pictures.training) / crop**2 / batch / loop.workers
    left = (1 - VALIDATION_SHARE) * seconds - (time.time() - began)
    loop.run(Schedule((config.epochs or math.inf) * steps_each, max(left, seconds / 4)))
    if loop.rank:
        return None

    # No more pairs than the validation area has room for, twice over.
    room = 2 * sum(tile.clear for tile in pictures.validation) // window**2
    trials = _errors(network, Warps(pictures.validation, window, 1, Moves()))
    errors, end = list(islice(trials, FEWEST_PAIRS)), time.time() + VALIDATION_SHARE * seconds
    while len(errors) < min(room, MOST_PAIRS) and time.time() < min(end, began + seconds):
        errors.append(next(trials))
    scores = FlowErrors(len(errors), *np.mean(errors, 0).tolist())
    if scores.refined >= scores.given:
        log.warning("It does not improve flows on the validation scenes. Train it for longer.")

    trained = TrainedRefiner(
        config.output, loop.step, loop.step / steps_each, loop.seconds / 60, loop.workers,
        scenes(pictures.training), scenes(pictures.validation), scores,
    )  # fmt: skip
    described = about(start.options, window, pictures.metres)
    folder.save(store, network.cpu(), described, refiner_card(trained, described, *config.names))
    return trained


def about(options: Mapping[str, Any], window: int, metres: float | None) -> About:
    """A refiner sees frames as they are, whatever the bands and the units of the imagery."""
    return About(
        model=REFINER, options=dict(options), bands=COLOURS, units="physical",
        mean=(0, 0, 0), spread=(1, 1, 1), pixel_metres=metres, window=window,
    )  # fmt: skip


def _errors(network: Learner, warps: Warps) -> Iterator[tuple[float, float]]:
    """Of flows as given and as refined, in full precision and on the path that a job takes."""
    refiner, random = Refiner(network.eval()), np.random.default_rng(0)
    while True:
        pair = warps.pair(random)
        reference, moved = (Frame.of(picture[:3], picture[3] > 0) for picture in pair[:2])
        given = Dense(pair.flow, torch.full_like(pair.flow[0], 0.5) * pair.flow.any())
        refined = refiner.refine(reference, moved, given)
        yield moving.error(given.shift, pair.truth), moving.error(refined.shift, pair.truth)
