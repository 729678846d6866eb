"""From a job's inputs to its scenes, each with its date, bands, units and mask."""

from __future__ import annotations

import datetime as dt
from collections import Counter
from dataclasses import dataclass, replace

from raycd.core.errors import JobError, some
from raycd.job import Job
from raycd.sources.bands import find_mask, select_bands
from raycd.sources.chronology import given_dates, settle_dates
from raycd.sources.completeness import check_bands, check_masks
from raycd.sources.copies import without_copies
from raycd.sources.exclusion import Exclusion
from raycd.sources.inputs import gather
from raycd.sources.periods import check_periods
from raycd.sources.product import Product
from raycd.sources.scene import Scene
from raycd.sources.units import check_units, final_band, offset_witnesses


@dataclass(frozen=True)
class Found:
    scenes: tuple[Scene, ...]  # by day; within a day, the first clear pixel wins
    bands: tuple[str, ...]
    notes: tuple[str, ...]  # what was recognised, assumed and left out


def find_scenes(job: Job) -> Found:
    notes: list[str] = []
    given = given_dates(job)
    products = settle_dates(gather(job, given, notes), given, job, notes)
    exclusion = Exclusion.of(job)
    products = [product for product in products if not exclusion.drops_day(product.scene.day)]
    if not products:
        raise JobError("No scenes were found. Check the inputs, and any start, end and exclude.")
    check_periods(products)
    _check_offset_keys(products, exclusion, job)
    products = without_copies(products, notes)

    selection = select_bands(products, job, notes)
    if not job.bands:
        check_bands(products)
    check_units([(one, selection.positions[one.labels][0]) for one in products], job, notes)
    scenes = tuple(_final(one, selection.positions[one.labels], job) for one in products)
    check_masks(products, [scene.mask for scene in scenes])
    return Found(scenes, selection.names, (*notes, *_recognised(scenes)))


def _final(product: Product, positions: tuple[int, ...], job: Job) -> Scene:
    bands = {n: final_band(product, n, job) for n in positions}
    return replace(
        product.scene,
        bands=tuple(bands[n] for n in positions),
        mask=find_mask(product, job),
        sensor=product.sensor.name if product.sensor else None,
        witnesses=offset_witnesses(product, job, bands),
    )


def _check_offset_keys(products: list[Product], exclusion: Exclusion, job: Job) -> None:
    days, ids = {one.scene.day for one in products}, {one.scene.id for one in products}
    # A scene that is left out by its date or its path may never have been given an id.
    has_all_ids = not (job.exclude or job.start or job.end)
    for key in job.offset if isinstance(job.offset, dict) else ():
        if isinstance(key, dt.date) and key not in days and not exclusion.drops_day(key):
            raise JobError(
                f"offset is given for {key}, but no scene is of that date. "
                f"The dates are {some(sorted(days))}."
            )
        if isinstance(key, str) and key not in ids and has_all_ids:
            raise JobError(
                f"offset is given for {key}, which is neither a date nor a scene's id. "
                f"The ids are {some(sorted(ids))}."
            )


def _recognised(scenes: tuple[Scene, ...]) -> list[str]:
    kinds = Counter(
        (
            scene.sensor,
            scene.bands[0].scale,
            scene.bands[0].offset,
            scene.mask and scene.mask.band.name,
        )
        for scene in scenes
    )
    lines = []
    for (sensor, scale, offset, mask), count in kinds.most_common(4):
        units = f"scale {scale:.6g}, offset {offset:.6g}"
        clouds = f"clouds from {mask}" if mask else "no cloud mask"
        subject = f"{count:,} scene{'s' * (count > 1)}"
        lines.append(f"{subject} of {sensor or 'no known sensor'}: {units}, {clouds}.")
    if len(kinds) > 4:
        lines.append(f"The other scenes have {len(kinds) - 4:,} more such settings.")
    return lines
