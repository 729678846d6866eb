"""What `start`, `end` and `exclude` leave out."""

from __future__ import annotations

import datetime as dt
import fnmatch
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self

from raycd.core.urls import redact_urls
from raycd.job import Job
from raycd.settings import looks_like_date, period


@dataclass(frozen=True)
class Exclusion:
    periods: tuple[tuple[dt.date, dt.date], ...]
    names: frozenset[str]
    start: dt.date
    end: dt.date

    @classmethod
    def of(cls, job: Job) -> Self:
        periods = {entry: span for entry in job.exclude if (span := _period(entry))}
        names = frozenset(redact_urls(entry).rstrip("/") for entry in job.exclude) - periods.keys()
        start, end = job.start or dt.date.min, job.end or dt.date.max
        return cls(tuple(periods.values()), frozenset(names), start, end)

    def drops_day(self, day: dt.date | int | None) -> bool:
        if not isinstance(day, dt.date):
            return False
        return not self.start <= day <= self.end or any(a <= day <= b for a, b in self.periods)

    def drops_year(self, year: int) -> bool:
        first, last = period(year)
        is_outside = last < self.start or self.end < first
        return is_outside or any(a <= first and last <= b for a, b in self.periods)

    def drops_id(self, id: str) -> bool:
        return id in self.names or any(fnmatch.fnmatchcase(id, name) for name in self.names)

    def dropped_paths(self, ids: dict[str, str], root: str) -> set[str]:
        """Which of the paths in `ids` are named: by id, or by a glob for a file or its folder."""
        dropped = {path for path, id in ids.items() if id in self.names}
        for name in self.names - set(ids.values()):
            tail = name.removeprefix("./").lstrip("/")
            forms = (f"*/{tail}", f"*/{tail}/*", f"*/{tail}.*")
            named = re.compile("|".join(map(fnmatch.translate, forms)))
            # A bare glob is not about the folders above the inputs.
            skipped = 0 if "/" in name else len(root)
            dropped.update(path for path in ids if named.match(f"/{path[skipped:]}"))
        return dropped


def short_ids(paths: Collection[str]) -> dict[str, str]:
    """For each path, the shortest ending that no other has and that is not a date."""
    ids: dict[str, str] = {}
    left: Iterable[str] = paths
    depth = 0
    while left:
        depth += 1
        endings = {path: "/".join(path.split("/")[-depth:]) for path in left}
        counts = Counter(endings.values())
        for path, ending in endings.items():
            if ending == path or (counts[ending] == 1 and not _period(ending)):
                ids[path] = ending
        left = endings.keys() - ids.keys()
    return ids


def _period(entry: str) -> tuple[dt.date, dt.date] | None:
    try:
        return period(entry) if looks_like_date(entry) else None
    except ValueError:
        return None
