"""Polygons against those of the whole array, and their fields, filters and files."""

import json
import resource

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pyogrio
import pytest
import shapely
import zarr
from affine import Affine
from pyproj import Geod
from rasterio.features import rasterize, shapes
from scipy.ndimage import gaussian_filter
from torch import nn

import raycd
from raycd.core.errors import IncompleteCubeError, JobError, StoreError
from tests.archives import CRS, TRANSFORM, as_stack, days, snapshot, write_tiff
from tests.products.cubes import command, make_cube, run_on

FORMATS = (".gpkg", ".parquet", ".geojson")
FIELDS = [
    *("id", "date", "date_before", "area_m2", "pixels", "confidence_mean", "confidence_max"),
    *("alignment_unreliable", "status"),
]


def read(path):
    frame = gpd.read_parquet(path) if path.suffix == ".parquet" else gpd.read_file(path)
    return frame.sort_values("id", ignore_index=True) if len(frame) else frame


def polygons(cube, suffix=".parquet", **options):
    path = cube.with_suffix(suffix)
    written = raycd.export(cube, path, overwrite=True, **options)
    frame = read(path)
    assert written.counts == {"polygons": len(frame)}
    return frame


def of_whole_array(mask, transform=TRANSFORM):
    found = shapes(mask.astype(np.uint8), mask, connectivity=4, transform=transform)
    return [shapely.geometry.shape(shape) for shape, _ in found]


def canonical(geometries):
    return sorted(shapely.to_wkb(shapely.normalize(np.array(geometries, object))))


def tangle(seed, shape):
    """Confidence for three steps: specks, blobs with holes, and a mesh that joins everything."""
    rng = np.random.default_rng(seed)
    blobs = gaussian_filter(rng.normal(size=shape), 2) + rng.normal(0, 0.05, shape) > 0
    masks = np.stack([rng.random(shape) < 0.45, blobs, rng.random(shape) < 0.7])
    return np.where(masks, rng.integers(130, 251, masks.shape), 20) / 250


def from_files(folder, masks, dated=True, **profile):
    """A cube of files on any grid."""
    images = [np.zeros_like(masks[0]), *masks]
    names = [f"{day:%Y-%m-%d}" for day in days(len(images))] if dated else ["a", "b"]
    paths = [
        write_tiff(folder / f"{name}.tif", image[None].astype(np.float32), **profile)
        for name, image in zip(names, images, strict=True)
    ]
    return run_on(paths, folder / "cube.zarr", block=32)


@pytest.fixture(scope="module")
def tangled(tmp_path_factory):
    confidence = tangle(0, (90, 101))
    return make_cube(tmp_path_factory.mktemp("polygons") / "cube.zarr", confidence), confidence


@pytest.mark.parametrize("seed", range(6))
def test_polygons_equal_those_of_the_whole_array(tmp_path, seed):
    rng = np.random.default_rng(seed)
    confidence = tangle(seed, tuple(rng.integers(65, 130, 2)))
    found = polygons(make_cube(tmp_path / "c.zarr", confidence, block=int(rng.integers(16, 64))))
    assert found.is_valid.all() and found.id.is_unique and found.exterior.is_ccw.all()
    assert found.count_interior_rings().max() > 10
    for (_, step), mask in zip(found.groupby("date"), confidence >= 0.5, strict=True):
        assert canonical(step.geometry) == canonical(of_whole_array(mask))
        assert step.pixels.sum() == mask.sum() and step.area_m2.sum() == 100 * mask.sum()
    np.testing.assert_array_equal(found.area_m2, found.area)


def test_shapes_that_cross_four_blocks_keep_their_holes_and_islands(tmp_path):
    masks = np.zeros((4, 64, 64), bool)
    masks[0, 20:44, 20:44], masks[0, 24:40, 24:40], masks[0, 30:34, 30:34] = True, False, True
    masks[1, 31, 31] = masks[1, 32, 32] = True  # they meet at the corner of four blocks
    masks[2, 30:33, 30:33], masks[2, 31, 31], masks[2, 32, 32] = True, False, False
    masks[3] = True
    found = polygons(make_cube(tmp_path / "c.zarr", masks))
    assert found.pixels.tolist() == [320, 16, 1, 1, 7, 4096]
    assert found.count_interior_rings().tolist() == [1, 0, 0, 0, 1, 0]
    assert found.is_valid.all()
    assert canonical(found.geometry) == canonical([p for m in masks for p in of_whole_array(m)])


