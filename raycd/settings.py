"""What all groups of settings share: values as people type them, and short errors."""

from __future__ import annotations

import calendar
import datetime as dt
import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from raycd.core.errors import JobError

_DAY = re.compile(r"(\d{4})(?:[-/.](\d\d?)(?:[-/.](\d\d?))?|(\d\d)(\d\d))?(?:[T ]\d.*)?")


def period(value: object) -> tuple[dt.date, dt.date]:
    """The first and last day of a date, a month or a year."""
    if match := _DAY.fullmatch(str(value).strip()):
        year, month, day = int(match[1]), match[2] or match[4], match[3] or match[5]
        first = dt.date(year, int(month or 1), int(day or 1))
        if day:
            return first, first
        last_month = int(month or 12)
        return first, dt.date(year, last_month, calendar.monthrange(year, last_month)[1])
    raise ValueError(f"{value!r} is not a date in the form 2024-03-31")


def listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    if hasattr(value, "tolist") and getattr(value, "dtype", None) is not None:
        return list(value) if value.dtype.kind == "M" else value.tolist()
    return value if isinstance(value, list | tuple | set | range) else [value]


def as_text(value: Any) -> Any:
    if isinstance(value, os.PathLike | dt.date | int):
        return str(value)
    return value


def looks_like_date(text: str) -> bool:
    """Whether it is meant as a date. 20200101T1030.tif is a name."""
    return bool(_DAY.fullmatch(text.strip())) and not re.search(r"[^-+/.:\d TZ]", text)


def _day_or_id(value: Any) -> dt.date | str:
    text = str(value)
    return period(text)[0] if looks_like_date(text) else text


def as_word(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


Day = Annotated[dt.date, BeforeValidator(lambda value: period(value)[0])]
DayOrId = Annotated[dt.date | str, BeforeValidator(_day_or_id)]
LastDay = Annotated[dt.date, BeforeValidator(lambda value: period(value)[1])]
Text = Annotated[str, BeforeValidator(as_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(listed)]
Integers = Annotated[tuple[int, ...], BeforeValidator(listed)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Word = BeforeValidator(as_word)


def _box(given: Any) -> Any:
    is_box = isinstance(given, str) and re.fullmatch(r"[-+\d.\s]+(,[-+\d.\s]+)+", given)
    return listed(given) if is_box else given


Region = Annotated[tuple[Finite, Finite, Finite, Finite] | Text, BeforeValidator(_box)]


class Settings(BaseModel):
    """A group of settings that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Validate `settings`, and raise a short JobError about the first that is wrong."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise JobError(_explain(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for key in given:
            if key not in cls.model_fields:
                near = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1)
                known = ", ".join(cls.model_fields)
                remedy = f"Did you mean {near[0]!r}?" if near else f"Choose from: {known}."
                raise ValueError(f"There is no setting {key!r}. {remedy}")
        return {key: value for key, value in given.items() if value is not None}


class Storage(Settings):
    """How to reach a bucket. Credentials come from each process's own environment."""

    endpoint: str | None = Field(None, pattern=r"^https?://")
    anonymous: bool = False
    requester_pays: bool = False


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    # A location also names the members of unions, which mean nothing to a user.
    place = ".".join(part for part in map(str, first["loc"]) if re.fullmatch(r"[a-z_]+", part))
    if first["type"] == "value_error":
        reason = str(first["ctx"]["error"])
    elif first["type"] == "missing":
        reason = "A value is missing. Add it."
    else:
        reason = f"{first['input']!r} does not fit. {first['msg']}."
    return f"{place}: {reason}" if place else reason
