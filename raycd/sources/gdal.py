"""Files that GDAL reads."""

from __future__ import annotations

import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import rasterio
from fsspec.utils import get_protocol
from odc.geo.crs import CRS
from odc.geo.geobox import GeoBox
from rasterio._err import CPLE_BaseError, stack_errors
from rasterio.control import GroundControlPoint
from rasterio.enums import Interleaving, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.session import DummySession
from rasterio.warp import calculate_default_transform

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.sources.downloads import Downloads, status_of
from raycd.sources.remote import Remote, open_stream
from raycd.sources.truncation import is_cut_short
from raycd.storage import Access

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # pixel space is supported

_HTTP_SCHEMES = ("http://", "https://")
_OPTIONS = {
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # or a damaged JPEG is read as grey
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # or a short PNG is read as zeros
}


class NotARaster(JobError):
    """GDAL does not know the file's format."""


class BadTile(JobError):
    """A part of the file cannot be decoded. The rest may be sound."""


@dataclass(frozen=True, slots=True)
class FileRaster:
    address: str
    grid: GeoBox | None = field(default=None, hash=False)  # which is slow to hash
    alpha_is_data: bool = False  # NAIP tags its near infrared as alpha
    is_striped: bool = False  # to read any pixel, its whole row is decoded

    def __reduce__(self) -> tuple[type[FileRaster], tuple[object, ...]]:
        # Quick, as for a Band.
        return FileRaster, (self.address, self.grid, self.alpha_is_data, self.is_striped)


@dataclass(frozen=True)
class Header:
    """What a file says of itself. The tuples have one item for each band."""

    raster: FileRaster
    count: int
    dtypes: tuple[str, ...]
    descriptions: tuple[str | None, ...]
    colors: tuple[str, ...]  # such as "red", "alpha", "palette", "gray" or "undefined"
    scales: tuple[float, ...]  # 1 where the file is silent
    offsets: tuple[float, ...]
    tags: Mapping[str, str]
    nodata: float | None = None
    files: tuple[str, ...] = ()  # the sidecars and VRT sources that GDAL lists


def describe(address: str, access: Access) -> Header:
    """Read a file's header, and refuse a file that cannot be used."""

    def header(file: DatasetReader) -> Header:
        return Header(
            FileRaster(address, grid_of(file), is_striped=file.block_shapes[0][1] == file.width),
            file.count,
            file.dtypes,
            file.descriptions,
            tuple(color.name for color in file.colorinterp),
            file.scales,
            file.offsets,
            file.tags(),
            file.nodata,
            source.list_files(file),
        )

    with closing(Downloads(access)) as downloads, closing(File(address, "", downloads)) as source:
        return source.use(header)


def list_dataset_files(address: str, access: Access) -> tuple[str, ...]:
    """Return `Header.files` of a VRT source, which need not be usable as a scene itself."""
    with (
        closing(Downloads(access)) as downloads,
        closing(File(address, "", downloads, validate=False)) as source,
    ):
        return source.use(source.list_files)


def is_remote(address: str) -> bool:
    return get_protocol(address) not in ("file", "local")


def has_random_access(address: str) -> bool:
    """Return whether a format's chunks decode independently, so that threads can share a file."""
    return redact_urls(address).lower().endswith((".tif", ".tiff", ".jp2"))


