"""Promise 1: an aoi selects pixels, and does not alter their results."""

import geopandas
import numpy as np
import pytest
import shapely

import raycd
from tests.archives import CRS, TRANSFORM, as_stack, assert_same_cube, days, write_tiff
from tests.engine.test_alignment import land, series
from tests.models import Blurred


def write_parcel(path, corners, crs):
    geopandas.GeoSeries([shapely.Polygon(corners)], crs=crs).to_file(path)
    return str(path)


def assert_selects(clipped, whole):
    clipped = clipped.compute()
    expected = whole.sel(x=clipped.x, y=clipped.y, method="nearest")
    expected = expected.assign_coords(x=clipped.x, y=clipped.y)
    inside = (clipped.quality != 1).any("time")
    assert inside.any()
    names = ["change", "confidence", "quality", "gap"]
    assert_same_cube(clipped[names].where(inside), expected[names].where(inside))
    assert clipped.change.where(~inside).isnull().all()


@pytest.mark.parametrize(
    "job", [{}, {"detector": Blurred(cut=0.2), "window": 48}], ids=["defaults", "model"]
)
def test_triangle_equals_the_whole_on_each_runner_and_after_an_append(job, tmp_path):
    offsets = [(0, 0), (1.4, -2), (-3, 0.6), (2, 2)]
    pixels = series(land(0, 300), offsets)
    pixels += np.random.default_rng(0).normal(0, 0.005, pixels.shape).astype("f4")
    pixels[2:, :, 100:190, 70:160] += 0.4
    for day, date in zip(days(4), pixels, strict=True):
        write_tiff(tmp_path / f"in/{day:%F}.tif", date)
    corners = [TRANSFORM @ pixel for pixel in [(75.2, 103.3), (171.1, 110.2), (90.4, 201.7)]]
    job = job | {"aoi": write_parcel(tmp_path / "aoi.gpkg", corners, CRS)}
    whole = raycd.detect(tmp_path / "in", **job | {"aoi": None}).compute()

    assert_selects(raycd.detect(tmp_path / "in", **job), whole)
    raycd.run(tmp_path / "in", tmp_path / "cube", end="2020-01-21", block=64, **job)
    assert raycd.run(tmp_path / "in", tmp_path / "cube", block=64, **job).blocks_skipped >= 8
    assert_selects(cube := raycd.open_cube(tmp_path / "cube"), whole)
    np.testing.assert_allclose(cube["shift"].mean(["tie_y", "tie_x"]), offsets[1:], atol=0.1)


def test_array_with_a_raster_mask_equals_the_whole(tmp_path):
    pixels = series(land(1, 200), [(0, 0), (0.5, 0)])
    pixels[1, :, 50:80, 50:80] += 0.5
    mask = np.zeros((1, 40, 40), "u1")
    mask[:, 5:30, 10:] = 1
    write_tiff(tmp_path / "mask.tif", mask, TRANSFORM @ TRANSFORM.translation(45, 47))
    clipped = raycd.detect(as_stack(pixels), aoi=str(tmp_path / "mask.tif"))
    assert_selects(clipped, raycd.detect(as_stack(pixels)).compute())


@pytest.mark.parametrize(("city", "seed"), [("cupertino", 0), ("paris", 1)])
def test_random_parcels_of_a_city_equal_the_whole(city, seed, data, tmp_path):
    inputs = [str(data / "oscd" / city / f"imgs_{date}") for date in (1, 2)]
    whole, rng = raycd.detect(inputs).compute(), np.random.default_rng(seed)
    for side in 10, 90:
        top, left = (rng.integers(whole.sizes[axis] - side) for axis in "yx")
        bounds = whole.x[left], whole.y[top + side], whole.x[left + side], whole.y[top]
        assert_selects(raycd.detect(inputs, aoi=tuple(map(float, bounds))), whole)
