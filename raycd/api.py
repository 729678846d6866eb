"""raycd from Python. Each function imports what it needs, so that `import raycd` is quick."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr

    from raycd.cube.status import Status
    from raycd.cube.store import Store
    from raycd.engine.run import Summary
    from raycd.job import Job
    from raycd.products.export import Exported
    from raycd.training.card import Trained, TrainedRefiner
    from raycd.training.metrics import Evaluation

type Location = str | os.PathLike[str]


def open_stack(inputs: Any, **settings: Any) -> xr.DataArray:
    """Imagery on one grid: lazy float32 (time, band, y, x) with NaN for no data.

    `inputs` is a job file, or whatever a job's `inputs` takes. The `cloud` coordinate is true
    under cloud, shadow and snow.
    """
    from raycd.jobfile import make_job
    from raycd.sources import lazy

    return lazy.open_stack(make_job(inputs, settings))


def detect(inputs: Any, **settings: Any) -> xr.Dataset:
    """The change cube as a lazy, dask-backed Dataset. It needs no Ray and writes nothing."""
    from raycd.engine.dask_runner import lazy_cube
    from raycd.engine.plan import make_plan
    from raycd.jobfile import make_job

    job = make_job(inputs, settings).model_copy(update={"engine": "local", "output": None})
    return lazy_cube(make_plan(job))


def run(inputs: Any, output: Location | None = None, **settings: Any) -> Summary:
    """Compute what is missing of the cube at `output`, and then make the job's `exports`.

    `inputs` is a job file, paths or xarray data. A wrong job raises JobError. Blocks that fail
    do not raise: the summary lists them, and readers get the last complete version, if any.
    If another run holds the cube, this raises a RaycdError that names it.
    """
    from raycd.engine.run import run
    from raycd.jobfile import find_job_file, make_job

    job = make_job(inputs, settings | {"output": output})
    if not job.exports:
        return run(job)
    from raycd.products.listed import make_listed
    from raycd.products.targets import check_targets

    guard = check_targets(job, find_job_file(inputs))
    summary = run(job)
    store = _store_of(job.model_copy(update={"output": summary.output}))
    return replace(summary, exports=make_listed(job, store, guard))


def align(reference: Any, moving: Any, **settings: Any) -> xr.Dataset:
    """Co-register one image, a path or a DataArray, onto the grid and the geometry of another.

    The field is found at once. The result is lazy: `aligned` (band, y, x) in the moving image's
    own numbers, `shift` (axis, y, x) with aligned(p) = moving(p + shift(p)), and `reliable` (y, x).
    """
    from raycd.engine.registration.pair import Registration

    return Registration.find(reference, moving, settings).dataset()


def evaluate(dataset: Location, **settings: Any) -> Evaluation:
    """Score a detector on a folder of labelled pairs, or a cube against its `labels`.

    It takes a job's settings. `split` and `scenes` choose among the pairs, and `move` first moves
    each later image, by a number of pixels or by "severe".
    """
    from raycd.training.evaluate import evaluate

    if settings.get("labels"):
        cube = _store(dataset, settings.get("output_storage") or settings.get("input_storage"))
        dataset, settings["output_storage"] = cube.url, cube.access.storage.model_dump()
    return evaluate(os.fspath(dataset), settings)


def train(
    config: Location | Mapping[str, Any] | None = None, **settings: Any
) -> Trained | TrainedRefiner:
    """Train a model, or go on with a run that was cut short, and write its folder.

    `config` is a file or a mapping. `model`, `data`, `output` and `max_minutes` are enough.
    """
    from raycd.training.config import make_config

    checked = make_config(config, settings)
    from raycd.training.train import train

    return train(checked)


def open_cube(
    path: Location,
    *,
    allow_incomplete: bool = False,
    output_storage: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Open a stored cube lazily. One that is not complete raises IncompleteCubeError."""
    from raycd.cube.dataset import open_cube

    return open_cube(_store(path, output_storage), allow_incomplete)


def status(
    path: Location, *, verify: bool = False, output_storage: Mapping[str, Any] | None = None
) -> Status:
    """What is done, left and failed. `verify` reads every chunk back, and marks damaged ones."""
    from raycd.cube.status import status

    return status(_store(path, output_storage), verify)


def export(cube: Location, path: Location, **settings: Any) -> Exported:
    """Write polygons, COGs, STAC, totals or a report, as the ending of `path` says.

    `cube` may be a job file. Besides the options of an export, this takes `engine`, `workers`,
    `output_storage`, and the `inputs` and `input_storage` of imagery that the cube cannot find.
    """
    from raycd.job import EXPORT_SETTINGS
    from raycd.jobfile import locate_export
    from raycd.products.request import Export

    running = {name: settings.pop(name, None) for name in EXPORT_SETTINGS}
    request = locate_export(Path.cwd(), Export.of({"path": path, **settings}))
    from raycd.products.export import export

    job = _job_of(cube, running)
    return export(_store_of(job), request, job)


def report(cube: Location, path: Location = "report.html", **settings: Any) -> Exported:
    """Write one HTML page about a cube. It takes the settings of `export`."""
    from raycd.core.errors import JobError

    if Path(path).suffix.lower() != ".html":
        raise JobError(f"{path} is no name for a page. End it with .html.")
    return export(cube, path, **settings)


def _store(path: Location, storage: Mapping[str, Any] | None) -> Store:
    return _store_of(_job_of(path, {"output_storage": storage}))


def _job_of(path: Location, settings: Mapping[str, Any]) -> Job:
    """The job in the file at `path`, or one that says no more than that its cube is there."""
    from raycd.core.errors import JobError
    from raycd.jobfile import is_job_file, make_job

    job = make_job(path, {"output": None if is_job_file(path) else path, **settings})
    if not job.output:
        raise JobError(f"{path} names no output. Give the cube's own path.")
    if is_job_file(path) or settings.get("inputs") is not None:
        return job
    return job.model_copy(update={"inputs": ()})


def _store_of(job: Job) -> Store:
    """The job's cube, or the latest of them."""
    from raycd.cube.store import Store
    from raycd.cube.versions import follow
    from raycd.storage import Access

    assert job.output
    return follow(Store.at(job.output, Access.to_output(job)))
