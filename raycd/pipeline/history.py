"""Each pixel's last clear observation, which a new date is compared with.

A value that is the same for a whole batch of windows is kept as a number, and a mask that is true
everywhere as None, so that clear imagery costs no work on masks.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from raycd.core.image import ALIGNMENT_UNRELIABLE, NO_EARLIER
from raycd.core.tensors import may_contain
from raycd.inference.pair import Pair
from raycd.pipeline.observations import DAY_ORIGIN, NEVER, ObservationRing

NO_GAP = -1  # the bits of the cube's uint16 fill value

type Plane = Tensor | int  # (window, 1, y, x), or one value for all


@dataclass(frozen=True)
class Observation:
    """One date on a batch of windows."""

    image: Tensor  # float32 (window, plane, y, x), meaningful where clear
    quality: Tensor | None  # uint8 (window, 1, y, x), or None if every pixel is CLEAR
    day: int  # since the first date
    geometry: Plane = 0  # int16: the date on whose geometry each pixel lies

    def get_clear_mask(self) -> Tensor | None:
        return None if self.quality is None else ~self.quality.bool()


@dataclass(frozen=True)
class Comparison:
    pair: Pair
    quality: Plane  # uint8: the cube's flags
    gap: Plane  # int16 with the bits of the cube's uint16


class WindowHistory:
    """The history of a batch of windows. With a `depth` above 1 it keeps older observations too."""

    def __init__(self, fill_value: float, depth: int = 1, band_count: int = 0) -> None:
        """`fill_value` stands where neither date has data. The ring keeps `band_count` planes."""
        self._fill_value, self._depth, self._band_count = fill_value, depth, band_count
        self.image: Tensor | None = None
        self._day: Plane = NEVER  # int16
        self._geometry: Plane = 0
        self._ring: ObservationRing | None = None
        # While rebuilding: how many observations each pixel has, and the oldest of them.
        self._count: Tensor | None = None
        self._oldest: Tensor | None = None

    def compare(
        self,
        new: Observation,
        oldest_day: int,
        is_remembered: bool,
        ring_days: Tensor | None = None,
    ) -> Comparison:
        """Pair an observation with the history. Follow this with `remember`, if it is remembered.

        Args:
            new: Its image must not be modified afterwards.
            oldest_day: Earlier observations have expired.
            is_remembered: Whether later dates are compared with this one.
            ring_days: int16 (window,), the oldest day of the ring's observations that count.
        """
        expired = self.expire(oldest_day)
        clear, seen = new.get_clear_mask(), self.get_seen_mask(new.image)
        history = new.image if self.image is None else self.image
        after = self._fill_gaps(new.image, clear)
        before = history if seen is None else history.where(seen, after)

        answerable = seen if clear is None else clear if seen is None else clear & seen
        quality: Plane = 0 if new.quality is None else new.quality
        modified = expired
        if seen is not None:
            first_seen = ~seen if clear is None else clear & ~seen
            quality = quality + first_seen.view(torch.uint8) * NO_EARLIER
            modified = first_seen if expired is None else first_seen | expired
        if (differs := self._geometry != new.geometry) is not False:
            if answerable is not None:
                differs = answerable & differs
            flags = differs.view(torch.uint8) if isinstance(differs, Tensor) else 1
            quality = quality + flags * ALIGNMENT_UNRELIABLE
        gap = _subtract(new.day + DAY_ORIGIN, self._day)
        if answerable is not None:
            gap = _select(answerable, gap, NO_GAP)

        recall = None
        if self._ring and ring_days is not None:
            recall = partial(self._ring.recall, history, ring_days)
        return Comparison(
            Pair(before, after, answerable, modified, is_remembered, recall), quality, gap
        )

    def remember(self, new: Observation, after: Tensor) -> None:
        """Make `after`, from the pair of `new`, the history."""
        clear = new.get_clear_mask()
        if self.image is None:
            self._geometry = new.geometry
        else:
            self._geometry = _select(clear, new.geometry, self._geometry)
            if self._depth > 1:
                self._get_ring(after).push(after, self.image, self._day, clear)
        self.image, self._day = after, _select(clear, new.day + DAY_ORIGIN, self._day)

    def append(self, new: Observation, oldest_day: int) -> None:
        """Remember an observation that is not compared."""
        self.expire(oldest_day)
        self.remember(new, self._fill_gaps(new.image, new.get_clear_mask()))

    def get_seen_mask(self, like: Tensor) -> Tensor | None:
        """Return where there is an observation, or None for everywhere."""
        if not isinstance(self._day, Tensor):
            return torch.zeros_like(like[:, :1], dtype=torch.bool) if self._day == NEVER else None
        unseen = self._day == NEVER
        return ~unseen if may_contain(unseen) else None

    def find_older(self, day: int) -> Tensor | bool:
        """Return where the last observation, if there is one, is from before `day`."""
        return self._day < day + DAY_ORIGIN

    def forget_windows(self, is_selected: Tensor) -> None:
        """Drop every observation of the windows in bool (window, 1, 1, 1) `is_selected`."""
        if self.image is not None:
            mask = is_selected.expand_as(self.image[:, :1]).contiguous()
            self._day = _select(mask, NEVER, self._day)
            self.image = self.image.masked_fill(mask, self._fill_value)

    def find_missing(self, is_ring_date: Tensor | None) -> Tensor | None:
        """While rebuilding, return where an older observation is needed, or None for everywhere.

        `is_ring_date` is bool (window,): whether the date is recent enough for the ring.
        """
        if self._count is None:
            return None
        if is_ring_date is None:
            return self._count == 0
        return self._count < (1 + (self._depth - 1) * is_ring_date)[:, None, None, None]

    def prepend(self, old: Observation, is_ring_date: Tensor | None) -> None:
        """Rebuild the history backwards: add an observation that is older than all so far."""
        clear, day = old.get_clear_mask(), old.day + DAY_ORIGIN
        if clear is None:
            clear = torch.ones_like(old.image[:, :1], dtype=torch.bool)
        if self._count is None:
            self.append(old, 0)
            self._count, self._oldest = clear.to(torch.uint8), self.image
            return
        assert self.image is not None and self._oldest is not None
        is_first = kept = clear & (self._count == 0)
        if (missing := self.find_missing(is_ring_date)) is not None and is_ring_date is not None:
            kept = clear & missing
            ring = self._get_ring(old.image)
            ring.prepend(self._count, self._oldest, old.image, day, kept & ~is_first)
            self._oldest = old.image.where(kept, self._oldest)
        if may_contain(is_first):
            self.image = old.image.where(is_first, self.image)
            self._day = _select(is_first, day, self._day)
            self._geometry = _select(is_first, old.geometry, self._geometry)
        self._count += kept

    def finish_rebuilding(self) -> None:
        self._count = self._oldest = None

    def expire(self, oldest_day: int) -> Tensor | None:
        """Drop the observations from before `oldest_day`, and return where there were any."""
        if self.image is None or not oldest_day:
            return None
        day = self._day
        if not isinstance(day, Tensor):
            if day >= oldest_day + DAY_ORIGIN:
                return None
            day = torch.full_like(self.image[:, :1], day, dtype=torch.int16)
        expired = (day < oldest_day + DAY_ORIGIN) & (day != NEVER)
        if not may_contain(expired):
            return None
        self._day = day.masked_fill(expired, NEVER)
        self.image = self.image.masked_fill(expired, self._fill_value)
        return expired

    def _fill_gaps(self, image: Tensor, clear: Tensor | None) -> Tensor:
        if clear is None:
            return image
        return image.where(clear, self._fill_value if self.image is None else self.image)

    def _get_ring(self, like: Tensor) -> ObservationRing:
        self._ring = self._ring or ObservationRing(self._depth - 1, self._band_count, like)
        return self._ring


def _select(mask: Tensor | None, chosen: Plane, other: Plane) -> Plane:
    """Return int16 `chosen` within `mask`, and `other` elsewhere."""
    if mask is None or (isinstance(chosen, int) and isinstance(other, int) and chosen == other):
        return chosen
    # Arithmetic wraps exactly, and a CPU vectorises it, unlike `where`.
    return mask.view(torch.uint8).short().mul_(_subtract(chosen, other)).add_(other)


def _subtract(one: Plane, other: Plane) -> Plane:
    """Numbers wrap around as int16 tensors do."""
    difference = one - other
    return difference if isinstance(difference, Tensor) else (difference - NEVER) % 2**16 + NEVER
