"""Chunks and their records, which workers write straight to the store."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numcodecs import Zstd

from raycd.aligners.protocol import SPACING
from raycd.core.box import Box
from raycd.cube.schema import LAYERS, SHIFT_SQUARE, Layers
from raycd.cube.store import Store

CODEC = Zstd(level=1, checksum=True)
SHIFT_NODES = SHIFT_SQUARE // SPACING
DONE = "records/done"
_STEP_KEY = re.compile(rf"(?:(?:{'|'.join(LAYERS)}|shift)/c|{DONE})/(\d+)(?:/|$)")


def parse_step(key: str) -> int | None:
    """Return the step that a chunk, a record or their directory belongs to. None for other keys."""
    return int(match[1]) if (match := _STEP_KEY.match(key)) else None


class Chunk(NamedTuple):
    step: int
    row: int
    column: int

    def key(self, layer: str) -> str:
        channel = "0/" if "channel" in LAYERS[layer].dimensions else ""
        return f"{layer}/c/{self.step}/{channel}{self.row}/{self.column}"

    def box(self, size: int) -> Box:
        return Box(self.row, self.column, self.row + 1, self.column + 1).scaled(size)

    def shifts(self, size: int, within: Box) -> dict[str, Box]:
        """The key and the pixels of each chunk of `shift` that this one lies in."""
        squares = (self.box(size) & within).squares(SHIFT_SQUARE)
        return {
            f"shift/c/{self.step}/0/{box.top // SHIFT_SQUARE}/{box.left // SHIFT_SQUARE}": box
            for box in squares
        }


class Record(NamedTuple):
    """Proof that a chunk is stored. Its name says all, so a listing reads a thousand at once."""

    chunk: Chunk
    digest: int  # of the inputs that the chunk was computed from
    counts: tuple[int, ...] = ()  # its changed and answered pixels; older cubes have none

    @classmethod
    def at(cls, key: str) -> Record | None:
        match = re.fullmatch(rf"{DONE}/(\d+)/(\d+)-(\d+)-([0-9a-f]{{16}})(-\d+-\d+)?", key)
        if not match:
            return None
        counts = tuple(map(int, (match[5] or "").split("-")[1:]))
        return cls(Chunk(*map(int, match.groups()[:3])), int(match[4], 16), counts)

    @property
    def key(self) -> str:
        step, row, column = self.chunk
        counts = "".join(f"-{count}" for count in self.counts)
        return f"{DONE}/{step}/{row}-{column}-{self.digest:016x}{counts}"


@dataclass(frozen=True)
class ChunkWriter:
    store: Store
    size: int

    def write(
        self,
        block: Box,
        layers: Layers,
        shift: Callable[[Box], np.ndarray] | None,
        records: Sequence[Record],
        each: Callable[..., Iterable[None]],  # a `map`, which may use threads
    ) -> None:
        """Store the records' chunks of a block, and only then the records."""
        writes, proofs = [], []
        for chunk, digest, _ in records:
            own = (chunk.box(self.size) & block).within(block)
            counts = _counts(layers["change"][own]) if "change" in layers else ()
            proofs.append(Record(chunk, digest, counts))
            for name, layer in layers.items():
                writes.append((chunk.key(name), layer[..., *own], self.size, LAYERS[name].fill))
        if shift:  # blocks smaller than a square each write all of it, with the same bytes
            squares = {
                item for chunk, *_ in records for item in chunk.shifts(self.size, block).items()
            }
            writes += [(key, shift(square), SHIFT_NODES, 0) for key, square in squares]
        self.store.check_lease()
        list(each(lambda write: self._put(*write), writes))
        self.store.check_lease()
        list(each(lambda record: self.store.put(record.key, b""), proofs))

    def _put(self, key: str, values: np.ndarray, side: int, fill: float) -> None:
        first = values.flat[0]
        if first == values.flat[-1] == values.max() == values.min():
            self.store.put(key, _uniform(first, values.shape, side, fill))
        else:
            self.store.put(key, _encoded(values, side, fill))


def _encoded(values: np.ndarray, side: int, fill: float) -> bytes:
    if values.shape[-2:] != (side, side):  # Zarr's chunks are whole at the edges too
        whole = np.full((*values.shape[:-2], side, side), fill, values.dtype)
        whole[..., : values.shape[-2], : values.shape[-1]] = values
        values = whole
    return CODEC.encode(np.ascontiguousarray(values))


@lru_cache(256, typed=True)
def _uniform(value: np.generic, shape: tuple[int, ...], side: int, fill: float) -> bytes:
    """Under a clear sky `quality` and `gap` are one value, and at sea every layer is."""
    return _encoded(np.full(shape, value), side, fill)


def _counts(change: np.ndarray) -> tuple[int, int]:
    unanswered = int(np.count_nonzero(change == LAYERS["change"].fill))
    return int(np.count_nonzero(change)) - unanswered, change.size - unanswered


def is_intact(store: Store, key: str, size: int) -> bool:
    """Whether an object exists, passes its checksum and decodes to `size` bytes."""
    data = store.get(key)
    try:
        return bool(data) and len(CODEC.decode(data)) == size
    except (RuntimeError, ValueError, MemoryError):
        return False


def in_blocks(chunks: np.ndarray, per_side: int) -> np.ndarray:
    """From bool (step, row, column) of chunks, whether any chunk of each block is true."""
    for axis in (1, 2):
        chunks = np.logical_or.reduceat(chunks, range(0, chunks.shape[axis], per_side), axis)
    return chunks
