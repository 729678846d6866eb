"""The record of finished work, kept so that a run can be killed between any two writes."""

from __future__ import annotations

import contextlib
import json
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

import numpy as np

from raycd.core.box import Box
from raycd.core.errors import StoreError
from raycd.cube import metadata, staging
from raycd.cube.chunks import DONE, Chunk, Record, parse_step
from raycd.cube.manifest import Manifest, mark, read_orphan_chunk_size
from raycd.cube.schema import LAYERS, Variable
from raycd.cube.staging import SCENES, STAGING
from raycd.cube.store import LEASE, PARTIAL, REQUESTS, ROOT_BACKUP, UPDATE, Store
from raycd.cube.update import Update, encode_mask, hash_version, read_update, write_update

FAILURES = "records/failures.json"
CLEARING = "clearing"  # the fingerprint of a cube without results that is being replaced
# These belong to the output and not to one version of the cube, so an overwrite keeps them.
_UNVERSIONED_PREFIXES = (LEASE, PARTIAL, ROOT_BACKUP, UPDATE, STAGING, "records/exports")
OWN_FOLDERS = (
    "records",
    *LAYERS,
    "shift",
    "covered",
    "time",
    "y",
    "x",
    "tie_y",
    "tie_x",
    "spatial_ref",
)


@dataclass(frozen=True)
class Failure:
    """One cause of failed work."""

    cause: str
    scene: str = ""  # the scene that could not be read, if that was the cause
    in_part: bool = False  # only some tiles of that scene
    blocks: int = 0  # counted once for each step


