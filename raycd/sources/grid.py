"""Choosing the grid that all dates are put on."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyproj
import shapely
from affine import Affine
from odc.geo.crs import CRS
from odc.geo.geobox import GeoBox

from raycd.core.errors import JobError
from raycd.job import Job
from raycd.sources import lattice
from raycd.sources.aoi import Aoi
from raycd.sources.gdal import describe
from raycd.sources.lattice import LON_LAT, Bounds, extent, is_geographic, metres, same_crs
from raycd.sources.scene import Scene
from raycd.storage import Access

MOST_PIXELS = 10**13  # the whole Earth at 10 m has 8 x 10^12


class _Source(NamedTuple):
    scene: Scene
    grid: GeoBox


def outlines(scene: Scene) -> list[GeoBox]:
    """The grids of a scene's bands, or, failing any, one that stands for its footprint."""
    if known := _grids(scene):
        return known
    assert scene.footprint is not None
    x, y = shapely.get_coordinates(scene.footprint.geom).T
    if 0 < np.ptp(across := lattice.unwrap(x, 180)) < min(np.ptp(x) - 1, 90):
        x = across  # it lies on the antimeridian
    # A catalogue's footprint is only a sketch.
    pad = np.array([[-0.02], [0.02]])
    return [Bounds.around(x + pad * np.ptp(x), y + pad * np.ptp(y)).outline(LON_LAT)]


def _grids(scene: Scene) -> list[GeoBox]:
    grids = {id(b.raster.grid): b.raster.grid for b in scene.bands if b.raster.grid is not None}
    return list(grids.values())


def with_grids(scene: Scene, access: Access) -> Scene:
    """The scene with the grids that only its files can tell."""
    unknown = {band.raster for band in scene.bands if band.raster.grid is None}
    known = {raster: describe(raster.address, access).raster for raster in unknown}
    bands = (dataclasses.replace(b, raster=known.get(b.raster, b.raster)) for b in scene.bands)
    return dataclasses.replace(scene, bands=tuple(bands))


def check_placeable(scenes: Sequence[Scene], grid: GeoBox | None) -> None:
    """Refuse scenes that have nothing in common to line them up by."""
    sources = [_Source(scene, outline) for scene in scenes for outline in outlines(scene)]
    bare = [source for source in sources if source.grid.crs is None]
    placed = [source.scene.address for source in sources if source.grid.crs is not None]
    if grid is not None and grid.crs is not None:
        placed.append("the cube")
    if placed and (bare or (grid is not None and grid.crs is None)):
        raise JobError(
            f"{bare[0].scene.address if bare else 'The cube'} has no CRS, but {placed[0]} has one. "
            "Georeference all of the inputs, or none."
        )
    if not any(source.grid.transform.is_identity for source in bare) or _tiled(bare):
        return
    name, (height, width) = bare[0].scene.address, bare[0].grid.shape.yx
    if grid is not None:
        name, (height, width) = "the cube", grid.shape.yx
    days: dict[object, Scene] = {}
    for scene, other in bare:
        if other.shape.yx != (height, width):
            raise JobError(
                f"{scene.address} is {other.width} x {other.height} px and {name} is {width} x "
                f"{height}, with no CRS to line them up by. Georeference them, or make them alike."
            )
        if (first := days.setdefault(scene.day, scene)) is not scene:
            raise JobError(
                f"{first.address} and {scene.address} have the same date, and nothing tells how "
                "they fit together. Georeference them, or give each its own date."
            )


def _tiled(sources: Sequence[_Source]) -> bool:
    """Whether some are cut from a larger picture, and say where in its pixels they lie."""
    transforms = {source.grid.transform[:6] for source in sources}
    return len(transforms) > 1 and all(
        (a, b, d, e) == (1, 0, 0, 1) for a, b, _, d, e, _ in transforms
    )


def choose_grid(scenes: Sequence[Scene], job: Job, aoi: Aoi | None, access: Access) -> GeoBox:
    """The grid that covers all the footprints within the aoi."""
    sources = [_Source(scene, grid) for scene in scenes for grid in _grids(scene)]
    if not sources and not (job.crs and job.resolution):
        sources = [_Source(scenes[0], grid) for grid in _grids(with_grids(scenes[0], access))]
    if sources and sources[0].grid.crs is None:
        if (pixel_space := _pixel_space(sources, job)) is not None:
            return pixel_space
        crs = None
    else:
        crs = _parse(job.crs) if job.crs else _commonest_crs(sources)

    transform = _lattice(sources, crs, job.resolution)
    bounds = _union([extent(grid, crs) for scene in scenes for grid in outlines(scene)], crs)
    if job.resolution and job.resolution > max(bounds[2] - bounds[0], bounds[3] - bounds[1]):
        unit = crs.proj.axis_info[0].unit_name if crs else "unit"
        raise JobError(
            f"A resolution of {job.resolution:g} {unit}s is larger than all of the imagery. "
            "Give it in the units of the grid's CRS, or set crs too."
        )
    box = lattice.enclosing(transform, bounds)
    if aoi is not None and (wanted := aoi.bounds(crs)) is not None:
        if is_geographic(crs):
            wanted = wanted.turned((bounds.left + bounds.right) / 2)
        around_the_earth = is_geographic(crs) and bounds.right - bounds.left > 359
        unbounded = any(not same_crs(g.crs, crs) and lattice.is_wide(g) for _, g in sources)
        inner = lattice.enclosing(transform, wanted)
        box = inner if around_the_earth or unbounded else box & inner
        if not box.area:
            raise aoi.missed()
    if box.area > MOST_PIXELS:
        raise JobError(
            f"The grid would be {box.shape[1]:,} x {box.shape[0]:,} px, and the limit is "
            f"{MOST_PIXELS:.0e} pixels. Check crs and resolution, look for a misplaced scene, "
            "or set an aoi."
        )
    return GeoBox(box.shape, transform @ Affine.translation(box.left, box.top), crs)


