"""Where and when an xarray object lies, from its coordinates and attributes."""

from __future__ import annotations

import datetime as dt
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyproj
import xarray as xr
from affine import Affine
from odc.geo.crs import CRS
from odc.geo.geobox import GeoBox

from raycd.core.errors import JobError
from raycd.settings import period
from raycd.sources.dating import solar_day
from raycd.sources.lattice import LON_LAT, centre, project, unwrap

_NAMES = {
    "x": ("x", "lon", "long", "longitude", "easting", "col", "column", "width"),
    "y": ("y", "lat", "latitude", "northing", "row", "height"),
    "time": ("time", "t", "date", "datetime", "year", "step"),
    "band": ("band", "bands", "channel", "channels", "variable", "c"),
}


class Axes(NamedTuple):
    """The names of an object's dimensions."""

    time: Hashable | None
    y: Hashable
    x: Hashable

    @classmethod
    def of(cls, data: xr.Dataset, label: str) -> Axes:
        def named(axis: str) -> list[Hashable]:
            return [
                dim
                for dim in data.dims
                if str(dim).lower() in _NAMES[axis] or data[dim].attrs.get("axis") == axis.upper()
            ]

        if len(named("x")) != 1 or len(named("y")) != 1:
            raise JobError(
                f"{label} has the dimensions {list(data.dims)}, which do not tell its rows and "
                "columns. Rename those to y and x."
            )
        (y,), (x,) = named("y"), named("x")
        images = [array for array in data.data_vars.values() if {y, x} <= set(array.dims)]
        others = list(dict.fromkeys(d for array in images for d in array.dims if d not in (y, x)))
        times = [dim for dim in others if data[dim].dtype.kind == "M"]
        times += [dim for dim in others if dim in named("time")]
        if len(others) == 2 and set(others) & set(named("band")):
            times += [dim for dim in others if dim not in named("band")]
        return cls(times[0] if times else None, y, x)


def grid_of(data: xr.Dataset, image: xr.DataArray, axes: Axes, label: str) -> GeoBox:
    """The grid of `image`. Coordinates rule, since slicing leaves a stored transform stale."""
    name = image.attrs.get("grid_mapping") or image.encoding.get("grid_mapping")
    mapping = next((data[n].attrs for n in (name, "spatial_ref", "crs") if n in data.variables), {})
    attrs = {**data.attrs, **image.attrs}
    try:
        crs = _crs(data, attrs, mapping, axes)
    except pyproj.exceptions.CRSError:
        raise JobError(f"The CRS of {label} is not valid. Set it with rio.write_crs.") from None

    stored = None
    if (listed := attrs.get("transform", attrs.get("spatial:transform"))) is not None:
        stored = Affine(*map(float, tuple(listed)[:6]))
    elif "GeoTransform" in mapping:
        stored = Affine.from_gdal(*map(float, mapping["GeoTransform"].split()))

    shape = data.sizes[axes.y], data.sizes[axes.x]
    if axes.x not in data.coords or axes.y not in data.coords:
        return GeoBox(shape, stored or Affine.identity(), crs if stored else None)
    if stored is None and crs and 1 in shape:
        raise JobError(f"{label} is too thin to tell its pixel size. Use rio.write_transform.")
    known, corners = stored or Affine.identity(), "transform" in attrs
    a, c = _spacing(data[axes.x], known.a, known.c, corners, label)
    e, f = _spacing(data[axes.y], known.e, known.f, corners, label)
    return GeoBox(shape, Affine(a, 0, c, 0, e, f), crs)


