"""Untagged fill is no data, and dark or saturated measurements are not."""

import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

import raycd
from raycd.core.box import Box
from raycd.core.image import NO_DATA
from raycd.sources import fill_search, paste
from raycd.sources.decoders import FileDecoder
from tests.sources.rasters import (
    assert_same,
    north_up,
    read_patches,
    stack_of,
    whole,
    write,
)

ROWS, COLUMNS = np.mgrid[:150, :200]
COLLAR = (ROWS // 3 + COLUMNS < 30) | (ROWS + COLUMNS > 345)
STRIPES = (ROWS - COLUMNS // 7) % 33 < 1 + COLUMNS // 60  # 1 to 4 px wide
GAP = (abs(ROWS - 70) < 20) & (abs(COLUMNS - 100) < 20)
TILES = {"tiled": True, "blockxsize": 16, "blockysize": 16}


def make_pixels(dtype, band_count=3, shape=ROWS.shape, seed=0):
    return np.random.default_rng(seed).integers(60, 200, (band_count, *shape)).astype(dtype)


def make_array(*dates):
    return xr.DataArray(np.stack(dates), dims=("time", "band", "y", "x"))


def read_missing(pixels, **settings):
    return whole(stack_of(make_array(pixels, pixels), **settings)).quality == NO_DATA


@pytest.mark.parametrize("band_count", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 0), ("uint16", 0), ("uint16", 65535), ("int16", -9999), ("int16", -32768),
        ("int16", 32767), ("int16", 9999), ("uint32", 2**32 - 1), ("float16", -999),
        ("float32", -999), ("float32", 1e20), ("float32", 9.96921e36), ("float64", 65535),
    ],
)  # fmt: skip
def test_collars_stripes_and_gaps_are_no_data(dtype, value, band_count):
    pixels, expected = make_pixels(dtype, band_count), COLLAR | STRIPES | GAP
    pixels[:, expected] = value
    np.testing.assert_array_equal(read_missing(pixels), expected)


@pytest.mark.parametrize("band_count", [1, 2])
def test_float_zero_is_fill_only_in_several_bands(band_count):
    pixels = make_pixels("float32", band_count) / 255
    pixels[:, COLLAR | STRIPES] = 0
    np.testing.assert_array_equal(read_missing(pixels), (COLLAR | STRIPES) & (band_count > 1))


def test_sentinel_in_one_band_of_one_pixel_is_no_data():
    pixels = make_pixels("float32")
    pixels[1, 5, 7], pixels[1, 9, 9] = -9999, np.nan
    assert np.argwhere(read_missing(pixels)).tolist() == [[5, 7], [9, 9]]


def test_white_margin_is_no_data_and_saturated_roofs_are_valid():
    pixels = make_pixels("uint8")
    pixels[:, COLLAR] = pixels[:, 30:130, 60:170] = pixels[:, :20, 100:140] = 255
    np.testing.assert_array_equal(read_missing(pixels), COLLAR)


@pytest.mark.parametrize(("dtype", "value"), [("uint16", 65535), ("uint8", 0)])
def test_small_saturated_roof_or_black_shadow_is_valid(dtype, value):
    pixels = make_pixels(dtype)
    pixels[:, 30:50, 60:85] = value
    assert not read_missing(pixels).any()


@pytest.mark.parametrize("band_count", [1, 4])
@pytest.mark.parametrize("smoothing", [0, 3])
@pytest.mark.parametrize(("dtype", "sigma"), [("uint8", 2), ("uint16", 20)])
def test_water_that_clips_to_zero_is_valid(dtype, sigma, smoothing, band_count):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(90, 110)), smoothing)
    pixels = make_pixels(dtype, band_count)
    water = (noise * sigma / noise.std()).clip(0).round()
    pixels[:, 30:120, 40:150] = np.pad(water[1:-1, 1:-1], 1, constant_values=2)
    assert not read_missing(pixels).any()


def test_water_that_is_zero_in_some_bands_is_valid():
    pixels = make_pixels("uint16")
    pixels[:2, COLLAR | GAP] = 0
    assert not read_missing(pixels).any()


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (5, 5), (300, 20)])
@pytest.mark.parametrize("value", [0, 255])
def test_blank_scene_is_no_data(shape, value):
    assert read_missing(np.full((3, *shape), value, "uint8")).all()


def test_nodata_setting_is_the_only_fill_value():
    pixels = make_pixels("int16")
    pixels[:, COLLAR], pixels[:, GAP], pixels[0, 0, 100] = 0, -9999, 7
    assert np.argwhere(read_missing(pixels, nodata=7)).tolist() == [[0, 100]]
    assert not read_missing(pixels, nodata=float("nan")).any()