def _pixel_space(sources: Sequence[_Source], job: Job) -> GeoBox | None:
    """The grid of images that have no CRS, unless their transforms can place them."""
    scene, first = sources[0]
    unplaced = any(grid.transform.is_identity for _, grid in sources) and not _tiled(sources)
    if job.crs or (job.resolution and unplaced):
        setting = "crs" if job.crs else "resolution"
        raise JobError(f"{scene.address} has no CRS, so {setting} cannot apply. Remove it.")
    alike = all(grid == first for _, grid in sources)
    if unplaced or (alike and _is_rotated(first) and not job.resolution):
        return GeoBox(first.shape, Affine.identity(), None)
    return None


def _parse(text: str) -> CRS:
    try:
        crs = CRS(text)
        if crs.projected or crs.geographic:
            return crs
    except pyproj.exceptions.CRSError:
        pass
    raise JobError(f"crs: {text!r} is not a map's CRS. Give a code such as EPSG:32633, or WKT.")


def _commonest_crs(sources: Sequence[_Source]) -> CRS:
    """The CRS that covers most ground. Of nearly equal ones, the earliest that is projected."""
    areas: dict[str, dict[int, float]] = defaultdict(dict)
    names: dict[str, str] = {}  # the first spelling of each
    for scene, grid in sources:
        if (own := str(grid.crs)) not in names:
            names[own] = next((name for name in areas if same_crs(CRS(name), grid.crs)), own)
        areas[names[own]][id(scene)] = _square_metres(grid)
    totals = {name: sum(scenes.values()) for name, scenes in areas.items()}
    leaders = [CRS(name) for name, total in totals.items() if total >= 0.9 * max(totals.values())]
    return min(leaders, key=is_geographic)


@lattice.per_grid
def _square_metres(grid: GeoBox) -> float:
    assert grid.crs is not None
    area = abs(grid.transform.determinant) * grid.width * grid.height * metres(grid.crs) ** 2
    return area * math.cos(math.radians(lattice.centre(grid)[1])) if grid.crs.geographic else area


def _lattice(sources: Sequence[_Source], crs: CRS | None, resolution: float | None) -> Affine:
    """The pixels of the coarsest date's finest band, or those of `resolution`."""
    dates = defaultdict(list)
    for scene, grid in sources:
        dates[scene.day].append((_pixel(grid, crs), grid))
    finest = [min(size for size, _ in date) for date in dates.values()]
    size = resolution or max(filter(math.isfinite, finest), default=1)
    is_native = lattice.per_grid(lambda grid: same_crs(grid.crs, crs) and not _is_rotated(grid))
    native = [[(pixel, grid) for pixel, grid in date if is_native(grid)] for date in dates.values()]
    for pixel, grid in (pair for date in native for pair in date):
        a, _, c, _, e, f = grid.transform[:6]
        if math.isclose(pixel, size, rel_tol=1e-7) and (
            not resolution or math.isclose(abs(a), abs(e))
        ):
            return Affine(abs(a), 0, c, 0, -abs(e), f) if crs else grid.transform
    if not resolution:
        size = float(f"{size:.3g}")
    # Starting at a corner of the imagery, 20 m pixels hold whole 10 m ones.
    corners = [
        bounds for _, grid in next(filter(None, native), []) if (bounds := extent(grid, crs))
    ]
    left = min((bounds.left for bounds in corners), default=0)
    top = max((bounds.top for bounds in corners), default=0)
    return Affine(size, 0, left, 0, -size, top)


def _is_rotated(grid: GeoBox) -> bool:
    a, b, _, d, e, _ = grid.transform[:6]
    return max(abs(b / (a or 1e-30)) * grid.height, abs(d / (e or 1e-30)) * grid.width) > 0.005


@lattice.per_grid
def _pixel(grid: GeoBox, crs: CRS | None) -> float:
    """The side of a square in `crs` that is as large as a pixel of `grid`."""
    own = math.sqrt(abs(grid.transform.determinant))
    if crs is None or grid.crs is None or same_crs(grid.crs, crs):
        return own
    columns, rows = grid.width / 2 + np.array([0, 1, 0]), grid.height / 2 + np.array([0, 0, 1])
    x, y = lattice.project(*lattice.apply(grid.transform, columns, rows), grid.crs, crs)
    if crs.geographic:
        x = lattice.unwrap(x, x[0])
    size = math.sqrt(abs((x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0])))
    if math.isclose(size, own, rel_tol=0.05):  # 10 m is 10 m in the next UTM zone too
        return own
    return size if size > 0 else math.inf


def _union(extents: Sequence[Bounds | None], crs: CRS | None) -> Bounds:
    shown = [bounds for bounds in extents if bounds is not None]
    if not shown:
        raise JobError(f"The imagery lies outside of what {crs} can show. Choose another crs.")
    choices = [shown]
    if is_geographic(crs):
        choices += [[bounds.turned(longitude) for bounds in shown] for longitude in (0, 180)]
    corners = (np.array(choice) for choice in choices)
    unions = [Bounds.around(corner[:, ::2], corner[:, 1::2]) for corner in corners]
    union = min(unions, key=lambda bounds: round(bounds.right - bounds.left))
    if is_geographic(crs) and union.right - union.left > 362:
        return union._replace(right=union.left + 360)
    return union
