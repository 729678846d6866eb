"""How one grid lies on another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyproj
from affine import Affine
from odc.geo.crs import CRS
from odc.geo.geobox import GeoBox

from raycd.core.box import Box, get_bounding_box

TOLERANCE = 0.01  # pixels by which stored georeferencing may be off and still count as exact
LON_LAT = CRS("EPSG:4326")
NOWHERE = Box(0, 0, 0, 0)
_METRES_PER_DEGREE = 111_320
_MOST_REMEMBERED = 2**15


def per_grid[*A, R](function: Callable[[*A], R]) -> Callable[[*A], R]:
    """Remember results, as many scenes share each grid. By identity: a CRS is slow to hash."""
    known: dict[tuple[int, ...], tuple[R, object]] = {}

    @functools.wraps(function)
    def remembered(*arguments: *A) -> R:
        key = tuple(map(id, arguments))
        if (entry := known.get(key)) is None:
            if len(known) > _MOST_REMEMBERED:
                known.clear()
            entry = known[key] = function(*arguments), arguments  # held, so no id is used again
        return entry[0]

    return remembered


class Bounds(NamedTuple):
    """A rectangle in the units of a CRS. Longitudes run on past 180."""

    left: float
    bottom: float
    right: float
    top: float

    @classmethod
    def around(cls, x: np.ndarray, y: np.ndarray) -> Bounds:
        return cls(float(x.min()), float(y.min()), float(x.max()), float(y.max()))

    def turned(self, longitude: float) -> Bounds:
        """The same place, moved by whole turns to lie nearest to `longitude`."""
        shift = 360 * round((longitude - (self.left + self.right) / 2) / 360)
        return self._replace(left=self.left + shift, right=self.right + shift)

    def outline(self, crs: CRS | None) -> GeoBox:
        """A grid that stands for this rectangle."""
        width, height = (self.right - self.left) / 256, (self.top - self.bottom) / 256
        return GeoBox((256, 256), Affine(width, 0, self.left, 0, -height, self.top), crs)


def same_crs(one: CRS | None, other: CRS | None) -> bool:
    return one is other if one is None or other is None else _same(str(one), str(other))


@functools.lru_cache(1024)
def _same(one: str, other: str) -> bool:
    return one == other or pyproj.CRS(one).equals(other, ignore_axis_order=True)


@functools.lru_cache(256)
def _transformer(source: str, target: str) -> pyproj.Transformer:
    pyproj.network.set_network_enabled(False)  # or PROJ_NETWORK=ON would fetch datum grids
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


def is_geographic(crs: CRS | None) -> bool:
    return crs is not None and crs.geographic


def metres(crs: CRS) -> float:
    """About how long one unit of `crs` is."""
    return _METRES_PER_DEGREE if crs.geographic else crs.proj.axis_info[0].unit_conversion_factor


def project(
    x: np.ndarray, y: np.ndarray, source: CRS | None, target: CRS | None
) -> tuple[np.ndarray, np.ndarray]:
    """Points in another CRS: NaN for those that it cannot show."""
    if same_crs(source, target):
        return x, y
    x, y = _transformer(str(source), str(target)).transform(*np.broadcast_arrays(x, y))
    shown = np.isfinite(x) & np.isfinite(y)
    return np.where(shown, x, np.nan), np.where(shown, y, np.nan)


def apply(transform: Affine, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`transform * (x, y)`, which keeps a row and a column apart when nothing is rotated."""
    a, b, c, d, e, f = transform[:6]
    return (a * x + b * y + c, d * x + e * y + f) if b or d else (a * x + c, e * y + f)


def unwrap(longitudes: np.ndarray, centre: float) -> np.ndarray:
    """Longitudes within half a turn of `centre`."""
    return longitudes - 360 * np.round((longitudes - centre) / 360)


def centre(grid: GeoBox) -> tuple[float, float]:
    a, b, c, d, e, f = grid.transform[:6]
    return (a * grid.width + b * grid.height) / 2 + c, (d * grid.width + e * grid.height) / 2 + f


