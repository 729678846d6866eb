"""One row for each date and zone, as CSV or Parquet."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import shapely

from raycd.core.errors import JobError
from raycd.products.export import Order
from raycd.products.outlines import clipped
from raycd.products.stored import Stored
from raycd.products.totals.sums import STATES, Piece, pixels_around, sums
from raycd.products.totals.zones import Zones

PIECE = 1024  # pixels a side, or one chunk if that is larger
MOST_ROWS = 2**20  # held at once, unless there are more zones than that
MOST_STEPS = 32  # for which zones are drawn once
FORMULA = r"^(\s*[=+\-@]|[\t\r])"  # what a spreadsheet would not take for text


def write(order: Order) -> dict[str, int]:
    cube, request = order.cube, order.request
    cube.need("change")
    if request.zone_fields and not request.zones:
        raise JobError("zone_fields has no use without zones. Remove it, or give zones.")
    path = order.files.file(request.path)
    zones = Zones.whole(cube)
    if request.zones:
        zones = Zones.read(request.zones, request.zone_fields, order.inputs, cube)
    is_csv = request.suffix == ".csv"
    fields = _as_text(zones.fields) if is_csv else zones.fields
    with order.workers(cube) as workers, ExitStack() as stack:
        writer = None
        at_once = min(max(MOST_ROWS // len(zones), 1), MOST_STEPS)
        for steps in map(list, itertools.batched(order.steps, at_once)):
            areas = np.zeros((len(steps), len(zones), len(STATES)))
            for owners, found in workers.map(sums, _pieces(cube, zones, steps)):
                np.add.at(areas, (slice(None), owners), found)
            rows = _rows(cube, steps, areas, (fields, zones.outside) if request.zones else None)
            kind = pyarrow.csv.CSVWriter if is_csv else pq.ParquetWriter
            writer = writer or stack.enter_context(kind(str(path), rows.schema))
            writer.write_table(rows)
    return ({"zones": len(zones)} if request.zones else {}) | {"dates": len(order.steps)}


def _pieces(cube: Stored, zones: Zones, steps: list[int]) -> Iterator[Piece]:
    tree, chunk = shapely.STRtree(zones.parts), cube.manifest.chunk
    for square in cube.whole.squares(chunk * max(PIECE // chunk, 1)):
        # The cuts lie beyond the square, so that they never decide about a pixel.
        frame = shapely.box(square.left - 1, square.top - 1, square.right + 1, square.bottom + 1)
        near = np.sort(tree.query(frame))
        parts, index = clipped(zones.parts[near], frame)
        if not len(parts):
            continue
        if (box := pixels_around(shapely.total_bounds(parts)) & square & cube.whole).area:
            yield Piece(box, steps, parts, zones.owners[near[index]])


def _rows(
    cube: Stored, steps: list[int], areas: np.ndarray, zones: tuple[pa.Table, np.ndarray] | None
) -> pa.Table:
    """`areas` is (step, zone, state), and `zones` are their fields and their areas outside."""
    count, unit = areas.shape[1], "m2" if cube.areas.are_known else "px"
    dates = np.array([cube.dates[step + 1] for step in steps])
    when, kind = ("date", "datetime64[D]") if cube.is_dated else ("step", "int64")
    columns = {when: dates.astype(kind).repeat(count)}
    amounts = dict(zip(STATES, areas.reshape(-1, len(STATES)).T, strict=True))
    if zones:
        fields, outside = zones
        zone = np.tile(np.arange(count), len(steps))
        columns["zone_number"], amounts["outside"] = zone + 1, outside[zone]
    amounts = {f"{state}_{unit}": values.round(6) for state, values in amounts.items()}
    if zones:
        taken = {name.lower() for name in (*columns, *amounts)}
        for name, values in zip(fields.column_names, fields.columns, strict=True):
            while name.lower() in taken:
                name = f"zone_{name}"
            taken.add(name.lower())
            columns[name] = values.take(zone)
    return pa.table(columns | amounts)


def _as_text(fields: pa.Table) -> pa.Table:
    """Only what CSV can hold, with an apostrophe before whatever would be run as a formula."""

    def defused(texts: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.replace_substring_regex(texts, FORMULA, r"'\1")

    def plain(values: pa.ChunkedArray) -> pa.ChunkedArray:
        kind = values.type
        if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
            return values
        return defused(pa.chunked_array([map(_text, values.to_pylist())], pa.string()))

    names = defused(pa.chunked_array([fields.column_names], pa.string())).to_pylist()
    return pa.table(list(map(plain, fields.columns)), names)


def _text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.hex()
    return json.dumps(value, ensure_ascii=False, default=str)