def test_many_polygons_are_merged_and_traced_in_batches(tmp_path, monkeypatch):
    mask = np.random.default_rng(1).random((150, 140)) < 0.58
    whole = polygons(make_cube(tmp_path / "whole.zarr", mask[None], block=160))
    small = {"seams.FEWEST_RUNS": 500, "features.RUNS_AT_ONCE": 100, "files.BATCH_BYTES": 20_000}
    for name, value in small.items():
        monkeypatch.setattr(f"raycd.products.polygons.{name}", value)
    found = polygons(make_cube(tmp_path / "c.zarr", mask[None], block=32))
    pd.testing.assert_frame_equal(found.to_wkb(), whole.to_wkb())
    assert found.pixels.sum() == mask.sum()
    np.testing.assert_array_equal(found.area_m2, found.area)


def test_confidence_is_that_of_the_polygons_own_pixels(tangled):
    cube, confidence = tangled
    found = polygons(cube, dates="2020-01-21")
    assert set(found.date.astype(str)) == {"2020-01-21"}
    assert set(found.date_before.astype(str)) == {"2020-01-11"}
    for polygon in found.itertuples():
        own = confidence[1][rasterize([polygon.geometry], (90, 101), transform=TRANSFORM) > 0]
        assert polygon.confidence_mean == pytest.approx(own.mean())
        assert polygon.confidence_max == pytest.approx(own.max())


def test_ids_stay_when_the_cube_grows_or_is_split_otherwise(tangled, tmp_path):
    cube, confidence = tangled
    early = polygons(make_cube(tmp_path / "c.zarr", confidence[:1]))
    grown = polygons(make_cube(tmp_path / "c.zarr", confidence))
    assert set(early.status) == {"provisional"} and grown.status.nunique() == 3
    same = ["id", "date", "geometry"]
    pd.testing.assert_frame_equal(early[same], grown[same][: len(early)])
    other = polygons(make_cube(tmp_path / "other.zarr", confidence, block=50), workers=3)
    pd.testing.assert_frame_equal(other.to_wkb(), polygons(cube).to_wkb())


def test_filters_choose_among_whole_polygons(tangled):
    cube, _ = tangled
    every = polygons(cube)
    for options, kept in [
        ({"min_area": 500}, every.pixels >= 5),
        ({"min_confidence": 0.8}, every.confidence_mean >= 0.8),
        ({"status": "confirmed"}, every.status == "confirmed"),
        ({"status": ["transient", "provisional"]}, every.status != "confirmed"),
        ({"start": "2020-01-15"}, every.date.astype(str) > "2020-01-15"),
        ({"end": "2020-01-15"}, every.date.astype(str) < "2020-01-15"),
    ]:
        assert 0 < kept.sum() < len(every)
        pd.testing.assert_frame_equal(polygons(cube, **options), every[kept].reset_index(drop=True))


@pytest.mark.parametrize("kind", ["box", "vector", "mask"])
def test_a_region_keeps_the_whole_of_each_polygon_that_enters_it(tangled, tmp_path, kind):
    cube, _ = tangled
    inside = np.zeros((90, 101), bool)
    inside[68:80, 70:90] = True
    area = gpd.GeoSeries(of_whole_array(inside), crs=CRS)
    area.to_crs(3857).to_file(tmp_path / "aoi.gpkg")
    aoi = {
        "box": tuple(area.to_crs(4326).total_bounds),
        "vector": tmp_path / "aoi.gpkg",
        "mask": write_tiff(tmp_path / "aoi.tif", inside[None].astype(np.uint8)),
    }[kind]
    every = polygons(cube)
    expected = every[every.intersection(area[0]).area > 0].reset_index(drop=True)
    assert expected.pixels.max() > 5000 and len(expected) < len(every) / 4
    pd.testing.assert_frame_equal(polygons(cube, aoi=aoi), expected)


def test_a_region_off_the_cube_is_refused(tangled):
    with pytest.raises(JobError, match="does not meet"):
        polygons(tangled[0], aoi=(10, 50, 11, 51))


