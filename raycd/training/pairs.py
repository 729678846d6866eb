"""Scoring a detector on labelled pairs, through the same plan and block function as a run."""

from __future__ import annotations

import json
import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import dask
import numpy as np
import torch
import xarray as xr

from raycd.core.device import Device
from raycd.core.errors import JobError
from raycd.detectors.protocol import Detector
from raycd.engine.dask_runner import lazy_cube
from raycd.engine.plan import Plan, make_plan
from raycd.job import Job, PathInput
from raycd.sources.lazy import open_stack
from raycd.storage import Access
from raycd.training import moving
from raycd.training.datasets import LabelledPair
from raycd.training.labels import pair_labels, resampled
from raycd.training.metrics import NO_ANSWER, Counts, Evaluation, stored
from raycd.training.request import Move

log = logging.getLogger("raycd")

# An opened stack has had these applied.
_READING = (
    "dates", "start", "end", "exclude", "sensor", "mask", "scale", "offset", "nodata", "crs",
    "resolution",
)  # fmt: skip


def score_pairs(
    pairs: Sequence[LabelledPair], job: Job, move: Move | None = None, seed: int = 0
) -> Evaluation:
    """Run `job` on each pair in place of its inputs, and score it on the grid of the label."""
    labels = pair_labels(pairs, Access.to_inputs(job))
    shelf, counts, errors = _Shelf(), {}, {}
    for number, (pair, label) in enumerate(zip(pairs, labels, strict=True), 1):
        inputs = (PathInput(path=pair.before), PathInput(path=pair.after))
        own = job.model_copy(update={"inputs": inputs, "engine": "local", "output": None})
        try:
            if move is not None:
                # By name, so that a pair moves alike whichever others are chosen.
                own, applied = _moved(own, move, zlib.crc32(f"{seed} {pair.name}".encode()))
            plan = shelf.serving(make_plan(own))
            confidence, marked, shift = _answers(lazy_cube(plan))
        except JobError as error:
            raise JobError(f"{pair.name}: {error}") from None
        grid = plan.pipeline.crop.stack.grid
        counts[pair.name] = Counts.of(
            label.read(),
            resampled(confidence, grid, label.grid, NO_ANSWER),
            resampled(marked, grid, label.grid, 0) == 1,
        )
        if move is not None:
            errors[pair.name] = moving.error(moving.dense(shift, applied.shape), applied)
        log.info("%d/%d %s, by %s", number, len(pairs), pair.name, plan.pipeline.recipe.name)
    return Evaluation.of(counts, errors)


def _moved(job: Job, move: Move, seed: int) -> tuple[Job, torch.Tensor]:
    """The job with its later image moved, and the field that would move it back."""
    stack = open_stack(job)
    applied = moving.draw(stack.shape, move, seed)
    settings: dict[str, Any] = {name: Job.model_fields[name].default for name in _READING}
    settings["inputs"] = (moving.with_last_moved(stack, applied),)
    settings["bands"] = tuple(map(str, stack["band"].values))
    return job.model_copy(update=settings), applied


def _answers(cube: xr.Dataset) -> tuple[np.ndarray, np.ndarray, torch.Tensor]:
    """A pair's stored confidence, its change and its shift."""
    if "change" not in cube:
        raise JobError("A model that gives values marks no change. Choose another model_output.")
    if cube.sizes["time"] > 1:
        raise JobError("Its two images hold more than two dates. Keep one date in each.")
    confidence, marked, shift = dask.compute(
        cube["confidence"].data[0].map_blocks(stored, dtype=np.uint8),
        cube["change"].data[0] == 1,
        cube["shift"].data[0],
    )
    return confidence, marked.view(np.uint8), torch.from_numpy(shift)


@dataclass
class _Shelf:
    """Keeps loaded detectors from one pair to the next, for as long as they would be the same."""

    key: object = None
    loaded: list[Detector] = field(default_factory=list)

    def serving(self, plan: Plan) -> Plan:
        recipe = plan.pipeline.recipe
        identity = json.dumps(recipe.identity, sort_keys=True)
        key = identity, plan.pipeline.stack.bands, recipe.window, plan.pool_spec.device
        if key != self.key:
            self.key, self.loaded = key, []
        free = iter(tuple(self.loaded))

        def load(device: Device) -> Detector:
            if (detector := next(free, None)) is None:
                self.loaded.append(detector := recipe.load(device))
            return detector

        return replace(plan, pipeline=replace(plan.pipeline, recipe=replace(recipe, load=load)))
