"""The job's scenes, by date and placed on one grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
import shapely
from odc.geo.geobox import GeoBox
from pyproj import Transformer

from raycd.core.box import Box, get_bounding_box
from raycd.core.errors import JobError, some
from raycd.job import Job
from raycd.sources import lattice
from raycd.sources.aoi import Aoi, Region, load_aoi
from raycd.sources.grid import check_placeable, choose_grid, outlines, with_grids
from raycd.sources.mosaic import Date, Placed, units
from raycd.sources.reader import Reader
from raycd.sources.scene import Scene
from raycd.storage import Access


@dataclass(frozen=True)
class Stack:
    """All that is needed to read any date on any piece of the grid."""

    grid: GeoBox
    bands: tuple[str, ...]
    dates: tuple[Date, ...]
    notes: tuple[str, ...]
    access: Access
    aoi: Region | Placed | None = None  # polygons, or a mask
    aoi_token: str | None = None  # changes when the aoi's content does
    all_scenes: Sequence[Scene] = ()  # with an aoi: also those that lie beyond it

    @property
    def pixel_bytes(self) -> int:
        """The most bytes that one pixel of an Image takes, all bands together."""
        return len(self.bands) * max(date.dtype.itemsize for date in self.dates)

    @property
    def pixel_metres(self) -> float | None:
        """The side of the middle pixel on the ground, if the grid or else the sensor tells."""
        crs = self.grid.crs and self.grid.crs.proj
        if not crs or not (ellipsoid := crs.get_geod()):
            sensor = self.dates[0].scenes[0].scene.sensor or ""
            return 10 if sensor.startswith("sentinel-2") else None
        row, column = (side // 2 for side in self.grid.shape.yx)
        corners = self.grid[row : row + 1, column : column + 1].extent.exterior.xy
        to_degrees = Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
        area = abs(ellipsoid.polygon_area_perimeter(*to_degrees.transform(*corners))[0])
        return float(f"{math.sqrt(area):.2g}") if 0 < area < math.inf else None

    @property
    def dates_per_read(self) -> int:
        """How many dates of a box a reader holds, where the source is chunked along time."""
        rasters = (date.scenes[0].scene.bands[0].raster for date in self.dates)
        return max(getattr(raster, "depth", 1) for raster in rasters)

    @property
    def stripe(self) -> int:
        """How many pixels of the grid a source's rows span, where it is stored row by row."""
        if any(len(date.scenes) > 1 for date in self.dates):  # a bad one must not fail the others
            return 0
        firsts = (date.scenes[0] for date in self.dates)
        striped = (p for p in firsts if getattr(p.scene.bands[0].raster, "is_striped", False))
        return max((placed.box.shape[1] for placed in striped), default=0)

    def covered(self, date: int, size: int) -> np.ndarray:
        """Which squares of `size` px a scene of this date may touch, within the aoi."""
        covered = np.zeros(Box.of(self.grid.shape.yx).cells(size).shape, bool)
        for placed in self.dates[date].scenes:
            covered[placed.box.cells(size).slices] = True
        if isinstance(self.aoi, Region):
            covered &= self.aoi.touched(covered.shape, size)
        return covered

    def reader(
        self, threads: int = 1, record_progress: Callable[[], None] = lambda: None
    ) -> Reader:
        readable = replace(self, dates=tuple(map(_drop_expired_scenes, self.dates)))
        return Reader(readable, threads, record_progress)


def make_blank_date(date: Date) -> Date:
    """Return a date that reads as no data. One scene stays, with an empty box, for its bands."""
    return replace(date, scenes=(replace(date.scenes[0], box=lattice.NOWHERE),))


def _drop_expired_scenes(date: Date) -> Date:
    live = tuple(placed for placed in date.scenes if not placed.scene.is_expired)
    if len(live) == len(date.scenes):
        return date
    return replace(date, scenes=live) if live else make_blank_date(date)


def open_sources(job: Job, grid: GeoBox | None = None) -> Stack:
    """Find the job's scenes and place them: on `grid`, if a cube has one already."""
    from raycd.sources.find import find_scenes

    found = find_scenes(job)
    return stack_of(found.scenes, tuple(found.bands), tuple(found.notes), job, grid)


