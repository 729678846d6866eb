"""What a training run reports, and the card that says so in the model's folder."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raycd.core.errors import some
from raycd.networks.about import About
from raycd.training.metrics import Scores

MOST_NAMES = 100
FEWEST_STEPS = 50


@dataclass(frozen=True)
class Trained:
    output: str
    steps: int
    epochs: float
    minutes: float  # of training, by earlier runs too
    workers: int
    threshold: float
    training_scenes: tuple[str, ...]
    validation_scenes: tuple[str, ...]
    validation: Scores  # which the calibration and the threshold were chosen on


@dataclass(frozen=True)
class FlowErrors:
    """Mean end-point errors in pixels, on pairs that known warps relate."""

    pairs: int
    given: float  # of the flows to refine: the truth with a made-up error, or at times none at all
    refined: float


@dataclass(frozen=True)
class TrainedRefiner:
    output: str
    steps: int
    epochs: float
    minutes: float
    workers: int
    training_scenes: tuple[str, ...]
    validation_scenes: tuple[str, ...]
    validation: FlowErrors


def scenes(tiles: Sequence[Any]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tile.scene for tile in tiles))


def told(run: Trained | TrainedRefiner) -> str:
    """What the command prints."""
    if isinstance(run, Trained):
        scores, use = run.validation, ["--detector", run.output]
        found = (
            f"precision {scores.precision:.3f}, recall {scores.recall:.3f}, F1 {scores.f1:.3f} "
            f"at a threshold of {run.threshold:g}"
        )
    else:
        errors = run.validation
        use = ["--align", json.dumps({"name": "match", "refiner": run.output})]
        found = f"flows that were {errors.given:.2f} px off are {errors.refined:.2f} px off"
    caution = " That is too few steps to learn much." * (run.steps < FEWEST_STEPS)
    return (
        f"{run.output} is trained: {run.steps:,} steps, {run.epochs:.3g} epochs, "
        f"{run.minutes:.1f} minutes.{caution}\nIn validation: {found}.\n"
        f"Use it with {shlex.join(use)}"
    )


def card(run: Trained, about: About, data: str, start: str) -> str:
    """Markdown, with the header that the Hugging Face hub reads."""
    scores = run.validation
    rows = (
        f"| {row.low:.1f} to {row.high:.1f} | {row.pixels:,} | {row.changed:.2f} |"
        for row in scores.reliability
    )
    return f"""---
library_name: raycd
tags: [change-detection, remote-sensing]
---

# A change model for raycd

Run it with `raycd run INPUT... -o OUT --detector FOLDER`.

## Data

The licences of the imagery and the labels may bind these weights too.

{_provenance(run, about, data, start)}

## Scores

These are from the validation scenes, which also set the calibration and the threshold. Expect less elsewhere.

| Precision | Recall | F1 | IoU | Threshold |
|---|---|---|---|---|
| {scores.precision:.3f} | {scores.recall:.3f} | {scores.f1:.3f} | {scores.iou:.3f} | {run.threshold:g} |

| Confidence | Pixels | Truly changed |
|---|---|---|
{chr(10).join(rows)}
"""  # noqa: E501


def refiner_card(run: TrainedRefiner, about: About, data: str, start: str) -> str:
    errors = run.validation
    return f"""---
library_name: raycd
tags: [image-registration, optical-flow, remote-sensing]
---

# A flow refiner for raycd

Use it in a job, after any aligner: `align: {{name: match, refiner: FOLDER}}`.

## Data

It learnt from known warps, with no labels. The licence of the imagery may bind these weights too.

{_provenance(run, about, data, start)}

## Scores

The mean end-point error on windows of the validation scenes, moved by known warps. The flows to
refine are the truth with a made-up error, or at times none at all. Expect less gain elsewhere.

| Pairs | As given | Refined |
|---|---|---|
| {errors.pairs} | {errors.given:.2f} px | {errors.refined:.2f} px |
"""


def _provenance(run: Trained | TrainedRefiner, about: About, data: str, start: str) -> str:
    pixel = f"{about.pixel_metres:g} m" if about.pixel_metres else "unknown"
    return f"""\
    model       {_quoted([start])}
    data        {_quoted([data])}
    bands       {_quoted(about.bands)}
    pixel       {pixel}
    training    {_quoted(run.training_scenes)}
    validation  {_quoted(run.validation_scenes)}

It trained for {run.steps:,} steps ({run.epochs:.3g} epochs, {run.minutes:.1f} minutes)."""


def _quoted(names: Sequence[str]) -> str:
    """On one line of a code block, where a name stays text."""
    return some((json.dumps(name, ensure_ascii=False) for name in names), MOST_NAMES)