def test_fill_is_recognised_beside_a_different_tag(tmp_path):
    pixels = make_pixels("uint16")
    pixels[:, COLLAR], pixels[:, GAP] = 65535, 0
    path = write(tmp_path / "a.tif", pixels, nodata=0)
    np.testing.assert_array_equal(whole(stack_of(path, path)).quality == NO_DATA, COLLAR | GAP)


def test_boolean_band_has_no_fill():
    assert not read_missing(GAP[None]).any()


@pytest.mark.parametrize("settings", [{}, {"resolution": 23}, {"crs": "EPSG:32632"}])
def test_warped_mosaic_equals_the_tagged_one(tmp_path, settings):
    images = []
    for name, nodata in ("untagged", None), ("tagged", 0):
        for index, (offset, mask) in enumerate([(0, STRIPES | GAP), (500, COLLAR)]):
            pixels = make_pixels("uint16", seed=index)
            pixels[:, mask] = 0
            transform = north_up(left=500_000 + offset)
            for year in 2020, 2021:
                path = tmp_path / name / f"{year}-01-01_{index}.tif"
                write(path, pixels, transform, nodata=nodata)
        images.append(whole(stack_of(tmp_path / name, **settings)))
    assert_same(*images)


def make_ambiguous_pixels(dtype, seed):
    """Rectangles, lines and noise of the extreme values, around every threshold of the rules."""
    random, pixels = np.random.default_rng(seed), make_pixels(dtype, 2, (200, 330), seed)
    for _ in range(60):
        top, left = random.integers(-10, pixels.shape[1:]).clip(0)
        height, width = random.permutation([random.integers(1, 12), 2 ** random.uniform(0, 8.5)])
        region = pixels[:, top : top + int(height), left : left + int(width)]
        region[:] = random.choice([0, 0, 1, np.iinfo(dtype).max])
        region[:, random.random(region.shape[1:]) < random.choice([0, 0, 0.1])] = 2
    return pixels


@pytest.mark.parametrize("source", ["mosaic", "warped", "dask"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_fill_does_not_depend_on_the_box(tmp_path, monkeypatch, dtype, source):
    dates = [make_ambiguous_pixels(dtype, seed) for seed in range(2)]
    if source == "dask":
        stack = stack_of(make_array(*dates).chunk(time=2, y=128, x=128))
    else:
        for year, index in np.ndindex(2, 2):
            transform = north_up(left=500_000 + 700 * index)
            write(tmp_path / f"202{year}-01-01_{index}.tif", dates[index], transform, **TILES)
        stack = stack_of(tmp_path, **({"resolution": 13} if source == "warped" else {}))
    expected, reader = whole(stack), stack.reader(2)
    assert 0.005 < np.mean(expected.quality == NO_DATA) < 0.5
    monkeypatch.setattr(paste, "_JOB_PIXELS", 2**11)
    monkeypatch.setattr(fill_search, "_CELL_SIZE", 100)
    boxes = [*expected.box.tiled((47, 61)), *Box(50, 0, 51, 200).tiled((1, 9)), expected.box]
    for box, patch in zip(boxes, read_patches(reader, 0, boxes), strict=True):
        assert_same(patch, expected.crop(box))
        assert_same(reader.read(0, box), patch)
    reader.close()


@pytest.mark.parametrize("has_collar", [False, True])
def test_blocks_decode_each_pixel_once(tmp_path, monkeypatch, has_collar):
    pixels = make_pixels("uint16", shape=(512, 512))
    pixels[:, 100, 100], pixels[:, :, : 300 * has_collar] = 0, 0
    path, areas, read = write(tmp_path / "a.tif", pixels, **TILES), [], FileDecoder.read
    monkeypatch.setattr(FileDecoder, "read", lambda *a: areas.append(a[4].area) or read(*a))
    monkeypatch.delattr(FileDecoder, "read_many")
    reader = stack_of(path, path).reader(1)
    for box in Box(0, 0, 512, 512).tiled((256, 256)):
        reader.read(0, box)
    reader.close()
    assert sum(areas) == 512 * 512


def test_fill_and_blank_date_raise_no_change():
    ground = 1500 + 2000 * ndimage.gaussian_filter(make_pixels("f4") / 40, (0, 2, 2))
    dates = (ground + np.random.default_rng(0).normal(0, 20, (3, *ground.shape))).astype("uint16")
    dates[0][:, COLLAR], dates[1], dates[2][:, STRIPES] = 65535, 0, 0
    dates[2, 0, 16:24, 50:60] += 3000
    cube = raycd.detect(make_array(*dates), align="none").compute()
    assert (cube.quality[0] & NO_DATA).all()
    changed = cube.change[1].values == 1
    assert changed[16:24, 50:60].all()
    changed[12:28, 46:64] = False
    assert not changed.any()
