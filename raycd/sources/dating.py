"""Dates in the names of files and folders."""

from __future__ import annotations

import datetime as dt
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile

from raycd.core.errors import JobError
from raycd.settings import period

_YEAR = r"(?:19[3-9]\d|20[0-3]\d)"
_FULL_DATE = re.compile(rf"(?<!\d)({_YEAR})([-_.]?)(\d\d)\2(\d\d)(?:\d{{4}}|\d{{6}})?(?!\d)")
_DAY_OF_YEAR = re.compile(  # Landsat scene ids, MODIS and HLS
    rf"(?:L[COTEM]\d{{7}}(?=\d{{7}}[A-Z]{{3}})|\.A|\.(?=\d{{7}}T))({_YEAR}[0-3]\d\d)(?!\d)"
)
_UNIT = r"(?:[ckmnu]?m|px|ft|ha|dpi)(?![a-z\d])|x\d"
_YEAR_OR_MONTH = re.compile(
    rf"(?<!\d)(?<!\dx)(?<!epsg)({_YEAR})(?:[-_.]?(0[1-9]|1[0-2]))?(?!\d|{_UNIT})", re.IGNORECASE
)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_NAME = (
    r"jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
_Y, _D = rf"(?P<year>{_YEAR})", r"(?P<day>\d\d?)"
_M = rf"(?<![a-z])(?P<month>{MONTH_NAME})(?![a-z])"
_SPELT = [  # other ways to write a day or a month, the fullest first
    re.compile(rf"(?<!\d){form}(?!\d)", re.IGNORECASE)
    for form in (
        rf"{_D}(?P<gap>[-_. ]?){_M}(?P=gap){_Y}",
        rf"{_Y}(?P<gap>[-_. ]?){_M}(?P=gap){_D}(?![a-z])",
        rf"{_M}[-_. ]?{_D},?[-_. ]{_Y}",
        rf"{_Y}(?P<gap>[-.])(?P<month>\d\d?)(?P=gap){_D}",
        rf"{_D}(?P<gap>[-.])(?P<either>\d\d?)(?P=gap){_Y}",
        rf"(?P<day>\d\d)_(?P<either>\d\d)_{_Y}",
        rf"{_M}[-_. ]?{_Y}",
        rf"{_Y}[-_. ]?{_M}",
        rf"{_Y}(?P<ordinal>[0-3]\d\d)",
    )
]
_YEAR_LAST = re.compile(rf"(?<!\d)\d\d?([-.])\d\d?\1{_YEAR}(?!\d)")
_NESTED = [  # one folder for each of year, month and day
    re.compile(rf"/(?:year=)?({_YEAR})/(?:month=)?(\d\d?)/(?:day=)?(\d\d?)(?=/|$)"),
    re.compile(rf"/(?:year=)?({_YEAR})/(?:month=)?(\d\d)(?=/|$)"),
]
_SENTINEL_TIME = re.compile(r"(?<!\d)\d{8}T\d{6}")
_SENTINEL_ZONE = re.compile(r"(?<![A-Za-z0-9])T(\d\d)[C-X][A-Z]{2}(?![A-Za-z0-9])")
# Names from before December 2016 hold only the time of processing, but the orbit's number tells.
_SENTINEL_ORBIT = re.compile(r"S2A_(?:OPER|USER)_MSI_L\w\w_TL_.*_A(\d{6})_T")
_S2A_ORBIT_ZERO = dt.datetime(2015, 6, 23, 2, 15)
_S2A_ORBIT = dt.timedelta(days=10) / 143
_DIRECTIVES = {
    "%Y": r"\d{4}", "%j": r"\d{3}", "%b": "[A-Za-z]{3}", "%B": "[A-Za-z]{3,9}",
    **dict.fromkeys(("%y", "%m", "%d", "%H", "%M", "%S"), r"\d\d?"),
}  # fmt: skip


@dataclass(frozen=True)
class NamedDate:
    day: dt.date  # the first, of a year or a month
    last: dt.date | None = None  # of a mere year or month, which might be a tile's number instead
    is_whole_name: bool = False
    is_only_number: bool = False
    is_ambiguous: bool = False  # the day and the month could be either way round
    year_folder: str | None = None  # the folder of that year in which it lies

    @classmethod
    def of_period(cls, year: int, month: int | None = None) -> NamedDate:
        return cls(*period(f"{year}-{month:02}" if month else year))

    @property
    def is_exact(self) -> bool:
        return self.last is None

    @property
    def is_year(self) -> bool:
        return self.last is not None and self.last.month != self.day.month


def solar_day(moment: dt.datetime, longitude: float) -> dt.date:
    """The date by the sun, for a moment in UTC."""
    # Days part at 169 W, in open sea, so that a pass over the antimeridian stays one date.
    east = (longitude + 169) % 360 - 169
    return (moment + dt.timedelta(hours=east / 15)).date()


def dates_by_pattern(paths: Iterable[str], pattern: str) -> dict[str, NamedDate]:
    """Read each path's date with a strptime pattern, from the deepest name that fits."""
    pieces = re.split(r"(%.)", pattern)
    if unknown := [piece for piece in pieces[1::2] if piece not in _DIRECTIVES]:
        raise JobError(f"dates: {unknown[0]} is not understood. Use {', '.join(_DIRECTIVES)}.")
    body = "".join(_DIRECTIVES.get(piece) or re.escape(piece) for piece in pieces)
    finder = re.compile(rf"(?<!\d)(?=({body}))")

    def read(path: str) -> NamedDate:
        for match in sorted(finder.finditer(path), key=lambda m: -path.count("/", 0, m.start())):
            with suppress(ValueError):
                return NamedDate(dt.datetime.strptime(match[1], pattern).date())
        raise JobError(f"{path} does not fit the dates pattern {pattern}. Mend it, or exclude it.")

    return {path: read(path) for path in paths}


def dates_in_paths(paths: Collection[str], is_one_input: bool) -> dict[str, NamedDate]:
    """The date of each path that has one. Paths are read together, as each explains the others."""
    names = dict(zip(paths, (path.split("/") for path in _join_nested(list(paths))), strict=True))
    levels = zip(*(parts[:-1] for parts in names.values()), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    found = _descend(names, shared, None)
    # A folder that holds every input says nothing of which came first.
    return _descend(names, 0, None) if is_one_input and not found else found


def _join_nested(paths: list[str]) -> list[str]:
    """Make 2020/2020-06-15 of 2020/06/15, unless some such folders are plainly not dates."""
    for nested in _NESTED:
        with suppress(ValueError):
            paths = [nested.sub(_joined, path) for path in paths]
    return paths


def _joined(match: re.Match[str]) -> str:
    name = "-".join(part.zfill(2) for part in match.groups())
    period(name)
    return f"/{match[1]}/{name}"


def _descend(
    paths: dict[str, list[str]], depth: int, outer: NamedDate | None
) -> dict[str, NamedDate]:
    branches: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for path, parts in paths.items():
        branches[parts[depth]][path] = parts
    found = {}
    for name, date in _read_siblings(branches, outer).items():
        deeper = {path: parts for path, parts in branches[name].items() if len(parts) > depth + 1}
        if date:
            found.update(dict.fromkeys(branches[name].keys() - deeper.keys(), date))
        if deeper:
            inner = _descend(deeper, depth + 1, date)
            if date and date.is_year and date is not outer:
                folder = "/".join(next(iter(deeper.values()))[: depth + 1])
                inner = _within_year(deeper, inner, replace(date, year_folder=folder))
            found.update(inner)
    return found


def _within_year(
    paths: Iterable[str], own: dict[str, NamedDate], folder: NamedDate
) -> dict[str, NamedDate]:
    """Hold the dates of the paths in a year's folder to that year."""

    def fits(path: str) -> bool:
        # East of 150 E, a pass on 31 December in UTC has its solar day in the next year.
        slack = dt.timedelta(days=bool(_SENTINEL_ZONE.search(path)))
        return path in own and folder.day.year in (own[path].day.year, (own[path].day - slack).year)

    if not (folder.is_whole_name or all(map(fits, own))):  # such as delivery_2024
        return own
    return {
        path: replace(own[path], year_folder=folder.year_folder) if fits(path) else folder
        for path in paths
    }


def _read_siblings(names: Collection[str], outer: NamedDate | None) -> dict[str, NamedDate | None]:
    """Date the names in one folder, whose own date is `outer`."""
    exact = {name: NamedDate(day) for name in names if (day := _exact_day(name))}
    alike = defaultdict(list)
    for name in names:
        if name not in exact:
            alike[re.sub(r"\d+", "#", name.lower())].append(name)
    vague = {}
    for group in alike.values():
        spelt = {name: date for name in group if (date := _spelt_date(name))}
        # Numbers that make a date in only some of these names are something else.
        vague.update(spelt if len(spelt) == len(group) else _vague_dates(group))
    exact |= {name: date for name, date in vague.items() if date.is_exact}
    if outer and not outer.is_exact and exact:
        if 2 * len(exact) >= len(names):  # scenes of that year: one without a date is a stray
            return {name: exact.get(name) for name in names}
        exact = {name: date for name, date in exact.items() if date.day.year == outer.day.year}
    vague = {name: date for name, date in vague.items() if not date.is_exact}
    return {name: exact.get(name) or _likelier(vague.get(name), outer) for name in names}


def _likelier(own: NamedDate | None, outer: NamedDate | None) -> NamedDate | None:
    if not (own and outer):
        return own or outer
    is_within = outer.last and own.day.year == outer.day.year
    refines = is_within and not own.is_year and (outer.is_year or own.day > outer.day)
    return own if refines or (own.is_only_number and not outer.is_whole_name) else outer


def _vague_dates(names: list[str]) -> dict[str, NamedDate]:
    """Years or months in names that differ only in their numbers.

    A number is a year if it could be one in every name, and no other number could.
    """
    columns: dict[int, list[re.Match[str]]] = defaultdict(list)
    for name in names:
        for match in _YEAR_OR_MONTH.finditer(name) if not _YEAR_LAST.search(name) else ():
            columns[len(re.findall(r"\d+", name[: match.start()]))].append(match)
    whole = [matches for matches in columns.values() if len(matches) == len(names)]
    if len(whole) != 1:
        return {}
    has_months = all(match[2] for match in whole[0])
    dates = {}
    for match in whole[0]:
        rest = match.string.replace(match[0], "", 1).partition(".")[0]
        dates[match.string] = replace(
            NamedDate.of_period(int(match[1]), int(match[2]) if has_months else None),
            is_whole_name=not rest,
            is_only_number=not re.search(r"\d", rest),
        )
    return dates


def _spelt_date(name: str) -> NamedDate | None:
    for form in _SPELT:
        if match := form.search(name):
            with suppress(ValueError):
                return _from_fields(**match.groupdict())
    return None


def _from_fields(
    year: str, month: str = "", day: str = "", either: str = "", ordinal: str = "", gap: str = ""
) -> NamedDate:
    if ordinal:
        return NamedDate(dt.datetime.strptime(year + ordinal, "%Y%j").date())
    if either:
        low, high = sorted((int(day), int(either)))
        date = dt.date(int(year), low, high)
        return NamedDate(date, date, is_ambiguous=True) if low < high <= 12 else NamedDate(date)
    number = int(month) if month.isdigit() else _MONTHS.index(month[:3].lower()) + 1
    if day:
        return NamedDate(dt.date(int(year), number, int(day)))
    return replace(NamedDate.of_period(int(year), number), is_only_number=True)


def _exact_day(name: str) -> dt.date | None:
    """The first date in a name: products put the acquisition before the processing."""
    with suppress(ValueError):
        if zone := _SENTINEL_ZONE.search(name):
            longitude = 6 * int(zone[1]) - 183
            if orbit := _SENTINEL_ORBIT.search(name):
                return solar_day(_S2A_ORBIT_ZERO + int(orbit[1]) * _S2A_ORBIT, longitude)
            if time := _SENTINEL_TIME.search(name):
                return solar_day(dt.datetime.fromisoformat(time[0]), longitude)
        if match := _DAY_OF_YEAR.search(name):
            return dt.datetime.strptime(match[1], "%Y%j").date()
    for match in _FULL_DATE.finditer(name):
        with suppress(ValueError):
            return dt.date(int(match[1]), int(match[3]), int(match[4]))
    return None
