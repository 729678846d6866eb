"""Connected changed pixels with their measures, which combine when patches prove to be one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from raycd.products.polygons.runs import Places, Runs, beginnings

HIGHEST = ("confidence_max", "gap", "unreliable", "inside")  # the other measures are sums


@dataclass(frozen=True)
class Patches:
    runs: Runs
    measures: dict[str, np.ndarray]  # each has a row for each patch

    @classmethod
    def joined(cls, parts: Sequence[Patches], places: Places) -> Patches:
        """Those that meet at a chunk border become one."""
        offsets = np.cumsum([0, *map(len, parts)])
        before = np.concatenate([part.runs.owners + offsets[n] for n, part in enumerate(parts)])
        runs, origins = places.connect(
            np.concatenate([part.runs.starts for part in parts]),
            np.concatenate([part.runs.lengths for part in parts]),
        )
        owners = np.empty(offsets[-1], np.int64)
        owners[before[origins]] = runs.owners
        order = np.argsort(owners, kind="stable")
        firsts = beginnings(owners[order])
        measures = {
            name: combined(name, np.concatenate([p.measures[name] for p in parts])[order], firsts)
            for name in parts[0].measures
        }
        return cls(runs, measures)

    def __len__(self) -> int:
        return len(self.measures["pixels"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.measures[name]

    def only(self, kept: np.ndarray) -> Patches:
        if kept.all():
            return self
        return Patches(self.runs.only(kept), {k: v[kept] for k, v in self.measures.items()})

    def batches(self, size: int) -> Iterator[Patches]:
        """Of about `size` runs each, or of one patch that has more."""
        edges = np.append(self.runs.firsts, len(self.runs.starts))
        for first, end in itertools.pairwise([*beginnings(edges[:-1] // size), len(self)]):
            starts, lengths, owners = (values[edges[first] : edges[end]] for values in self.runs)
            measures = {name: values[first:end] for name, values in self.measures.items()}
            yield Patches(Runs(starts, lengths, owners - first), measures)


def combined(name: str, values: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """One row for each stretch of rows, of pixels or of patches."""
    if name in HIGHEST:
        return np.maximum.reduceat(values, firsts)
    return np.add.reduceat(values, firsts, dtype=np.float64 if values.dtype.kind == "f" else int)
