"""Decides which stages run as passes of their own, before the blocks.

A block's task aligns and calibrates from the pixels that it decodes anyway. A pass decodes them
again, so there is one only where several tasks depend on the same results.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from raycd.core.box import Box
from raycd.core.device import Device
from raycd.engine.tasks import Work
from raycd.execution.pool_spec import WorkerPoolSpec
from raycd.pipeline.alignment.tiles import Tile
from raycd.pipeline.spec import Pipeline

# px: concurrent blocks each align the tiles along their borders, which for smaller ones is most.
MIN_SELF_ALIGNING_BLOCK = 6144


@dataclass(frozen=True)
class Schedule:
    has_alignment_pass: bool
    has_calibration_pass: bool

    @classmethod
    def from_work(cls, pipeline: Pipeline, work: Work, pool_spec: WorkerPoolSpec) -> Schedule:
        tasks = work.tasks(pool_spec.workers)
        blocks = [task.block for task in tasks] if isinstance(tasks, list) else None
        is_one_task = blocks is not None and len(blocks) == 1
        calibrates = bool(pipeline.recipe.calibration) and blocks != [Box.of(pipeline.shape)]
        splits_dates = blocks is not None and len(set(blocks)) < len(blocks)
        is_concurrent = max(pool_spec.workers, pool_spec.max_workers) > 1 and not is_one_task
        aligns = pipeline.alignment is not None and (
            pipeline.matchers is not None  # too costly to repeat
            or (calibrates and not pipeline.uses_sites)
            or (is_concurrent and (splits_dates or work.block < MIN_SELF_ALIGNING_BLOCK))
        )
        return cls(aligns, calibrates)


def group_tiles(
    pipeline: Pipeline, tiles: Iterable[Tile], device: Device
) -> list[tuple[Tile, ...]]:
    """Join neighbouring tiles into tasks that occupy a device, and decode their overlaps once."""
    side = 4 if device.kind == "cuda" else 2 if device.threads > 1 else 1
    side = 1 if pipeline.matchers else side
    groups = defaultdict(list)
    for row, column in tiles:
        groups[row // side, column // side].append((row, column))
    return list(map(tuple, groups.values()))
