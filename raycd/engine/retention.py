"""Keeps a cube's steps when their scenes expire from the inputs.

The cube lists the scenes that it was made from. One that has gone stays in the stack without
pixels, with its digest and its box, so no chunk's digest changes.
"""

from __future__ import annotations

import datetime as dt
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from raycd.core.box import Box
from raycd.core.errors import JobError, some
from raycd.core.hashing import hash_json
from raycd.cube import story
from raycd.cube.chunks import CODEC
from raycd.cube.manifest import Manifest
from raycd.cube.store import Store
from raycd.engine import continuity
from raycd.job import Job
from raycd.pipeline.scene_index import hash_scene
from raycd.pipeline.spec import Pipeline
from raycd.sources import Stack
from raycd.sources.exclusion import Exclusion
from raycd.sources.listing import common_folder
from raycd.sources.mosaic import Date, Placed

DIRECTORY = "records/inventory"
REMEDY = (
    "Restore them, or start a new output. --prune drops their steps and computes the others again, "
    "and needs --overwrite too if that is over half of the cube."
)

log = logging.getLogger("raycd")


class InventoryEntry(NamedTuple):
    """One scene of a cube. The order of the fields is that of the stored list."""

    id: str
    address: str
    item: str
    digest: str
    box: Box


type Inventory = dict[dt.date, list[InventoryEntry]]


def write_inventory(store: Store, old: Manifest | None, new: Manifest, pipeline: Pipeline) -> None:
    """Store the scenes of the new manifest, and keep those of the old one until the next run."""
    stack = pipeline.alignment.stack if pipeline.alignment else pipeline.stack
    dates = {
        str(date.day): [_make_entry(placed) for placed in date.scenes]
        for date in stack.dates
        if isinstance(date.day, dt.date)
    }
    store.put(_get_key(new), CODEC.encode(json.dumps(dates).encode()))
    in_use = {_get_key(manifest) for manifest in (old, new) if manifest}
    store.delete([key for key in store.keys(DIRECTORY) if key not in in_use])


def restore_expired_scenes(job: Job, stack: Stack, store: Store, old: Manifest) -> Stack:
    """Return `stack` with the cube's scenes that it lacks, and that the job does not exclude."""
    if not isinstance(stack.dates[0].day, dt.date) or _is_undated(old):
        return stack
    if (inventory := _read_inventory(store, old)) is None:
        return stack
    exclusion, dates = _get_exclusion(job), {date.day: date for date in stack.dates}
    ids = {entry.address: entry.id for entries in inventory.values() for entry in entries}
    excluded = _find_excluded(exclusion, ids)
    for day, entries in inventory.items():
        kept = [e for e in entries if e.address not in excluded]
        if kept and not exclusion.drops_day(day):
            date = dates.get(day, Date(day, ()))
            template = (date.scenes or stack.dates[0].scenes)[0]
            if scenes := _merge_scenes(date, kept, template):
                dates[day] = replace(date, scenes=scenes)
    stack = replace(stack, dates=tuple(dates[day] for day in sorted(dates)))
    if expired := [d.day for d in stack.dates if any(p.scene.is_expired for p in d.scenes)]:
        note = f"Kept, although their scenes have left the inputs: {some(expired, 5)}."
        return replace(stack, notes=(*stack.notes, note))
    return stack


def report_dropped_dates(job: Job, stack: Stack, old: Manifest, store: Store) -> None:
    """Name the cube's dates that the update drops, and refuse it unless the job asks for that."""
    kept = set(continuity.date_names(stack))
    if not (dropped := [name for name in old.dates if name not in kept]) or _is_undated(old):
        return
    exclusion = _get_exclusion(job)
    sources = {name: story.sources(store, index) for index, name in enumerate(old.dates)}
    excluded = _find_excluded(exclusion, {s.address: s.id for s in chain(*sources.values())})

    def is_excluded(name: str) -> bool:
        addresses = {source.address for source in sources[name]}
        has_only_excluded = bool(addresses) and addresses <= excluded
        return has_only_excluded or exclusion.drops_day(dt.date.fromisoformat(name))

    unasked = [name for name in dropped if not is_excluded(name)]
    if unasked and not (job.prune or job.overwrite):
        raise JobError(
            f"The inputs lack {some(unasked, 5)}, and {store.url} has no inventory of those scenes "
            f"to continue from, so it is left as it is. {REMEDY}"
        )
    log.warning("Dropping from the cube: %s.", some(dropped, 20))