def _crs(data: xr.Dataset, attrs: Mapping, mapping: Mapping, axes: Axes) -> CRS | None:
    given = [mapping.get(key) for key in ("crs_wkt", "spatial_ref")]
    given += [attrs.get(key) for key in ("crs", "proj:code", "proj:epsg", "proj:wkt2", "epsg")]
    if "epsg" in data.coords and data["epsg"].ndim == 0:
        given.append(data["epsg"].item())
    if "grid_mapping_name" in mapping and not any(given):
        given.append(pyproj.CRS.from_cf(dict(mapping)))
    if str(axes.x).lower().startswith("lon"):
        given.append(4326)
    if not any(given):
        return None
    crs = pyproj.CRS.from_user_input(str(next(filter(None, given))))
    if not (crs.is_projected or crs.is_geographic):
        return None
    return CRS(crs.to_epsg(min_confidence=100) or crs.to_wkt())


def _spacing(
    coordinate: xr.DataArray, pixel: float, origin: float, corners: bool, label: str
) -> tuple[float, float]:
    """The step and first edge of an axis, exactly as stored where the coordinates agree."""
    values = coordinate.values.astype(float)
    count = np.arange(len(values))
    step = (values[-1] - values[0]) / count[-1] if len(values) > 1 else pixel
    rounding = np.spacing(np.abs(coordinate.values).max()) if coordinate.dtype.kind == "f" else 0
    slack = 0.02 * abs(step) + 2 * rounding
    if not step or not np.abs(values[0] + step * count - values).max() <= slack:
        raise JobError(
            f"The {coordinate.name} coordinate of {label} is not evenly spaced. "
            "Put the data on a regular grid."
        )
    if pixel and abs(abs(step) - abs(pixel)) * count[-1] <= slack:
        step = abs(pixel) * np.sign(step)
        position = (values[0] - origin) / pixel
        # stackstac labels a pixel by its top left corner.
        for inset in (0.5, 0) if corners else (0.5,):
            if abs(position - inset - (index := round(position - inset))) <= slack / abs(pixel):
                return float(step), float(origin + pixel * (index + (step != pixel)))
    return float(step), float(values[0] - step / 2)


def days_of(data: xr.Dataset, axes: Axes, grid: GeoBox, label: str) -> list[dt.date | int]:
    """The solar day of each index along time, or its position where there are no dates."""
    count = data.sizes[axes.time] if axes.time else 1
    along = [c for c in data.coords.values() if c.dims == ((axes.time,) if axes.time else ())]
    named = [c for c in along if c.name == axes.time or str(c.name).lower() in _NAMES["time"]]
    dated = [c for c in named + along if c.dtype.kind == "M"]
    if not dated + named:
        return list(range(count))
    values = np.atleast_1d((dated + named)[0].values)
    if values.dtype.kind in "iufm":
        if values.dtype.kind != "m" and (days := _numbered_days(values)):
            return list(days)
        return np.unique(values, return_inverse=True)[1].tolist()
    longitude = 0.0
    if grid.crs:
        x, y = np.array(centre(grid))
        longitude = float(unwrap(project(x, y, grid.crs, LON_LAT)[0], 0))
    try:
        return [_solar_day(value, longitude) for value in values]
    except ValueError:
        raise JobError(
            f"The times of {label} are not all dates. Give it a datetime64 time coordinate."
        ) from None


def _numbered_days(values: np.ndarray) -> list[dt.date] | None:
    """The days that numbers such as 2020, 2020.5, 202003, 2020061 or 20200301 stand for."""
    values = values.astype(float)
    for form, unit in {"%Y": 1, "%Y%m": 100, "%Y%j": 1000, "%Y%m%d": 10_000}.items():
        if ((values >= 1900 * unit) & (values < 2200 * unit)).all():
            with suppress(ValueError):
                days = [dt.datetime.strptime(str(int(value)), form).date() for value in values]
                parts = (values % 1 * 365 * (form == "%Y")).tolist()
                return [
                    day + dt.timedelta(int(part)) for day, part in zip(days, parts, strict=True)
                ]
    return None


def _solar_day(value: Any, longitude: float) -> dt.date:
    day = period(value)[0]
    moment = pd.to_datetime(str(value), utc=True)
    if moment == moment.normalize():  # a plain date, not an instant
        return day
    return solar_day(moment, float(np.nan_to_num(longitude)))
