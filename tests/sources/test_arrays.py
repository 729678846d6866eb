import datetime as dt
import pickle

import dask.array as da
import numpy as np
import pytest
import rioxarray  # noqa: F401
import xarray as xr

from raycd.core.box import Box
from raycd.core.errors import JobError, ReadError
from raycd.core.image import CLEAR, CLOUD, NO_DATA
from tests.sources.rasters import UTM, noise, north_up, read_patches, stack_of, values, whole

PIXELS = noise(4, 2, 20, 30)
TIMES = np.array(["2020-01-01", "2020-02-01", "2020-03-01", "2020-04-01"], "datetime64[ns]")


def array(pixels=PIXELS, inset=5):
    coords = {
        "time": TIMES,
        "band": ["one", "two"],
        "y": 5_000_000 - inset - 10.0 * np.arange(20),
        "x": 500_000 + inset + 10.0 * np.arange(30),
    }
    return xr.DataArray(pixels, coords, ("time", "band", "y", "x"), attrs={"crs": UTM})


def versions(source):
    return [date.scenes[0].scene.version for date in stack_of(source).dates]


@pytest.mark.parametrize("inset", [0, 5])
def test_corner_and_centre_coordinates_give_the_same_grid(inset):
    stacked = array(inset=inset).assign_attrs(transform=north_up())
    assert stack_of(stacked).grid.transform == north_up()
    stack = stack_of(stacked[:, :, 3:, 7:].sortby("y"))
    assert stack.grid.transform == north_up(10, 500_070, 4_999_970)
    np.testing.assert_array_equal(values(whole(stack)), PIXELS[0, :, 3:, 7:])


def test_coordinates_rule_over_a_stale_transform():
    thinned = array().rio.write_crs(UTM).rio.write_transform(north_up())[:, :, ::3, ::3]
    assert stack_of(thinned).grid.transform == north_up(30, 499_990, 5_000_010)


def test_longitude_and_latitude_need_no_crs_and_give_solar_days():
    times = TIMES + np.timedelta64(22, "h")
    degrees = {"lon": 170.05 + 0.1 * np.arange(30), "lat": -40.05 - 0.1 * np.arange(20)}
    stack = stack_of(xr.DataArray(PIXELS[:, 0], {"time": times, **degrees}, ("time", "lat", "lon")))
    assert stack.grid.crs == "EPSG:4326" and stack.dates[0].day == dt.date(2020, 1, 2)


def test_times_are_sorted_and_one_day_is_one_date():
    pixels = PIXELS.astype("float32")
    pixels[1, 0, :5] = np.nan
    stack = stack_of(array(pixels).assign_coords(time=TIMES[[2, 1, 1, 0]]))
    assert [date.day.month for date in stack.dates] == [1, 2, 3]
    expected = np.concatenate([PIXELS[2, :, :5], PIXELS[1, :, 5:]], axis=1)
    np.testing.assert_array_equal(values(whole(stack, 1)), expected)


def test_bare_arrays_run_in_pixel_space_by_position():
    pair = [xr.DataArray(p, dims=("band", "y", "x"), attrs={"nodata": 7}) for p in PIXELS[:2]]
    for inputs in pair, [xr.concat(pair, "time")]:
        stack = stack_of(*inputs)
        assert stack.grid.crs is None and [date.day for date in stack.dates] == [0, 1]
        np.testing.assert_array_equal(whole(stack, 1).quality == NO_DATA, (PIXELS[1] == 7).any(0))


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (array().isel(x=[0, 1, 5]), "not evenly spaced"),
        (array().rename(x="across"), "Rename"),
        (array().expand_dims(member=2), "do not tell"),
    ],
)
def test_an_unclear_array_is_refused(broken, message):
    with pytest.raises(JobError, match=message):
        stack_of(broken)


