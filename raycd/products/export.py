"""Carries out one export, whose files appear whole or not at all."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from raycd.core.errors import JobError, StoreError
from raycd.cube.manifest import Manifest
from raycd.cube.store import Store
from raycd.cube.versions import PLACEHOLDER
from raycd.engine.errands import MapRunner, errands
from raycd.job import Job
from raycd.products.imagery import READING, make_reading_job
from raycd.products.ownership import OwnershipRecord
from raycd.products.protection import ProtectedFiles
from raycd.products.request import Export
from raycd.products.staging import Staging, staging
from raycd.products.stored import Stored
from raycd.storage import Access


@dataclass(frozen=True)
class Exported:
    """What an export wrote."""

    kind: str
    files: tuple[str, ...]
    counts: dict[str, int] = field(default_factory=dict)  # such as of polygons


@dataclass(frozen=True)
class Order:
    """All that the `write` of a kind of export is given. It returns `Exported.counts`."""

    request: Export
    cube: Stored
    steps: list[int]  # that were asked for
    files: Staging
    job: Job  # says how to run, and how to reach the imagery

    @property
    def inputs(self) -> Access:
        """How to reach a region or zones."""
        return Access.to_inputs(self.job)

    def workers[S](self, shared: S) -> AbstractContextManager[MapRunner[S]]:
        store = self.cube.store
        return errands(shared, self.job, store.url, store.root if store.is_local else None)


def export(store: Store, request: Export, job: Job) -> Exported:
    """Carry out an export that the user asked for directly."""
    cube = Stored.open(store, request.allow_incomplete)
    request = for_cube(request, cube.manifest)
    protected_files, access = (
        _find_protected_files(cube, request, job),
        target_access(store, request),
    )

    def check_target(target: str) -> None:
        protected_files.check_named(target)
        if request.overwrite:  # otherwise any existing file is refused
            protected_files.check_indirect(target, access)

    with _stage_files(cube, request, job, (), check_target) as (files, counts):
        exported = Exported(request.kind, tuple(files.files), counts)
        record = None
        # The record lets a job replace these files later, but the cube may be read-only.
        record_store = replace(store, access=replace(store.access, retries=0))
        with suppress(StoreError):
            record = OwnershipRecord.write_pending(record_store, request, files.files)
        files.publish()
    if record:
        with suppress(StoreError):
            record.write_published(access)
    return exported


def export_listed(
    store: Store,
    request: Export,
    job: Job,
    taken: Collection[str],
    check_target: Callable[[str], None],
) -> tuple[str, ...]:
    """Carry out one of a job's `exports`, and return its files.

    `taken` are the files of the job's other exports. `check_target` alone decides which other
    files are replaced.
    """
    cube = Stored.open(store, request.allow_incomplete)
    request = request.model_copy(update={"overwrite": True})
    with _stage_files(cube, request, job, taken, check_target) as (files, _):
        record = OwnershipRecord.write_pending(store, request, files.files)
        files.publish()
    record.write_published(files.access)
    return tuple(files.files)


@contextmanager
def _stage_files(
    cube: Stored,
    request: Export,
    job: Job,
    taken: Collection[str],
    check_target: Callable[[str], None],
) -> Iterator[tuple[Staging, dict[str, int]]]:
    """Yield the finished, unpublished files and `Exported.counts`."""
    module: Any = import_module(f"raycd.products.{request.kind}")  # each has heavy imports
    access = target_access(cube.store, request)
    with staging(request.path, access, request.overwrite, taken, check_target) as files:
        counts = module.write(Order(request, cube, cube.steps(request), files, job))
        cube.check_unchanged()
        yield files, counts


def _find_protected_files(cube: Stored, request: Export, job: Job) -> ProtectedFiles:
    """Return the inputs of `request`, of `job`, and of the job that made the cube."""
    stored_job = cube.manifest.job
    other_paths = [("output", cube.store.url), ("aoi", stored_job["aoi"])]
    other_paths += [(f"align.{name}", value) for name, value in stored_job["align"].items()]
    with suppress(JobError):  # it was made from data in memory
        reading_job = make_reading_job(cube, job)
        job = job.model_copy(update={name: getattr(reading_job, name) for name in READING})
    return ProtectedFiles.from_job(job, [request], other_paths)


def for_cube(request: Export, manifest: Manifest) -> Export:
    """With the cube's fingerprint wherever a path asks for it."""
    path, *assets = (
        path.replace(PLACEHOLDER, manifest.fingerprint) for path in (request.path, *request.assets)
    )
    return request.model_copy(update={"path": path, "assets": tuple(assets)})


def target_access(store: Store, request: Export) -> Access:
    return replace(store.access, storage=request.storage or store.access.storage)
