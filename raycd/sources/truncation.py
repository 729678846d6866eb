"""Telling, without decoding it, that a file was cut short.

GDAL reads some such files as zeros, and drops a mask that lay in the lost part.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader

_TRAILERS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9", "JP2OpenJPEG": b"\xff\xd9"}
_OFFSETS_AND_SIZES = ((273, 279), (324, 325))  # the TIFF tags of strips, and of tiles
_INTEGERS = {3: "u2", 4: "u4", 16: "u8"}  # by TIFF field type


def is_cut_short(dataset: DatasetReader, open_file: Callable[[str], BinaryIO]) -> bool:
    """Whether the file behind `dataset`, or its mask file, ends before its pixels do."""
    with suppress(FileNotFoundError), open_file(f"{dataset.name}.msk") as file:
        if _tiff_is_cut_short(file):
            return True
    if dataset.driver == "VRT":
        return False
    with open_file(dataset.name) as file:
        if dataset.driver == "GTiff":
            return _tiff_is_cut_short(file)
        if dataset.driver == "ENVI":
            return file.seek(0, os.SEEK_END) < _envi_size(dataset)
        if trailer := _TRAILERS.get(dataset.driver):
            file.seek(-len(trailer), os.SEEK_END)
            if file.read() == trailer:
                return False
    try:
        for row in (0, dataset.height - 1):  # some formats store the top row last
            dataset.read(dataset.count, window=((row, row + 1), (dataset.width - 1, dataset.width)))
    except RasterioError:
        return True
    return False


def _envi_size(dataset: DatasetReader) -> int:
    """The least number of bytes that a whole ENVI file has."""
    header = dataset.tags(ns="ENVI")
    if header.get("file_compression", "0") != "0":
        return 0
    values = dataset.count * dataset.height * dataset.width
    return int(header.get("header_offset", 0)) + values * np.dtype(dataset.dtypes[0]).itemsize


def _tiff_is_cut_short(file: BinaryIO) -> bool:
    try:
        return _tiff_size(file) > file.seek(0, os.SEEK_END)
    except (struct.error, ValueError):  # a directory lies beyond the end
        return True


def _tiff_size(file: BinaryIO) -> int:
    """Where the last strip or tile ends, of the image, its overviews and its masks."""

    def take(layout: str) -> tuple:
        return struct.unpack(order + layout, file.read(struct.calcsize(order + layout)))

    def integers(kind: int, count: int, value: bytes) -> np.ndarray:
        dtype = np.dtype(order + _INTEGERS[kind])
        if count * dtype.itemsize > len(value):
            file.seek(*struct.unpack(order + pointer, value))
            value = file.read(count * dtype.itemsize)
        return np.frombuffer(value, dtype, count).astype(np.int64)

    order = "<" if file.read(2) == b"II" else ">"
    big = take("H") == (43,)
    counter, pointer, entry = ("Q", "Q", "HHQ8s") if big else ("H", "I", "HHI4s")
    file.seek(8 if big else 4)
    (directory,), seen, end = take(pointer), {0}, 0
    while directory not in seen:
        seen.add(directory)
        file.seek(directory)
        fields = {tag: field for tag, *field in (take(entry) for _ in range(*take(counter)))}
        (directory,) = take(pointer)
        for offsets, sizes in _OFFSETS_AND_SIZES:
            if offsets in fields and sizes in fields:
                end = max(end, (integers(*fields[offsets]) + integers(*fields[sizes])).max())
    return end
