"""Writes a stream of features as GeoParquet, GeoPackage or GeoJSON."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from odc.geo.geobox import GeoBox

from raycd.products.polygons.wgs84 import decimals

BATCH_BYTES = 8 * 2**20
CORNERS = ("xmin", "ymin", "xmax", "ymax")
# GDAL builds a GeoPackage's spatial index in memory up to this many bytes, and then on disk.
INDEX_MEMORY = {"OGR_GPKG_MAX_RAM_USAGE_RTREE": 32 * 2**20}


def write_features(path: Path, schema: pa.Schema, tables: Iterable[pa.Table], grid: GeoBox) -> None:
    batches = _batched(tables)
    match path.suffix.lower():
        case ".parquet":
            _parquet(path, schema, batches, grid)
        case ".gpkg":
            crs = grid.crs.proj.to_wkt() if grid.crs else None
            _ogr(path, schema, batches, driver="GPKG", geometry_type="Polygon", crs=crs)
        case _:
            options = {
                "RFC7946": "YES",
                "WRAPDATELINE": "NO",  # they are cut already
                "COORDINATE_PRECISION": decimals(grid),
            }
            about = {"geometry_type": "Unknown", "crs": "OGC:CRS84", "layer_options": options}
            _ogr(path, schema, batches, driver="GeoJSON", **about)


def _batched(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, size = [], 0
    for table in tables:
        held.append(table)
        size += table.nbytes + 4096  # even a small table takes room
        if size >= BATCH_BYTES:
            yield pa.concat_tables(held).combine_chunks()
            held, size = [], 0
    if held:
        yield pa.concat_tables(held).combine_chunks()


def _parquet(path: Path, schema: pa.Schema, batches: Iterable[pa.Table], grid: GeoBox) -> None:
    from pyarrow.parquet import ParquetWriter

    column = {
        "encoding": "WKB",
        "geometry_types": ["Polygon"],
        "crs": grid.crs.proj.to_json_dict() if grid.crs else None,
        "orientation": "counterclockwise",
        "covering": {"bbox": {corner: ["bbox", corner] for corner in CORNERS}},
    }
    geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
    with ParquetWriter(
        path,
        schema.with_metadata({"geo": json.dumps(geo)}),
        compression="zstd",
        use_dictionary=["date", "date_before", "status"],
    ) as writer:
        for batch in batches:
            writer.write_table(batch)


def _ogr(path: Path, schema: pa.Schema, batches: Iterable[pa.Table], **options: Any) -> None:
    from raycd.sources.vectors import plain_folder  # pyogrio is slow to load, and not for workers

    with plain_folder(path.parent) as folder:
        plain = folder / f"changes{path.suffix}"  # pyogrio would cut a name at `!` or `;`
        _stream(plain, schema, batches, **options)
        plain.replace(path)


def _stream(path: Path, schema: pa.Schema, batches: Iterable[pa.Table], **options: Any) -> None:
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError

    failures: list[BaseException] = []

    def records() -> Iterator[pa.RecordBatch]:
        try:
            for batch in batches:
                yield from batch.to_batches()
        except (Exception, KeyboardInterrupt, SystemExit) as error:  # GDAL would keep nothing of it
            failures.append(error)

    before = {name: pyogrio.get_gdal_config_option(name) for name in INDEX_MEMORY}
    pyogrio.set_gdal_config_options({k: before[k] or INDEX_MEMORY[k] for k in before})
    stream = pa.RecordBatchReader.from_batches(schema, records())
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'crs' was not provided")
            pyogrio.write_arrow(stream, path, "changes", geometry_name="geometry", **options)
    except (DataLayerError, DataSourceError) as error:
        raise OSError(str(error)) from error
    finally:
        pyogrio.set_gdal_config_options(before)
    if failures:
        raise failures[0]
    if not _is_finished(path):
        raise OSError("its end could not be stored")


def _is_finished(path: Path) -> bool:
    """GDAL writes the end of a file on closing it, and a full disk then raises no error."""
    import pyogrio

    if path.suffix.lower() == ".gpkg":
        return pyogrio.read_info(path)["capabilities"]["fast_spatial_filter"]
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 16, 0))
        return file.read().splitlines()[-2:] == [b"]", b"}"]
