"""Digests that tell whether stored work still holds."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from raycd.core.box import Box
from raycd.core.hashing import hash_json
from raycd.job import Job
from raycd.pipeline.alignment import spec
from raycd.pipeline.scene_index import hash_scene
from raycd.pipeline.spec import Pipeline

_MIX = np.uint64(0x9E3779B97F4A7C15)  # odd, so multiplying by it loses no bit


def grid_settings(job: Job) -> dict[str, Any]:
    """What a job asks of its grid. While this stays the same, a cube keeps the grid that it has."""
    aoi = list(job.aoi) if isinstance(job.aoi, tuple) else job.aoi and "file"
    return {"crs": job.crs, "resolution": job.resolution, "aoi": aoi}


def settings(job: Job, pipeline: Pipeline, precision: str) -> dict[str, Any]:
    """Whatever changes the pixels, apart from which scenes there are. The fingerprint covers it."""
    stack, recipe, crop = pipeline.crop.stack, pipeline.recipe, pipeline.crop
    named = {
        "sensor",
        "mask",
        "scale",
        "nodata",
        "units",
        "pairing",
        "baseline",
        "lookback",
    }
    found = job.model_dump(mode="json", include=named) | grid_settings(job)
    found |= {
        # Offsets given by date belong to their scenes, so that a new date can bring its own.
        "offset": None if isinstance(job.offset, dict) else job.offset,
        "aoi_content": stack.aoi_token,
        "grid": {
            "crs": stack.grid.crs and str(stack.grid.crs),
            "transform": list(stack.grid.transform)[:6],
            "shape": crop.shape,
        },
        "bands": stack.bands,
        "align": _alignment(job, pipeline),
        "detector": dict(recipe.identity),
        "threshold": recipe.threshold,
        "window": recipe.window,
        "overlap": recipe.overlap,
        "precision": precision,
    }
    if crop.shape != pipeline.shape:  # the working grid, in the cube's pixels
        found["extent"] = Box.of(pipeline.shape).moved(-crop.box.top, -crop.box.left)
    return json.loads(json.dumps(found))


def chunk_digests(pipeline: Pipeline, fingerprint: str, chunk: int) -> np.ndarray:
    """uint64 (step, row, column): a digest of all the scenes that each chunk may depend on."""
    crop, radius = pipeline.crop, pipeline.dependency_radius
    chain = np.full(Box.of(crop.shape).cells(chunk).shape, int(fingerprint, 16), np.uint64)
    digests = np.empty((pipeline.step_count + 1, *chain.shape), np.uint64)
    for position, date in enumerate(pipeline.stack.dates):
        chain = (chain ^ chain >> np.uint64(32)) * _MIX + np.uint64(
            int(hash_json(str(date.day)), 16)
        )
        for placed in date.scenes:
            if not (box := crop.to_cube(placed.box.grown(radius))).area:
                continue
            near = chain[box.cells(chunk).slices]
            near *= _MIX
            near += np.uint64(int(hash_scene(placed.scene), 16))
        digests[position] = chain
    return digests[1:]


def _alignment(job: Job, pipeline: Pipeline) -> dict[str, Any]:
    if not pipeline.alignment:
        return {"name": job.align.name}
    reference = pipeline.alignment.reference
    scenes = reference.dates[0].scenes if reference else ()
    return {
        "name": job.align.name,
        "version": spec.VERSION,
        "max_shift": job.max_shift,
        "reference": reference and hash_json([hash_scene(placed.scene) for placed in scenes]),
    } | ({"methods": pipeline.matchers.identity} if pipeline.matchers else {})
