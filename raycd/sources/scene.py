"""What is known of a scene before any of its pixels are read."""

from __future__ import annotations

import datetime as dt
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, Protocol

from odc.geo.geobox import GeoBox
from odc.geo.geom import Geometry


class Raster(Protocol):
    """Bands on one native grid: a file, or one date of an array. Picklable and hashable."""

    @property
    def address(self) -> str:
        """Where it is, without any signature."""

    @property
    def grid(self) -> GeoBox | None:
        """Its grid, with no CRS if it is not georeferenced. None if only opening it can tell."""


@dataclass(frozen=True, slots=True)
class Band:
    raster: Raster
    index: int  # from 1, within the raster
    name: str  # the source's own, such as "B04"
    common: str | None = None  # such as "red"
    dtype: str | None = None  # None if only opening the raster can tell
    scale: float | None = None  # physical = stored * scale + offset; None if the source is silent
    offset: float | None = None
    fill: tuple[float, ...] = ()  # stored values that mean no data, besides the raster's own tag
    is_quality: bool = False  # such a band is never given to a detector

    def __reduce__(self) -> tuple[type[Band], tuple[Any, ...]]:
        return Band, _BAND_FIELDS(self)  # a continent has a million, and each worker loads them

    def of(self, raster: Raster) -> Band:
        """The same band of another raster, in a fraction of the time that `replace` takes."""
        return Band(raster, *_BAND_FIELDS(self)[1:])


_BAND_FIELDS = attrgetter(*(field.name for field in fields(Band)))


@dataclass(frozen=True)
class CloudMask:
    """How to read cloud, shadow, snow and fill from a quality band."""

    band: Band
    values: tuple[int, ...] = ()  # with neither values nor bits, all but 0 is cloud
    bits: tuple[int, ...] = ()
    fill_values: tuple[int, ...] = ()
    fill_bits: tuple[int, ...] = ()
    margin: int = 0  # pixels of the job's grid around a cloud that are masked too


@dataclass(frozen=True)
class Scene:
    """One product: one picture of one place, in one or more rasters."""

    id: str  # short, and what `exclude` matches
    address: str  # unsigned
    version: str  # changes when the pixels may have
    day: dt.date | int  # the solar day, or the position of an undated input
    bands: tuple[Band, ...]
    mask: CloudMask | None = None
    sensor: str | None = None
    footprint: Geometry | None = None  # from a catalogue; otherwise the rasters' grids tell
    witnesses: tuple[Band, ...] = ()  # bands, selected or not, that its offset is checked against
    # Where its STAC item is, with {id} for its id, so that a catalogue's scenes share one string.
    item: str = field(default="", compare=False)
    # Set once it has left the inputs. It then has no pixels, and its bands are another scene's.
    expired_digest: str = ""

    @property
    def is_expired(self) -> bool:
        return bool(self.expired_digest)
