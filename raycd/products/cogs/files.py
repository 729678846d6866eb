"""Which COGs an export gives, what they are called, and the filling of each."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from raycd.core.box import Box, get_bounding_box
from raycd.core.errors import JobError, StoreError
from raycd.engine.errands import MapRunner
from raycd.products.cogs.legends import Legend, legends
from raycd.products.cogs.pixels import PIECE, Source, levels_of, piece, reach
from raycd.products.cogs.tiff import cog
from raycd.products.export import Order
from raycd.products.region import Region
from raycd.products.request import SUMMARY, Export
from raycd.products.stored import Stored

CACHE = 128 * 2**20  # bytes for GDAL, which would take 5% of the machine


def write(order: Order) -> dict[str, int]:
    cube, request = order.cube, order.request
    kinds = legends(cube, request.layer, order.steps)
    is_summary = kinds[0].name in SUMMARY
    groups, targets = _group_targets(request, cube, order.steps, kinds)
    paths = {target: order.files.file(target) for own in targets for target in own}
    region = Region.of(request.aoi, cube, order.inputs) if request.aoi else None
    source = Source(cube, request.layer, kinds, region)
    with order.workers(source) as workers, _gdal(request.path):
        box = _cropped(source, workers)
        grid, count = cube.grid[box.slices], levels_of(box)
        # One stream for all the files, so that the workers go on while GDAL finishes one.
        wanted = ((steps, part, count) for steps in groups for part in source.pieces(steps, box))
        made = workers.map(piece, wanted)
        for steps, own in zip(groups, targets, strict=True):
            tags = _tags(cube, steps, is_summary)
            with ExitStack() as stack:
                pyramids = [
                    stack.enter_context(cog(paths[target], grid, count, legend, tags))
                    for target, legend in zip(own, kinds, strict=True)
                ]
                for part in source.pieces(steps, box):
                    for pyramid, levels in zip(pyramids, next(made), strict=True):
                        pyramid.put(part.top - box.top, part.left - box.left, levels)
    for target, path in paths.items():
        if (beside := Path(f"{path}.aux.xml")).exists():  # with a CRS that GeoTIFF cannot hold
            beside.replace(order.files.file(f"{target}.aux.xml"))
    return {"cogs": len(paths)}


def list_targets(request: Export, cube: Stored, steps: list[int]) -> list[str]:
    _, targets = _group_targets(request, cube, steps, legends(cube, request.layer, steps))
    return [target for group in targets for target in group]


def _group_targets(
    request: Export, cube: Stored, steps: list[int], kinds: list[Legend]
) -> tuple[list[list[int]], list[list[str]]]:
    """Return the groups of steps that share files, and each group's path for each legend."""
    groups = [steps] if kinds[0].name in SUMMARY else [[step] for step in steps]
    pattern = _pattern(request.path, date=len(groups) > 1, layer=len(kinds) > 1)
    return groups, [
        [pattern.replace("{date}", when).replace("{layer}", legend.name) for legend in kinds]
        for when in (_when(cube, group) for group in groups)
    ]


def _cropped(source: Source, workers: MapRunner[Source]) -> Box:
    cube = source.cube
    if not source.region:
        return cube.whole
    touched = source.region.chunks
    near = (one for one in cube.whole.tiled((PIECE, PIECE)) if touched[cube.chunks_of(one)].any())
    if not (boxes := [box for box in workers.map(reach, near) if box.area]):
        raise JobError(
            f"The aoi holds no pixel of {cube.store.url}. "
            "Check it: a box is west, south, east, north, in degrees."
        )
    return get_bounding_box(boxes)


def _pattern(path: str, **several: bool) -> str:
    """The path, with a placeholder for whatever the files differ in."""
    name = PurePosixPath(path)
    if unknown := set(re.findall(r"\{(\w+)\}", name.name)) - set(several):
        raise JobError(
            f"{{{min(unknown)}}} in {path} stands for nothing. Use {{date}} or {{layer}}."
        )
    added = (f"_{{{key}}}" for key in several if several[key] and f"{{{key}}}" not in path)
    return path.removesuffix(name.suffix) + "".join(added) + name.suffix


def _when(cube: Stored, steps: list[int]) -> str:
    return "_".join(dict.fromkeys(cube.dates[step + 1] for step in (steps[0], steps[-1])))


def _tags(cube: Stored, steps: list[int], is_summary: bool) -> dict[str, str]:
    first, last = cube.dates[steps[0] + 1], cube.dates[steps[-1] + 1]
    tags = {"FIRST_DATE": first, "LAST_DATE": last} if is_summary else {"DATE": last}
    if (cube.covered[steps] > cube.done[steps]).any():
        tags["INCOMPLETE"] = "YES"
    return tags | {"TIFFTAG_SOFTWARE": "raycd"}


@contextmanager
def _gdal(target: str) -> Iterator[None]:
    try:
        with rasterio.Env(**{} if "GDAL_CACHEMAX" in os.environ else {"GDAL_CACHEMAX": CACHE}):
            yield
    except (RasterioError, CPLE_BaseError) as error:
        raise StoreError(
            f"Could not write {target}: {error.__cause__ or error}. Check the path and the space."
        ) from None
