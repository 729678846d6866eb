"""Gathers pieces in plain sparse TIFFs, one for each level, and has GDAL make a COG of them."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import rasterio
import rasterio.shutil
from affine import Affine
from odc.geo.geobox import GeoBox
from rasterio.dtypes import dtype_rev, typename_fwd
from rasterio.io import DatasetWriter
from rasterio.windows import Window

from raycd.products.cogs.legends import Legend
from raycd.products.cogs.pixels import TILE, Levels

SPARE = 2**16  # bytes, more than the unused end of a disk's block

# The columns of a raster attribute table, each with GDAL's numbers for its type and its use.
_COLUMNS = {"Value": (0, 5), "Name": (2, 2), "Red": (0, 6), "Green": (0, 7), "Blue": (0, 8)}


@dataclass(frozen=True)
class Pyramid:
    files: list[DatasetWriter]

    def put(self, top: int, left: int, levels: Levels) -> None:
        for level, pixels in enumerate(levels):
            window = Window(left >> level, top >> level, *pixels.shape[::-1])
            self.files[level].write(pixels[None], window=window)


@contextmanager
def cog(
    path: Path, grid: GeoBox, levels: int, legend: Legend, tags: Mapping[str, str]
) -> Iterator[Pyramid]:
    """`path` is written on leaving. Tiles that hold only no data take no room."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        parts = [Path(scratch, f"{level}.tif") for level in range(levels)]
        with ExitStack() as stack:
            files = [
                rasterio.open(
                    part, "w", "GTiff", -(-grid.width >> level), -(-grid.height >> level), 1,
                    dtype=legend.dtype, nodata=legend.nodata, tiled=True, blockxsize=TILE,
                    blockysize=TILE, compress="zstd", zstd_level=1, sparse_ok=True, bigtiff="yes",
                    transform=Affine.scale(2),  # any but the identity, of which rasterio warns
                )
                for level, part in enumerate(parts)
            ]  # fmt: skip
            yield Pyramid([stack.enter_context(file) for file in files])
        for part in parts:
            _check_room(part)
        whole = Path(scratch, "whole.vrt")
        whole.write_bytes(tostring(_described(parts, grid, legend, tags), "utf-8"))
        rasterio.shutil.copy(
            whole, path, driver="COG", blocksize=TILE, compress="deflate", sparse_ok=True,
            overviews="force_use_existing", bigtiff="if_safer", num_threads="all_cpus",
        )  # fmt: skip
        _check_room(path)


def _check_room(path: Path) -> None:
    """GDAL is silent when its last writes fail, so see that the file could have grown further."""
    size = path.stat().st_size
    with path.open("ab") as file:
        file.write(os.urandom(SPARE))
    os.truncate(path, size)


def _described(parts: list[Path], grid: GeoBox, legend: Legend, tags: Mapping[str, str]) -> Element:
    """A VRT, which is the one way to hand GDAL overviews that it did not make."""
    root = Element("VRTDataset", rasterXSize=str(grid.width), rasterYSize=str(grid.height))
    if grid.crs:
        _add(root, "SRS", grid.crs.to_wkt())
    if grid.crs or not grid.transform.is_identity:
        _add(root, "GeoTransform", ", ".join(map(repr, grid.transform.to_gdal())))
    metadata = _add(root, "Metadata")
    labels = {f"VALUE_{value}": label for value, label in legend.labels.items()}
    for key, text in {**tags, "LAYER": legend.name, **labels}.items():
        _add(metadata, "MDI", text, key=key)

    band = _add(root, "VRTRasterBand", dataType=typename_fwd[dtype_rev[legend.dtype]], band=1)
    _add(band, "Description", legend.meaning)
    _add(band, "NoDataValue", legend.nodata)
    if legend.colours:
        _add(band, "ColorInterp", "Palette")
        table = _add(band, "ColorTable")
        for value in range(max(legend.colours) + 1):
            red, green, blue = legend.colours.get(value, (0, 0, 0))
            _add(table, "Entry", c1=red, c2=green, c3=blue, c4=255)
    if legend.labels:
        band.append(_attribute_table(legend))
    for level, part in enumerate(parts):
        source = _add(band, "Overview" if level else "SimpleSource")
        _add(source, "SourceFilename", part.name, relativeToVRT=1)
        _add(source, "SourceBand", 1)
    return root


def _attribute_table(legend: Legend) -> Element:
    table = Element("GDALRasterAttributeTable", tableType="thematic")
    for index, (name, (kind, use)) in enumerate(_COLUMNS.items()):
        column = _add(table, "FieldDefn", index=index)
        for tag, text in (("Name", name), ("Type", kind), ("Usage", use)):
            _add(column, tag, text)
    for index, (value, label) in enumerate(legend.labels.items()):
        row = _add(table, "Row", index=index)
        for cell in (value, label, *legend.colours[value]):
            _add(row, "F", cell)
    return table


def _add(parent: Element, tag: str, text: object = "", **attributes: object) -> Element:
    child = SubElement(parent, tag, {name: str(value) for name, value in attributes.items()})
    child.text = str(text)
    return child
