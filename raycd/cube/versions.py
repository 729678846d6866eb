"""Outputs with `{fingerprint}`: a cube for each set of settings, and a pointer to the latest."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from raycd.core.errors import JobError
from raycd.cube.manifest import read_root
from raycd.cube.store import ROOT, Store

PLACEHOLDER = "{fingerprint}"
LATEST = "latest"
_FINGERPRINT = "([0-9a-f]{16})"


@dataclass(frozen=True)
class Versions:
    """The cubes of one pattern. The pointer is a small file with `latest` for a fingerprint."""

    folder: Store  # the deepest that holds them all
    pattern: str  # within it

    @classmethod
    def at(cls, store: Store) -> Versions | None:
        """None for the address of one cube."""
        head, found, tail = store.url.partition(PLACEHOLDER)
        if not found:
            return None
        folder, _, start = head.rpartition("/")
        if folder.endswith(":/"):
            raise JobError(f"{store.url} has {found} in the bucket's name. Move it into the path.")
        return cls(Store.at(folder or "/", store.access), (start + found + tail).rstrip("/"))

    def cube(self, fingerprint: str) -> Store:
        return self.folder.inside(self._name(fingerprint))

    def fingerprints(self) -> list[str]:
        first = re.escape(self.pattern.partition("/")[0])
        wanted = re.compile(first.replace(re.escape(PLACEHOLDER), _FINGERPRINT))
        return [match[1] for name in self.folder.names() if (match := wanted.fullmatch(name))]

    def latest(self) -> str | None:
        name = self._name(LATEST)
        if pointer := _read_pointer(self.folder, name):
            return pointer[1]
        if self.folder.exists(name):
            raise JobError(
                f"{self.folder.url}/{name} exists and is not raycd's pointer to the latest cube, "
                "so it is left as it is. Move it, or choose another output."
            )
        return None

    def point_to(self, fingerprint: str, held: Store) -> None:
        """Move the pointer in one write, under the lease of the cube that it will name."""
        about = {"pattern": self.pattern, "fingerprint": fingerprint}
        pointer = {"cube": self._name(fingerprint), "raycd": about}
        held.check_lease()
        held.put_at(f"{self.folder.root}/{self._name(LATEST)}", json.dumps(pointer).encode())

    def _name(self, fingerprint: str) -> str:
        return self.pattern.replace(PLACEHOLDER, fingerprint)


def follow(store: Store) -> Store:
    """The cube that an address means: its own, or the latest of a pattern, pointer or folder."""
    if versions := Versions.at(store):
        if latest := versions.latest():
            return versions.cube(latest)
        cubes = map(versions.cube, versions.fingerprints())
        begun = [cube for cube in cubes if read_root(cube)[0]]
        return _only(store, begun)  # the first run has not ended
    if store.get(ROOT):
        return store
    folder, _, name = store.url.rstrip("/").rpartition("/")
    if LATEST in store.url and (cube := _target(Store.at(folder or "/", store.access), name)):
        return cube
    names = (name for name in store.names() if LATEST in name)
    keys = (key for name in names for key in store.keys(name) or [name])
    return _only(store, [cube for key in keys if (cube := _target(store, key))])


def _only(store: Store, cubes: list[Store]) -> Store:
    if len(cubes) > 1:
        urls = ", ".join(sorted(cube.url for cube in cubes))
        raise JobError(f"{store.url} may mean any of {urls}. Name one of them.")
    return cubes[0] if cubes else store


def _target(folder: Store, key: str) -> Store | None:
    """The cube that a pointer names, wherever their folder has been moved to."""
    if not (pointer := _read_pointer(folder, key)):
        return None
    pattern, fingerprint = pointer
    base = f"{folder.url.rstrip('/')}/{key}".rsplit("/", pattern.count("/") + 1)[0]
    return Versions(Store.at(base or "/", folder.access), pattern).cube(fingerprint)


def _read_pointer(folder: Store, key: str) -> tuple[str, str] | None:
    try:
        about = json.loads(folder.get(key) or "{}")["raycd"]
        return about["pattern"], about["fingerprint"]
    except (ValueError, KeyError, TypeError):
        return None