def is_wide(grid: GeoBox) -> bool:
    """Whether it spans so much of the Earth that its outline in another CRS means little."""
    (a, b, _, d, e, _), (height, width) = np.abs(grid.transform[:6]), grid.shape.yx
    side = max(a * width + b * height, d * width + e * height)
    return grid.crs is not None and bool(side * metres(grid.crs) > 6e6)


@per_grid
def extent(grid: GeoBox, crs: CRS | None) -> Bounds | None:
    """The bounds of `grid` in `crs`, if any of it can be shown there."""
    foreign = not same_crs(grid.crs, crs)
    # Inner points count too, since a pole or the edge of the Earth may lie within.
    steps = np.linspace(0, 1, 2 if not foreign else 129 if is_wide(grid) else 17)
    x, y = apply(grid.transform, steps * grid.width, steps[:, None] * grid.height)
    x, y = np.broadcast_arrays(*project(x, y, grid.crs, crs))
    x, y = x[~np.isnan(x)], y[~np.isnan(x)]
    if not x.size:
        return None
    if foreign and is_geographic(crs):
        x = min(x, unwrap(x, 180), key=lambda turned: round(np.ptp(turned)))
    return Bounds.around(x, y)


def enclosing(transform: Affine, bounds: Bounds) -> Box:
    """The pixels that `bounds` touches."""
    x, y = apply(~transform, np.array(bounds[::2]), np.array(bounds[1::2])[:, None])
    top, left = math.floor(y.min() + TOLERANCE), math.floor(x.min() + TOLERANCE)
    bottom, right = math.ceil(y.max() - TOLERANCE), math.ceil(x.max() - TOLERANCE)
    return Box(top, left, max(bottom, top + 1), max(right, left + 1))


def footprint_on(grid: GeoBox, source: GeoBox, margin: int = 0) -> Box:
    """The pixels of `grid` that lie within `margin` of the bounds of `source`."""
    whole = Box.of(grid.shape.yx)
    foreign = not same_crs(source.crs, grid.crs)
    if foreign and is_wide(source):
        return whole
    if (bounds := extent(source, grid.crs)) is None:
        return NOWHERE
    places = [bounds]
    if is_geographic(grid.crs):  # a source may meet both ends of the grid
        places = [bounds.turned(centre(grid)[0] + turn) for turn in (-360, 0, 360)]
    boxes = [enclosing(grid.transform, place).grown(margin) & whole for place in places]
    return get_bounding_box([box for box in boxes if box.area] or [NOWHERE])


def position_on(anchor: GeoBox, source: GeoBox, span: float = 360) -> Box | None:
    """Where `source` lies among the pixels of `anchor`, if its own pixels coincide with them.

    `span` is how many degrees around the anchor's centre will be asked for.
    """
    if not same_crs(anchor.crs, source.crs):
        return None
    transform = source.transform
    if is_geographic(anchor.crs):
        apart = centre(source)[0] - centre(anchor)[0]
        turns = round(apart / 360)
        if abs(apart - 360 * turns) + (abs(transform.a) * source.width + span) / 2 > 360.001:
            return None  # it would be needed in two places
        transform = Affine.translation(-360 * turns, 0) @ transform
    a, b, left, d, e, top = (~anchor.transform @ transform)[:6]
    height, width = source.shape.yx
    drift = abs(a - 1) * width + abs(b) * height, abs(d) * width + abs(e - 1) * height
    if max(*drift, abs(left - round(left)), abs(top - round(top))) > TOLERANCE:
        return None
    return Box(round(top), round(left), round(top) + height, round(left) + width)


@per_grid
def position_on_grid(grid: GeoBox, source: GeoBox) -> Box | None:
    """Where `source` lies on the job's grid, if it can be read without resampling."""
    unplaced = grid.transform.is_identity or source.transform.is_identity
    if grid.crs is None and unplaced and grid.shape == source.shape:
        return Box.of(grid.shape.yx)  # pixel space
    return position_on(grid, source, abs(grid.transform.a) * grid.width)