@dataclass(frozen=True)
class Ledger:
    """Takes the cube in `cube_store` from its `old` manifest to the `new` one.

    A complete cube is not altered until its `update` is complete too. Appended steps are written
    beyond the published shape, and replacements are staged. An incomplete cube changes in place.
    """

    store: Store  # for the workers: `cube_store`, with the staged keys redirected
    old: Manifest | None
    new: Manifest
    done: np.ndarray  # bool (step, row, column) of chunks
    stale: tuple[Record, ...]  # in `cube_store`
    cube_store: Store
    update: Update | None = None  # None if the cube changes in place
    previous_update: Update | None = None  # that an earlier run did not finish
    staged_records: tuple[Record, ...] = ()  # of `previous_update`, that are still valid

    @classmethod
    def read(
        cls,
        store: Store,
        old: Manifest | None,
        new: Manifest,
        covered: np.ndarray,
        digests: np.ndarray,
    ) -> Ledger:
        """Find out what is done already. This writes nothing."""

        def is_valid(record: Record) -> bool:
            chunk = record.chunk
            is_inside = all(index < size for index, size in zip(chunk, covered.shape, strict=True))
            return is_inside and covered[chunk] and digests[chunk] == record.digest

        is_orphan = old is None and read_orphan_chunk_size(store) is not None
        previous = read_update(store) if old or is_orphan else None
        done, found = np.zeros_like(covered), []
        if old and old.fingerprint == new.fingerprint:
            unsure = {*old.unfinished, *_changed_steps(old, new)}
            sure = [step for step in range(len(old.digests)) if step not in unsure]
            done[sure] = covered[sure]
            new = new.replace(counts={s: old.counts[s] for s in sure if s in old.counts})
            found = records(store, {*unsure, *_get_unpublished_steps(old, new, previous)})
            is_replaced = False
        elif is_orphan:  # a record's digest covers the settings, so a match identifies the job
            found = [record for key in store.keys(DONE) if (record := Record.at(key))]
            is_replaced = not found or not all(map(is_valid, found))
            found = [] if is_replaced else found
        else:
            is_replaced = old is not None and holds_results(store, old)

        update, work_store, staged = None, store, []
        if is_replaced or (old and old.complete):
            update = _make_update(old, new, previous, is_replaced)
            work_store = update.open_store(store)
            if previous and previous.prefix == update.prefix:
                steps = range(len(done)) if update.staged_steps is None else update.staged_steps
                staged = list(filter(is_valid, records(work_store, steps)))
        for record in (*filter(is_valid, found), *staged):
            done[record.chunk] = True
        stale = tuple(record for record in found if not is_valid(record))
        unfinished = np.flatnonzero((covered > done).any(axis=(1, 2))).tolist()
        new = new.replace(unfinished=tuple(unfinished))
        return cls(work_store, old, new, done, stale, store, update, previous, tuple(staged))

    @property
    def is_current(self) -> bool:
        """Whether the cube is complete, and made from just these settings and scenes."""
        return self._is_published and self.previous_update is None

    @property
    def replaces_orphan(self) -> bool:
        """Whether the output is a cube without a root group, whose records are another job's."""
        return self.old is None and self.update is not None

    @property
    def modified_steps(self) -> list[int]:
        """The steps that are unfinished, or whose scenes differ from the published step's."""
        published = dict(enumerate(self.old.digests if self.old else ()))
        changed = (n for n, digest in enumerate(self.new.digests) if published.get(n) != digest)
        return sorted({*changed, *self.new.unfinished})

    def begin(self, variables: Mapping[str, Variable], covered: np.ndarray) -> None:
        """Delete the stale work of earlier runs, and record what this run is going to write."""
        store, old = self.cube_store, self.old
        store.delete([FAILURES])  # first, so a run that may not delete changes nothing
        if self.previous_update:
            metadata.restore_metadata(store)
        if old:
            self._delete_stale_work(old)
        elif not self.update:
            mark(store, self.new)  # so that whatever is written next lies in a raycd cube
        if old or self.update:
            self._delete_stale_staged_objects()
        if self.update and not self._is_published:
            fields = {"manifest": self.new, "encoded_left": encode_mask(covered > self.done)}
            write_update(store, self.update.model_copy(update=fields))
        elif self.previous_update:
            store.delete([UPDATE])
        if not self.update:
            metadata.write_metadata(store, metadata.encode_metadata(self.new, variables, covered))

    def end(self, failures: Sequence[Failure]) -> Manifest:
        """Record why the run could not finish. A published version stays as it is."""
        listed = json.dumps([asdict(failure) for failure in failures]).encode()
        with contextlib.suppress(StoreError):  # the store itself may be what failed
            self.cube_store.put(FAILURES, listed)
        return self.new

    def publish(self, variables: Mapping[str, Variable], covered: np.ndarray) -> Manifest:
        """Make the new version, whose chunks are all stored, the cube. Return its manifest."""
        store, update = self.cube_store, self.update
        if self.old and self._is_published:
            return self.old
        store.delete(store.keys(PARTIAL))
        if update and update.staged_steps != ():
            return self._switch_version(update, variables, covered)
        manifest = self._make_complete_manifest(store)
        if self.old and update:
            first_step = len(self.old.digests)
            metadata.write_appended_metadata(store, manifest, variables, covered, first_step)
            store.delete([UPDATE])
        else:
            mark(store, manifest)
        return manifest

    @property
    def _is_published(self) -> bool:
        return bool(self.old and self.old.complete and self.old.digests == self.new.digests)

    def _switch_version(
        self, update: Update, variables: Mapping[str, Variable], covered: np.ndarray
    ) -> Manifest:
        store, prefix = self.cube_store, update.prefix
        if update.staged_steps is None:
            replaced_keys = _list_versioned_keys(store)
        else:
            replaced_keys = self._find_stale_keys(update.staged_steps)
            replaced_keys += _keys(store, metadata.GROWING_ARRAYS)
        obsolete_keys = set(replaced_keys).difference(staging.list_staged_keys(store, prefix))
        overlay = staging.OverlayStore.from_store(store, prefix, obsolete_keys)
        manifest = self._make_complete_manifest(overlay)
        objects = metadata.encode_metadata(manifest, variables, covered)
        staging.commit_switch(store, prefix, manifest, objects, obsolete_keys - set(objects))
        staging.finish_switch(store, prefix)
        return manifest

    def _make_complete_manifest(self, store: Store) -> Manifest:
        def count_pixels(step: int) -> tuple[int, int]:
            # A chunk that was computed twice at reduced precision may have two records.
            found = {r.chunk: r.counts for r in records(store, [step]) if r.counts}.values()
            return sum(changed for changed, _ in found), sum(answered for _, answered in found)

        steps = [step for step in range(len(self.done)) if step not in self.new.counts]
        with ThreadPoolExecutor(REQUESTS) as threads:
            found = dict(zip(steps, threads.map(count_pixels, steps), strict=True))
        counts = dict(sorted((self.new.counts | found).items()))
        return self.new.replace(complete=True, unfinished=(), counts=counts)

    def _delete_stale_work(self, old: Manifest) -> None:
        """Delete the objects in `cube_store` that are stale, and that no complete version has."""
        store = self.cube_store
        if old.fingerprint == self.new.fingerprint:
            steps = {*_get_unpublished_steps(old, self.new, self.previous_update)}
            if not self.update:
                unfinished = {*old.unfinished, *_changed_steps(old, self.new)}
                mark(store, old.replace(unfinished=tuple(sorted(unfinished))))
                steps |= unfinished
            keys = self._find_stale_keys(steps)
            store.delete([key for key in keys if key.startswith(DONE)])  # before their chunks
            store.delete([key for key in keys if not key.startswith(DONE)])
        elif not self.update:
            every_step = tuple(range(len(old.digests)))
            mark(store, old.replace(fingerprint=CLEARING, complete=False, unfinished=every_step))
            store.delete(_list_versioned_keys(store))

    def _find_stale_keys(self, steps: Collection[int]) -> list[str]:
        """Return the stale records of `steps` in `cube_store`, and the chunks without a record."""
        stale = [record.key for record in self.stale if record.chunk.step in steps]
        names = (*self.new.layers, "shift")
        stored = _keys(self.cube_store, (f"{name}/c/{step}" for step in steps for name in names))
        valid_keys = self._get_chunk_keys(
            Chunk(step, row, column)
            for step in steps
            if step < len(self.done)
            for row, column in np.argwhere(self.done[step]).tolist()
        )
        return stale + [key for key in stored if key not in valid_keys]

    def _delete_stale_staged_objects(self) -> None:
        store, update = self.cube_store, self.update
        valid_keys = self._get_chunk_keys(record.chunk for record in self.staged_records)
        valid_keys |= {record.key for record in self.staged_records}

        def is_stale(staged_key: str) -> bool:
            if not update or not staged_key.startswith(f"{update.prefix}/"):
                return True
            key = staged_key.removeprefix(f"{update.prefix}/")
            if parse_step(key) is not None:
                return key not in valid_keys
            # The records of alignment and calibration are validated by their own digests.
            return not key.startswith("records/") or key.startswith(SCENES)

        keys = list(filter(is_stale, store.keys(STAGING)))
        store.delete([key for key in keys if DONE in key])  # before their chunks
        store.delete([key for key in keys if DONE not in key])
        store.remove_empty_directories(STAGING)

    def _get_chunk_keys(self, chunks: Iterable[Chunk]) -> set[str]:
        layers, side, grid = self.new.layers, self.new.chunk, Box.of(self.new.shape)
        return {key for one in chunks for key in (*map(one.key, layers), *one.shifts(side, grid))}


