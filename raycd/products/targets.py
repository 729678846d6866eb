"""Checks, before a run does any work, that the job's exports may replace their targets."""

from __future__ import annotations

import glob
import re
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path, PurePosixPath

from raycd.core.errors import JobError
from raycd.cube.store import Store
from raycd.cube.versions import Versions
from raycd.engine.output import wrong_output
from raycd.engine.plan import make_plan
from raycd.job import Job
from raycd.products.export import for_cube, target_access
from raycd.products.ownership import Ownership
from raycd.products.protection import ProtectedFiles
from raycd.products.request import Export
from raycd.products.stored import Stored
from raycd.sources.listing import in_parallel
from raycd.storage import Access

_PLACEHOLDER = re.compile(r"\{(?:date|layer|fingerprint)\}")


@dataclass(frozen=True)
class TargetGuard:
    """Decides which existing files a job's exports may replace."""

    protected_files: ProtectedFiles
    ownership: Ownership

    @classmethod
    def from_job(cls, job: Job, job_file: Path | None = None) -> TargetGuard:
        cubes = list_cubes(job)
        other_paths = [
            ("the job file", job_file and str(job_file)),
            *(("output", cube.url) for cube in cubes),
        ]
        protected_files = ProtectedFiles.from_job(job, job.exports, other_paths)
        return cls(protected_files, Ownership.from_stores(cubes))

    def check_target(self, target: str, access: Access, overwrite: bool) -> None:
        """Raise JobError unless `target` may be written. `overwrite` is the export's own."""
        self.protected_files.check_named(target)
        if not (overwrite or self.ownership.is_foreign(target, access)):
            return
        self.protected_files.check_indirect(target, access)
        if not overwrite:
            raise JobError(
                f"The export target {target} exists, and no export of this cube wrote it. Choose "
                "another path, move the file, or set overwrite: true on that export."
            )

    def is_allowed(self, target: str, access: Access, overwrite: bool) -> bool:
        try:
            self.check_target(target, access, overwrite)
        except JobError:
            return False
        return True


def check_targets(job: Job, job_file: Path | None = None) -> TargetGuard:
    """Raise JobError if an export would replace an input, or a file that is not the cube's."""
    if not job.output:
        raise JobError("The job has exports but no output. Set the cube's path with -o or output.")
    store = Store.at(job.output, Access.to_output(job))
    with wrong_output():
        guard = TargetGuard.from_job(job, job_file)
    get_planned_cube = cache(partial(_plan_cube, job, store))
    for request in job.exports:
        access = target_access(store, request)
        check_target = partial(guard.check_target, access=access, overwrite=request.overwrite)
        is_allowed = partial(guard.is_allowed, access=access, overwrite=request.overwrite)
        if request.kind not in ("cogs", "stac") and not _PLACEHOLDER.search(request.path):
            check_target(request.path)
        # Exact names need a plan, which lists the inputs again. So first look for a conflict.
        elif not all(in_parallel(is_allowed, _find_candidates(request, access))):
            in_parallel(check_target, _list_targets(request, get_planned_cube()))
    return guard


def list_cubes(job: Job) -> list[Store]:
    """Return all the cubes of an output with `{fingerprint}`, or else the one."""
    assert job.output
    store = Store.at(job.output, Access.to_output(job))
    versions = Versions.at(store)
    return list(map(versions.cube, versions.fingerprints())) if versions else [store]


def _find_candidates(request: Export, access: Access) -> list[str]:
    """Return the existing files that `request` could write, for any dates and layers."""
    filesystem, path = access.filesystem(request.path)
    suffix = PurePosixPath(path).suffix
    stem = _PLACEHOLDER.sub("*", glob.escape(path.removesuffix(suffix)))
    patterns = [stem + suffix]
    if request.kind in ("cogs", "stac"):
        patterns.append(f"{stem}_*{suffix}" if request.kind == "cogs" else f"{stem}_items/*.json")

    def find_matches(pattern: str) -> list[str]:
        try:
            return access.retry(lambda: filesystem.glob(re.sub(r"\*+", "*", pattern)))
        except OSError:  # each target is checked again when it is written
            return []

    matches = (match for pattern in patterns for match in find_matches(pattern))
    return list(map(filesystem.unstrip_protocol, matches) if "://" in request.path else matches)


def _plan_cube(job: Job, store: Store) -> Stored:
    plan = make_plan(job)
    return Stored(store, plan.manifest, plan.covered, plan.covered)


def _list_targets(request: Export, cube: Stored) -> list[str]:
    request = for_cube(request, cube.manifest)
    if request.kind not in ("cogs", "stac"):
        return [request.path]
    module = import_module(f"raycd.products.{request.kind}")  # each has heavy imports
    return module.list_targets(request, cube, cube.steps(request))