def stories(tmp_path, told, **settings):
    """A cube with one square for each story, which lies across a block's border.

    The letters say of each step: X changed, . unchanged, c cloud, n no data, s one pixel changed,
    and l or r that the left or right half is under cloud.
    """
    shape = (len(told[0]), 10 * len(told), 64)
    confidence, cloud = np.zeros(shape, np.float32), np.zeros(shape, bool)
    for number, story in enumerate(told):
        rows = slice(10 * number, 10 * number + 6)
        for step, letter in enumerate(story):
            confidence[step, rows, 28:36] = {"X": 1, "n": np.nan}.get(letter, 0)
            confidence[step, rows.start, 30] += letter == "s"
            cloud[step, rows, 28:32], cloud[step, rows, 32:36] = letter in "cl", letter in "cr"
    return make_cube(tmp_path / "c.zarr", confidence, cloud, **settings)


def first_statuses(cube, **options):
    found = polygons(cube, **options).query("pixels == 48")
    found = found.assign(top=-found.bounds.maxy).sort_values(["top", "date"])
    return found.groupby("top").status.first().tolist()


def test_status_follows_the_next_clear_dates(tmp_path):
    told = {
        "X..X.": "confirmed",
        "X.X..": "transient",
        "XX...": "transient",
        "Xcn..": "confirmed",
        "Xc.cX": "transient",
        "Xcc.c": "provisional",
        "...X.": "provisional",
        "....X": "provisional",
        "...XX": "transient",
        "Xss..": "confirmed",
        "Xlrlr": "confirmed",
        "Xllll": "provisional",
    }
    cube = stories(tmp_path, list(told))
    assert first_statuses(cube) == list(told.values())
    assert set(first_statuses(cube, persist=0)) == {"confirmed"}
    assert first_statuses(cube, persist=1)[1] == "confirmed"
    assert first_statuses(cube, persist=3, dates="2020-01-11")[0] == "transient"


def test_against_a_baseline_a_change_that_repeats_is_confirmed(tmp_path):
    cube = stories(tmp_path, ["XXX.", "XX..", "X...", "XcXc"], pairing="baseline")
    assert first_statuses(cube) == ["confirmed", "transient", "transient", "provisional"]
    assert set(polygons(cube).date_before.astype(str)) == {"2020-01-01"}


def test_uncomputed_dates_confirm_nothing(tmp_path):
    cube = stories(tmp_path, ["X..."])
    (cube / "change/c/1/0/0").unlink()
    (cube / "change/c/1/0/1").unlink()
    raycd.status(cube, verify=True)
    with pytest.raises(IncompleteCubeError):
        polygons(cube)
    assert first_statuses(cube, allow_incomplete=True) == ["provisional"]


def test_means_are_of_the_observation_that_each_pixel_was_compared_with(tmp_path):
    pixels = np.random.default_rng(0).random((3, 2, 50, 70), np.float32)
    pixels[:, 0] = 0
    pixels[2, 0, 20:40, 25:45] = pixels[2, 0, 2:5, 2:5] = 1
    pixels[1, :, 20:40, 25:30] = np.nan
    paths = [
        write_tiff(tmp_path / f"{day:%Y-%m-%d}.tif", image, nodata=np.nan)
        for day, image in zip(days(3), pixels, strict=True)
    ]
    cube = run_on(paths, tmp_path / "c.zarr", block=32)
    found = polygons(cube, ".gpkg", means=True).sort_values("pixels")
    before = np.where(np.isnan(pixels[1]), pixels[0], pixels[1])
    squares = np.s_[2:5, 2:5], np.s_[20:40, 25:45]
    for when, image in ("before", before), ("after", pixels[2]):
        expected = [image[:, *square].mean(axis=(1, 2)) for square in squares]
        np.testing.assert_allclose(found.filter(regex=f"^{when}_"), expected, atol=1e-6)
    assert found.date_before.astype(str).tolist() == ["2020-01-11", "2020-01-01"]


def test_one_doubted_pixel_raises_the_alignment_flag(tmp_path):
    cube = stories(tmp_path, ["X", "X"])
    zarr.open_array(cube / "quality", mode="r+")[0, 12, 35] = 8
    assert polygons(cube).alignment_unreliable.tolist() == [False, True]


class Bands(nn.Module):
    def forward(self, before, after):
        return 20 * after


