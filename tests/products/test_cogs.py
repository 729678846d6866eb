import resource
import sys
from functools import partial

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
import torch
import zarr
from affine import Affine
from rio_cogeo import cog_validate

import raycd
from tests.archives import CRS, TRANSFORM, as_stack, cli, write_tiff
from tests.products.cubes import make_cube, run_on
from tests.products.grids import cube_on, incomplete_cube

DATES = ["2020-01-11", "2020-01-21", "2020-01-31"]


def pixels(path, **options):
    assert cog_validate(path, strict=True) == (True, [], [])
    with rasterio.open(path, **options) as file:
        assert file.count == 1
        return file.read(1)


def stored(cube, layer):
    return zarr.open_array(f"{cube}/{layer}", mode="r")[:]


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    rng = np.random.default_rng(0)
    confidence = rng.random((3, 70, 90)) ** 3
    confidence[:, :10, :20] = np.nan
    cloud = rng.random(confidence.shape) < 0.1
    return make_cube(tmp_path_factory.mktemp("cogs") / "cube.zarr", confidence, cloud)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """More than one piece wide, with lone changed pixels and a stretch of no data."""
    confidence = np.zeros((2, 37, 4501))
    confidence[0, [0, 13, 36], [1, 2047, 4500]] = confidence[1, 12, 2046] = 1
    confidence[:, :, 2500:4000] = np.nan
    return make_cube(tmp_path_factory.mktemp("cogs") / "wide.zarr", confidence, block=768)


@pytest.mark.parametrize("layer", ["change", "confidence", "quality", "gap"])
def test_each_date_is_a_valid_cog_of_the_stored_layer(cube, tmp_path, layer):
    files = raycd.export(cube, tmp_path / "out.tif", layer=layer).files

    assert files == tuple(str(tmp_path / f"out_{date}.tif") for date in DATES)
    np.testing.assert_array_equal([pixels(file) for file in files], stored(cube, layer))
    with rasterio.open(files[1]) as file:
        assert (file.crs, file.transform) == (CRS, TRANSFORM)
        assert (file.tags()["DATE"], file.nodata) == (DATES[1], np.iinfo(file.dtypes[0]).max)
        if layer != "gap":
            assert file.colormap(1)[255][3] == 0
            assert file.colormap(1)[0] != file.colormap(1)[1]


def test_the_summary_tells_when_and_how_often(cube, tmp_path):
    raycd.export(cube, tmp_path / "{layer}" / "{date}.tif", layer="summary", start=DATES[1])
    change, confidence = stored(cube, "change")[1:], stored(cube, "confidence")[1:]
    changed, numbers = change == 1, np.array([2, 3])[:, None, None]
    expected = {
        "first-change": np.where(changed[0], 2, changed[1] * 3),
        "last-change": (changed * numbers).max(axis=0),
        "count": changed.sum(axis=0),
        "highest-confidence": np.where(change == 255, 0, confidence).max(axis=0),
    }
    for layer, values in expected.items():
        found = pixels(tmp_path / layer / f"{DATES[1]}_{DATES[2]}.tif")
        np.testing.assert_array_equal(found, np.where((change == 255).all(axis=0), 255, values))

    (path,) = raycd.export(cube, tmp_path / "last.tif", layer="last-change").files
    with rasterio.open(path) as file:
        assert [file.tags()[f"VALUE_{number}"] for number in (1, 2, 3)] == DATES
        assert len({file.colormap(1)[number] for number in range(4)}) == 4
    rasterio.shutil.copy(path, tmp_path / "last.vrt", driver="VRT")
    assert f"<F>{DATES[2]}</F>" in (tmp_path / "last.vrt").read_text()


def test_a_date_past_the_254th_is_not_taken_for_no_data(tmp_path):
    confidence = np.zeros((256, 2, 2))
    confidence[254, 0, 0] = confidence[255, 0, 1] = 1
    cube = make_cube(tmp_path / "cube.zarr", confidence)
    raycd.export(cube, tmp_path / "first.tif", layer="first-change")
    assert pixels(tmp_path / "first.tif").tolist() == [[255, 256], [0, 0]]


