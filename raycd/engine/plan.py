"""From a job to all that a run needs to know. Planning checks the job, and writes nothing."""

from __future__ import annotations

import datetime as dt
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np
from odc.geo.geobox import GeoBox

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.core.hashing import hash_json
from raycd.core.urls import redact_urls
from raycd.cube import ledger, schema
from raycd.cube.ledger import Ledger
from raycd.cube.manifest import Manifest
from raycd.cube.store import Store
from raycd.detectors.choose import choose, with_model
from raycd.engine import continuity, digests, resources, retention
from raycd.engine.imagery import open_imagery
from raycd.engine.output import Output
from raycd.engine.tasks import Work
from raycd.execution.launcher import RayLauncher
from raycd.execution.pool_spec import (
    Node,
    WorkerPoolSpec,
    get_local_node,
    has_cluster,
    query_gpu_memory,
)
from raycd.job import Job, PathInput, StacSearch
from raycd.pipeline.alignment.spec import Alignment
from raycd.pipeline.pairing import Pairing
from raycd.pipeline.spec import Pipeline
from raycd.sources import Stack
from raycd.sources.crop import Crop, find_uncropped_extent, uncrop_stack

LIBRARIES = ("raycd", "torch", "numpy", "rasterio", "zarr", "ray", "onnxruntime")
WORKER_MODULE = "raycd.engine.worker"
MOST_CHUNKS = 100_000_000  # over all steps; Europe at 10 m for 1,000 dates has 60 million


@dataclass(frozen=True)
class Plan:
    job: Job
    pipeline: Pipeline
    pool_spec: WorkerPoolSpec
    manifest: Manifest
    covered: np.ndarray  # bool (step, row, column) of chunks
    work: Work
    ledger: Ledger | None  # None without an output

    @property
    def variables(self) -> dict[str, schema.Variable]:
        stack, recipe = self.pipeline.stack, self.pipeline.recipe
        days = [date.day for date in stack.dates[1:]]
        return schema.variables(
            self.pipeline.crop.stack.grid, days, self.manifest.layers, recipe.channels
        )

    def under(self, held: Store) -> Plan:
        """The plan for the run that holds the lease. Until then, others could add records."""
        assert self.ledger
        book = Ledger.read(held, self.ledger.old, self.manifest, self.covered, self.work.digests)
        work = replace(self.work, done=book.done, left=self.covered > book.done)
        return replace(self, ledger=book, work=work)


@dataclass(frozen=True)
class _Draft:
    """A job on one grid, as far as its fingerprint."""

    pipeline: Pipeline
    cluster: bool
    pool_spec: WorkerPoolSpec
    settings: dict[str, Any]


def make_plan(job: Job, output: Output | None = None, launcher: RayLauncher | None = None) -> Plan:
    """With a `launcher`, the embedded Ray starts as soon as the job is sure to need it."""
    job, output = with_model(job), output or Output.read(job)
    draft = _choose_draft(job, output, launcher)
    pipeline = draft.pipeline
    cluster = draft.cluster
    pool_spec = draft.pool_spec
    settings = draft.settings
    fingerprint = hash_json(settings)
    store, old = output.place(fingerprint)
    _refuse_to_outdate_latest(job, output, draft)
    objection = (
        old and not job.overwrite and continuity.objection(job, old, settings, pipeline.stack)
    )
    if store and old and objection:
        if ledger.holds_results(store, old):
            raise JobError(
                f"{store.url} holds a cube {objection}. Choose another output, or replace it "
                "with --overwrite."
            )
        return make_plan(job.model_copy(update={"overwrite": True}), output, launcher)

    kept_chunk = output.read_chunk_size(fingerprint)
    span, chunk = resources.choose_block(job, pipeline, pool_spec, kept_chunk)
    _refuse_too_many_chunks(pipeline, chunk)
    pool_spec = resources.overlap_io(pool_spec, pipeline, span, _is_remote(job, pipeline.stack))

    covered = np.stack(
        [pipeline.crop.find_covered(date, chunk) for date in pipeline.stack.dates[1:]]
    )
    by_chunk = digests.chunk_digests(pipeline, fingerprint, chunk)
    manifest = Manifest(
        fingerprint=fingerprint,
        settings=settings,
        job=_resolved(job, pipeline),
        libraries={name: version(name) for name in LIBRARIES},
        layers=schema.layer_names(pipeline.recipe.output, pipeline.recipe.extras),
        channels=pipeline.recipe.channels,
        dates=continuity.date_names(pipeline.stack),
        area=continuity.area(pipeline.stack),
        scenes=continuity.sample(pipeline.stack),
        chunk=chunk,
        block=span.shape[0],
        digests=_step_digests(by_chunk),
        unfinished=(),
    )
    book = Ledger.read(store, old, manifest, covered, by_chunk) if store else None
    done = book.done if book else np.zeros_like(covered)
    if store and old and old.fingerprint == fingerprint:
        retention.check_recomputable(pipeline, covered > done, old, store.url)
        retention.report_dropped_dates(job, pipeline.stack, old, store)
    work = Work(
        replace(pipeline.windows, shape=pipeline.crop.shape),
        span,
        chunk,
        by_chunk,
        done,
        covered > done,
    )
    pool_spec = resources.fit_pool_to_work(job, pipeline, pool_spec, work, cluster)
    return Plan(job, pipeline, pool_spec, manifest, covered, work, book)


