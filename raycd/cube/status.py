"""How far a stored cube has come, and whether its chunks are intact."""

from __future__ import annotations

import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from raycd.core.box import Box
from raycd.cube import ledger
from raycd.cube.chunks import SHIFT_NODES, Chunk, in_blocks, is_intact
from raycd.cube.lease import back_off_if_held, holder, lease
from raycd.cube.ledger import Failure
from raycd.cube.manifest import Manifest, mark
from raycd.cube.metadata import get_array_metadata, get_chunk_shape, read_covered
from raycd.cube.schema import LAYERS
from raycd.cube.snapshot import Snapshot, repair_cube, require_snapshot
from raycd.cube.store import REQUESTS, ROOT, Store
from raycd.cube.update import hash_version, read_update


@dataclass(frozen=True)
class Status:
    """A block counts once for each step. Those that no scene touches count as done.

    While an update is unpublished, `complete` is False and the counts are those of the update.
    """

    output: str
    complete: bool
    blocks_total: int
    blocks_done: int
    blocks_left: int  # the failed ones included
    blocks_failed: int
    failures: tuple[Failure, ...]
    exclude: tuple[str, ...]  # the setting that would drop the scenes which failed
    damaged: tuple[str, ...]  # objects that verifying found missing or corrupt
    holder: str | None  # the run that holds the lease
    published_date: str | None = None  # the last date of the complete version that readers see


def status(store: Store, verify: bool = False) -> Status:
    """With `verify`, read every object back, and have the next run redo the damaged ones."""
    snapshot = require_snapshot(store)
    manifest = snapshot.manifest
    if verify:
        back_off_if_held(store)
    covered, done = progress(snapshot.store, manifest)
    described = _damaged_descriptions(snapshot) if verify else []
    broken = _damaged_chunks(snapshot.store, manifest, done) if verify else {}
    if described or broken:
        with lease(store) as held:
            unchanged = require_snapshot(held).manifest == manifest
            if unchanged:
                repair_cube(held)
                manifest = _disown(held, manifest, set(broken))
        if not unchanged:  # what looked like damage may have been another run's work
            return status(store, verify)
        for chunk in broken:
            done[chunk] = False
    described += [ROOT] if snapshot.is_root_damaged else []
    damaged = dict.fromkeys(itertools.chain(described, *broken.values()))

    pending = _read_pending_work(store, manifest)
    target, chunks_left = pending or (manifest, covered > done)
    left = in_blocks(chunks_left, target.block // target.chunk)
    failures = tuple(ledger.failures(store))
    return Status(
        output=store.url,
        complete=manifest.complete and not pending and not snapshot.needs_repair,
        blocks_total=left.size,
        blocks_done=int((~left).sum()),
        blocks_left=int(left.sum()),
        blocks_failed=sum(failure.blocks for failure in failures),
        failures=failures,
        exclude=ledger.exclusion(target, failures),
        damaged=tuple(damaged),
        holder=holder(store),
        published_date=manifest.dates[-1].partition(":")[0] if manifest.complete else None,
    )


def progress(store: Store, manifest: Manifest) -> tuple[np.ndarray, np.ndarray]:
    """bool (step, row, column): the chunks that a scene touches, and those that are computed."""
    covered = read_covered(store, manifest)
    if covered is None:  # as when a run was killed at its start
        covered = np.ones(manifest.chunk_grid_shape, bool)
    done = covered.copy()
    done[list(manifest.unfinished)] = False
    for record in ledger.records(store, manifest.unfinished):
        done[record.chunk] = True
    return covered, done


def _read_pending_work(store: Store, published: Manifest) -> tuple[Manifest, np.ndarray] | None:
    """Return the manifest of the unpublished update, and a mask of the chunks that it has left."""
    update = read_update(store)
    if not update or update.base != hash_version(published):
        return None
    left = update.decode_left()
    for record in ledger.records(update.open_store(store), update.manifest.unfinished):
        left[record.chunk] = False
    return update.manifest, left


def _damaged_descriptions(snapshot: Snapshot) -> list[str]:
    """Each array's metadata and each coordinate, checked against the root's copy."""
    store, arrays, damaged = snapshot.store, get_array_metadata(snapshot.root), []
    for name in (*arrays, "records") if arrays else ():
        try:
            json.loads(store.get(f"{name}/{ROOT}") or "")
        except ValueError:
            damaged.append(f"{name}/{ROOT}")
    for name, array in arrays.items():
        if name not in (*LAYERS, "shift"):
            chunk_shape = get_chunk_shape(array)
            size = math.prod(chunk_shape) * np.dtype(array["data_type"]).itemsize
            counts = (-(-n // side) for n, side in zip(array["shape"], chunk_shape, strict=True))
            keys = ("/".join([name, "c", *map(str, index)]) for index in np.ndindex(*counts))
            damaged += [key for key in keys if not is_intact(store, key, size)]
    return damaged


def _damaged_chunks(store: Store, manifest: Manifest, done: np.ndarray) -> dict[Chunk, list[str]]:
    side, aligned = manifest.chunk, manifest.is_aligned
    planes = {"values": manifest.channels}

    def damage(chunk: Chunk) -> tuple[Chunk, list[str]]:
        sizes = {
            chunk.key(name): planes.get(name, 1) * side**2 * np.dtype(LAYERS[name].dtype).itemsize
            for name in manifest.layers
        }
        if aligned:
            sizes |= dict.fromkeys(chunk.shifts(side, Box.of(manifest.shape)), 8 * SHIFT_NODES**2)
        return chunk, [key for key, size in sizes.items() if not is_intact(store, key, size)]

    chunks = (Chunk(*map(int, index)) for index in np.argwhere(done))
    with ThreadPoolExecutor(REQUESTS) as threads:
        found = (threads.map(damage, batch) for batch in itertools.batched(chunks, 1024))
        return {chunk: keys for batch in found for chunk, keys in batch if keys}


def _disown(store: Store, manifest: Manifest, chunks: set[Chunk]) -> Manifest:
    steps = {chunk.step for chunk in chunks}
    manifest = manifest.replace(
        complete=False, unfinished=tuple(sorted({*manifest.unfinished, *steps}))
    )
    mark(store, manifest)
    store.delete([record.key for record in ledger.records(store, steps) if record.chunk in chunks])
    return manifest
