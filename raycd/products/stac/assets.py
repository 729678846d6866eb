"""The exports that a collection lists, and links to them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from raycd.core.urls import redact_urls
from raycd.products.stac.places import projection
from raycd.sources.exports import is_exported_cog
from raycd.sources.gdal import describe
from raycd.sources.listing import File, in_parallel, list_files
from raycd.storage import Access

_TIFF = "image/tiff; application=geotiff"
_TYPES = {
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".gpkg": "application/geopackage+sqlite3",
    ".parquet": "application/vnd.apache.parquet",
    ".geojson": "application/geo+json",
    ".json": "application/json",
    ".csv": "text/csv",
    ".html": "text/html",
    ".png": "image/png",
}
_ROLES = {".html": "overview", ".png": "overview", ".json": "metadata"}


@dataclass(frozen=True)
class Asset:
    key: str
    address: str
    fields: dict[str, Any]
    date: str | None = None  # the one that it shows, as in `Stored.dates`


def find_assets(patterns: Iterable[str], access: Access, own: tuple[str, str]) -> list[Asset]:
    """`own` are the collection and the folder of its items, which a glob may match."""
    listed = in_parallel(partial(list_files, access=access), patterns)
    files = {
        file.address: file
        for found in listed
        for file in found
        if not {file.address, posixpath.dirname(file.address)} & set(own)
    }
    return in_parallel(partial(_asset, access=access), files.values())


def keyed(assets: Iterable[Asset], document: str) -> dict[str, dict[str, Any]]:
    """The `assets` of the document at this address."""
    found: dict[str, dict[str, Any]] = {}
    for asset in assets:
        key, count = asset.key, 1
        while key in found:
            count += 1
            key = f"{asset.key}-{count}"
        found[key] = {"href": href(asset.address, document), **asset.fields}
    return found


def href(address: str, document: str) -> str:
    """Relative if both lie on one disk, in one bucket or on one server."""
    address = redact_urls(address)
    (home, path), (own_home, own_path) = _split(address), _split(document)
    if home != own_home or not path.startswith("/"):
        return address
    relative = posixpath.relpath(path, posixpath.dirname(own_path))
    return relative if relative.startswith("../") else f"./{relative}"


def _split(address: str) -> tuple[str, str]:
    home = re.match(r"\w+://[^/]*", address)
    return (home[0], address[home.end() :]) if home else ("", address)


def _asset(file: File, access: Access) -> Asset:
    suffix = PurePosixPath(file.name).suffix.lower()
    fields: dict[str, Any] = {"title": file.name, "roles": [_ROLES.get(suffix, "data")]}
    if suffix in _TYPES:
        fields["type"] = _TYPES[suffix]
    if fields.get("type") == _TIFF:
        header = describe(file.url, access)
        assert header.raster.grid is not None
        fields |= projection(header.raster.grid)
        if is_exported_cog(header):
            fields |= {
                "type": f"{_TIFF}; profile=cloud-optimized",
                "description": header.descriptions[0],
                "data_type": header.dtypes[0],
                "nodata": "nan" if header.dtypes[0] == "float32" else int(header.nodata or 0),
            }
            return Asset(header.tags["LAYER"], file.address, fields, header.tags.get("DATE"))
    dates = set(re.findall(r"\d{4}-\d\d-\d\d", file.name))
    return Asset(file.name, file.address, fields, dates.pop() if len(dates) == 1 else None)
