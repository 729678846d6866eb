import json

import geopandas
import numpy as np
import pytest
import shapely
from affine import Affine

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.core.image import CLEAR
from raycd.job import Job
from raycd.sources import open_sources
from raycd.sources.lattice import LON_LAT, project
from tests.sources.rasters import UTM, noise, north_up, read_patches, stack_of, values, whole, write


def at(longitude, latitude, crs, pixel=10):
    x, y = project(np.array(longitude), np.array(latitude), LON_LAT, crs)
    return north_up(pixel, round(float(x), -1), round(float(y), -1))


def test_the_grid_covers_all_on_the_coarsest_dates_lattice(tmp_path):
    write(tmp_path / "2020.tif", noise(1, 30, 30))
    write(tmp_path / "2021.tif", noise(1, 10, 10), north_up(30, 500_105, 4_999_895))
    stack = stack_of(tmp_path)
    assert (stack.grid.transform, stack.grid.shape) == (north_up(30, 499_985, 5_000_015), (14, 14))
    np.testing.assert_array_equal(whole(stack, 1).pixels[:, 4:, 4:], noise(1, 10, 10))
    assert stack.covered(1, 4).tolist() == [[False] * 4] + [[False, True, True, True]] * 3


def test_the_crs_that_covers_most_is_chosen(tmp_path):
    for year, crs in (2019, "EPSG:32632"), (2020, UTM), (2021, UTM):
        write(tmp_path / f"{year}.tif", noise(1, 30, 30), at(12, 45, crs), crs)
    grid = stack_of(tmp_path).grid
    assert grid.crs == UTM and grid.transform.a == 10 and grid.transform.c % 10 == 0


@pytest.mark.parametrize("crs", [None, "EPSG:4326"])
def test_utm_zones_meet_across_the_antimeridian(tmp_path, crs):
    for year, zone in (2020, "EPSG:32660"), (2021, "EPSG:32601"):
        write(tmp_path / f"{year}.tif", noise(1, 50, 50), at(179.97, 10, zone, 100), zone)
    stack = stack_of(tmp_path, crs=crs)
    assert max(stack.grid.shape) < 56
    for date in 0, 1:
        assert (whole(stack, date).quality == CLEAR).sum() == pytest.approx(2500, rel=0.04)


def test_tiles_in_degrees_meet_across_the_antimeridian(tmp_path):
    pixels = noise(1, 10, 20)
    write(tmp_path / "2020/east.tif", pixels[..., :10], north_up(0.1, 179, 0), "EPSG:4326")
    write(tmp_path / "2020/west.tif", pixels[..., 10:], north_up(0.1, -180, 0), "EPSG:4326")
    np.testing.assert_array_equal(whole(stack_of(tmp_path / "2020")).pixels, pixels)


def test_an_aoi_across_the_antimeridian_gets_both_ends_of_a_world_map(tmp_path):
    pixels = noise(1, 180, 360)
    path = write(tmp_path / "a.tif", pixels, north_up(1, -180, 90), "EPSG:4326")
    image = whole(stack_of(path, path, aoi=(175, 0, -177, 4)))
    np.testing.assert_array_equal(values(image), np.roll(pixels, 5, 2)[:, 86:90, :8])


def test_a_cube_keeps_its_grid(tmp_path):
    write(tmp_path / "2020.tif", noise(1, 30, 30))
    write(tmp_path / "2021.tif", noise(1, 30, 30))
    grid = stack_of(tmp_path).grid
    write(tmp_path / "2022.tif", noise(1, 30, 30), north_up(20))
    write(tmp_path / "2023.tif", noise(1, 30, 30), north_up(left=600_000))
    stack = open_sources(Job.of({"inputs": tmp_path}), grid)
    assert stack.grid == grid and len(stack.dates) == 3 and "2023-01-01" in stack.notes[-1]


def test_images_without_a_crs_run_in_pixel_space(tmp_path):
    pixels = noise(3, 20, 30, dtype="uint8")
    plain = write(tmp_path / "a.png", pixels, crs=None)
    placed = write(tmp_path / "b.tif", pixels, north_up(), crs=None)
    stack = stack_of(plain, placed)
    assert stack.grid.crs is None and stack.grid.transform.is_identity
    for date in 0, 1:
        np.testing.assert_array_equal(whole(stack, date).pixels, pixels)


def test_world_files_place_tiles_without_a_crs(tmp_path):
    pixels = noise(3, 10, 20, dtype="uint8")
    for left in 0, 10:
        path = write(tmp_path / f"2020/{left}.png", pixels[..., left : left + 10], crs=None)
        path.with_suffix(".pgw").write_text(f"2\n0\n0\n-2\n{101 + 2 * left}\n499\n")
    stack = stack_of(tmp_path / "2020")
    assert stack.grid.transform == north_up(2, 100, 500)
    np.testing.assert_array_equal(whole(stack).pixels, pixels)