def check_recomputable(
    pipeline: Pipeline, chunks_left: np.ndarray, old: Manifest, url: str
) -> None:
    """Refuse to compute a chunk without its own date's scene, or that which it is compared with.

    Args:
        pipeline: The job.
        chunks_left: bool (step, row, column).
        old: The cube's manifest, which has the job's fingerprint.
        url: The cube's address, for the message.
    """
    dates, needed, chunk = pipeline.stack.dates, set(), old.chunk
    is_live = (any(not placed.scene.is_expired for placed in date.scenes) for date in dates)
    first_live = list(is_live).index(True)
    for step in np.flatnonzero(chunks_left.any(axis=(1, 2))).tolist():
        # After a gap longer than the retention, a new date starts the history afresh.
        is_restart = step + 1 == first_live and pipeline.pairing.baseline is None
        is_restart &= str(dates[step + 1].day) > old.dates[-1]
        compared = () if is_restart else pipeline.pairing.get_history_dates(step + 1)[-1:]
        if is_restart:
            log.warning("No earlier scene is left to compare %s with.", dates[step + 1].day)
        for index in (step + 1, *compared):
            expired = tuple(placed for placed in dates[index].scenes if placed.scene.is_expired)
            date = replace(dates[index], scenes=expired)
            if expired and (chunks_left[step] & pipeline.crop.find_covered(date, chunk)).any():
                needed.add(str(date.day))
    if needed:
        raise JobError(
            f"Updating {url} needs the scenes of {some(sorted(needed), 5)}, which have left the "
            f"inputs, so it is left as it is. {REMEDY}"
        )


def _is_undated(manifest: Manifest) -> bool:
    """Undated inputs, named "position: address", are a list and not an archive. None expires."""
    return ":" in manifest.dates[0]


def _find_excluded(exclusion: Exclusion, ids: dict[str, str]) -> set[str]:
    """Return the excluded addresses among those that `ids` maps to their scenes' ids."""
    by_id = {address for address, scene_id in ids.items() if exclusion.drops_id(scene_id)}
    return by_id | exclusion.dropped_paths(ids, common_folder(list(ids)))


def _get_exclusion(job: Job) -> Exclusion:
    """Unlike `exclude`, `start` and `end` drop no step."""
    return Exclusion.of(job.model_copy(update={"start": None, "end": None}))


def _merge_scenes(
    date: Date, entries: Sequence[InventoryEntry], template: Placed
) -> tuple[Placed, ...] | None:
    """Return the date's scenes with the expired ones, or None if none has expired."""
    live = {placed.scene.address: placed for placed in date.scenes}
    known = {entry.address for entry in entries}
    added = [placed for address, placed in live.items() if address not in known]

    def is_replaced(entry: InventoryEntry) -> bool:
        """A scene that was moved or reprocessed has another address, and the same ground."""
        return any((placed.box & entry.box).area > 0.9 * entry.box.area for placed in added)

    def make_expired(entry: InventoryEntry) -> Placed:
        scene = replace(
            template.scene, id=entry.id, address=entry.address, item=entry.item, day=date.day,
            expired_digest=entry.digest,
        )  # fmt: skip
        return Placed(scene, entry.box)

    kept = [entry for entry in entries if entry.address in live or not is_replaced(entry)]
    if all(entry.address in live for entry in kept):
        return None
    return (*(live.get(entry.address) or make_expired(entry) for entry in kept), *added)


def _make_entry(placed: Placed) -> InventoryEntry:
    scene = placed.scene
    return InventoryEntry(scene.id, scene.address, scene.item, hash_scene(scene), placed.box)


def _read_inventory(store: Store, manifest: Manifest) -> Inventory | None:
    try:
        dates = json.loads(bytes(CODEC.decode(store.get(_get_key(manifest)) or b"")))
    except (RuntimeError, ValueError):  # missing or damaged
        return None
    return {
        dt.date.fromisoformat(day): [InventoryEntry._make([*e[:4], Box(*e[4])]) for e in entries]
        for day, entries in dates.items()
    }


def _get_key(manifest: Manifest) -> str:
    return f"{DIRECTORY}/{hash_json(manifest.digests)}"