def test_a_class_model_gives_the_commonest_class_and_a_values_model_no_polygons(tmp_path):
    classes = np.zeros((2, 40, 64), int)
    classes[1, 5:10, 20:32], classes[1, 5:10, 32:60], classes[1, 20:25, 5:10] = 1, 3, 2
    classes[1, 5:10, 32:44] = 1
    stack = as_stack(np.eye(4, dtype=np.float32)[classes].transpose(0, 3, 1, 2))
    model = {"detector": Bands(), "block": 32}
    found = polygons(run_on(stack, tmp_path / "c.zarr", model_output="classes", **model), ".gpkg")
    assert dict(zip(found.pixels, found["class"], strict=True)) == {200: 1, 25: 2}
    with pytest.raises(JobError, match="no layer change"):
        polygons(run_on(stack, tmp_path / "v.zarr", model_output="values", **model))


def test_the_three_formats_agree_and_have_real_types(tangled):
    cube, _ = tangled
    package, parquet, geojson = (polygons(cube, suffix) for suffix in FORMATS)
    assert package.crs == parquet.crs == CRS and geojson.crs == "EPSG:4326"
    assert list(package) == list(parquet) == list(geojson) == [*FIELDS, "geometry"]
    for other in package, geojson:
        dates = {name: other[name].dt.date for name in ("date", "date_before")}
        pd.testing.assert_frame_equal(
            other[FIELDS].assign(**dates), parquet[FIELDS], check_dtype=False
        )
    assert package.geom_equals_exact(parquet, 0).all()
    assert geojson.is_valid.all() and geojson.exterior.is_ccw.all()
    assert geojson.to_crs(CRS).hausdorff_distance(package).max() < 0.02
    assert "crs" not in json.loads(cube.with_suffix(".geojson").read_text())
    info = pyogrio.read_info(cube.with_suffix(".gpkg"))
    assert info["geometry_type"] == "Polygon" and info["ogr_types"][1] == "OFTDate"
    assert info["capabilities"]["fast_spatial_filter"]
    corner = (500_000, 3_999_900, 500_100, 4_000_000)
    near = gpd.read_parquet(cube.with_suffix(".parquet"), bbox=corner)
    assert set(near.id) == set(parquet.id[parquet.envelope.intersects(shapely.box(*corner))])


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_cube_with_no_change_gives_an_empty_layer(tmp_path, suffix):
    cube = make_cube(tmp_path / "c.zarr", np.zeros((2, 40, 40)))
    for chunk in cube.glob("change/c/*/*/*"):  # which need no reading
        chunk.unlink()
    found = polygons(cube, suffix)
    assert found.empty
    if suffix != ".geojson":  # which has no schema
        assert list(found) == [*FIELDS, "geometry"] and found.crs == CRS


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_failure_midway_keeps_its_message_and_leaves_no_file(tmp_path, suffix):
    cube = stories(tmp_path, ["X..X"])
    (cube / "confidence/c/3/0/1").write_bytes(b"damaged")
    with pytest.raises(StoreError, match="confidence/c/3/0/1"):
        polygons(cube, suffix)
    assert list(tmp_path.iterdir()) == [cube]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("name", ["new [1]/a!b;c #d", "!old/changes"])
def test_any_name_gets_the_file_and_no_other_does(tangled, tmp_path, monkeypatch, name, suffix):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "!old").mkdir()
    written = raycd.export(tangled[0], name + suffix, min_area=5000)
    assert list(snapshot(tmp_path)) == [tmp_path / (name + suffix)]
    plain = (tmp_path / (name + suffix)).rename(tmp_path / f"plain{suffix}")
    assert len(read(plain)) == written.counts["polygons"] > 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("suffix", FORMATS)