class File:
    """A GDAL dataset, opened on first use. It serves one thread at a time."""

    def __init__(
        self,
        address: str,
        version: str,
        downloads: Downloads,
        threads: int = 1,
        validate: bool = True,
    ) -> None:
        self.address, self.version = address, version
        self._validate = validate
        self.buffers = 0  # about how many bytes it holds while it is open
        self._remote = Remote(address, version, downloads) if is_remote(address) else None
        self._path = self._remote.path if self._remote else address
        self.thread_id = 0  # of its last user
        # GDAL's threads would open the file again, where a Remote cannot be reached.
        self._threads = 1 if self._remote or has_random_access(address) else threads
        self._dataset: DatasetReader | None = None

    def use[T](self, action: Callable[[DatasetReader], T]) -> T:
        """Call `action` with the dataset, and turn any failure into a JobError."""
        try:
            with rasterio.Env(DummySession(), GDAL_NUM_THREADS=str(self._threads), **_OPTIONS):
                # Or rasterio would blame this file for the last failure of any file in this thread.
                with stack_errors():
                    pass
                return self._run(lambda: action(self._dataset or self._open()))
        except (JobError, MemoryError):
            self.close()
            raise
        except Exception as error:  # each store's client has errors of its own
            self.close()  # GDAL may remember the failure
            raise self._explain(error) from None

    def expect(self, indexes: Sequence[int], windows: Sequence[Box]) -> None:
        """Within `use`: have the tiles of these windows fetched side by side."""
        if self._remote and self._dataset and self._dataset.driver == "GTiff":
            self._remote.expect(_tile_ranges(self._dataset, indexes, windows))

    def list_files(self, dataset: DatasetReader) -> tuple[str, ...]:
        """Within `use`: return the addresses of the dataset's other files."""
        names = dict.fromkeys([*dataset.files, *_list_mask_sources(dataset)])
        names.pop(self._path, None)
        # GDAL fetches a URL in a VRT itself.
        paths = (f"/vsicurl/{name}" if name.startswith(_HTTP_SCHEMES) else name for name in names)
        return tuple(map(self._remote.get_url, paths) if self._remote else paths)

    def close(self) -> None:
        if dataset := self._dataset:
            self._dataset = None
            self._run(dataset.close)

    def _run[T](self, action: Callable[[], T]) -> T:
        return self._remote.run(action) if self._remote else action()

    def _open(self) -> DatasetReader:
        dataset = self._dataset = rasterio.open(self._path, sharing=False)
        if not self._validate:
            return dataset
        if not dataset.count:
            raise ValueError("it holds datasets and no bands (open it with xarray, and pass that)")
        if any(dtype.startswith("complex") for dtype in dataset.dtypes):
            raise ValueError("its pixels are complex numbers")
        if not (math.isfinite(sum(dataset.transform[:6])) and dataset.transform.determinant):
            raise ValueError("its transform gives its pixels no area")
        open_file = open_stream if self._remote else lambda name: Path(name).open("rb")  # noqa: SIM115
        if (self._remote or Path(self._path).is_file()) and is_cut_short(dataset, open_file):
            raise ValueError("it is truncated")
        block = math.prod(dataset.block_shapes[0]) * dataset.count
        self.buffers = 2 * block * np.dtype(dataset.dtypes[0]).itemsize
        return dataset

    def _explain(self, error: Exception) -> JobError:
        name = redact_urls(self.address)
        source = (isinstance(error, RasterioError) and error.__cause__) or error
        cause = str(source).replace(self._path, name).rstrip(". ") or type(error).__name__
        remedy = "Mend it, or exclude it."
        if status_of(error) in (401, 403) or "Credential" in type(error).__name__:
            cause = f"access is denied ({cause})"
            remedy = "Check your credentials, and input_storage (anonymous, requester_pays)."
        elif status_of(error) == 404:
            cause, remedy = "it does not exist (404)", "Restore it, or exclude it."
        elif self._remote and not isinstance(error, RasterioError | CPLE_BaseError | ValueError):
            remedy = "Check the connection and run again, or raise retries and timeout."
        kind = (
            BadTile
            if isinstance(error, RasterioError) and "Read failed" in str(error)
            else JobError
        )
        kind = NotARaster if "not recognized as" in cause else kind
        return kind(redact_urls(f"{name} cannot be read: {cause}. {remedy}"))


def _list_mask_sources(dataset: DatasetReader) -> Iterator[str]:
    """Yield the sources of a VRT's mask bands, which `dataset.files` omits."""
    if dataset.driver != "VRT" or MaskFlags.all_valid in dataset.mask_flag_enums[0]:
        return
    root = ElementTree.fromstring(dataset.tags(ns="xml:VRT")["xml:VRT"])
    directory = Path(dataset.name).resolve().parent
    for element in root.iterfind(".//MaskBand//SourceFilename"):
        name = element.text or ""
        yield os.path.normpath(directory / name) if element.get("relativeToVRT") == "1" else name


def _tile_ranges(
    file: DatasetReader, indexes: Sequence[int], windows: Sequence[Box]
) -> Iterator[tuple[int, int]]:
    """The offset and length of each tile or strip of a TIFF that the windows touch."""
    height, width = file.block_shapes[0]
    tiles = {
        f"{column}_{row}"
        for window in windows
        for row in range(window.top // height, -(-window.bottom // height))
        for column in range(window.left // width, -(-window.right // width))
    }
    # In a COG, a few bytes frame each tile, and the mask's tile comes right after it.
    after = 4096 if file.mask_flag_enums[0] == [MaskFlags.per_dataset] else 4
    for index in [1] if file.interleaving == Interleaving.pixel else indexes:
        for tile in tiles:
            if offset := int(file.get_tag_item(f"BLOCK_OFFSET_{tile}", "TIFF", index) or 0):
                length = int(file.get_tag_item(f"BLOCK_SIZE_{tile}", "TIFF", index))
                yield offset - 4, length + 4 + after


def control_points(file: DatasetReader) -> tuple[GroundControlPoint, ...]:
    """The ground control points, where they are all that places the file."""
    gcps, crs = file.gcps
    return tuple(gcps) if len(gcps) > 2 and crs and file.transform.is_identity else ()


def grid_of(file: DatasetReader) -> GeoBox:
    """The file's grid, or a north-up one that holds what its control points place."""
    if gcps := control_points(file):
        crs = file.gcps[1]
        transform, width, height = calculate_default_transform(
            crs, crs, file.width, file.height, gcps=gcps
        )
        return GeoBox((height, width), transform, _crs(crs.to_wkt()))
    placed = file.crs and not file.transform.is_identity  # a CRS alone places nothing
    return GeoBox(file.shape, file.transform, _crs(file.crs.to_wkt()) if placed else None)


@functools.lru_cache(64)
def _crs(wkt: str) -> CRS | None:
    crs = rasterio.CRS.from_wkt(wkt)
    if not (crs.is_projected or crs.is_geographic):
        return None
    return CRS(crs.to_epsg(confidence_threshold=100) or wkt)
