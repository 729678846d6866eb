"""What is at a job's output before it runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from raycd.core.errors import JobError, StoreError
from raycd.cube.ledger import OWN_FOLDERS
from raycd.cube.manifest import Manifest, read_orphan_chunk_size
from raycd.cube.snapshot import Snapshot, read_snapshot
from raycd.cube.store import Store
from raycd.cube.update import read_update
from raycd.cube.versions import Versions
from raycd.job import Job
from raycd.storage import Access


@dataclass(frozen=True)
class Output:
    store: Store | None = None  # of a plain address
    versions: Versions | None = None  # of a pattern
    snapshots: dict[str, Snapshot] = field(default_factory=dict)  # by fingerprint, latest first
    latest: str | None = None

    @property
    def cubes(self) -> dict[str, Manifest]:
        return {name: snapshot.manifest for name, snapshot in self.snapshots.items()}

    @classmethod
    def read(cls, job: Job) -> Output:
        if not job.output:
            return cls()
        store = Store.at(job.output, Access.to_output(job))
        with wrong_output():
            if versions := Versions.at(store):
                latest = versions.latest()
                names = sorted(versions.fingerprints(), key=lambda name: (name != latest, name))
                found = {name: read_snapshot(versions.cube(name)) for name in names}
                return cls(None, versions, {k: cube for k, cube in found.items() if cube}, latest)
            cube = _cube_or_nothing(store)
        return cls(store, None, {cube.manifest.fingerprint: cube} if cube else {})

    def place(self, fingerprint: str) -> tuple[Store | None, Manifest | None]:
        """Where the cube with these settings goes, and the cube that is there now."""
        store, snapshot = self._locate_cube(fingerprint)
        if self.versions and store and not snapshot:
            with wrong_output():
                snapshot = _cube_or_nothing(store)
        return (snapshot.store, snapshot.manifest) if snapshot else (store, None)

    def read_chunk_size(self, fingerprint: str) -> int | None:
        """Return the chunk size of the stored work with these settings, published or not."""
        store, snapshot = self._locate_cube(fingerprint)
        if snapshot and snapshot.manifest.fingerprint == fingerprint:
            return snapshot.manifest.chunk
        if not store:
            return None
        with wrong_output():
            if not snapshot:
                return read_orphan_chunk_size(store)
            update = read_update(store)
        is_same = update and update.manifest.fingerprint == fingerprint
        return update.manifest.chunk if update and is_same else None

    def find_cube_to_repair(self, fingerprint: str) -> Store | None:
        """Return the target of these settings, if it has a damaged root or is in a switch."""
        store, snapshot = self._locate_cube(fingerprint)
        return store if snapshot and snapshot.needs_repair else None

    def _locate_cube(self, fingerprint: str) -> tuple[Store | None, Snapshot | None]:
        if self.versions:
            return self.versions.cube(fingerprint), self.snapshots.get(fingerprint)
        return self.store, next(iter(self.snapshots.values()), None)


@contextmanager
def wrong_output() -> Iterator[None]:
    """A store that refuses a run's first requests is a fault of the job."""
    try:
        yield
    except StoreError as error:
        raise JobError(str(error)) from error


def _cube_or_nothing(store: Store) -> Snapshot | None:
    cube = read_snapshot(store)
    if cube or store.is_vacant(OWN_FOLDERS):
        return cube
    if cube := read_snapshot(store):  # another run has begun it this moment
        return cube
    if read_orphan_chunk_size(store):
        return None
    raise JobError(
        f"{store.url} exists and is not a raycd cube, so it is left as it is. "
        "Choose another output."
    )
