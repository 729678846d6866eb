"""The facts of a plan, as `raycd plan` shows them."""

from __future__ import annotations

from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

from raycd.engine.estimate import Amounts, Traffic, second_try
from raycd.engine.plan import Plan
from raycd.engine.resources import estimate_worker_bytes
from raycd.engine.schedule import Schedule
from raycd.engine.trial import timed
from raycd.sources.scene import CloudMask


def outline(plan: Plan, samples: int = 0) -> dict[str, Any]:
    """With `samples`, that many pieces of the work are done and timed."""
    pipeline, pool_spec, work = plan.pipeline, plan.pool_spec, plan.work
    stack, recipe = pipeline.stack, pipeline.recipe
    scenes = [placed.scene for date in stack.dates for placed in date.scenes]
    left = work.blocks_left
    # A block also reads the date before its first step.
    chunks_read = int(work.left.sum() + work.left.any(axis=0).sum())
    chunk_area = min(work.chunk, pipeline.crop.shape[0]) * min(work.chunk, pipeline.crop.shape[1])
    whole = (pipeline.step_count + 1) * pipeline.crop.shape[0] * pipeline.crop.shape[1]
    amounts = Amounts.left(plan)
    forecast = timed(plan, amounts, samples) if samples and left.any() else None
    cost = second_try(plan)
    passes = 1 + Schedule.from_work(pipeline, work, pool_spec).has_alignment_pass
    return {
        "dates": [str(date.day) for date in stack.dates],
        "scenes": len(scenes),
        "sensors": sorted({scene.sensor for scene in scenes if scene.sensor}),
        "grid": plan.manifest.settings["grid"],
        "bands": list(stack.bands),
        "units": sorted({_units(b.dtype, b.scale, b.offset) for one in scenes for b in one.bands}),
        "masks": sorted({_mask(scene.mask) for scene in scenes if scene.mask}),
        "notes": list(stack.notes),
        "detector": recipe.name,
        "window": recipe.window,
        "overlap": recipe.overlap,
        "threshold": recipe.threshold,
        "align": plan.job.align.name,
        "refiner": plan.job.align.refiner,
        "second_try": cost and asdict(cost) | {"text": str(cost)},
        "max_shift": plan.job.max_shift,
        "pairing": plan.job.pairing,
        "fingerprint": plan.manifest.fingerprint,
        "output": plan.job.output,
        "block": work.block,
        "chunk": work.chunk,
        "blocks_total": left.size,
        "blocks_left": int(left.sum()),
        "bytes_to_decode": min(chunks_read * chunk_area, whole) * stack.pixel_bytes * passes,
        "engine": pool_spec.engine,
        "workers": min(pool_spec.workers, int(work.spans_left.sum())),
        "device": pool_spec.device.kind,
        "precision": pool_spec.device.precision,
        "memory_per_worker": estimate_worker_bytes(pipeline, pool_spec, work.span),
        **asdict(Traffic.of(plan, amounts)),
        "sample": forecast and asdict(forecast),
    }


@cache
def _units(dtype: str | None, scale: float | None, offset: float | None) -> str:
    """How stored numbers become what the detector sees, and the range that this gives."""
    scale, offset = scale or 1, offset or 0
    text = dtype or "stored"
    if (scale, offset) != (1, 0):
        text += f" x {scale:.6g}" + (f" {offset:+.6g}" if offset else "")
    if dtype and np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        text += f" (from {limits.min * scale + offset:.6g} to {limits.max * scale + offset:.6g})"
    return text


def _mask(mask: CloudMask) -> str:
    rules = [
        f"{name} {', '.join(map(str, numbers))}"
        for name, numbers in (("values", mask.values), ("bits", mask.bits))
        if numbers
    ]
    return f"{mask.band.name}: {' and '.join(rules) or 'all but 0'}; margin {mask.margin} px"