def _choose_draft(job: Job, output: Output, launcher: RayLauncher | None) -> _Draft:
    """A cube keeps its grid. Under a pattern, settings that no cube has get a grid of their own."""
    cubes_by_grid: dict[GeoBox, Manifest] = {}
    for cube in output.cubes.values():
        if (grid := continuity.kept_grid(job, cube)) is not None:
            cubes_by_grid.setdefault(grid, cube)
    if not output.versions:
        return _draft(job, next(iter(cubes_by_grid.values()), None), output, launcher)
    for cube in cubes_by_grid.values():
        with suppress(JobError):  # another aoi may lie off this grid; any other fault recurs below
            draft = _draft(job, cube, output, launcher)
            if found := output.cubes.get(hash_json(draft.settings)):
                return draft if found is cube else _draft(job, found, output, launcher)
    return _draft(job, None, output, launcher)


def _draft(
    job: Job, continued: Manifest | None, output: Output, launcher: RayLauncher | None
) -> _Draft:
    """The `continued` cube gives the grids, and the scenes that have expired."""
    stack = open_imagery(job, continuity.kept_grid(job, continued) if continued else None)
    if continued:
        extent = continued.settings.get("extent", Box.of(continued.shape))
    else:
        extent = find_uncropped_extent(stack, job)
    stack, crop = uncrop_stack(stack, extent)
    if continued and not job.prune and (store := output.place(continued.fingerprint)[0]):
        stack = retention.restore_expired_scenes(job, stack, store, continued)
    old = next(iter(output.cubes.values()), None)
    is_current = old and old.complete and old.dates == continuity.date_names(stack)
    if launcher and not is_current and resources.always_needs_ray(job, stack, crop):
        launcher.start(job.workers or 1, [WORKER_MODULE])
    pipeline = _pipeline(job, stack, crop)
    if old and (settings := _if_nothing_is_new(job, pipeline, old)):  # then join no cluster
        idle = job.model_copy(
            update={"device": "cpu", "gpus_per_worker": None, "precision": "auto"}
        )
        pool_spec = resources.choose_pool_spec(idle, pipeline, _nodes(False), False)
        return _Draft(pipeline, False, pool_spec, settings)
    cluster = job.engine != "local" and (launcher.has_cluster if launcher else has_cluster())
    kept = _kept_precision(job, pipeline, output)
    if cluster and kept not in (None, "fp32") and job.device == "auto" and job.gpus_per_worker != 0:
        # GPUs made the cube, so wait for them if the cluster has scaled them away.
        job = job.model_copy(update={"gpus_per_worker": job.gpus_per_worker or 1})
    pool_spec = resources.choose_pool_spec(job, pipeline, _nodes(cluster), cluster)
    if (device := pool_spec.device).kind == "cuda":
        memory = int(_get_gpu_memory(cluster) * pool_spec.gpus)
        device = replace(device, precision=kept or device.precision, memory=memory)
        pool_spec = replace(pool_spec, device=device)
    settings = digests.settings(job, pipeline, kept or pool_spec.device.precision)
    return _Draft(pipeline, cluster, pool_spec, settings)


