"""The record of an update that is not published yet. The root group does not mention it."""

from __future__ import annotations

import math

import numpy as np
from pydantic import BaseModel, ValidationError

from raycd.core.hashing import hash_json
from raycd.cube.chunks import CODEC
from raycd.cube.manifest import Manifest
from raycd.cube.staging import StagingStore
from raycd.cube.store import UPDATE, Store


class Update(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    base: str  # `hash_version` of the published cube
    manifest: Manifest  # that it will publish
    prefix: str  # of its staged objects; unique, so that a reader never sees a later update's
    staged_steps: tuple[int, ...] | None  # None: the whole cube. Appended steps are not staged.
    encoded_left: bytes  # see `decode_left`

    def open_store(self, store: Store) -> Store:
        """Return the view of `store` that this update's workers write to."""
        if self.staged_steps == ():
            return store
        return StagingStore.from_store(store, self.prefix, self.staged_steps)

    def decode_left(self) -> np.ndarray:
        """Return bool (step, row, column): the chunks that were left when the last run began."""
        shape = self.manifest.chunk_grid_shape
        bits = np.frombuffer(CODEC.decode(self.encoded_left), np.uint8)
        return np.unpackbits(bits, count=math.prod(shape)).reshape(shape).astype(bool)


def encode_mask(mask: np.ndarray) -> bytes:
    return bytes(CODEC.encode(np.packbits(mask)))


def hash_version(manifest: Manifest | None) -> str:
    return hash_json(manifest and [manifest.fingerprint, manifest.digests])


def read_update(store: Store) -> Update | None:
    try:
        return Update.model_validate_json(store.get(UPDATE) or b"")
    except ValidationError:  # without the record, its staged work is recomputed
        return None


def write_update(store: Store, update: Update) -> None:
    store.put(UPDATE, update.model_dump_json().encode())
