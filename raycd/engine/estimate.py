"""How much work a plan has left, and what it will read and write. No pixel is read for this."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from raycd.aligners.protocol import SPACING
from raycd.core.box import Box, get_bounding_box
from raycd.cube.schema import LAYERS, SHIFT_SQUARE
from raycd.engine.plan import Plan
from raycd.engine.schedule import Schedule
from raycd.pipeline.alignment.methods import Cost
from raycd.pipeline.calibration_field import MAX_PATCHES
from raycd.sources.mosaic import all_bands
from raycd.sources.scene import Band, Scene

SOURCE_TILE = 512  # as most COGs have. A row of neighbouring tiles is one request.
OPENING = 4  # requests: the size, the header and two sidecars
LOOKED_AT = 200  # scenes, which stand for all


@dataclass(frozen=True)
class Amounts:
    """The work that is left, in pixels of the grid."""

    ground: int  # with any step left
    steps: int  # summed over the steps
    block: Box  # a typical one of each
    tile: Box
    cell: Box
    margins: float  # what a block reads, over what it keeps
    tiles: float  # that the ground fills; 0 where the pass is not run
    cells: float

    @classmethod
    def left(cls, plan: Plan) -> Amounts:
        pipeline, work, grid = plan.pipeline, plan.work, Box.of(plan.pipeline.crop.shape)
        sides = (np.diff([*range(0, side, work.chunk), side]) for side in pipeline.crop.shape)
        areas, steps = np.outer(*sides), work.left.sum(axis=0)
        ground = int(areas[steps > 0].sum())
        middle = (side // 2 // n * n for side, n in zip(grid.shape, work.span.shape, strict=True))
        block = pipeline.crop.to_grid(work.span.moved(*middle) & grid)
        tile, tiles = grid, 0
        if pipeline.alignment:
            tile = pipeline.alignment.tiles.get_box((0, 0))
            tiles = len(pipeline.alignment.tiles.find_tiles(pipeline.crop.box))
        cells = len(pipeline.find_cells(pipeline.crop.box))
        return cls(
            ground,
            int((areas * steps).sum()),
            block,
            tile,
            pipeline.cells.get_box((0, 0)),
            pipeline.windows.add_halo(block).area / block.area,
            tiles * ground / grid.area,
            cells * ground / grid.area,
        )

    @property
    def dates(self) -> float:
        """How many a pixel is read on: those of its steps, and the one before the first."""
        return self.steps / self.ground + 1 if self.ground else 0


@dataclass(frozen=True)
class Traffic:
    """Bytes are counted before compression."""

    bytes_to_read: int
    read_requests: int
    bytes_to_write: int
    write_requests: int

    @classmethod
    def of(cls, plan: Plan, amounts: Amounts) -> Traffic:
        return cls(*_reads(plan, amounts), *_writes(plan, amounts))


def second_try(plan: Plan) -> Cost | None:
    """What it costs if every window of every date that is left needs one."""
    pipeline, pool_spec = plan.pipeline, plan.pool_spec
    if not (pipeline.alignment and pipeline.matchers):
        return None
    tiles, amounts = pipeline.alignment.tiles, Amounts.left(plan)
    rows, columns = tiles.counts
    each = tiles.count_windows((rows // 2, columns // 2), pipeline.matchers.choice.window)
    dates = max(amounts.dates - 1, 0) + bool(pipeline.alignment.reference)
    workers = min(pool_spec.workers, rows * columns)
    return pipeline.matchers.cost(
        math.ceil(each * amounts.tiles * dates), pool_spec.device, workers
    )


def _reads(plan: Plan, amounts: Amounts) -> tuple[int, int]:
    pipeline, work = plan.pipeline, plan.work
    everything = [placed for date in pipeline.stack.dates for placed in date.scenes]
    some = everything[:: math.ceil(len(everything) / LOOKED_AT)]
    scenes, area = [placed.scene for placed in some], sum(placed.box.area for placed in some)
    pixel_bytes = sum(_scene_bytes(placed.scene, placed.box) for placed in some) / area
    rasters = sum(len({band.raster.address for band in all_bands(one)}) for one in scenes)

    def requests(box: Box) -> float:
        """For one read. Each raster that it meets gives some rows of tiles."""
        side = math.sqrt(area / len(some))
        columns = min(1 + box.shape[1] / side, max(pipeline.shape[1] / side, 1))
        return rasters / len(some) * columns * math.ceil(box.shape[0] / SOURCE_TILE)

    around = pipeline.windows.add_halo(amounts.block)
    patches = min(MAX_PATCHES, amounts.cell.cells(SOURCE_TILE).area)
    schedule = Schedule.from_work(pipeline, work, plan.pool_spec)
    if pipeline.alignment and not schedule.has_alignment_pass:  # it reads the tiles on its borders
        tiles = map(pipeline.alignment.tiles.get_box, pipeline.find_tiles(amounts.block))
        around = get_bounding_box([around, *tiles])
    patch = Box.of((SOURCE_TILE, SOURCE_TILE)) & amounts.cell
    reads = [
        (amounts.ground / amounts.block.area, around),
        (amounts.tiles * schedule.has_alignment_pass, amounts.tile),
        (amounts.cells * patches * schedule.has_calibration_pass, patch),
    ]
    opened = len(everything) * work.left.sum() / max(plan.covered.sum(), 1) * rasters / len(some)
    return (
        round(amounts.dates * pixel_bytes * sum(count * box.area for count, box in reads)),
        round(
            amounts.dates * sum(count * requests(box) for count, box in reads) + OPENING * opened
        ),
    )


def _scene_bytes(scene: Scene, box: Box) -> float:
    """What its rasters hold within `box`, which may be a small part of them."""

    def density(band: Band) -> float:
        own, first = band.raster.grid, scene.bands[0].raster.grid
        return 1 if own is None or first is None else min(own.width / first.width, 1) ** 2

    sizes = (np.dtype(band.dtype or "uint16").itemsize * density(band) for band in all_bands(scene))
    return box.area * sum(sizes)


def _writes(plan: Plan, amounts: Amounts) -> tuple[int, int]:
    work, recipe = plan.work, plan.pipeline.recipe
    layers = [LAYERS[name] for name in plan.manifest.layers]
    pixel_bytes = sum(
        np.dtype(layer.dtype).itemsize * (recipe.channels if "channel" in layer.dimensions else 1)
        for layer in layers
    )
    size = amounts.steps * pixel_bytes
    objects = int(work.left.sum()) * (len(layers) + 1) + amounts.cells  # with each chunk's record
    if plan.pipeline.alignment:
        links = amounts.tiles * amounts.dates
        size += round((amounts.steps * 8 + links * amounts.tile.area * 12) / SPACING**2)
        objects += links + int(work.spans_left.sum()) * amounts.block.cells(SHIFT_SQUARE).area
    return size, round(objects)
