"""The cube's Zarr metadata and coordinates, which only the driver writes."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from raycd.cube.chunks import CODEC, SHIFT_NODES
from raycd.cube.manifest import Manifest, read_root, write_root
from raycd.cube.schema import Variable, coordinate
from raycd.cube.store import ROOT, ROOT_BACKUP, Store

# An append extends these and keeps their chunk shape, so the published metadata still reads them.
GROWING_ARRAYS = ("time", "covered")
MAX_CHUNK_STEPS, MAX_CHUNK_ELEMENTS = 1024, 2**22


def write_metadata(store: Store, objects: Mapping[str, bytes]) -> None:
    """Write the result of `encode_metadata`. The root goes last, and has all arrays' metadata."""
    store.put_many({key: content for key, content in objects.items() if key != ROOT})
    write_root(store, objects[ROOT])


def write_appended_metadata(
    store: Store,
    manifest: Manifest,
    variables: Mapping[str, Variable],
    covered: np.ndarray,
    first_step: int,
) -> None:
    """Publish the steps from `first_step` on. No write before the root's alters earlier steps."""
    published = get_array_metadata(read_root(store)[0])
    chunk_steps = {
        name: get_chunk_shape(published[name])[0] for name in GROWING_ARRAYS if name in published
    }
    objects = encode_metadata(manifest, variables, covered, chunk_steps)

    def is_new_chunk(key: str) -> bool:
        name, *parts = key.split("/")
        if name not in GROWING_ARRAYS or parts == [ROOT]:
            return False
        return name not in chunk_steps or int(parts[1]) >= first_step // chunk_steps[name]

    # Readers that ignore consolidated metadata must find the chunks before the larger shapes.
    store.put_many({key: content for key, content in objects.items() if is_new_chunk(key)})
    write_metadata(store, {key: content for key, content in objects.items() if key.endswith(ROOT)})


def restore_metadata(store: Store) -> None:
    """Revert what an interrupted publication wrote ahead of the root group."""
    root = read_root(store)[0]
    objects = {f"{name}/{ROOT}": array for name, array in get_array_metadata(root).items()}
    objects |= {ROOT_BACKUP: root} if root else {}
    store.put_many({key: json.dumps(document).encode() for key, document in objects.items()})


def get_array_metadata(root: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the consolidated metadata of each array, by name."""
    nodes = (root.get("consolidated_metadata") or {}).get("metadata", {})
    return {name: node for name, node in nodes.items() if node["node_type"] == "array"}


def get_chunk_shape(array: Mapping[str, Any]) -> list[int]:
    return array["chunk_grid"]["configuration"]["chunk_shape"]


def read_covered(store: Store, manifest: Manifest) -> np.ndarray | None:
    """Return bool (step, row, column) of the chunks that a scene touches, or None if damaged."""
    step_count, *shape = manifest.chunk_grid_shape
    parts: list[np.ndarray] = []
    try:
        while (stored_steps := sum(map(len, parts))) < step_count:
            content = CODEC.decode(store.get(f"covered/c/{len(parts)}/0/0") or b"")
            part = np.frombuffer(content, bool).reshape(-1, *shape)
            parts.append(part[: step_count - stored_steps])
    except (RuntimeError, ValueError, MemoryError):
        return None
    return np.concatenate(parts)


def encode_metadata(
    manifest: Manifest,
    variables: Mapping[str, Variable],
    covered: np.ndarray,
    chunk_steps: Mapping[str, int] | None = None,
) -> dict[str, bytes]:
    """Return all objects but the layers' chunks. `chunk_steps` fixes those of GROWING_ARRAYS."""
    import warnings

    import zarr
    from zarr.codecs import ZstdCodec

    objects: dict[str, Any] = {}
    group = zarr.create_group(objects, zarr_format=3, attributes=manifest.attributes)
    group.create_group("records")  # as a group, so that readers pass over it in silence
    coverage = coordinate(
        ("time", "chunk_y", "chunk_x"),
        covered.astype(np.uint8),
        long_name="1 where a scene of the date touches the chunk",
    )
    layer_sides = {"time": 1, "y": manifest.chunk, "x": manifest.chunk}
    layer_sides |= {"tie_y": SHIFT_NODES, "tie_x": SHIFT_NODES}
    for name, variable in {**variables, "covered": coverage}.items():
        sides = layer_sides if variable.data is None else {}
        if name in GROWING_ARRAYS:
            max_steps = max(MAX_CHUNK_ELEMENTS // math.prod(variable.shape[1:]), 1)
            sides = {"time": (chunk_steps or {}).get(name, min(max_steps, MAX_CHUNK_STEPS))}
        array = group.create_array(
            name,
            shape=variable.shape,
            chunks=tuple(map(sides.get, variable.dimensions, variable.shape)),
            dtype=variable.dtype,
            fill_value=variable.fill,
            compressors=ZstdCodec(level=CODEC.level, checksum=CODEC.checksum),
            dimension_names=variable.dimensions,
            attributes=variable.attributes,
            config={"write_empty_chunks": True},
        )
        if variable.data is not None:
            array[...] = variable.data
    with warnings.catch_warnings(action="ignore"):  # that the Zarr 3 spec does not have it yet
        zarr.consolidate_metadata(objects)
    return {key: buffer.to_bytes() for key, buffer in objects.items()}
