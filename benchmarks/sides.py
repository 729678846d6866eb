"""One side of a row of `benchmarks.everything`, as a user's own program.

python -m benchmarks.sides '[SIDE, INPUTS, OUTPUT, SETTINGS]'
"""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr


def opened(inputs: list[str]) -> xr.DataArray:
    """A lazy stack, on the first date's grid."""
    import rasterio
    import rioxarray
    import xarray as xr
    from rasterio.vrt import WarpedVRT

    if inputs[0].endswith(".zarr"):
        return xr.open_zarr(inputs[0], consolidated=False).image
    with rasterio.open(inputs[0]) as first:
        grid = {key: getattr(first, key) for key in ("crs", "transform", "width", "height")}
        chunks = {"band": -1, "y": 2048, "x": 2048}
        if not first.profile["tiled"]:
            chunks |= {"y": 2048**2 // first.width, "x": -1}
    dates = []
    for path in inputs:
        with rasterio.open(path) as file:
            warps = file.crs != grid["crs"]
            source = WarpedVRT(file, resampling=1, **grid) if warps else path  # bilinear
            dates.append(rioxarray.open_rasterio(source, chunks=chunks, lock=False))
    times = xr.date_range("2020-01-01", periods=len(dates), freq="5D")
    return xr.concat(dates, "time", join="override").assign_coords(time=times)


def peer(inputs: list[str], output: str, settings: dict[str, Any]) -> None:
    """It masks what either date lacks, and keeps no history."""
    from benchmarks.peer import detect

    stack, clear = opened(inputs), None
    if "mask" in settings:
        stack, clear = stack[:, :-1], stack.data[:, -1] == 0
    elif stack.rio.nodata is not None:
        clear = stack.data[:, 0] != stack.rio.nodata
    detect(stack, settings["model"], *settings["windows"], output, clear)


def ir_mad(inputs: list[str], output: str) -> None:
    import zarr

    from benchmarks import baselines

    distance = baselines.ir_mad(*opened(inputs).values)
    zarr.save_array(output, (distance > baselines.otsu(distance)).astype("u1"))


def export_peer(cube: str, target: str) -> None:
    import geopandas
    import rioxarray  # noqa: F401
    import xarray as xr
    from rasterio.features import shapes
    from shapely.geometry import shape

    change = xr.open_zarr(cube, mask_and_scale=False, decode_coords="all").change
    if target.endswith(".csv"):
        counts = {name: (change == n).sum(["y", "x"]) for name, n in (("changed", 1), ("same", 0))}
        xr.Dataset(counts).compute().to_pandas().to_csv(target)
    elif target.endswith(".tif"):
        for number, step in enumerate(change):
            step.rio.to_raster(f"{target}-{number}.tif", driver="COG", compress="deflate")
    else:
        rows = [
            (number, shape(outline))
            for number, step in enumerate(step.values for step in change)
            for outline, _ in shapes(step, step == 1, transform=change.rio.transform())
        ]
        geopandas.GeoDataFrame(rows, columns=["step", "geometry"], crs=change.rio.crs).to_file(
            target
        )


def main(side: str, inputs: list[str], output: str, settings: dict[str, Any]) -> None:
    import raycd

    source = opened(inputs) if settings.pop("xarray", False) else inputs
    match side:
        case "run":
            assert raycd.run(source, output, **settings).complete
        case "detect":
            cube = raycd.detect(source, **settings)[["change", "confidence"]]  # as the peer writes
            cube.to_zarr(output, consolidated=False)
        case "peer":
            peer(inputs, output, settings)
        case "ir-mad":
            ir_mad(inputs, output)
        case "export-peer":
            export_peer(inputs[0], output)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
