"""Recognises the files that raycd exports, so that they are not read as scenes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from raycd.sources.gdal import Header
from raycd.sources.listing import File

TABLE_SUFFIXES = (".gpkg", ".parquet")  # exports that are neither sidecars nor rasters


class ExportsFoundError(Exception):
    """Discovery must restart without `files`, whose names affect how other files are grouped."""

    def __init__(self, files: Iterable[File]) -> None:
        super().__init__()
        self.files = frozenset(files)


def is_exported_cog(header: Header) -> bool:
    return header.tags.get("TIFFTAG_SOFTWARE") == "raycd" and "LAYER" in header.tags


def is_exported_item(item: Mapping[str, Any]) -> bool:
    properties = item.get("properties")
    return isinstance(properties, dict) and "raycd:time_index" in properties
