"""Runs a detector over some windows, date after date."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from raycd.core.cancellation import CancellationToken
from raycd.detectors.protocol import Detector, Encoding, Past, Recipe
from raycd.inference.pair import Pair


def make_seeds(day: object, windows: np.ndarray) -> Tensor:
    """Return a seed for each of (window, 4) that depends only on its position and the day."""
    seeds = [zlib.crc32(f"{day} {top} {left}".encode()) for top, left in windows[:, :2].tolist()]
    return torch.tensor(seeds, dtype=torch.int64)


@dataclass
class SlidingWindowInferer:
    """Keeps each window's encoding of the history, so that a date is encoded only once."""

    detector: Detector
    recipe: Recipe
    batch_size: int
    cancellation: CancellationToken = field(default_factory=CancellationToken)
    lock: AbstractContextManager[object] = field(default_factory=nullcontext)  # around the detector
    # For each window, the encoding of the batch that it was in, and its position there.
    _encodings: dict[int, tuple[Encoding, int]] = field(default_factory=dict)

    def infer_windows(self, pair: Pair, fit: Tensor | None) -> Tensor | None:
        """Return (window, channel, y, x), or None if no window has an answer.

        `fit` has a row for each window. See `Detector.compare`.
        """
        is_needed, is_modified = self._get_window_flags(pair)
        modified = {index for index, flag in enumerate(is_modified) if flag}
        for index in modified if pair.is_remembered else ():
            self._encodings.pop(index, None)
        needed = [index for index, flag in enumerate(is_needed) if flag]
        batches = list(itertools.batched(needed, self.batch_size))
        outputs = [self._infer_batch(pair, fit, batch, modified) for batch in batches]
        if not outputs:
            return None
        skipped = sorted(self._encodings.keys() - set(needed))
        if pair.is_remembered and skipped and self.batch_size > 1:
            # Otherwise each would keep its whole earlier batch in memory.
            parts = _join_encodings([self._encodings[index] for index in skipped])
            self._encodings |= _locate(tuple(part.clone() for part in parts), skipped)
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        if len(needed) == len(is_needed):
            return output
        all_outputs = output.new_zeros(len(is_needed), *output.shape[1:])
        return all_outputs.index_copy_(0, _make_indexes(needed, output), output)

    def _infer_batch(
        self, pair: Pair, fit: Tensor | None, batch: Sequence[int], modified: set[int]
    ) -> Tensor:
        self.cancellation.record_progress()
        known = {n: self._encodings[n] for n in batch if n in self._encodings and n not in modified}
        past = pair.recall and partial(_recall_batch, pair.recall, batch, pair.after[0, 0].numel())
        with self.lock:
            if missing := [index for index in batch if index not in known]:
                known |= _locate(self.detector.encode(_select(pair.before, missing)), missing)
            before = _join_encodings([known[index] for index in batch])
            after = self.detector.encode(_select(pair.after, batch))
            output = self.detector.compare(
                before, after, None if fit is None else _select(fit, batch), past
            )
        if self.recipe.encoding_bytes and pair.is_remembered:
            self._encodings |= _locate(after, batch)
        elif self.recipe.encoding_bytes:
            self._encodings |= {index: known[index] for index in batch if index not in modified}
        return output

    def _get_window_flags(self, pair: Pair) -> tuple[list[bool], list[bool]]:
        """Return which windows have an answerable pixel, and which a modified one."""
        count, masks = len(pair.after), (pair.answerable, pair.modified)
        flags = [[True] * count, [False] * count]
        is_costly = self.recipe.neural or self.recipe.encoding_bytes
        if is_costly or pair.after.is_cpu:  # a cheap detector is not worth waiting for a GPU
            present = {
                n: mask.view(torch.uint8).amax((1, 2, 3))
                for n, mask in enumerate(masks)
                if mask is not None
            }
            found = torch.stack([*present.values()]).tolist() if present else []
            for index, values in zip(present, found, strict=True):
                flags[index] = values
        return flags[0], flags[1]


def _locate(encoding: Encoding, indexes: Sequence[int]) -> dict[int, tuple[Encoding, int]]:
    return {index: (encoding, position) for position, index in enumerate(indexes)}


def _find_runs(indexes: Iterable[int]) -> list[slice]:
    """Slices select windows on a GPU without an upload of their indexes."""
    groups = itertools.groupby(enumerate(indexes), lambda item: item[1] - item[0])
    runs = ([index for _, index in group] for _, group in groups)
    return [slice(run[0], run[-1] + 1) for run in runs]


def _select(windows: Tensor, indexes: Iterable[int]) -> Tensor:
    parts = [windows[run] for run in _find_runs(indexes)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _make_indexes(indexes: Sequence[int], like: Tensor) -> Tensor:
    return _select(torch.arange(indexes[-1] + 1, device=like.device), indexes)


def _join_encodings(locations: Sequence[tuple[Encoding, int]]) -> Encoding:
    pieces = []
    for _, group in itertools.groupby(locations, lambda location: id(location[0])):
        encodings, positions = zip(*group, strict=True)
        pieces.append([_select(part, positions) for part in encodings[0]])
    return tuple(pieces[0] if len(pieces) == 1 else map(torch.cat, zip(*pieces, strict=True)))


def _recall_batch(recall: Past, batch: Sequence[int], window_size: int, indexes: Tensor) -> Tensor:
    """Translate indexes into a batch to those into all the windows."""
    if len(_find_runs(batch)) == 1:
        return recall(indexes + batch[0] * window_size)
    windows = _make_indexes(batch, indexes)[indexes // window_size]
    return recall(windows * window_size + indexes % window_size)
