"""Reads vector files as people save them."""

from __future__ import annotations

import json
import logging
import posixpath
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio.raw
import shapely
from fsspec.utils import get_protocol
from odc.geo.crs import CRS

from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.storage import Access

log = logging.getLogger("raycd")


class Layer(NamedTuple):
    fields: pa.Table
    shapes: np.ndarray
    crs: CRS | None


def read_layer(address: str, access: Access) -> Layer:
    filesystem, path = access.filesystem(address)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(
                redact_urls(path)
            )  # a local one is read in place, as a shapefile is several
            if get_protocol(address) != "file":
                file = Path(scratch, f"layer{''.join(file.suffixes)}")
                file.write_bytes(access.retry(lambda: filesystem.cat_file(path)))
            file.stat()
            is_parquet = file.name.lower().endswith("parquet")  # pyogrio's GDAL cannot read it
            fields, geometries, crs = _parquet(file) if is_parquet else _ogr(file, address)
        shapes = shapely.from_wkb(geometries, on_invalid="fix")
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or str(error).split(";")[0].rpartition("' ")[2]
        cause = "it has no geometry" if isinstance(error, KeyError) else cause.rstrip(".")
        raise JobError(f"{address} cannot be read: {cause}. Give a vector file.") from None
    return Layer(fields, shapely.force_2d(shapes), CRS(crs) if crs else None)


@contextmanager
def plain_folder(folder: Path) -> Iterator[Path]:
    """A name for it with no `!`, which pyogrio would take for the end of an archive's name."""
    if "!" not in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "folder")).symlink_to(folder)
        yield link


def _parquet(file: Path) -> tuple[pa.Table, np.ndarray, str | None]:
    table = pq.read_table(file)
    about = json.loads((table.schema.metadata or {})[b"geo"])
    column = about["columns"][name := about["primary_column"]]
    if column["encoding"] != "WKB":
        raise ValueError("its geometry is GeoArrow, and only WKB is known")
    boxes = {path[0] for path in column.get("covering", {}).get("bbox", {}).values()}
    crs = column.get("crs", "OGC:CRS84")
    crs = json.dumps(crs) if isinstance(crs, dict) else crs
    return table.drop_columns([name, *boxes]), table[name].to_numpy(), crs


def _ogr(file: Path, address: str) -> tuple[pa.Table, np.ndarray, str | None]:
    with plain_folder(file.parent) as folder:
        source = _source(folder / file.name)
        layers = [
            name
            for name, kind in pyogrio.list_layers(source)
            if kind and "Point" not in kind and "Line" not in kind
        ]
        if len(layers) > 1:
            log.warning("Of the %d layers in %s, %s is used.", len(layers), address, layers[0])
        layer = layers[0] if layers else 0
        try:
            about, table = pyogrio.read_arrow(source, layer)
            table.validate(full=True)
        except (pa.ArrowInvalid, UnicodeDecodeError):
            log.warning("The text in %s is not UTF-8, and is read as Windows-1252.", address)
            about, table = pyogrio.read_arrow(source, layer, encoding="CP1252")
        table = table.drop_columns(about["geometry_name"] or "wkb_geometry")
        geometries = pyogrio.raw.read(source, layer, columns=[])[2]  # this one straightens curves
    return table, geometries, about["crs"]


def _source(file: Path) -> str:
    """GDAL does not look for shapefiles in the folders of an archive."""
    if file.suffix.lower() == ".zip":
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if name.lower().endswith(".shp") and not name.startswith("__MACOSX"):
                    return f"/vsizip/{{{file}}}/{posixpath.dirname(name)}"
    return str(file)
