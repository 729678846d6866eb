"""What an export is asked for, alike on the command line, in Python and in a job's `exports`."""

from __future__ import annotations

import difflib
import posixpath
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raycd.core.errors import JobError
from raycd.settings import (
    Day,
    Finite,
    LastDay,
    Region,
    Settings,
    Storage,
    Text,
    Texts,
    Word,
    listed,
)

type Kind = Literal["polygons", "cogs", "stac", "totals", "report"]

KINDS: dict[str, Kind] = {
    ".gpkg": "polygons",
    ".parquet": "polygons",
    ".geojson": "polygons",
    ".tif": "cogs",
    ".tiff": "cogs",
    ".json": "stac",
    ".csv": "totals",
    ".html": "report",
}
_WHEN = ("dates", "start", "end")
OPTIONS: dict[Kind, tuple[str, ...]] = {  # that only some kinds take
    "polygons": (*_WHEN, "aoi", "min_area", "min_confidence", "status", "persist", "means"),
    "cogs": (*_WHEN, "aoi", "layer"),
    "stac": (*_WHEN, "assets"),
    "totals": (*_WHEN, "zones", "zone_fields"),
    "report": _WHEN,
}
FIRST, LAST, COUNT, HIGHEST = SUMMARY = (
    "first-change",
    "last-change",
    "count",
    "highest-confidence",
)
Status = Annotated[Literal["confirmed", "provisional", "transient"], Word]


class Export(Settings):
    path: Text = Field(description="The file to write, local or in a bucket.")

    dates: Texts = Field((), description="Only these days, months or years, or step numbers.")
    start: Day | None = Field(None, description="Leave out earlier dates.")
    end: LastDay | None = Field(None, description="Leave out later dates.")
    aoi: Region | None = Field(
        None, description="Only this region: a lon/lat box, a vector file or a raster mask."
    )

    min_area: Finite = Field(
        0, ge=0, description="The least area of a polygon: square metres, or pixels without a CRS."
    )
    min_confidence: float = Field(
        0, ge=0, le=1, description="The least mean confidence of a polygon."
    )
    status: Annotated[tuple[Status, ...], BeforeValidator(listed)] = Field(
        (), description="Only polygons that are confirmed, provisional or transient."
    )
    persist: int = Field(
        2, ge=0, le=100, description="Clear dates with no further change that confirm a polygon."
    )
    means: bool = Field(False, description="Give each polygon each band's mean before and after.")

    layer: Annotated[str, Word] = Field(
        "change",
        description="For a COG: a layer of the cube, summary, or one of first-change, "
        "last-change, count and highest-confidence.",
    )
    zones: Text | None = Field(None, description="A vector file whose polygons get totals.")
    zone_fields: Texts | None = Field(None, description="Its fields to copy, if not all.")
    assets: Texts = Field((), description="For STAC: exports to list, as paths or globs.")

    allow_incomplete: bool = Field(False, description="Export a cube that is not complete.")
    overwrite: bool = Field(False, description="Replace files that exist.")
    storage: Storage | None = Field(
        None, description="For the file, if not as for the cube: endpoint, anonymous."
    )

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path).suffix.lower()

    @property
    def kind(self) -> Kind:
        return "totals" if self.zones and self.suffix == ".parquet" else KINDS[self.suffix]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.suffix not in KINDS:
            near = difflib.get_close_matches(self.suffix, KINDS, n=1, cutoff=0.75)
            remedy = f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(KINDS)}."
            raise ValueError(f"The ending of {self.path} does not say what to write. {remedy}")
        if self.kind != "cogs" and (found := re.search(r"\{(date|layer)\}", self.path)):
            raise ValueError(f"{found[0]} has a use only for COGs. Remove it from {self.path}.")
        if self.start and self.end and self.start > self.end:
            raise ValueError(f"start ({self.start}) is after end ({self.end}). Swap them.")
        for kind, options in OPTIONS.items():
            for option in sorted(set(options) - set(OPTIONS[self.kind])):
                if getattr(self, option) != Export.model_fields[option].default:
                    endings = ", ".join(suffix for suffix in KINDS if KINDS[suffix] == kind)
                    raise ValueError(
                        f"{option} has no use in {self.path}. Remove it, or write {endings}."
                    )
        return self


def check_apart(exports: Iterable[Export]) -> None:
    """Refuse two that write one file on any cube. What others write depends on its dates."""
    seen = set()
    for one in exports:
        path = one.path.replace("{layer}", one.layer)
        names: tuple[object, ...] = (posixpath.normpath(path),)
        if one.kind == "cogs":  # whose names may gain a date or a layer
            named_parts = one.layer if one.layer in ("summary", "values") else None
            is_undated = one.layer in SUMMARY
            names += (named_parts, is_undated, one.dates, one.start, one.end)
        if names in seen:
            raise written_twice(path)
        seen.add(names)


def written_twice(path: str) -> JobError:
    return JobError(f"Two of the exports write {path}. Give each a name of its own.")
