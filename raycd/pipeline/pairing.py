"""Which earlier dates a date is compared with."""

from __future__ import annotations

import bisect
import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass

from raycd.core.errors import JobError

MIN_HISTORY_DATES = 8  # previous dates that stay in the history however old they are
MAX_DAYS = 2**16 - 1  # between the first date and the last


@dataclass(frozen=True)
class Pairing:
    """Dates are indexes into the stack."""

    days: tuple[int, ...]  # since the first date
    lookback: int
    baseline: int | None = None

    @classmethod
    def from_days(
        cls, days: Sequence[dt.date | int], lookback: int, baseline: dt.date | int | None
    ) -> Pairing:
        numbers = [day.toordinal() if isinstance(day, dt.date) else day for day in days]
        if numbers[-1] - numbers[0] >= MAX_DAYS:
            raise JobError(
                f"The dates run from {days[0]} to {days[-1]}, which is over 179 years. "
                "Give the right ones with --dates."
            )
        if baseline is not None and baseline not in days[:-1]:
            raise JobError(
                f"The baseline {baseline} is not a date of the stack with a later one to compare. "
                f"Choose one of its dates from {days[0]} to {days[-2]}; raycd plan lists them."
            )
        index = None if baseline is None else days.index(baseline)
        return cls(tuple(number - numbers[0] for number in numbers), lookback, index)

    def get_history_dates(self, date: int) -> range:
        """Return the dates whose observations count as the history of `date`."""
        if self.baseline is not None:
            return range(self.baseline, min(self.baseline + 1, date))
        recent = bisect.bisect_left(self.days, self.days[date] - self.lookback)
        return range(max(min(recent, date - MIN_HISTORY_DATES), 0), date)

    def get_oldest_day(self, date: int) -> int:
        return self.days[self.get_history_dates(date).start]

    def is_remembered(self, date: int) -> bool:
        """Return whether later dates depend on this one."""
        return self.baseline in (None, date)