def test_lone_changes_stay_in_every_overview(wide, tmp_path):
    first, _ = raycd.export(wide, tmp_path / "out.tif").files
    change = stored(wide, "change")[0]
    np.testing.assert_array_equal(pixels(first), change)
    with rasterio.open(first) as file:
        assert len(file.overviews(1)) == 4
        assert file.get_tag_item("BLOCK_OFFSET_5_0", "TIFF", 1) is None  # no data takes no room
    for level in range(4):
        overview = pixels(first, overview_level=level)
        np.testing.assert_array_equal(
            np.argwhere(overview == 1), np.argwhere(change == 1) >> level + 1
        )
        assert overview[0, 3000 >> level + 1] == 255

    for layer, number in ("first-change", 1), ("last-change", 2):
        (path,) = raycd.export(wide, tmp_path / "{layer}.tif", layer=layer).files
        overview = pixels(path, overview_level=0)
        assert overview[6, [1022, 1023, 1500]].tolist() == [0, number, 255]


def test_a_box_crops_and_masks(wide, tmp_path):
    to_degrees = pyproj.Transformer.from_crs(CRS, 4326, always_xy=True)
    lon, lat = to_degrees.transform(
        *TRANSFORM @ np.meshgrid(np.arange(4501) + 0.5, np.arange(37) + 0.5)
    )
    box = lon[0, 101] + 1e-5, lat[30, 0] + 1e-5, lon[0, 2400] + 1e-5, lat[5, 0] + 1e-5
    inside = (box[0] < lon) & (lon < box[2]) & (box[1] < lat) & (lat < box[3])
    rows, columns = np.nonzero(inside)

    (path,) = raycd.export(wide, tmp_path / "out.tif", aoi=box, dates=DATES[0]).files
    expected = np.where(inside, stored(wide, "change")[0], 255)
    window = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    np.testing.assert_array_equal(pixels(path), expected[window])
    with rasterio.open(path) as file:
        assert file.transform == TRANSFORM @ Affine.translation(columns.min(), rows.min())


def test_a_raster_mask_crops_and_masks(cube, tmp_path):
    mask = np.zeros((1, 70, 90), np.uint8)
    mask[0, 20:40, 30:75] = np.tri(20, 45, 30)
    aoi = write_tiff(tmp_path / "mask.tif", mask)
    raycd.export(cube, tmp_path / "out.tif", aoi=str(aoi), dates=DATES[0])
    expected = np.where(mask[0], stored(cube, "change")[0], 255)[20:40, 30:75]
    np.testing.assert_array_equal(pixels(tmp_path / "out.tif"), expected)


@pytest.mark.parametrize(
    "profile",
    [
        {"crs": "EPSG:4326", "transform": Affine(0.01, 0, 179.8, 0, -0.01, -16)},
        {"crs": "+proj=laea +lat_0=50 +lon_0=7 +ellps=GRS80", "transform": TRANSFORM},
        {"transform": Affine(10, 0, 500_000, 0, 10, 4_000_000)},
        {"transform": TRANSFORM @ Affine.rotation(20)},
        {"crs": None, "transform": None},
    ],
)
def test_an_undated_pair_gives_just_the_file_named_and_it_lines_up(tmp_path, profile):
    changed = np.zeros((1, 40, 50), bool)
    changed[0, 5:15, 30:42] = True
    cube = cube_on(tmp_path, changed, dated=False, **profile)
    raycd.export(cube, tmp_path / "out" / "out.tif")

    assert [file.name for file in (tmp_path / "out").iterdir()] == ["out.tif"]
    with (
        rasterio.open(tmp_path / "out/out.tif") as file,
        rasterio.open(tmp_path / "in/after.tif") as given,
    ):
        assert file.crs == given.crs
        found, true = (
            np.mean(one.xy(*np.nonzero(one.read(1) == 1)), axis=1) for one in (file, given)
        )
        np.testing.assert_allclose(found, true, rtol=0, atol=given.res[0] / 4)


