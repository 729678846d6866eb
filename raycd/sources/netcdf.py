"""NetCDF and HDF files of several dates or variables, which are read as arrays."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import rasterio
from rasterio.errors import RasterioError

from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.sources.gdal import Header, is_remote

if TYPE_CHECKING:
    import xarray as xr

_NAME = re.compile(r"\.(nc4?|hdf|h5|he5)$", re.IGNORECASE)
_DIMENSIONS = "NETCDF_DIM_EXTRA"  # GDAL's tag for those that it has flattened into bands
_REMEDY = "Open it with xarray and pass that, or save it as a Zarr store."


def is_stack(url: str) -> bool:
    """Whether this is such a file, on a local disk."""
    if is_remote(url) or not _NAME.search(url):
        return False
    try:
        with rasterio.open(url) as file:
            return not file.count or (file.count > 1 and _DIMENSIONS in file.tags())
    except RasterioError:  # it is reported when it is opened as a raster
        return False


def check_not_a_stack(header: Header) -> None:
    if header.count > 1 and _DIMENSIONS in header.tags:
        raise JobError(
            f"{redact_urls(header.raster.address)} is a NetCDF stack, which is read only from a "
            f"local file named .nc. {_REMEDY}"
        )


def open_stack_file(path: str) -> xr.Dataset:
    """Its lazy contents, with their stored numbers."""
    import rioxarray
    import xarray as xr

    try:
        # Its own decoding of times needs cftime.
        data = rioxarray.open_rasterio(path, cache=False, decode_times=False)
        if isinstance(data, list):
            raise ValueError("its variables lie on different grids")
        if isinstance(data, xr.DataArray):
            data = data.to_dataset(name=data.name or "image")
        data = xr.decode_cf(data, mask_and_scale=False, decode_coords=False, decode_timedelta=False)
    except Exception as error:  # GDAL, rioxarray and xarray each have their own
        raise JobError(f"{path} cannot be read: {str(error).rstrip('.')}. {_REMEDY}") from None
    tags = [tag for variable in data.data_vars.values() for tag in variable.attrs.values()]
    if "degrees_east" in map(str, [*tags, *data.attrs.values()]):
        data.attrs.setdefault("crs", "EPSG:4326")  # GDAL renames longitude to x
    return data.squeeze("band", drop=True) if data.sizes.get("band") == 1 else data
