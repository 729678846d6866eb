"""Whether a job goes on with the cube at its output, or would destroy it."""

from __future__ import annotations

import datetime as dt
from contextlib import suppress
from typing import Any

from affine import Affine
from odc.geo.geobox import GeoBox

from raycd.core.errors import JobError
from raycd.core.hashing import hash_json
from raycd.cube.ledger import CLEARING
from raycd.cube.manifest import Manifest
from raycd.engine.digests import grid_settings
from raycd.job import Job
from raycd.sources import Stack, open_sources

SAMPLE = 64  # scenes


def kept_grid(job: Job, old: Manifest) -> GeoBox | None:
    if job.overwrite or old.fingerprint == CLEARING:
        return None
    if any(old.settings[name] != asked for name, asked in grid_settings(job).items()):
        return None
    grid = old.settings["grid"]
    return GeoBox(tuple(grid["shape"]), Affine(*grid["transform"]), grid["crs"])


def objection(job: Job, old: Manifest, settings: dict[str, Any], stack: Stack) -> str | None:
    """What the cube is that this job does not continue, or None if it does."""
    if hash_json(settings) != old.fingerprint:  # the stored settings have null for a nodata of NaN
        differing = [name for name in settings if settings[name] != old.settings.get(name)]
        return "made with other settings" + f" ({', '.join(differing)})" * bool(differing)
    return shortfall(job, old, settings, stack)


def shortfall(job: Job, old: Manifest, settings: dict[str, Any], stack: Stack) -> str | None:
    """What a cube has that these inputs have mostly lost, as after a failed listing."""
    lost = _lost(old, settings, stack)
    if lost and set(job.exclude) - set(old.job["exclude"]):
        # What the job newly excludes is not lost, as long as it is still listed.
        with suppress(JobError):
            as_before = job.model_copy(update={"exclude": tuple(old.job["exclude"])})
            return _lost(old, settings, open_sources(as_before, stack.grid))
    return lost


def _lost(old: Manifest, settings: dict[str, Any], stack: Stack) -> str | None:
    kept = len(set(old.dates) & set(date_names(stack)))
    if kept < max(2, len(old.dates) / 2):
        return f"of {len(old.dates)} dates, of which these inputs have only {kept}"
    if any(settings[name] != old.settings[name] for name in ("aoi", "aoi_content")):
        return None  # another place has other scenes
    if len(_addresses(stack) & set(old.scenes)) < len(old.scenes) / 2:
        return "made mostly from scenes that are not among these inputs"
    grid, old_grid = settings["grid"], old.settings["grid"]
    pixel, old_pixel = (abs(Affine(*one["transform"]).determinant) for one in (grid, old_grid))
    if grid["crs"] == old_grid["crs"] and area(stack) * pixel < old.area * old_pixel / 2:
        return "made from over twice the imagery that these inputs have there"
    return None


def date_names(stack: Stack) -> tuple[str, ...]:
    return tuple(
        str(date.day)
        if isinstance(date.day, dt.date)
        else f"{date.day}: {date.scenes[0].scene.address}"
        for date in stack.dates
    )


def area(stack: Stack) -> int:
    return sum(placed.box.area for date in stack.dates for placed in date.scenes)


def sample(stack: Stack) -> tuple[str, ...]:
    return tuple(sorted(_addresses(stack))[:SAMPLE])


def _addresses(stack: Stack) -> set[str]:
    return {hash_json(placed.scene.address) for date in stack.dates for placed in date.scenes}
