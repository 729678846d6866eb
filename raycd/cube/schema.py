"""The cube's variables and attributes, for a stored cube and a lazy one alike."""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from raycd.aligners.protocol import SPACING
from raycd.core.image import ALIGNMENT_UNRELIABLE, CLOUD, NO_DATA, NO_EARLIER

if TYPE_CHECKING:
    from odc.geo.geobox import GeoBox

FORMAT_VERSION = 1
CONFIDENCE_STEPS = 250
LARGEST_CHUNK = 2048
SHIFT_SQUARE = 2048  # pixels a side of a chunk of `shift`, whatever the block

type Layers = dict[str, np.ndarray]  # one step of one block: (y, x), or (channel, y, x)


@dataclass(frozen=True)
class Variable:
    dimensions: tuple[str, ...]
    dtype: str
    fill: float = 0
    attributes: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    data: np.ndarray | None = None  # None for a layer, which the workers write


def _layer(dtype: str, meaning: str, *, masked: bool = True, **attributes: Any) -> Variable:
    fill = int(np.iinfo(dtype).max)  # never 0, or uncomputed would read as unchanged
    attributes |= {"long_name": meaning} | ({"_FillValue": fill} if masked else {})
    return Variable(("time", "y", "x"), dtype, fill, attributes)


LAYERS = {
    "change": _layer("uint8", "change", flag_values=[0, 1], flag_meanings="unchanged changed"),
    "confidence": _layer("uint8", "likelihood of change", scale_factor=1 / CONFIDENCE_STEPS),
    "class": _layer("uint8", "class of change, 0 for unchanged"),
    "values": Variable(("time", "channel", "y", "x"), "float32", np.nan, {"long_name": "values"}),
    "velocity": Variable(
        ("time", "y", "x"), "float32", np.nan, {"long_name": "magnitude of the features' velocity"}
    ),
    "quality": _layer(
        "uint8",
        "why there is no answer, or one to doubt; 255 where nothing is stored",
        masked=False,
        flag_masks=[NO_DATA, CLOUD, NO_EARLIER, ALIGNMENT_UNRELIABLE],
        flag_meanings="no_data cloud_shadow_or_snow no_earlier_observation alignment_unreliable",
    ),
    "gap": _layer("uint16", "days, or steps, back to the observation compared with"),
}

_LAYERS_OF_OUTPUT = {
    "change": ("change", "confidence", "quality", "gap"),
    "classes": ("change", "confidence", "class", "quality", "gap"),
    "values": ("values", "quality", "gap"),
}


def layer_names(output: str, extras: Sequence[str]) -> tuple[str, ...]:
    return (*_LAYERS_OF_OUTPUT[output], *extras)


def variables(
    grid: GeoBox, days: Sequence[dt.date | int], names: Sequence[str], channels: int
) -> dict[str, Variable]:
    """The coordinates and layers of a cube whose steps end on `days`."""
    sizes = {"time": len(days), "channel": channels, "y": grid.shape[0], "x": grid.shape[1]}
    placement = _placement(grid)
    layers = {
        name: replace(
            LAYERS[name],
            shape=tuple(sizes[dimension] for dimension in LAYERS[name].dimensions),
            attributes=LAYERS[name].attributes | placement,
        )
        for name in names
    }
    return {"time": _time(days), **space(grid), **layers, **_shift(grid, len(days))}


def coordinate(dimensions: tuple[str, ...], data: np.ndarray, **attributes: Any) -> Variable:
    return Variable(dimensions, data.dtype.name, 0, attributes, data.shape, data)


def _time(days: Sequence[dt.date | int]) -> Variable:
    if not isinstance(days[0], dt.date):
        return coordinate(("time",), np.array(days, np.int64), long_name="step")
    return coordinate(
        ("time",),
        np.array(days, "datetime64[D]").astype(np.int64),
        standard_name="time",
        units="days since 1970-01-01",
        calendar="proleptic_gregorian",
    )


def space(grid: GeoBox) -> dict[str, Variable]:
    transform, (height, width) = grid.transform, grid.shape
    crs = grid.crs.proj if grid.crs else None
    axes = {axis.get("axis"): axis for axis in crs.cs_to_cf()} if crs else {}
    y = transform.f + (np.arange(height) + 0.5) * transform.e
    x = transform.c + (np.arange(width) + 0.5) * transform.a
    reference = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
    if crs:
        reference |= {"crs_wkt": crs.to_wkt(), "spatial_ref": crs.to_wkt()}
    return {
        "y": coordinate(("y",), y, **axes.get("Y", {"axis": "Y"})),
        "x": coordinate(("x",), x, **axes.get("X", {"axis": "X"})),
        "spatial_ref": coordinate((), np.array(0), **reference),
    }


def _shift(grid: GeoBox, steps: int) -> dict[str, Variable]:
    axes = space(grid)
    ties = {
        f"tie_{axis}": coordinate((f"tie_{axis}",), np.asarray(axes[axis].data)[::SPACING])
        for axis in "yx"
    }
    shape = (steps, 2, *(tie.shape[0] for tie in ties.values()))
    about = {
        "long_name": "(dx, dy) in pixels along columns and rows: aligned(p) = image(p + shift(p))"
    }
    return {**ties, "shift": Variable(("time", "axis", *ties), "float32", 0, about, shape)}


def _placement(grid: GeoBox) -> dict[str, Any]:
    """The georeferencing of a layer as CF, GeoZarr and GDAL each look for it."""
    attributes: dict[str, Any] = {
        "grid_mapping": "spatial_ref",
        "coordinates": "spatial_ref",
        "spatial:dimensions": ["y", "x"],
        "spatial:transform": list(grid.transform)[:6],
    }
    if grid.crs:
        wkt = grid.crs.proj.to_wkt()
        attributes |= {"proj:wkt2": wkt, "_CRS": {"wkt": wkt}}
    return attributes


def stored_threshold(threshold: float) -> int:
    """The least stored confidence that counts as changed."""
    return math.ceil(threshold * CONFIDENCE_STEPS - 1e-6)