def stack_of(
    scenes: Sequence[Scene],
    bands: tuple[str, ...],
    notes: tuple[str, ...],
    job: Job,
    grid: GeoBox | None = None,
) -> Stack:
    """Place `scenes`, which are sorted by day and then by their priority in a mosaic."""
    access = Access.to_inputs(job)
    days = list(dict.fromkeys(scene.day for scene in scenes))
    scenes = [
        scene if scene.footprint is not None else with_grids(scene, access) for scene in scenes
    ]
    check_placeable(scenes, grid)
    aoi = None if job.aoi is None else load_aoi(job.aoi, access)
    all_scenes = scenes
    if aoi is not None:
        scenes = _within(aoi, scenes)
    if grid is None:
        grid = choose_grid(scenes, job, aoi, access)
    else:
        notes += _beyond(grid, scenes, is_cropped=aoi is not None)

    dates = place_dates(scenes, grid, Box.of(grid.shape.yx))
    if len(days) == 1 and not dates and not aoi:
        raise JobError(f"{scenes[0].address} lies outside the grid. Give imagery of the same area.")
    if len(dates) < min(len(days), 2):
        raise aoi.missed() if aoi else JobError(
            "Fewer than two dates lie on the grid. Check crs, or write to a new cube."
        )  # fmt: skip
    if len(dates) > 1:
        _check_overlap(dates, grid)
    if left_out := sorted(set(days) - {date.day for date in dates}, key=days.index):
        notes += (f"Left out, with no scene in the area: {some(left_out, 5)}.",)

    if aoi is None:
        return Stack(grid, bands, dates, notes, access)
    region = aoi.on(grid) if aoi.mask is None else _place(aoi.mask, grid)
    stack = Stack(grid, bands, dates, notes, access, region, aoi.token, all_scenes)
    size = max(max(grid.shape.yx) // 512, 1)
    if not any(stack.covered(date, size).any() for date in range(len(dates))):
        raise aoi.missed()
    return stack


def place_dates(scenes: Sequence[Scene], grid: GeoBox, area: Box) -> tuple[Date, ...]:
    """Return the dates of those scenes that touch `area`, which is in the pixels of `grid`."""
    dates = []
    for day, group in itertools.groupby(scenes, attrgetter("day")):
        placed = [_place(scene, grid) for scene in group]
        if placed := [each for each in placed if (each.box & area).area]:
            dates.append(Date(day, tuple(placed), _keeps_stored_numbers(placed, grid)))
    return tuple(dates)


def _beyond(grid: GeoBox, scenes: Sequence[Scene], is_cropped: bool) -> tuple[str, ...]:
    """A note on the scenes that a cube's own grid does not hold."""
    whole, wholly, partly = Box.of(grid.shape.yx), 0, 0
    for scene in scenes:
        source = outlines(scene)[0]
        if not _footprint(grid, source, 0, False).area:
            wholly += 1
        elif not is_cropped and grid.crs and (bounds := lattice.extent(source, grid.crs)):
            box = lattice.enclosing(grid.transform, bounds)
            partly += 0 < (box & whole).area < 0.9 * box.area  # a catalogue's outline is padded
    if not (wholly or partly):
        return ()
    return (
        f"What lies outside the cube's grid is left out: {wholly:,} of the scenes wholly, and "
        f"{partly:,} in part. --overwrite chooses the grid anew.",
    )


def _within(aoi: Aoi, scenes: Sequence[Scene]) -> list[Scene]:
    first = outlines(scenes[0])[0]
    if (aoi.outline.crs is None) != (first.crs is None):
        bare, other = ("aoi", "imagery") if first.crs else ("imagery", "aoi")
        raise JobError(
            f"The {bare} has no CRS, but the {other} has one. "
            f"Georeference the {bare}, or use a raster mask that lies as the imagery does."
        )
    if first.crs is None and (aoi.outline.transform.is_identity or first.transform.is_identity):
        if aoi.mask and aoi.outline.shape != first.shape:
            raise JobError(
                f"The aoi {aoi.name} differs in size from {scenes[0].address}, and there is no "
                "CRS to line them up by. Give a mask of the same size."
            )
        return list(scenes)
    meets = lattice.per_grid(lambda source: lattice.footprint_on(aoi.outline, source).area)
    near = [scene for scene in scenes if any(map(meets, outlines(scene)))]
    if not near:
        raise aoi.missed()
    return near


def _place(scene: Scene, grid: GeoBox) -> Placed:
    margin = scene.mask.margin if scene.mask else 0
    boxes = [_footprint(grid, source, margin, True) for source in outlines(scene)]
    if scene.footprint is not None and scene.bands[0].raster.grid is not None:
        scene = replace(scene, footprint=None)  # of no more use, and slow for each worker to load
    return Placed(scene, get_bounding_box([box for box in boxes if box.area] or [lattice.NOWHERE]))


@lattice.per_grid
def _footprint(grid: GeoBox, source: GeoBox, margin: int, reach: bool) -> Box:
    if (box := lattice.position_on_grid(grid, source)) is not None:
        return box.grown(margin) & Box.of(grid.shape.yx)
    if reach and (bounds := lattice.extent(source, grid.crs)):
        # Resampling takes in one more source pixel, and an outline bends between its points.
        side = max(lattice.enclosing(grid.transform, bounds).shape)
        bend = 0 if lattice.same_crs(source.crs, grid.crs) else side / 500
        margin += math.ceil(side / max(source.shape.yx) * 2 + bend) + 1
    return lattice.footprint_on(grid, source, margin)


def _keeps_stored_numbers(placed: Sequence[Placed], grid: GeoBox) -> bool:
    scenes = [each.scene for each in placed]
    grids = {id(band.raster.grid): band.raster.grid for scene in scenes for band in scene.bands}
    if not all(one is not None and lattice.position_on_grid(grid, one) for one in grids.values()):
        return False
    return len({(units(scene), tuple(band.dtype for band in scene.bands)) for scene in scenes}) == 1


def _check_overlap(dates: Sequence[Date], grid: GeoBox) -> None:
    """Stop unless some two dates show the same ground."""

    def shapes(date: Date) -> list[shapely.Geometry]:
        boxes = (_footprint(grid, outlines(placed.scene)[0], 0, False) for placed in date.scenes)
        return [shapely.box(*box).buffer(-0.25) for box in boxes if box.area]

    seen = shapes(dates[0])
    for date in dates[1:]:
        if (new := shapes(date)) and shapely.STRtree(seen).query(new).size:
            return
        seen += new
    first, second = (date.scenes[0].scene.address for date in dates[:2])
    raise JobError(
        f"No two dates overlap: {first} and {second} show different places. "
        "Give imagery of the same area, or, if these are tiles of one date, give them that date."
    )