def _kept_precision(job: Job, pipeline: Pipeline, output: Output) -> Any:
    """What `auto` came to for the cube that this job continues, whatever machines there are now."""
    for cube in output.cubes.values():
        precision = cube.settings["precision"]
        same = hash_json(digests.settings(job, pipeline, precision)) == cube.fingerprint
        if same and job.precision == cube.job["precision"] == "auto" and not job.overwrite:
            return precision
    return None


def _if_nothing_is_new(job: Job, pipeline: Pipeline, old: Manifest) -> dict[str, Any] | None:
    """The job's settings, if `old` is complete and was made from them and from these scenes."""
    precision = old.settings["precision"] if job.precision == "auto" else job.precision
    settings = digests.settings(job, pipeline, precision)
    same = (
        old.complete
        and old.dates == continuity.date_names(pipeline.stack)
        and old.fingerprint == hash_json(settings)
        and old.digests
        == _step_digests(digests.chunk_digests(pipeline, old.fingerprint, old.chunk))
    )
    return settings if same else None


def _step_digests(by_chunk: np.ndarray) -> tuple[str, ...]:
    return tuple(hash_json(step.tobytes()) for step in by_chunk)


def _refuse_to_outdate_latest(job: Job, output: Output, draft: _Draft) -> None:
    latest = output.cubes.get(output.latest or "")
    if not latest or job.overwrite:
        return
    if lost := continuity.shortfall(job, latest, draft.settings, draft.pipeline.stack):
        raise JobError(
            f"The latest of {job.output} is a cube {lost}. Check the inputs, or go ahead with "
            "--overwrite."
        )


def _pipeline(job: Job, stack: Stack, crop: Crop) -> Pipeline:
    days = [date.day for date in stack.dates]
    if len(days) < 2:
        found = f"only one date, {days[0]}" if isinstance(days[0], dt.date) else "only one image"
        raise JobError(
            f"The inputs hold {found}, and change needs two. Add another, or give each input "
            "its date with --dates."
        )
    baseline = (job.baseline or days[0]) if job.pairing == "baseline" else None
    pairing = Pairing.from_days(days, job.lookback, baseline)
    height, width = stack.grid.shape
    recipe = choose(job, stack.bands, (height, width), stack.pixel_metres)
    alignment = Alignment.from_job(job, stack, recipe.leeway)
    stack = alignment.scenes.stack if alignment else stack
    return Pipeline(stack, recipe, pairing, alignment, crop)


def _nodes(cluster: bool) -> list[Node]:
    if cluster:
        from raycd.execution.ray.cluster import get_cluster_nodes

        return get_cluster_nodes()
    return [get_local_node()]


def _get_gpu_memory(cluster: bool) -> int:
    if cluster:
        from raycd.execution.ray.cluster import query_cluster_gpu_memory

        return query_cluster_gpu_memory()
    return query_gpu_memory()


def _refuse_too_many_chunks(pipeline: Pipeline, chunk: int) -> None:
    count = pipeline.step_count * Box.of(pipeline.crop.shape).cells(chunk).area
    if count > MOST_CHUNKS:
        raise JobError(
            f"The cube would have {count:,} chunks a layer, and the limit is {MOST_CHUNKS:,}. "
            "Use a larger --block, a smaller --aoi or fewer dates."
        )


def _is_remote(job: Job, stack: Stack) -> bool:
    scenes = (placed.scene for date in stack.dates for placed in date.scenes)
    return "://" in (job.output or "") or any("://" in s.bands[0].raster.address for s in scenes)


def _resolved(job: Job, pipeline: Pipeline) -> dict[str, Any]:
    """The job as the cube records it: with what was chosen, and with no object or secret."""
    recipe = pipeline.recipe
    inputs = [
        item.model_dump(mode="json", exclude_none=True)
        if isinstance(item, PathInput | StacSearch)
        else type(item).__name__
        for item in job.inputs[:1000]  # every reader of the cube loads its attributes
    ]
    resolved = job.model_dump(mode="json", exclude={"inputs", "detector", "exports"}) | {
        "inputs": inputs,
        "bands": pipeline.stack.bands,
        "detector": recipe.name,
        "threshold": recipe.threshold,
        "window": recipe.window,
        "overlap": recipe.overlap,
    }
    return json.loads(redact_urls(json.dumps(resolved)))
