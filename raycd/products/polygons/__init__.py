"""One dated polygon for each connected change."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raycd.core.errors import JobError
from raycd.cube.chunks import Chunk
from raycd.engine.errands import MapRunner
from raycd.products.export import Order
from raycd.products.imagery import Imagery
from raycd.products.outlines import is_on_earth
from raycd.products.polygons.features import Features
from raycd.products.polygons.files import write_features
from raycd.products.polygons.finder import Finder
from raycd.products.polygons.seams import Seams
from raycd.products.region import Region


def write(order: Order) -> dict[str, int]:
    cube, request = order.cube, order.request
    _check(order)
    path = order.files.file(request.path)
    region = Region.of(request.aoi, cube, order.inputs) if request.aoi else None
    imagery = Imagery.of(cube, order.job) if request.means else None
    finder = Finder(Features(cube, request, imagery.bands if imagery else ()), region, imagery)
    counts = {"polygons": 0}

    def counted(table: pa.Table) -> pa.Table:
        counts["polygons"] += len(table)
        return table

    with order.workers(finder) as workers:
        tables = map(counted, _tables(finder, workers, order.steps))
        write_features(path, finder.features.schema, tables, cube.grid)
    return counts


def _tables(finder: Finder, workers: MapRunner[Finder], steps: list[int]) -> Iterator[pa.Table]:
    features, cube = finder.features, finder.features.cube
    unread = np.zeros_like(cube.done)
    for step in steps:
        unread[step] = cube.changed(step)
    seams = Seams(features.places, unread)
    wanted = unread & (finder.region.chunks if finder.region else True)
    while wanted.any():  # again only for polygons that leave the region
        chunks = (Chunk(step, *at) for step in steps for at in np.argwhere(wanted[step]).tolist())
        for chunk, tables, cut in workers.map(Finder.find, chunks):
            for patches in seams.add(chunk, cut):
                yield from features.tables(patches)
            yield from tables
        for patches in seams.settle():
            yield from features.tables(patches)
        wanted = seams.wanted()


def _check(order: Order) -> None:
    cube, request = order.cube, order.request
    cube.need("change")
    lacks = f"{cube.store.url} has no CRS on the Earth"
    if request.suffix == ".geojson" and not is_on_earth(cube.grid.crs):
        raise JobError(f"{lacks}, but GeoJSON is in WGS 84. Write .gpkg or .parquet.")
    if request.min_area and not cube.areas.are_known:
        logging.getLogger("raycd").info("%s, so min_area counts pixels.", lacks)