def test_the_pixels_are_pickled_once():
    big = xr.DataArray(noise(20, 100, 100), dims=("time", "y", "x"))
    assert len(pickle.dumps(stack_of(big))) < 1.1 * big.nbytes


def test_versions_follow_each_dates_pixels(tmp_path):
    changed = PIXELS.copy()
    changed[1, 0, 0, 0] += 1
    assert np.equal(versions(array()), versions(array(changed))).tolist() == [1, 0, 1, 1]

    path, data = tmp_path / "a.zarr", array().to_dataset(name="image").chunk(time=1)
    data.isel(time=slice(3)).to_zarr(path, consolidated=False)
    before = versions(path)
    data.isel(time=[3]).to_zarr(path, append_dim="time", consolidated=False)
    assert versions(path)[:3] == before
    second = data.isel(time=[0]).drop_vars(data.coords)
    second.to_zarr(path, region={"time": slice(1, 2)}, consolidated=False)
    assert np.equal(versions(path)[:3], before).tolist() == [1, 0, 1]


def test_a_chunk_is_decoded_once_for_all_its_dates_and_patches():
    decoded = []

    def decode(chunk):
        decoded.append(chunk.shape)
        return chunk

    lazy = da.from_array(PIXELS, (4, 2, 20, 15)).map_blocks(decode, meta=PIXELS[:0])
    stack = stack_of(array(lazy))
    assert stack.dates_per_read == 4 and not decoded
    reader, boxes = stack.reader(1), [Box(0, 0, 4, 4), Box(9, 12, 13, 16), Box(9, 20, 13, 24)]
    for date in range(4):
        np.testing.assert_array_equal(reader.read(date, Box(0, 0, 20, 30)).pixels, PIXELS[date])
    assert len(decoded) == 2
    for date in range(4):
        np.testing.assert_array_equal(
            read_patches(reader, date, boxes)[1].pixels, PIXELS[date, :, 9:13, 12:16]
        )
    assert len(decoded) == 4


def test_a_corrupt_chunk_is_a_failure(tmp_path):
    array().to_dataset(name="image").to_zarr(tmp_path / "a.zarr", consolidated=False)
    (tmp_path / "a.zarr/image/c/0/0/0/0").write_bytes(b"rubbish")
    with pytest.raises(ReadError, match=r"a\.zarr"):
        whole(stack_of(tmp_path / "a.zarr"))


LAYOUTS = [(2, {}), (3, {}), (3, {"shards": (2, 2, 20, 30)})]


def chunked_store(path, pixels, version, encoding):
    data = array(pixels).to_dataset(name="image")
    encoding = {"image": {"chunks": (1, 1, 10, 10), **encoding}}
    data.to_zarr(path, zarr_format=version, encoding=encoding, consolidated=False)
    return path


@pytest.mark.parametrize(("version", "encoding"), LAYOUTS)
def test_a_chunk_that_was_listed_and_is_gone_is_a_failure(tmp_path, version, encoding):
    path = chunked_store(tmp_path / "a.zarr", PIXELS, version, encoding)
    stack = pickle.loads(pickle.dumps(stack_of(path)))
    (path / "image" / ("0.0.0.0" if version == 2 else "c/0/0/0/0")).unlink()
    with pytest.raises(ReadError, match="was listed, but cannot be found"):
        whole(stack)


@pytest.mark.parametrize(("version", "encoding"), LAYOUTS)
def test_a_chunk_that_was_never_stored_is_no_data_except_in_a_mask(tmp_path, version, encoding):
    pixels = PIXELS.copy()
    pixels[1, 1, 10:, 10:20] = pixels[1, 1, :5, :10] = 0  # a whole chunk, and half of one
    path = chunked_store(tmp_path / "a.zarr", pixels, version, encoding)
    expected = pixels[1].astype(float)
    expected[:, 10:, 10:20] = np.nan
    stack = stack_of(path)
    np.testing.assert_array_equal(values(whole(stack, 1)), expected)
    assert not stack.reader(1).read(1, Box(0, 0, 4, 4)).quality.any()
    masked = whole(stack_of(path, mask="two"), 1)
    np.testing.assert_array_equal(masked.quality, np.where(pixels[1, 1], CLOUD, CLEAR))