def test_no_room_for_the_last_bytes_leaves_no_file(tangled, tmp_path, suffix):
    target = tmp_path / f"changes{suffix}"
    raycd.export(tangled[0], target)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = target.stat().st_size - 3
    target.unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(StoreError, match="Could not write"):
            raycd.export(tangled[0], target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_an_undated_pair_without_a_crs_has_steps_and_no_area(tmp_path):
    mask = tangle(2, (50, 70))[1] >= 0.5
    cube = from_files(tmp_path, [mask], dated=False, crs=None, transform=Affine.identity())
    for suffix in ".gpkg", ".parquet":
        found = polygons(cube, suffix)
        assert found.crs is None and found.area_m2.isna().all() and found.exterior.is_ccw.all()
        assert set(found.date) == {1} and set(found.date_before) == {0}
        assert canonical(found.geometry) == canonical(of_whole_array(mask, Affine.identity()))
    assert pq.read_table(cube.with_suffix(".parquet"))["area_m2"].null_count == len(found)
    with pytest.raises(JobError, match="WGS 84"):
        polygons(cube, ".geojson")
    sizes = polygons(cube).pixels
    assert len(polygons(cube, min_area=sizes.max())) == (sizes == sizes.max()).sum()
    assert polygons(cube, min_area=sizes.max() + 1).empty


@pytest.mark.parametrize("transform", [Affine(3, 4, 100, 4, -3, 200), Affine(2, 0, 5, 0, 2, 7)])
def test_polygons_follow_a_rotated_or_south_up_grid(tmp_path, transform):
    mask = tangle(3, (50, 70))[1] >= 0.5
    cube = make_cube(tmp_path / "c.zarr", mask[None])
    root = json.loads((cube / "zarr.json").read_text())
    root["attributes"]["raycd"]["settings"]["grid"]["transform"] = transform[:6]
    (cube / "zarr.json").write_text(json.dumps(root))
    found = polygons(cube)
    assert canonical(found.geometry) == canonical(of_whole_array(mask, transform))
    assert found.exterior.is_ccw.all()


@pytest.mark.parametrize(
    ("crs", "transform", "is_cut"),
    [
        ("EPSG:4326", Affine(0.01, 0, 10, 0, -0.01, 70), False),
        ("EPSG:4326", Affine(0.001, 0, 179.97, 0, -0.001, -16), True),
        ("EPSG:32660", Affine(30, 0, 666_000, 0, -30, 6_656_000), True),
        ("EPSG:27572", Affine(10, 0, 6e5, 0, -10, 2.4e6), False),  # whose angles are grads
        ("EPSG:3857", Affine(100, 0, 1e6, 0, -100, 9e6), False),
        ("EPSG:3031", Affine(500, 0, -17_100, 0, -500, 12_100), True),
    ],
)
def test_areas_are_true_and_geojson_is_cut_at_the_antimeridian(tmp_path, crs, transform, is_cut):
    masks = [*(tangle(4, (50, 70))[1:] >= 0.5), np.ones((50, 70), bool)]
    cube = from_files(tmp_path, masks, crs=crs, transform=transform)
    found = polygons(cube, ".geojson")
    west, _, east, _ = found.total_bounds
    assert found.is_valid.all() and -180 <= west < east <= 180
    assert ((west, east) == (-180, 180)) == is_cut
    assert found.pixels.sum() == np.sum(masks)
    geod = Geod(ellps="WGS84")
    true = [geod.geometry_area_perimeter(polygon)[0] for polygon in found.geometry]
    np.testing.assert_allclose(found.area_m2, true, rtol=0.005)


def test_geojson_ends_at_the_poles_though_a_grid_of_centres_passes_them(tmp_path):
    transform = Affine(10, 0, -5, 0, -10, 95)
    cube = from_files(tmp_path, [np.ones((19, 36), bool)], crs="EPSG:4326", transform=transform)
    (world,) = polygons(cube, ".geojson").geometry
    assert world.equals(shapely.box(-180, -90, 180, 90))


def test_another_planet_has_areas_but_no_geojson(tmp_path):
    grid = {"crs": "IAU_2015:49900", "transform": Affine(0.01, 0, 20, 0, -0.01, 0)}
    cube = from_files(tmp_path, [np.ones((8, 8), bool)], **grid)
    assert polygons(cube).area_m2[0] == pytest.approx((3_396_190 * np.radians(0.08)) ** 2, 1e-4)
    with pytest.raises(JobError, match="WGS 84"):
        polygons(cube, ".geojson")


def test_the_command_filters_and_counts(tangled, tmp_path):
    cube, _ = tangled
    options = ("--min-area", 300, "--status", "confirmed,transient")
    said = command("export", cube, tmp_path / "a.parquet", *options)
    expected = polygons(cube, min_area=300, status=["confirmed", "transient"])
    assert said["counts"] == {"polygons": len(expected)}
    pd.testing.assert_frame_equal(read(tmp_path / "a.parquet"), expected)
