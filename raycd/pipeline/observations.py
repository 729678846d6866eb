"""Each pixel's older clear observations, from which a detector learns what is usual there."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from raycd.core.tensors import allocate_tensor, take_flat, to_weights

# Days are int16, counted so that every date of a stack lies above NEVER.
DAY_ORIGIN, NEVER = -(2**15) + 1, -(2**15)


class ObservationRing:
    """A ring buffer for each pixel of a batch of windows, behind its last clear observation.

    A slot holds the bfloat16 difference to the next newer observation, and the day. Differences
    keep their relative precision at any level and in any units, in half the memory of float32.
    """

    def __init__(self, slot_count: int, band_count: int, like: Tensor) -> None:
        """`like` is a (window, plane, y, x) of the history."""
        self._slot_count, self._band_count = slot_count, band_count
        self._pixel_count = like[:, 0].numel()
        # Each row ends with one spare element, which takes the writes of masked pixels.
        size = slot_count * self._pixel_count + 1
        self._differences = allocate_tensor((band_count, size), torch.int16, like.device)
        # One for each slot, until the pixels' days differ. Then it is laid out like a row.
        self._days = like.new_full((slot_count,), NEVER, dtype=torch.int16)
        self._next_slot: Tensor | int = 0
        self._used_slots = 0

    def push(self, newer: Tensor, older: Tensor, day: Tensor | int, mask: Tensor | None) -> None:
        """Add `older`, observed on `day`, as the newest entry of the pixels in `mask`."""
        self._write(self._next_slot, newer, older, day, mask)
        step = 1 if mask is None else mask.view(torch.uint8)
        self._next_slot = (self._next_slot + step) % self._slot_count
        self._used_slots = min(self._used_slots + 1, self._slot_count)

    def prepend(self, age: Tensor, newer: Tensor, older: Tensor, day: int, mask: Tensor) -> None:
        """Before any `push`, add `older` as each pixel's entry `age`, which is 1 for the newest."""
        self._write(self._slot_count - age, newer, older, day, mask)
        self._used_slots = min(self._used_slots + 1, self._slot_count)

    def recall(self, latest: Tensor, oldest_days: Tensor, indexes: Tensor) -> Tensor:
        """Return (observation, band, pixel): the latest first, and NaN where there are no more.

        Args:
            latest: The (window, plane, y, x) last clear observations.
            oldest_days: (window,): earlier observations have expired.
            indexes: Flat indexes into (window, y, x).
        """
        window_size, bands = latest[0, 0].numel(), self._band_count
        windows = indexes // window_size
        next_slot = self._next_slot
        if isinstance(next_slot, Tensor):
            next_slot = next_slot.flatten().index_select(0, indexes)
        ages = torch.arange(1, self._used_slots + 1, device=indexes.device)[:, None]
        slots = (next_slot - ages) % self._slot_count
        positions = indexes.add(slots, alpha=self._pixel_count)
        entries = self._differences.gather(1, positions.flatten().expand(bands, -1))
        entries = entries.view(torch.bfloat16).view(bands, self._used_slots, len(indexes))
        days = take_flat(self._days, slots if len(self._days) == self._slot_count else positions)

        planes = torch.arange(bands, device=indexes.device)[:, None] * window_size
        first = indexes.add(windows, alpha=(latest.shape[1] - 1) * window_size) + planes
        observations = latest.new_empty(self._used_slots + 1, bands, len(indexes))
        observations[0] = take_flat(latest, first)
        observations[1:] = entries.transpose(0, 1)
        is_recent = to_weights(days >= oldest_days.index_select(0, windows))
        observations[1:] *= (is_recent / is_recent)[:, None]  # 0 / 0 makes the expired ones NaN
        for age in range(self._used_slots):
            observations[age + 1] += observations[age]
        return observations

    def _write(
        self,
        slot: Tensor | int,
        newer: Tensor,
        older: Tensor,
        day: Tensor | int,
        mask: Tensor | None,
    ) -> None:
        bands, count = self._band_count, self._pixel_count
        difference = (older[:, :bands] - newer[:, :bands]).transpose(0, 1)
        is_uniform = isinstance(slot, int) and mask is None
        if len(self._days) == self._slot_count and not (is_uniform and isinstance(day, int)):
            self._days = functional.pad(self._days[:, None].expand(-1, count).flatten(), (0, 1))
        days = day.flatten() if isinstance(day, Tensor) else self._days.new_full((1,), day)
        if is_uniform:
            span = slice(slot * count, (slot + 1) * count)
            self._differences[:, span].view(torch.bfloat16).view(difference.shape).copy_(difference)
            self._days[slice(slot, slot + 1) if len(self._days) == self._slot_count else span] = (
                days
            )
            return
        positions = torch.arange(count, device=newer.device).view(newer[:, :1].shape)
        positions = positions.add_(slot, alpha=count)
        if mask is not None:
            positions = positions.where(mask, self._slot_count * count)
        entries = difference.to(torch.bfloat16, memory_format=torch.contiguous_format).flatten(1)
        indexes = positions.flatten()
        self._differences.scatter_(1, indexes.expand(bands, -1), entries.view(torch.int16))
        self._days.scatter_(0, indexes, days.expand(count))