def records(store: Store, steps: Iterable[int]) -> list[Record]:
    keys = _keys(store, (f"{DONE}/{step}" for step in steps))
    return [record for key in keys if (record := Record.at(key))]


def failures(store: Store) -> list[Failure]:
    return [Failure(**failure) for failure in json.loads(store.get(FAILURES) or "[]")]


def exclusion(manifest: Manifest, failed: Sequence[Failure]) -> tuple[str, ...]:
    """The job's `exclude` with the scenes that failed added, or nothing if none did."""
    scenes = sorted({failure.scene for failure in failed if failure.scene})
    return (*manifest.job["exclude"], *scenes) if scenes else ()


def holds_results(store: Store, manifest: Manifest) -> bool:
    if manifest.fingerprint == CLEARING:
        return False
    steps = range(len(manifest.digests))
    return manifest.complete or any(store.keys(f"{DONE}/{step}") for step in steps)


def _make_update(
    old: Manifest | None, new: Manifest, previous: Update | None, is_replaced: bool
) -> Update:
    """Return the update from `old` to `new`, which continues `previous` if it can."""
    base, prefix = hash_version(old), f"{STAGING}/{uuid.uuid4().hex[:16]}"
    if previous and previous.base == base:
        target = previous.manifest
        if (target.fingerprint, target.chunk) == (new.fingerprint, new.chunk):
            prefix = previous.prefix
    steps = tuple(_changed_steps(old, new)) if old and not is_replaced else None
    return Update(base=base, manifest=new, prefix=prefix, staged_steps=steps, encoded_left=b"")


def _get_unpublished_steps(old: Manifest, new: Manifest, previous: Update | None) -> range:
    """Return the steps beyond the published ones that this or an earlier update writes."""
    previous_count = len(previous.manifest.digests) if previous else 0
    return range(len(old.digests), max(len(new.digests), previous_count))


def _list_versioned_keys(store: Store) -> list[str]:
    return [key for key in _keys(store, OWN_FOLDERS) if not key.startswith(_UNVERSIONED_PREFIXES)]


def _changed_steps(old: Manifest, new: Manifest) -> list[int]:
    now = dict(enumerate(new.digests))
    return [step for step, digest in enumerate(old.digests) if now.get(step) != digest]


def _keys(store: Store, folders: Iterable[str]) -> list[str]:
    with ThreadPoolExecutor(REQUESTS) as threads:
        return [key for keys in threads.map(store.keys, folders) for key in keys]