def test_the_variables_of_a_store_have_a_fixed_order(tmp_path):
    names = ("red", "green", "blue", "nir", "x2", "x10")
    layers = {name: array().isel(band=0, drop=True) + names.index(name) for name in sorted(names)}
    xr.Dataset(layers).to_zarr(tmp_path / "a.zarr", consolidated=False)
    stack = stack_of(tmp_path / "a.zarr")
    assert stack.bands == names
    assert (values(whole(stack))[:, 0, 0] - PIXELS[0, 0, 0, 0]).tolist() == list(range(6))


@pytest.mark.parametrize("bands", [["one"], ["one", "two"]])
def test_a_netcdf_stack_is_read_by_its_times(tmp_path, bands):
    data = array(PIXELS.astype("int16")).to_dataset("band")[bands].drop_attrs()
    data.rio.write_crs(UTM).rio.write_coordinate_system().to_netcdf(tmp_path / "stack.nc")
    stack = pickle.loads(pickle.dumps(stack_of(tmp_path / "stack.nc")))
    assert [date.day for date in stack.dates] == TIMES.astype("M8[D]").tolist()
    assert (stack.bands, stack.grid.crs, stack.grid.transform) == (tuple(bands), UTM, north_up())
    np.testing.assert_array_equal(values(whole(stack, 2)), PIXELS[2, : len(bands)])


@pytest.mark.parametrize(
    ("times", "last"),
    [
        ([20200301, 20200101, 20200201, 20200102], "2020-03-01"),
        ([202001, 202002, 202003, 202011], "2020-11-01"),
        ([2020001, 2020002, 2020003, 2020032], "2020-02-01"),
        ([2017, 2018, 2019, 2020], "2020-01-01"),
        ([2019, 2019.5, 2020, 2020.5], "2020-07-01"),
        ([5, 10, 15, 20], "3"),
    ],
)
def test_numbers_along_time_are_dates_where_they_spell_them(times, last):
    dates = stack_of(array().assign_coords(time=times)).dates
    assert (len(dates), str(dates[-1].day)) == (4, last)


def test_booleans_are_zero_and_one():
    np.testing.assert_array_equal(values(whole(stack_of(array(PIXELS > 99)))), PIXELS[0] > 99)


def test_a_netcdf_stack_in_degrees_needs_no_crs(tmp_path):
    lon = ("lon", 5.05 + 0.1 * np.arange(30), {"units": "degrees_east"})
    lat = ("lat", 50.05 + 0.1 * np.arange(20), {"units": "degrees_north"})
    layer = ("time", "lat", "lon"), PIXELS[:, 0].astype("float32")
    xr.Dataset({"a": layer}, {"time": TIMES, "lat": lat, "lon": lon}).to_netcdf(tmp_path / "a.nc")
    stack = stack_of(tmp_path / "a.nc")
    assert stack.grid.crs == "EPSG:4326"
    np.testing.assert_array_equal(values(whole(stack, 1))[0], PIXELS[1, 0, ::-1])


@pytest.mark.parametrize("chunks", [None, {"time": 1, "x": 7}, {"time": 3, "band": 2}])
@pytest.mark.parametrize("bands", ["abcd", "dcba", "bcad", "ad"])
def test_bands_come_in_the_order_that_is_asked_for(bands, chunks):
    pixels = noise(4, 4, 20, 30)
    source = array().reindex(band=list("abcd")).copy(data=pixels)
    stack = stack_of(source.chunk(chunks) if chunks else source, bands=list(bands))
    np.testing.assert_array_equal(values(whole(stack, 2)), pixels[2, [*map("abcd".index, bands)]])