def test_a_crs_that_geotiff_cannot_hold_is_kept_beside_it(tmp_path):
    crs = "+proj=ob_tran +o_proj=longlat +o_lat_p=39.25 +lon_0=18 +R=6371229"
    cube = cube_on(tmp_path, np.ones((1, 8, 8), bool), crs=crs, transform=Affine.scale(0.1, -0.1))
    raycd.export(cube, tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as file:
        assert file.crs.to_dict()["o_lat_p"] == 39.25


def test_a_cube_with_no_change_or_no_answer_exports_cleanly(tmp_path):
    confidence = np.stack([np.zeros((20, 600)), np.full((20, 600), np.nan)])
    cube = make_cube(tmp_path / "cube.zarr", confidence, block=512)
    quiet, blank = raycd.export(cube, tmp_path / "out.tif").files
    assert (pixels(blank) == 255).all()
    for file in (quiet, *raycd.export(cube, tmp_path / "out.tif", layer="summary").files):
        assert not pixels(file).any()


class Both(torch.nn.Module):
    def forward(self, before, after):
        return torch.cat([-after, after - 1, 2 * after - 4], dim=1)


def test_classes_get_colours_and_values_a_file_for_each_channel(tmp_path):
    stack = as_stack(np.random.default_rng(0).normal(1, 2, (2, 1, 8, 600)).astype(np.float32))
    classes = run_on(stack, tmp_path / "a.zarr", detector=Both(), model_output="classes")
    (path,) = raycd.export(classes, tmp_path / "class.tif", layer="class").files
    np.testing.assert_array_equal(pixels(path), stored(classes, "class")[0])
    with rasterio.open(path) as file:
        assert len({file.colormap(1)[number] for number in range(3)}) == 3

    values = run_on(stack, tmp_path / "b.zarr", detector=Both(), model_output="values")
    files = raycd.export(values, tmp_path / "{layer}.tif", layer="values").files
    assert files[2].endswith("values-3.tif")
    np.testing.assert_array_equal([pixels(file) for file in files], stored(values, "values")[0])
    largest = np.abs(pixels(files[0])).reshape(4, 2, 300, 2).max(axis=(1, 3))
    np.testing.assert_array_equal(np.abs(pixels(files[0], overview_level=0)), largest)
    with pytest.raises(raycd.JobError, match="no layer change"):
        raycd.export(values, tmp_path / "out.tif", layer="summary")


def test_what_is_not_computed_never_reads_as_unchanged(tmp_path):
    cube = incomplete_cube(tmp_path)
    with pytest.raises(raycd.IncompleteCubeError):
        raycd.export(cube, tmp_path / "out.tif")
    raycd.export(cube, tmp_path / "out.tif", layer="count", allow_incomplete=True)
    np.testing.assert_array_equal(pixels(tmp_path / "out.tif"), np.pad(np.full((32, 32), 255), 32))
    with rasterio.open(tmp_path / "out.tif") as file:
        assert file.tags()["INCOMPLETE"] == "YES"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.tif", {"layer": "first-chance"}, "Did you mean first-change"),
        ("out.tif", {"layer": "class"}, "has no layer class"),
        ("{day}.tif", {}, "stands for nothing"),
        ("out.tif", {"aoi": (0, 0, 1, 1)}, "aoi"),
    ],
)
def test_a_wrong_request_is_refused_and_leaves_nothing(cube, tmp_path, name, options, message):
    with pytest.raises(raycd.JobError, match=message):
        raycd.export(cube, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_leaves_no_file(tmp_path):
    speckle = np.random.default_rng(0).random((1, 700, 700)) < 0.1
    cube = make_cube(tmp_path / "cube.zarr", speckle, block=1024)
    room = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (25_000, 25_000))
    run = cli("export", cube, "out.tif", cwd=tmp_path, preexec_fn=room)
    assert run.returncode == 1 and "Could not write" in run.stderr
    assert list(tmp_path.iterdir()) == [cube]


def test_the_command_writes_one_date(cube, tmp_path):
    run = cli("export", cube, "out.tif", "--dates", DATES[1], cwd=tmp_path)
    assert (run.returncode, run.stderr) == (0, "")
    np.testing.assert_array_equal(pixels(tmp_path / "out.tif"), stored(cube, "change")[1])


@pytest.mark.filterwarnings("error::rasterio.errors.NotGeoreferencedWarning")
def test_threads_that_draw_a_region_raise_no_warning(wide, tmp_path):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        written = raycd.export(wide, tmp_path / "a.tif", aoi=(15, 36.142, 15.5, 36.144), workers=4)
    finally:
        sys.setswitchinterval(interval)
    assert len(written.files) == 2
