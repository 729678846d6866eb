"""From a job's `detector` setting to a checked recipe."""

from __future__ import annotations

import dataclasses
import difflib
import re
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.detectors.protocol import Recipe
from raycd.detectors.window_limit import clamp_window
from raycd.job import DETECTORS, LABEL_FREE, TRAINABLE, Job

if TYPE_CHECKING:
    from raycd.detectors.models import Source
    from raycd.networks.folder import Saved

FINE = 5  # metres: in smaller pixels, things have shapes that an encoder knows
_FILES = (".pt2", ".onnx")
_CALLABLE = re.compile(r"(?:[\w.]+|.+\.py):[\w.]+")
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pkl")


def choose(
    job: Job, bands: tuple[str, ...], shape: tuple[int, int], metres: float | None = None
) -> Recipe:
    """Check the job's detector, on the CPU, against the bands, the grid's shape and its pixel."""
    job = with_model(job)
    name = job.detector.name
    if saved := saved_model(job):
        from raycd.detectors import trained

        recipe = trained.recipe(saved, job, bands, shape)
    elif isinstance(name, str) and name.strip().lower() in LABEL_FREE:
        job = clamp_window(job, shape)
        recipe = _built_in(name.strip().lower(), job, bands, max(shape), metres)
    else:
        from raycd.detectors import adapter

        recipe = adapter.recipe(_source(job), job, bands, shape)
    if job.threshold is None:
        return recipe
    return dataclasses.replace(recipe, threshold=job.threshold)


def with_model(job: Job) -> Job:
    """If the job names a model folder, read it, once, and take the units that it was trained in."""
    name = job.detector.name
    if not isinstance(name, str) or not _means_folder(name):
        return job
    from raycd.networks import folder
    from raycd.storage import Access

    access = Access.to_inputs(job)
    saved = folder.read(name, access, job.detector.is_on("trust_code"))
    units = saved.about.units
    if "units" in job.model_fields_set and job.units != units:
        raise JobError(f"{saved.name} was trained on {units} units, not {job.units}. Remove units.")
    if job.model_output is not None:
        raise JobError(f"{saved.name} is a model folder and needs no model_output. Remove it.")
    detector = job.detector.model_copy(update={"name": saved})
    return job.model_copy(update={"detector": detector, "units": units})


def saved_model(job: Job) -> Saved | None:
    """The folder that `with_model` has read."""
    if isinstance(job.detector.name, str):
        return None
    from raycd.networks.folder import Saved

    return job.detector.name if isinstance(job.detector.name, Saved) else None


def _means_folder(name: str) -> bool:
    if name.strip().lower() in DETECTORS:
        return False
    is_file = PurePath(redact_urls(name)).suffix.lower() in (*_FILES, *_CHECKPOINTS)
    is_here = "://" not in name and Path(name).is_dir()
    return is_here or ("/" in name and not is_file and not _CALLABLE.fullmatch(name))


def _built_in(
    name: str, job: Job, bands: tuple[str, ...], side: int, metres: float | None
) -> Recipe:
    from raycd.detectors import spectral, usual

    job.detector.check_args(name, LABEL_FREE[name])
    if job.model_output is not None:
        raise JobError(f"model_output describes a model of your own, not {name}. Remove it.")
    memory, metres = usual.memory(job.detector.args), metres or _likely_metres(len(bands))
    if name == "features" or (name == "auto" and len(bands) >= 3 and metres < FINE):
        from raycd.detectors import features

        return features.recipe(job, bands, memory, metres, side)
    return spectral.recipe(len(bands), job.window, job.overlap, memory, metres, side)


def _likely_metres(bands: int) -> float:
    """Without a CRS, three bands are a photo, and only coarse sensors have more than four."""
    return 1 if bands == 3 else 10 if bands <= 4 else 30


def _source(job: Job) -> Source:
    from raycd.detectors import exported, models

    name = job.detector.name
    if not isinstance(name, str):
        job.detector.check_args("A module object", ())
        return models.Copied.of(name)
    suffix = PurePath(redact_urls(name)).suffix.lower()
    if suffix in _FILES:
        job.detector.check_args(name, ())
        return (exported.Program if suffix == ".pt2" else exported.Graph).read(name, job)
    if suffix in _CHECKPOINTS:
        raise JobError(
            f"{name} is a checkpoint, which does not say how to run the model. Name its model "
            "folder, or a function that loads it, as module:callable, or export to .pt2 or .onnx."
        )
    if _CALLABLE.fullmatch(name):
        return models.Factory.of(name, job.detector.args)
    if name.strip().lower() in TRAINABLE:
        raise JobError(
            f"{name} has no weights of its own. Train one first with `raycd train`, then name the "
            "folder that it writes as the detector, such as ./model."
        )
    near = difflib.get_close_matches(name.lower(), DETECTORS, n=1)
    choices = (
        f"Choose {', '.join(LABEL_FREE)}, a model folder, a .pt2 or .onnx file, or module:callable."
    )
    remedy = f"Did you mean {near[0]!r}?" if near else choices
    raise JobError(f"There is no detector {name!r}. {remedy}")
