"""The work on one chunk: find its patches, measure them, and finish those that it holds whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raycd.core.box import Box
from raycd.core.image import ALIGNMENT_UNRELIABLE
from raycd.cube.chunks import Chunk
from raycd.products.imagery import Imagery
from raycd.products.polygons.features import Features
from raycd.products.polygons.means import band_sums
from raycd.products.polygons.patches import Patches, combined
from raycd.products.polygons.status import follow
from raycd.products.region import Region


class Found(NamedTuple):
    chunk: Chunk
    tables: list[pa.Table]
    cut: Patches | None  # those that reach another chunk


@dataclass(frozen=True)
class Finder:
    features: Features
    region: Region | None
    imagery: Imagery | None

    def find(self, chunk: Chunk) -> Found:
        cube, places = self.features.cube, self.features.places
        box = cube.chunk_box(chunk.row, chunk.column)
        runs = places.find(cube.read("change", chunk.step, box) == 1, chunk.step, box)
        if not len(runs.starts):
            return Found(chunk, [], None)
        patches = Patches(runs, {"pixels": np.add.reduceat(runs.lengths, runs.firsts)})
        is_cut = np.bincount(places.borders(runs)[0], minlength=len(patches)) > 0
        pixels = places.pixels(runs, box)
        # The cheapest first, since what a filter drops need not be measured further.
        for measure in self._stored, self._later, self._imaged:
            patches.measures.update(measure(chunk, box, pixels, patches["pixels"]))
            kept = is_cut | self.features.passes(patches)
            if not kept.any():
                return Found(chunk, [], None)
            if not kept.all():
                pixels = pixels[np.repeat(kept, patches["pixels"])]
                patches, is_cut = patches.only(kept), is_cut[kept]
        return Found(chunk, list(self.features.tables(patches.only(~is_cut))), patches.only(is_cut))

    def _stored(
        self, chunk: Chunk, box: Box, pixels: np.ndarray, sizes: np.ndarray
    ) -> dict[str, np.ndarray]:
        cube = self.features.cube

        def read(layer: str) -> np.ndarray:
            return cube.read(layer, chunk.step, box).take(pixels)

        confidence = read("confidence")
        values = {
            "confidence": confidence,
            "confidence_max": confidence,
            "gap": read("gap"),
            "unreliable": read("quality") & ALIGNMENT_UNRELIABLE > 0,
            "inside": self.region.inside(box).take(pixels) if self.region else pixels >= 0,
        }
        if cube.areas.uniform is None:
            rows, columns = np.divmod(pixels, box.shape[1])
            values["area"] = cube.areas.at(rows + box.top, columns + box.left)
        measures = _by_patch(values, sizes)
        if cube.areas.uniform is not None:
            measures["area"] = sizes * cube.areas.uniform
        if "class" in cube.manifest.layers:
            count = cube.manifest.channels
            cells = np.repeat(np.arange(len(sizes)) * count, sizes) + read("class")
            tally = np.bincount(cells, minlength=len(sizes) * count)
            measures["classes"] = tally.reshape(-1, count)[:, 1:]
        return measures

    def _later(
        self, chunk: Chunk, box: Box, pixels: np.ndarray, sizes: np.ndarray
    ) -> dict[str, np.ndarray]:
        cube, persist = self.features.cube, self.features.request.persist
        return _by_patch(follow(cube, chunk, box, pixels, persist), sizes)

    def _imaged(
        self, chunk: Chunk, box: Box, pixels: np.ndarray, sizes: np.ndarray
    ) -> dict[str, np.ndarray]:
        if not self.imagery:
            return {}
        cube, after = self.features.cube, np.full(len(pixels), chunk.step + 1)
        gap = cube.read("gap", chunk.step, box).take(pixels)
        dates = {"before": np.searchsorted(cube.days, cube.days[after] - gap), "after": after}
        return {when: band_sums(self.imagery, dates[when], box, pixels, sizes) for when in dates}


def _by_patch(values: dict[str, np.ndarray], sizes: np.ndarray) -> dict[str, np.ndarray]:
    firsts = np.cumsum(sizes) - sizes
    return {name: combined(name, column, firsts) for name, column in values.items()}
