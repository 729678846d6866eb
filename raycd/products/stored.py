"""A stored cube as exports read it: chunk by chunk, in its stored numbers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from affine import Affine
from odc.geo.geobox import GeoBox

from raycd.aligners.protocol import SPACING
from raycd.core.box import Box
from raycd.core.errors import IncompleteCubeError, JobError, StoreError
from raycd.core.image import NO_DATA
from raycd.cube import ledger
from raycd.cube.chunks import CODEC, SHIFT_NODES, Chunk
from raycd.cube.manifest import Manifest
from raycd.cube.schema import LAYERS
from raycd.cube.snapshot import VersionGuard, require_snapshot
from raycd.cube.status import progress
from raycd.cube.store import Store
from raycd.products.areas import Areas
from raycd.products.request import Export
from raycd.settings import period


@dataclass(frozen=True)
class Stored:
    """It pickles, and threads may share it. Step `n` ends on date `n + 1`."""

    store: Store
    manifest: Manifest
    covered: np.ndarray  # bool (step, row, column) of chunks that a scene touches
    done: np.ndarray  # and of those that are computed

    @classmethod
    def open(cls, store: Store, allow_incomplete: bool) -> Stored:
        snapshot = require_snapshot(store)
        store, manifest = snapshot.store, snapshot.manifest
        if not manifest.complete and not allow_incomplete:
            raise IncompleteCubeError(
                f"{store.url} is not complete. Run its job again to finish it, or export what "
                "there is with --allow-incomplete."
            )
        return cls(store, manifest, *progress(store, manifest))

    @cached_property
    def grid(self) -> GeoBox:
        grid = self.manifest.settings["grid"]
        return GeoBox(self.manifest.shape, Affine(*grid["transform"]), grid["crs"])

    @cached_property
    def areas(self) -> Areas:
        return Areas.of(self.grid)

    @property
    def whole(self) -> Box:
        return Box.of(self.manifest.shape)

    @cached_property
    def dates(self) -> tuple[str, ...]:
        """All of them, the first included: ISO days, or numbers from 0 for undated inputs."""
        return tuple(date.partition(":")[0] for date in self.manifest.dates)

    @property
    def is_dated(self) -> bool:
        return not self.dates[0].isdigit()

    @cached_property
    def days(self) -> np.ndarray:
        """Of each of `dates`, in the unit of `gap`: days since 1970, or step numbers."""
        return np.array(self.dates, "datetime64[D]" if self.is_dated else int).astype(np.int32)

    @property
    def has_baseline(self) -> bool:
        """If so, every later date shows a lasting change again."""
        return self.manifest.settings["pairing"] == "baseline"

    def steps(self, request: Export) -> list[int]:
        """Those that an export's `dates`, `start` and `end` leave."""
        days, spans = self.dates[1:], []
        if not self.is_dated and (request.start or request.end):
            raise JobError(
                f"{self.store.url} has steps and no dates. Choose among them with dates."
            )
        for date in request.dates:
            try:
                spans.append(tuple(map(str, period(date))) if self.is_dated else (date, date))
            except ValueError as error:
                raise JobError(f"dates: {error}. Correct it.") from None
            if not any(spans[-1][0] <= day <= spans[-1][1] for day in days):
                raise self._none(date)
        first, last = str(request.start or ""), str(request.end or "~")
        steps = [
            step
            for step, day in enumerate(days)
            if first <= day <= last and (not spans or any(a <= day <= b for a, b in spans))
        ]
        if not steps:
            raise self._none("the time that start and end give")
        return steps

    def need(self, layer: str) -> None:
        if layer not in self.manifest.layers:
            layers = ", ".join(self.manifest.layers)
            raise JobError(
                f"{self.store.url} has no layer {layer}. Export one of {layers} as a COG."
            )

    def changed(self, step: int) -> np.ndarray:
        """bool (row, column) of the chunks that may hold change. The others need no reading."""
        changed = self.done[step].copy()
        for record in ledger.records(self.store, [step]):
            if record.counts and not record.counts[0]:
                changed[record.chunk[1:]] = False
        return changed

    def chunk_box(self, row: int, column: int) -> Box:
        return Chunk(0, row, column).box(self.manifest.chunk) & self.whole

    def chunks_of(self, box: Box) -> tuple[slice, slice]:
        """The rows and columns of the chunks that it touches."""
        return box.cells(self.manifest.chunk).slices

    def read(self, layer: str, step: int, box: Box) -> np.ndarray:
        """(y, x) or (channel, y, x) within the grid, and not to be written to.

        Every chunk that it touches is decoded whole. Where no scene is, `quality` says no data,
        and where nothing is computed yet it is 255. The other layers have their fill in both.
        """
        variable, side = LAYERS[layer], self.manifest.chunk
        channels = (self.manifest.channels,) * ("channel" in variable.dimensions)
        parts = {}
        for square in box.squares(side):
            chunk, shape = Chunk(step, square.top // side, square.left // side), (side, side)
            if self.done[chunk]:
                values = self._decode(chunk.key(layer), variable.dtype, (*channels, *shape))
            else:
                fill = NO_DATA if layer == "quality" and not self.covered[chunk] else variable.fill
                values = np.broadcast_to(np.array(fill, variable.dtype), (*channels, *shape))
            parts[square & box] = values[..., *(square & box).within(square)]
        return parts[box] if box in parts else _joined(parts, box, channels, variable.dtype)

    def shift(self, step: int, nodes: Box) -> np.ndarray:
        """float32 (2, row, column) on these nodes. Past the last stored one, it is repeated."""
        own, parts = nodes & self.whole.cells(SPACING), {}
        if not own.area:
            own = Box(nodes.top - 1, nodes.left - 1, nodes.bottom, nodes.right)
            return self.shift(step, own)[:, 1:, 1:]
        for square in own.squares(SHIFT_NODES):
            pixels, shape = square.scaled(SPACING) & self.whole, (2, SHIFT_NODES, SHIFT_NODES)
            values = np.zeros(shape, np.float32)
            if self.manifest.is_aligned and self.done[step, *self.chunks_of(pixels)].any():
                key = f"shift/c/{step}/0/{square.top // SHIFT_NODES}/{square.left // SHIFT_NODES}"
                values = self._decode(key, "float32", shape)
            parts[square & own] = values[:, *(square & own).within(square)]
        beyond = (0, 0), (0, nodes.bottom - own.bottom), (0, nodes.right - own.right)
        return np.pad(_joined(parts, own, (2,), "float32"), beyond, "edge")

    def check_unchanged(self) -> None:
        """A run may have replaced chunks while they were read. New dates at the end do no harm."""
        VersionGuard(self.store, self.manifest).check_steps(range(len(self.manifest.digests)))

    def _decode(self, key: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        try:
            return np.frombuffer(CODEC.decode(self.store.get(key) or b""), dtype).reshape(shape)
        except (RuntimeError, ValueError, MemoryError):
            self.check_unchanged()
            raise StoreError(
                f"{key} of {self.store.url} is missing or damaged. Run raycd status --verify, and "
                "then the job again."
            ) from None

    def _none(self, when: str) -> JobError:
        return JobError(
            f"{self.store.url} has no step in {when}. Its steps end on {self.dates[1]} to "
            f"{self.dates[-1]}; choose among those."
        )


def _joined(
    parts: dict[Box, np.ndarray], box: Box, leading: tuple[int, ...], dtype: str
) -> np.ndarray:
    joined = np.empty((*leading, *box.shape), dtype)
    for part, values in parts.items():
        joined[..., *part.within(box)] = values
    return joined