@pytest.mark.parametrize(
    ("second", "settings", "message"),
    [
        ({"transform": north_up(left=500_200)}, {}, "No two dates overlap"),
        ({"crs": None}, {}, "b.tif has no CRS"),
        ({}, {"aoi": (1, 2, 3, 4)}, "aoi .* does not meet"),
        ({}, {"aoi": (500_000, 4_999_000, 500_100, 5_000_000)}, "no box in degrees"),
        ({}, {"aoi": "nowhere.gpkg"}, "nowhere.gpkg cannot be read"),
        ({}, {"resolution": 1e-5}, "limit"),
        ({}, {"resolution": 10, "crs": 4326}, "10 degrees"),
        ({}, {"crs": "EPSG:0"}, "crs"),
    ],
)
def test_what_cannot_be_lined_up_is_refused(tmp_path, second, settings, message):
    first = write(tmp_path / "a.tif", noise(1, 20, 20))
    with pytest.raises(JobError, match=message):
        stack_of(first, write(tmp_path / "b.tif", noise(1, 20, 20), **second), **settings)


def test_sizes_must_agree_without_a_crs(tmp_path):
    paths = [write(tmp_path / f"{n}.tif", noise(1, 20, n), crs=None) for n in (20, 21)]
    with pytest.raises(JobError, match="21 x 20"):
        stack_of(*paths)


def test_europe_at_ten_metres_is_planned(tmp_path):
    for year in 2020, 2021:
        for name, left, top in ("a", 2.5e6, 5.5e6), ("b", 7.5e6, 1.5e6):
            write(tmp_path / f"{year}/{name}.tif", noise(1, 9, 9), north_up(10, left, top), 3035)
    stack = stack_of(tmp_path)
    assert stack.grid.shape == (400_009, 500_009) and stack.covered(1, 2048).sum() == 2


def test_polygons_limit_the_grid_and_the_answer(tmp_path):
    path = write(tmp_path / "a.tif", noise(1, 700, 700))
    triangle = shapely.Polygon([(500_503, 4_999_497), (506_503, 4_999_497), (500_503, 4_993_490)])

    def stack_within(polygon):
        degrees = shapely.transform(polygon, lambda p: np.column_stack(project(*p.T, UTM, LON_LAT)))
        (tmp_path / "aoi.geojson").write_text(json.dumps(shapely.geometry.mapping(degrees)))
        return stack_of(path, path, aoi=tmp_path / "aoi.geojson")

    stack = stack_within(triangle.segmentize(100))
    assert stack.grid.transform == north_up(10, 500_500, 4_999_500)
    rows, columns = np.indices(stack.grid.shape) + 0.5
    inside = shapely.contains_xy(triangle, *(stack.grid.transform @ (columns, rows)))
    assert ((whole(stack).quality == CLEAR) != inside).sum() < 3
    assert stack.covered(0, 400).tolist() == [[True, True], [True, False]]
    corner, reader = Box(590, 590, 600, 600), stack.reader(1)
    assert (
        not reader.unmasked(0, corner).any()
        and not read_patches(reader, 0, [corner])[0].quality.any()
    )
    assert stack_within(triangle.buffer(-10)).aoi_token != stack.aoi_token


@pytest.mark.parametrize("crs", [UTM, None])
def test_a_raster_mask_limits_the_answer(tmp_path, crs):
    path = write(tmp_path / "a.tif", noise(1, 20, 20), crs=crs)
    inside = noise(1, 20, 20, dtype="uint8") % 2
    mask = write(tmp_path / "m.tif", inside, crs=crs)
    if crs:
        write(mask, inside[:, :8, :8], north_up() @ Affine.scale(2))
        inside = inside[:, :8, :8].repeat(2, 1).repeat(2, 2)
    np.testing.assert_array_equal(whole(stack_of(path, path, aoi=mask)).quality == CLEAR, inside[0])


def test_scenes_beyond_a_cubes_grid_are_counted(tmp_path):
    for year in (2019, 2023):
        write(tmp_path / f"{year}/a.tif", noise(1, 10, 10))
    job = Job.of({"inputs": [tmp_path]})
    grid = open_sources(job).grid
    assert "--overwrite" not in " ".join(open_sources(job, grid).notes)
    for name, left in (("2019/b", 500_100), ("2023/b", 500_100), ("2023/c", 500_050)):
        write(tmp_path / f"{name}.tif", noise(1, 10, 10), north_up(left=left))
    assert "2 of the scenes wholly, and 1 in part. --overwrite" in open_sources(job, grid).notes[-1]


def test_an_aoi_may_be_geoparquet(tmp_path):
    path, square = (
        write(tmp_path / "a.tif", noise(1, 90, 90)),
        (500_100, 4_999_500, 500_300, 4_999_900),
    )
    geopandas.GeoSeries([shapely.box(*square)], crs=str(UTM)).to_frame("geometry").to_parquet(
        tmp_path / "aoi.parquet"
    )
    assert stack_of(path, path, aoi=tmp_path / "aoi.parquet").grid.shape == (40, 20)
