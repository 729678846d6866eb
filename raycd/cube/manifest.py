"""What a cube says about itself, in the attributes of its root group."""

from __future__ import annotations

import json
from typing import Any

from pydantic import BaseModel, ValidationError

from raycd.core.errors import JobError
from raycd.cube.schema import FORMAT_VERSION
from raycd.cube.store import ROOT, ROOT_BACKUP, Store


class Manifest(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    complete: bool = False
    fingerprint: str  # of `settings`
    settings: dict[str, Any]  # whatever changes the pixels
    job: dict[str, Any]
    libraries: dict[str, str]
    layers: tuple[str, ...]
    channels: int
    dates: tuple[str, ...]  # all of them, the first included; for an undated input, its address
    area: int  # of all scenes on the grid, in pixels
    scenes: tuple[str, ...]  # digests of the addresses of a fair sample
    chunk: int
    block: int
    digests: tuple[str, ...]  # for each step, of all that it is computed from
    unfinished: tuple[int, ...]  # steps whose records must be listed to know what is done
    counts: dict[int, tuple[int, int]] = {}  # changed and answered pixels of finished steps

    @property
    def shape(self) -> tuple[int, int]:
        height, width = self.settings["grid"]["shape"]
        return height, width

    @property
    def chunk_grid_shape(self) -> tuple[int, int, int]:
        """The number of steps, and of rows and columns of chunks."""
        height, width = self.shape
        return len(self.digests), -(-height // self.chunk), -(-width // self.chunk)

    @property
    def is_aligned(self) -> bool:
        return "max_shift" in self.settings["align"]

    @property
    def attributes(self) -> dict[str, Any]:
        return {"raycd": self.model_dump(mode="json")}

    def replace(self, **changes: Any) -> Manifest:
        return self.model_copy(update=changes)


def read_root(store: Store) -> tuple[dict[str, Any], bool]:
    """Return the root group's metadata, or {}, and whether it had to be read from the backup."""
    if (root := _read_json_object(store, ROOT)) is not None:
        return root, False
    backup = _read_json_object(store, ROOT_BACKUP)
    return backup or {}, bool(backup)


def write_root(store: Store, content: bytes) -> None:
    """The backup goes first, so it is never older than the root group."""
    for key in (ROOT_BACKUP, ROOT):
        store.check_lease()
        store.put(key, content)


def read_manifest(store: Store) -> Manifest | None:
    """The manifest of the cube in `store`, or None if there is no raycd cube."""
    return parse_manifest(read_root(store)[0], store.url)


def parse_manifest(root: dict[str, Any], url: str) -> Manifest | None:
    try:
        found = root["attributes"]["raycd"]
        version = found["format_version"]
    except (KeyError, TypeError):
        return None
    if version != FORMAT_VERSION:
        raise JobError(
            f"{url} has format version {version}, but this raycd knows {FORMAT_VERSION}. "
            "Upgrade raycd."
        )
    try:
        return Manifest.model_validate(found)
    except ValidationError:
        raise JobError(
            f"The raycd attributes of {url} were altered. Choose another output."
        ) from None


def require_manifest(store: Store) -> Manifest:
    if manifest := read_manifest(store):
        return manifest
    raise make_no_cube_error(store)


def make_no_cube_error(store: Store) -> JobError:
    if read_orphan_chunk_size(store):
        return JobError(
            f"{ROOT} of {store.url} is missing or damaged, and has no backup. Run the cube's job "
            "again to restore it."
        )
    return JobError(f"There is no raycd cube at {store.url}. Give the output of a raycd run.")


def read_orphan_chunk_size(store: Store) -> int | None:
    """Return the chunk size of an *orphan*: a cube that has lost its root group and the backup."""
    quality = _read_json_object(store, f"quality/{ROOT}")
    if not quality or not all(store.exists(f"{name}/{ROOT}") for name in ("records", "covered")):
        return None
    if _read_json_object(store, ROOT) is not None:
        return None
    return quality["chunk_grid"]["configuration"]["chunk_shape"][-1]


def mark(store: Store, manifest: Manifest) -> None:
    """Replace the manifest, and leave the rest of the root group as it is."""
    root = read_root(store)[0] or {"zarr_format": 3, "node_type": "group"}
    root["attributes"] = root.get("attributes", {}) | manifest.attributes
    write_root(store, json.dumps(root).encode())


def _read_json_object(store: Store, key: str) -> dict[str, Any] | None:
    try:
        document = json.loads(store.get(key) or b"")
    except ValueError:
        return None
    return document if isinstance(document, dict) else None
