"""`evaluate`: tell a cube from a dataset, and score it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from raycd.core.errors import JobError, StoreError
from raycd.cube.manifest import read_manifest
from raycd.cube.store import Store
from raycd.jobfile import make_job
from raycd.storage import Access
from raycd.training.cubes import score_cube
from raycd.training.datasets import find_pairs
from raycd.training.metrics import Evaluation
from raycd.training.request import OWN_SETTINGS, make_request


def evaluate(dataset: str, settings: Mapping[str, Any]) -> Evaluation:
    request = make_request(dataset, settings)
    of_job = {name: value for name, value in settings.items() if name not in OWN_SETTINGS}
    job = make_job([{"path": dataset}], of_job)
    place = job.inputs[0].path.rstrip("/")
    access = Access.to_inputs(job)
    store = Store.at(place, Access.to_output(job) if settings.get("output_storage") else access)
    if request.labels:
        return score_cube(store, make_job([{"path": request.labels}], {}).inputs[0].path, job)
    if _is_cube(store):
        raise JobError(f"{place} is a cube. Name a label raster or polygons with --labels.")

    pairs = find_pairs(place, access, request.split, request.scenes, job.exclude)

    from raycd.detectors.choose import with_model  # a cube needs no detector
    from raycd.training.pairs import score_pairs

    job = with_model(job.model_copy(update={"exclude": ()}))
    return score_pairs(pairs, job, request.move, request.seed)


def _is_cube(store: Store) -> bool:
    try:
        return read_manifest(store) is not None
    except StoreError as error:
        raise JobError(str(error)) from error
