"""The exports that a job lists, which are made again whenever its cube has changed."""

from __future__ import annotations

import json
import logging
from functools import partial

from raycd.core.hashing import hash_json
from raycd.core.urls import redact_urls
from raycd.cube.manifest import Manifest, require_manifest
from raycd.cube.store import Store
from raycd.job import Job
from raycd.products.export import export_listed, for_cube, target_access
from raycd.products.ownership import EXPORT_RECORDS, hash_export_path
from raycd.products.request import Export
from raycd.products.staging import place
from raycd.products.targets import TargetGuard, list_cubes

log = logging.getLogger("raycd")


def make_listed(job: Job, store: Store, guard: TargetGuard) -> tuple[str, ...]:
    """Returns the files that it wrote. STAC goes last, and lists those of the other exports."""
    manifest = require_manifest(store)
    written: list[str] = []
    assets: list[str] = []
    for request in sorted(job.exports, key=lambda request: request.kind == "stac"):
        if not manifest.complete and not request.allow_incomplete:
            log.warning("%s was not made, since the cube is not complete.", request.path)
            continue
        request = for_cube(request, manifest)
        key = f"{EXPORT_RECORDS}/{hash_export_path(request)}.json"
        is_stale = request.kind == "stac" and bool(written or request.assets)
        if request.kind == "stac":
            request = request.model_copy(update={"assets": (*request.assets, *assets)})
        state = _state(request, manifest)
        made_from, files = json.loads(store.get(key) or "[null, []]")
        is_stale |= not set(files).isdisjoint(assets)  # another export has written them since
        if is_stale or not state or made_from != state or not _all_exist(files, request, store):
            _invalidate_state(job, key)
            access = target_access(store, request)
            check_target = partial(guard.check_target, access=access, overwrite=request.overwrite)
            files = export_listed(store, request, job, set(assets), check_target)
            store.put(key, json.dumps([state, list(map(redact_urls, files))]).encode())
            written += files
        assets += files
    return tuple(written)


def _invalidate_state(job: Job, key: str) -> None:
    """Mark an export out of date in every cube of the output, and keep its list of files."""
    for cube in list_cubes(job):
        state, files = json.loads(cube.get(key) or "[null, []]")
        if state:
            cube.put(key, json.dumps([None, files]).encode())


def _state(request: Export, manifest: Manifest) -> str | None:
    """A digest of all that an export is made from, or None if that cannot be known."""
    if not manifest.complete or request.zones or isinstance(request.aoi, str):
        return None
    if redact_urls(request.path) != request.path:  # the record's paths lack the credentials
        return None
    settings = request.model_dump(mode="json") | {"overwrite": True}  # it affects no content
    return hash_json([settings, manifest.digests])


def _all_exist(files: list[str], request: Export, store: Store) -> bool:
    places = (place(file, target_access(store, request)) for file in files)
    return all(folder.exists(name) for folder, name in places)
