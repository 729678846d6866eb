"""What every kind of source must do."""

import datetime as dt
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
import rioxarray  # noqa: F401
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from raycd.core.box import Box
from raycd.core.image import CLEAR, CLOUD, NO_DATA
from raycd.job import Job
from raycd.sources.lazy import open_stack
from tests.sources.rasters import (
    UTM,
    assert_same,
    noise,
    north_up,
    read_patches,
    stack_of,
    values,
    whole,
    write,
)

DAYS = [dt.date(2021, month, 1) for month in (3, 4, 5)]
PIXELS = noise(3, 2, 70, 90)
PIXELS[:, 1, 5:9, 40:60] = 0
CLOUDS = np.zeros((3, 1, 70, 90), "uint16")
CLOUDS[:, 0, 30:34, 20:25] = 1
MASK = {"mask": {"band": "flags", "margin": 3}, "bands": "near,far"}
GRIDS = {
    "native": {},
    "finer": {"resolution": 7},
    "coarser": {"resolution": 26},
    "next zone": {"crs": "EPSG:32632"},
    "degrees": {"crs": "EPSG:4326", "resolution": 0.0003},
}


def dataset():
    coords = {
        "time": np.array(DAYS, "datetime64[ns]"),
        "y": 5_000_000 - 5 - 10.0 * np.arange(70),
        "x": 500_000 + 5 + 10.0 * np.arange(90),
    }
    attrs = {"_FillValue": 0, "scale_factor": 0.01, "add_offset": -1.0}
    dims = ("time", "y", "x")
    variables = {"near": (dims, PIXELS[:, 0], attrs), "far": (dims, PIXELS[:, 1], attrs)}
    return xr.Dataset({**variables, "flags": (dims, CLOUDS[:, 0])}, coords).rio.write_crs(UTM)


@pytest.fixture(scope="module", params=["files", "zarr 2", "zarr 3", "memory", "dask"])
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    if request.param == "files":
        for day, pixels, clouds in zip(DAYS, PIXELS, CLOUDS, strict=True):
            tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16}
            path = write(folder / f"{day}.tif", np.concatenate([pixels, clouds]), nodata=0, **tiles)
            with rasterio.open(path, "r+") as file:
                file.descriptions = "near", "far", "flags"
                file.scales, file.offsets = (0.01, 0.01, 1), (-1, -1, 0)
        return folder
    if request.param == "memory":
        return dataset().transpose("x", "time", "y")
    chunked = dataset().chunk(time=2, y=32, x=48)
    if request.param == "dask":
        return chunked
    chunked.to_zarr(folder / "a.zarr", zarr_format=int(request.param[-1]), consolidated=False)
    return folder / "a.zarr"


def test_input_on_the_grid_keeps_its_stored_numbers(source):
    stack = stack_of(source, **MASK)
    assert [date.day for date in stack.dates] == DAYS
    assert (stack.grid.transform, stack.grid.crs, stack.grid.shape) == (north_up(), UTM, (70, 90))
    assert stack.pixel_bytes == 4
    quality = np.full((70, 90), CLEAR)
    quality[27:37, 17:28], quality[5:9, 40:60] = CLOUD, NO_DATA
    for date in range(3):
        image = whole(stack, date)
        assert image.units == (np.uint16, (0.01, 0.01), (-1, -1))
        np.testing.assert_array_equal(image.pixels, PIXELS[date])
        np.testing.assert_array_equal(image.quality, quality)


def test_the_caller_owns_what_it_reads(source):
    reader, box = stack_of(source, **MASK).reader(1), Box(0, 0, 20, 20)
    image = reader.read(0, box)
    image.pixels[:], image.quality[:] = 0, CLOUD
    again = reader.read(0, box)
    np.testing.assert_array_equal(again.pixels, PIXELS[0, :, :20, :20])
    assert not again.quality.any()


@pytest.mark.parametrize("grid", GRIDS)
def test_a_pixel_does_not_depend_on_the_box(source, grid):
    stack = stack_of(source, **MASK, **GRIDS[grid])
    expected, reader = whole(stack, 1), pickle.loads(pickle.dumps(stack)).reader(2)
    assert set(np.unique(expected.quality)) == {CLEAR, NO_DATA, CLOUD}
    assert expected.pixels[:, 0, 0].nbytes == stack.pixel_bytes

    def edges(size):
        return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted)

    rows, columns = map(edges, stack.grid.shape.yx)
    boxes = st.builds(lambda y, x: Box(y[0], x[0], y[1], x[1]), rows, columns)

    @settings(max_examples=4, deadline=None, derandomize=True, database=None)
    @given(st.lists(boxes, min_size=1, max_size=4))
    def check(boxes):
        with ThreadPoolExecutor(3) as pool:
            images = list(pool.map(lambda box: reader.read(1, box), boxes))
        for box, image, patch in zip(boxes, images, read_patches(reader, 1, boxes), strict=True):
            assert_same(image, expected.crop(box))
            assert_same(patch, image)
            assert reader.unmasked(1, box)[image.quality == CLEAR].all()
            assert not reader.unmasked(1, box)[image.quality == CLOUD].any()

    check()


@pytest.mark.parametrize("grid", ["native", "degrees"])
def test_open_stack_fed_back_is_the_same_imagery(source, grid):
    job = Job.of({"inputs": [source], **MASK, **GRIDS[grid]})
    stack, lazy = stack_of(source, **MASK, **GRIDS[grid]), open_stack(job)
    assert lazy.dims == ("time", "band", "y", "x") and lazy.dtype == np.float32 and lazy.chunks
    assert lazy.rio.crs == stack.grid.crs.wkt
    assert lazy.rio.transform().almost_equals(stack.grid.transform)
    np.testing.assert_array_equal(lazy[2, 1, ::-3, 4], values(whole(stack, 2))[1, ::-3, 4])

    again = stack_of(pickle.loads(pickle.dumps(lazy)))
    assert (again.grid, again.bands) == (stack.grid, stack.bands)
    assert [date.day for date in again.dates] == DAYS
    assert_same(whole(again, 2), whole(stack, 2))
