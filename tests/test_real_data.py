"""Real imagery, with no options."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from PIL import Image

import raycd
from tests.archives import TRANSFORM, assert_same_cube, ground, write_tiff


def run(inputs, output):
    assert raycd.run(inputs, output).complete
    return raycd.open_cube(output).compute()


@pytest.mark.parametrize(
    ("city", "day", "shape"),
    [("paris", "2017-11-07", (408, 390)), ("hongkong", "2018-03-23", (693, 538))],
)
def test_an_oscd_city(data, tmp_path, city, day, shape):
    inputs = [data / "oscd" / city / name for name in ("imgs_1", "imgs_2")]
    cube = run(inputs, tmp_path)
    assert cube.change.shape == (1, *shape)
    assert cube.time[0] == np.datetime64(day)
    assert cube.rio.crs == "EPSG:4326"
    assert 0.001 < cube.change.mean() < 0.2
    assert_same_cube(cube, raycd.detect(raycd.open_stack(inputs)))


def test_taizhou(data, tmp_path):
    folder = data / "landsat-pairs/Taizhou"
    change = run([folder / "2000TM", folder / "2003TM"], tmp_path).change.values[0]
    changed, unchanged = (
        np.array(Image.open(folder / name).convert("L")) > 0
        for name in ("change.bmp", "unchanged.bmp")
    )
    assert change[changed].mean() > 0.8
    assert change[unchanged].mean() < 0.05


def test_a_levir_pair_of_pngs(data, tmp_path):
    cube = run([data / "levir-cd" / side / "test_1.png" for side in "AB"], tmp_path)
    assert cube.change.shape == (1, 1024, 1024)
    assert cube.time.values.tolist() == [1]
    assert (cube.gap == 1).mean() > 0.99  # alignment moves a rim off the image


def test_a_year_of_landsat(data, tmp_path):
    cube = run(data / "landsat8-ny-2018", tmp_path)
    assert cube.sizes["time"] == 16
    assert set(np.unique(cube.quality)) >= {1, 2, 4}
    assert cube.change.mean() < 0.2


def test_each_geotiff_fixture_against_itself_shows_no_change(data, tmp_path):
    files = [path for path in (data / "geotiff-fixtures").glob("*/*") if ".tif" in path.suffix]
    assert len(files) == 26
    for path in files:
        with rasterio.open(path) as file:  # `auto` would spend a minute in its encoder
            detector = "spectral" if file.width * file.height > 600**2 else "auto"
        raycd.run([path, path], tmp_path / path.name, engine="local", detector=detector)
        assert not (raycd.open_cube(tmp_path / path.name).change == 1).any(), path


def test_two_years_of_tiles_that_differ_in_size_and_pixel(tmp_path):
    fine = ground(0, 480, 480).astype(np.float32)
    coarse = fine.reshape(3, 240, 2, 240, 2).mean(axis=(2, 4))
    coarse[:, 100:120, 100:120] *= 0.3
    for year, pixels, size, pixel in (("2019", fine, 32, 1), ("2023", coarse, 20, 2)):
        for top in range(0, pixels.shape[1], size):
            for left in range(0, pixels.shape[2], size):
                place = TRANSFORM @ Affine.scale(pixel) @ Affine.translation(left, top)
                tile = pixels[:, top : top + size, left : left + size].astype(np.uint16)
                write_tiff(tmp_path / year / f"tile_{1900 + top}_{2000 + left}.tif", tile, place)
    cube = run([tmp_path / "2019", tmp_path / "2023"], tmp_path / "out")

    assert cube.change.shape == (1, 240, 240)
    assert cube.time[0] == np.datetime64("2023-01-01")
    assert (cube.quality == 0).all()
    assert cube.change[0, 100:120, 100:120].mean() > 0.95
    assert cube.change.sum() <= 22 * 22


@pytest.mark.parametrize("pairs", ["OSCD", "SZTAKI"])
def test_alignment_wins_back_what_moving_costs_and_costs_nothing_itself(data, pairs):
    from benchmarks.aligned_change import scores

    published, aligned, moved, won = scores(pairs, data, "spectral").values()
    assert moved < published - 3
    assert won - moved >= 0.9 * (published - moved)
    assert aligned >= published - 1


def test_a_rebuilt_place_is_not_moved_for_a_chance_likeness_of_its_roads(data):
    fit = raycd.align(*(data / f"levir-cd-256/{date}/test_2_0000_0512.png" for date in "AB"))
    assert not fit["shift"].values.any() and not fit.reliable.values.any()
