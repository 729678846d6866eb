"""The version of a cube that a reader opened, and the check that it is still the stored one."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from raycd.core.errors import RaycdError
from raycd.cube import staging
from raycd.cube.manifest import (
    Manifest,
    make_no_cube_error,
    parse_manifest,
    read_manifest,
    read_root,
    write_root,
)
from raycd.cube.store import ROOT, Store


class CubeChangedError(RaycdError):
    """A run replaced part of a cube after it was opened."""


@dataclass(frozen=True)
class Snapshot:
    store: Store  # an overlay during a switch
    manifest: Manifest
    root: dict[str, Any]  # the root group's metadata
    is_root_damaged: bool

    @property
    def needs_repair(self) -> bool:
        return self.is_root_damaged or isinstance(self.store, staging.OverlayStore)


def read_snapshot(store: Store) -> Snapshot | None:
    """Return the current version of the cube in `store`, or None if there is no raycd cube."""
    previous_prefix = None
    while True:
        root, is_damaged = read_root(store)
        if not (manifest := parse_manifest(root, store.url)):
            return None
        if not (prefix := root["attributes"].get(staging.SWITCH_ATTRIBUTE)):
            return Snapshot(store, manifest, root, is_damaged)
        content = store.get(f"{prefix}/{ROOT}")
        obsolete_keys = staging.read_obsolete_keys(store, prefix)
        if content and obsolete_keys is not None:
            overlay = staging.OverlayStore.from_store(store, prefix, obsolete_keys)
            manifest = manifest.replace(complete=True)
            return Snapshot(overlay, manifest, json.loads(content), is_damaged)
        if prefix == previous_prefix:
            raise staging.make_lost_staging_error(store, prefix)
        previous_prefix = prefix  # the switch has ended since the root was read


def require_snapshot(store: Store) -> Snapshot:
    if snapshot := read_snapshot(store):
        return snapshot
    raise make_no_cube_error(store)


def repair_cube(store: Store) -> None:
    """Finish an interrupted switch, or restore a damaged root group. `store` holds the lease."""
    root, is_damaged = read_root(store)
    if prefix := root.get("attributes", {}).get(staging.SWITCH_ATTRIBUTE):
        staging.finish_switch(store, prefix)
    elif is_damaged:
        write_root(store, json.dumps(root).encode())


class VersionGuard:
    """Call `check_steps` after a read: a run updates the root group before it replaces a chunk."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest
        self._cache: tuple[str | None, frozenset[int] | None] = None, None

    def check_steps(self, steps: Iterable[int]) -> None:
        """Raise CubeChangedError if the cube's settings, or any of `steps`, have been replaced."""
        etag, (cached_etag, valid_steps) = self._store.get_etag(ROOT), self._cache
        if etag is None or etag != cached_etag:
            valid_steps = self._find_valid_steps()
            self._cache = etag, valid_steps
        if valid_steps is None or not valid_steps.issuperset(steps):
            raise CubeChangedError(
                f"A run changed {self._store.url} after it was opened for reading. Open or export "
                "it again."
            )

    def _find_valid_steps(self) -> frozenset[int] | None:
        opened, current = self._manifest, read_manifest(self._store)
        if not current or current.fingerprint != opened.fingerprint:
            return None
        if current.chunk != opened.chunk:  # overwritten twice, and back to the same settings
            return None
        digests = enumerate(zip(opened.digests, current.digests, strict=False))
        same_steps = frozenset(step for step, (before, after) in digests if before == after)
        return same_steps - (set(current.unfinished) - set(opened.unfinished))
