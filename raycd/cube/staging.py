"""Replaces published objects without exposing a mixture of two versions.

An update writes their replacements under a staging prefix. Once those are complete, one write of
the root group commits the *switch*: readers then see the staged objects over the published ones,
while the driver copies them into place. The copy is idempotent, so any later run can finish it.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from itertools import batched
from typing import Any

from raycd.core.errors import StoreError
from raycd.cube.chunks import parse_step
from raycd.cube.manifest import Manifest, write_root
from raycd.cube.store import LEASE, PARTIAL, REQUESTS, ROOT, UPDATE, Store

STAGING = "records/staging"
SCENES = "records/scenes"
SWITCH_ATTRIBUTE = "raycd_switch"  # of the root group: the staging prefix, during a switch
_OBSOLETE = "obsolete.json"  # under the prefix: the published keys that the new version lacks


@dataclass(frozen=True, kw_only=True)
class StagingStore(Store):
    """The writers' view of a cube: the staged keys lie under `prefix`."""

    prefix: str
    steps: frozenset[int] | None  # that are staged; None stages the whole cube

    @classmethod
    def from_store(cls, store: Store, prefix: str, steps: Collection[int] | None) -> StagingStore:
        staged_steps = None if steps is None else frozenset(steps)
        return cls(**_get_base_fields(store), prefix=prefix, steps=staged_steps)

    def _path(self, key: str) -> str:
        if self.steps is None:
            is_staged = not key.startswith((LEASE, PARTIAL))
        else:
            is_staged = key.startswith(SCENES) or parse_step(key) in self.steps
        return super()._path(f"{self.prefix}/{key}" if is_staged else key)


@dataclass(frozen=True, kw_only=True)
class OverlayStore(Store):
    """The readers' view of a cube during a switch. It stays valid when the switch is finished."""

    prefix: str
    obsolete_keys: frozenset[str]

    @classmethod
    def from_store(cls, store: Store, prefix: str, obsolete_keys: Collection[str]) -> OverlayStore:
        return cls(**_get_base_fields(store), prefix=prefix, obsolete_keys=frozenset(obsolete_keys))

    def get(self, key: str) -> bytes | None:
        if key in self.obsolete_keys:
            return None
        staged = None if key == ROOT else super().get(f"{self.prefix}/{key}")
        return super().get(key) if staged is None else staged

    def keys(self, directory: str) -> list[str]:
        staged = super().keys(f"{self.prefix}/{directory}")  # first, since they are deleted last
        published = set(super().keys(directory)) - self.obsolete_keys
        return sorted(published | {key.removeprefix(f"{self.prefix}/") for key in staged})


def list_staged_keys(store: Store, prefix: str) -> list[str]:
    """Return the keys that the objects under `prefix` will have once they are published."""
    keys = (key.removeprefix(f"{prefix}/") for key in store.keys(prefix))
    return [key for key in keys if key not in (ROOT, _OBSOLETE)]


def read_obsolete_keys(store: Store, prefix: str) -> list[str] | None:
    content = store.get(f"{prefix}/{_OBSOLETE}")
    return json.loads(content) if content else None


def commit_switch(
    store: Store,
    prefix: str,
    manifest: Manifest,
    metadata: Mapping[str, bytes],
    obsolete_keys: Collection[str],
) -> None:
    """Make the staged version, which `manifest` and `metadata` describe, the cube's current one."""
    store.put_many({f"{prefix}/{key}": content for key, content in metadata.items()})
    store.put(f"{prefix}/{_OBSOLETE}", json.dumps(sorted(obsolete_keys)).encode())
    root = json.loads(metadata[ROOT])
    root["attributes"] = manifest.replace(complete=False).attributes | {SWITCH_ATTRIBUTE: prefix}
    root["consolidated_metadata"]["metadata"] = {}  # other Zarr readers must not see a mixture
    write_root(store, json.dumps(root).encode())


def finish_switch(store: Store, prefix: str) -> None:
    """Copy a committed version into place. Its root group goes last."""
    root, obsolete_keys = store.get(f"{prefix}/{ROOT}"), read_obsolete_keys(store, prefix)
    if not root or obsolete_keys is None:
        raise make_lost_staging_error(store, prefix)
    store.delete(obsolete_keys)
    with ThreadPoolExecutor(REQUESTS) as threads:
        for keys in batched(list_staged_keys(store, prefix), 1024):
            list(threads.map(lambda key: store.copy(f"{prefix}/{key}", key), keys))
    write_root(store, root)
    store.delete(store.keys(STAGING))
    store.remove_empty_directories(STAGING)
    store.delete([UPDATE])


def make_lost_staging_error(store: Store, prefix: str) -> StoreError:
    return StoreError(
        f"{store.url} is switching to the version in {prefix}, which is missing. Restore that "
        "directory, or delete the cube and run its job again."
    )


def _get_base_fields(store: Store) -> dict[str, Any]:
    """Return the arguments of a plain Store, since `store` may be an overlay itself."""
    return {field.name: getattr(store, field.name) for field in fields(Store)}
