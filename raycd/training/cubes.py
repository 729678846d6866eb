"""Scoring a stored cube against a label raster or polygons."""

from __future__ import annotations

import datetime as dt

import dask
import dask.array as da
import numpy as np
import xarray as xr
from affine import Affine
from odc.geo.geobox import GeoBox

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.cube.dataset import open_cube
from raycd.cube.manifest import require_manifest
from raycd.cube.store import Store
from raycd.job import Job
from raycd.storage import Access
from raycd.training.labels import truth_on
from raycd.training.metrics import Counts, Evaluation, reaches, stored


def score_cube(store: Store, labels: str, job: Job) -> Evaluation:
    """A pixel counts as changed if it is at any step from the job's `start` to its `end`."""
    manifest = require_manifest(store)
    cube = _between(open_cube(store, allow_incomplete=False), job.start, job.end)
    if "change" not in cube:
        raise JobError(f"{store.url} holds values and marks no change. Give another cube.")
    about = manifest.settings["grid"]
    grid = GeoBox(tuple(about["shape"]), Affine(*about["transform"]), about["crs"])
    truth = truth_on(grid, labels, Access.to_inputs(job))
    threshold = manifest.job["threshold"] if job.threshold is None else job.threshold

    def count(box: Box, highest: np.ndarray) -> Counts:
        confidence = stored(highest)
        return Counts.of(truth(box), confidence, reaches(confidence, threshold))

    # Unlike max, fmax passes over a step with no answer, and does not warn if all have none.
    layer = cube["confidence"].data
    highest = da.reduction(layer, np.fmax.reduce, np.fmax.reduce, axis=0, dtype=layer.dtype)
    whole = Box.of(grid.shape.yx)
    chunks = zip(whole.squares(manifest.chunk), highest.to_delayed().flat, strict=True)
    parts = dask.compute(*(dask.delayed(count)(square & whole, chunk) for square, chunk in chunks))
    return Evaluation.of({store.url: sum(parts, Counts())}, {})


def _between(cube: xr.Dataset, start: dt.date | None, end: dt.date | None) -> xr.Dataset:
    if not (start or end):
        return cube
    if cube["time"].dtype.kind != "M":
        raise JobError("The cube's steps have no dates. Remove start and end.")
    days = cube["time"].values.astype("datetime64[D]")
    chosen = [(start or day) <= day <= (end or day) for day in days.tolist()]
    if not any(chosen):
        raise JobError(
            f"No step of the cube lies between start and end. Its steps are from {days[0]} to "
            f"{days[-1]}, each at its later date."
        )
    return cube.isel(time=chosen)
