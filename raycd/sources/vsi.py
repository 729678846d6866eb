"""GDAL's own dataset names, as a VRT may contain them: /vsi paths and subdatasets."""

from __future__ import annotations

import ctypes
import itertools
import re
from pathlib import Path

import rasterio
import rasterio.cache
from rasterio.errors import RasterioError
from rasterio.session import DummySession

from raycd.core.errors import JobError

_NETWORK_PATH = re.compile(r"/vsi(curl|s3|gs|az|adls|oss|swift|webhdfs)(_streaming)?[/?]")
_ARCHIVE_PATH = re.compile(
    r"/vsi(?:zip|tar|7z|rar)/(?:\{(.+)\}|(.+?\.(?:zip|kmz|tar|tgz|tar\.gz|7z|rar))(?:/|$))", re.I
)
_WRAPPED_PATH = re.compile(
    r"/vsigzip/(.+)|/vsisubfile/[\d_]+,(.+)|vrt://([^?]+)"
    r'|\w{2,}:(?:[^"]*:)?"(.+)"'  # NETCDF:"a.nc":variable
    r"|(?:NETCDF|HDF5|GPKG|ZARR):([^:]+)"
    r"|[A-Z][A-Z\d_]+:(?:\w+:)*(/.+)"  # GTIFF_DIR:1:/a.tif
)
_VERSION_HEADERS = ("etag", "last-modified", "content-range", "content-length")


def is_network_path(path: str) -> bool:
    return bool(_NETWORK_PATH.match(path))


def get_container_path(name: str) -> str | None:
    """Return the file that stores the dataset `name`, or None if it is not stored in a file."""
    while match := _ARCHIVE_PATH.match(name) or _WRAPPED_PATH.match(name):
        name = next(filter(None, match.groups()))
        name = f"/{name}" if _NETWORK_PATH.match(f"/{name}") else name
    if is_network_path(name) or re.match(r"\w+://", name) or name.startswith("/"):
        return None if name.startswith("/vsimem/") else name
    return None if re.match(r"<|\w{2,}:", name) else str(Path(name).absolute())


def get_version(path: str) -> str | None:
    """Return the ETag or modification time of a network path, or None if it cannot be read.

    GDAL makes the request, since only its own settings are known to reach the file.
    """
    # rasterio wraps neither function, but its extension modules link to GDAL.
    library = ctypes.CDLL(rasterio.cache.__file__)
    library.VSIGetFileMetadata.restype = ctypes.POINTER(ctypes.c_char_p)
    with rasterio.Env(DummySession()):
        pointer = library.VSIGetFileMetadata(path.encode(), b"HEADERS", None)
    if not pointer:
        return None
    lines = [line.decode(errors="replace") for line in itertools.takewhile(bool, pointer)]
    library.CSLDestroy(pointer)
    headers = {key.lower(): value for key, _, value in (line.partition("=") for line in lines)}
    return next((headers[key] for key in _VERSION_HEADERS if key in headers), None)


def list_dataset_files(path: str) -> list[str]:
    """Return the files of the dataset at a network path, after dropping GDAL's cached copies."""
    rasterio.cache.invalidate(path.rpartition("/")[0])
    try:
        with rasterio.Env(DummySession()), rasterio.open(path, sharing=False) as dataset:
            return dataset.files
    except RasterioError as error:
        if "not recognized as" in str(error):  # raw binary, or an archive
            return []
        raise JobError(
            f"The VRT source {path} cannot be opened: {error}. Check GDAL's credentials, or "
            "exclude the scene."
        ) from None
