import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.warp import Resampling, reproject

from raycd.core.box import Box
from raycd.core.image import CLEAR, CLOUD, NO_DATA
from raycd.sources import decoded
from raycd.sources.lattice import project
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


def test_reducing_averages(tmp_path):
    pixels = noise(2, 60, 90)
    path = write(tmp_path / "a.tif", pixels)
    image = whole(stack_of(path, path, resolution=30))
    assert not image.quality.any()
    np.testing.assert_allclose(image.pixels, pixels.reshape(2, 20, 3, 30, 3).mean((2, 4)), 1e-6)


@pytest.mark.parametrize("settings", [{"resolution": 4}, {"crs": "EPSG:32632", "resolution": 6}])
def test_magnifying_is_gdals_bilinear(tmp_path, settings):
    pixels = noise(1, 40, 50)
    path = write(tmp_path / "a.tif", pixels)
    stack = stack_of(path, path, **settings)
    expected = np.full((1, *stack.grid.shape), np.nan, "float32")
    reproject(
        pixels.astype("float32"), expected, src_transform=north_up(), src_crs=UTM,
        dst_transform=stack.grid.transform, dst_crs=stack.grid.crs.wkt, dst_nodata=np.nan,
        resampling=Resampling.bilinear,
    )  # fmt: skip
    np.testing.assert_allclose(values(whole(stack)), expected, atol=0.05)


@pytest.mark.parametrize("settings", [{"resolution": 3}, {"resolution": 25}, {"crs": 3035}])
@pytest.mark.parametrize("gap", [-9999, np.nan, np.inf, -3.4028235e38])
def test_no_data_never_bleeds(tmp_path, settings, gap):
    pixels = np.full((1, 40, 40), 7, "float32")
    pixels[0, 10:21, 13:27] = gap
    path = write(tmp_path / "a.tif", pixels, nodata=-9999)
    stack = stack_of(path, path, **settings)
    image = whole(stack)
    np.testing.assert_allclose(image.pixels[0, image.quality == CLEAR], 7, 1e-4)
    area = (image.quality == CLEAR).sum() * stack.grid.transform.a**2
    assert area == pytest.approx((1600 - 154) * 100, rel=0.03)


def test_a_palette_is_never_blended(tmp_path):
    path = write(tmp_path / "a.tif", noise(1, 20, 20, dtype="uint8") % 2 * 100)
    with rasterio.open(path, "r+") as file:
        file.write_colormap(1, {0: (0, 0, 0), 100: (9, 9, 9)})
    assert set(np.unique(values(whole(stack_of(path, path, resolution=4, scale=1))))) == {0, 100}


def test_a_mean_that_holds_cloud_is_cloud(tmp_path):
    pixels = np.ones((2, 30, 30), "uint16")
    pixels[1], pixels[:, 3, 3] = 0, 9
    path = write(tmp_path / "a.tif", pixels)
    image = whole(stack_of(path, path, resolution=30, mask=2))
    assert np.argwhere(image.quality == CLOUD).tolist() == [[1, 1]]


def ramps(transform, shape):
    """Two bands that hold each pixel's own map coordinates."""
    rows, columns = np.indices(shape) + 0.5
    return np.stack(transform @ (columns, rows))


@pytest.mark.parametrize("kind", ["south-up", "rotated", "gcps"])
def test_the_grid_is_north_up_and_pixels_land_in_place(tmp_path, kind):
    transform = Affine(10, 0, 1000, 0, 10, 2000)
    if kind != "south-up":
        transform = north_up(10, 1000, 2000) @ Affine.rotation(30)
    path = write(tmp_path / "a.tif", ramps(transform, (40, 50)), transform)
    if kind == "gcps":
        corners = [(0, 0), (0, 50), (40, 0), (40, 50)]
        path = write(tmp_path / "b.tif", ramps(transform, (40, 50)), crs=None)
        with rasterio.open(path, "r+") as file:
            points = [GroundControlPoint(r, c, *(transform @ (c, r))) for r, c in corners]
            file.gcps = points, rasterio.CRS.from_string(UTM)
    stack = stack_of(path, path)
    a, b, _, d, e, _ = stack.grid.transform[:6]
    assert a > 0 > e and b == d == 0
    error = np.abs(values(whole(stack)) - ramps(stack.grid.transform, stack.grid.shape.yx))
    assert np.nanmedian(error) < 0.01
    assert np.isfinite(error[0]).sum() * a * -e == pytest.approx(40 * 50 * 100, rel=0.02)


def test_coarse_pixels_are_projected_exactly(tmp_path):
    transform = Affine(0.5, 0, -180, 0, -0.5, 90)
    path = write(tmp_path / "a.tif", ramps(transform, (60, 720))[1:], transform, "EPSG:4326")
    stack = stack_of(path, path, crs=3413, resolution=40_000)
    latitude = project(*ramps(stack.grid.transform, stack.grid.shape.yx), stack.grid.crs, 4326)[1]
    found = values(whole(stack))[0]
    assert np.isfinite(found[latitude > 60.1]).all()
    assert np.nanmax(np.abs(found - latitude)) < 0.3


@pytest.mark.parametrize("settings", [{"resolution": 35}, {"crs": 3035}])
def test_splitting_a_read_to_save_memory_changes_nothing(tmp_path, monkeypatch, settings):
    path = write(tmp_path / "a.tif", noise(1, 100, 120) % 50, nodata=0)
    stack = stack_of(path, path, **settings)
    expected = whole(stack)
    monkeypatch.setattr(decoded, "MAX_WINDOW_PIXELS", 5000)
    monkeypatch.setattr(decoded, "MAX_WINDOW_RATIO", 0)
    assert_same(whole(stack), expected)


@pytest.mark.parametrize("settings", [{}, {"resolution": 4}, {"resolution": 23}, {"crs": 3035}])
def test_a_mosaic_of_tiles_equals_the_image_they_were_cut_from(tmp_path, settings):
    pixels = np.concatenate([noise(1, 100, 120), noise(1, 100, 120, seed=1) < 2])
    write(tmp_path / "2019" / "whole.tif", pixels)
    for top in range(0, 100, 13):
        for left in range(0, 120, 11):
            tile = pixels[:, top : top + 13, left : left + 11]
            place = north_up() @ Affine.translation(left, top)
            write(tmp_path / "2023" / f"r{top}_c{left}.tif", tile, place)
    mask = {"band": 2, "margin": 1}
    stack = stack_of(tmp_path / "2019", tmp_path / "2023", mask=mask, **settings)
    expected = whole(stack, 0)
    assert_same(whole(stack, 1), expected)
    boxes = [Box(top, top + 1, top + 3, top + 5) for top in range(0, 36, 3)]
    for box, patch in zip(boxes, read_patches(stack.reader(1), 1, boxes), strict=True):
        assert_same(patch, expected.crop(box))


@pytest.mark.parametrize("resolution", [None, 5])
def test_the_first_clear_pixel_of_a_date_wins(tmp_path, resolution):
    first, second = np.zeros((2, 2, 4, 12), "uint16")
    first[0], second[0] = 1, 2
    first[1, :, 2:6], first[0, :, 6:10] = 1, 99
    second[1, :, 4:8], second[0, :, 9] = 1, 99
    paths = [write(tmp_path / f"{n}.tif", p, nodata=99) for n, p in enumerate([first, second])]
    inputs = [{"path": path, "date": "2020-01-01"} for path in paths]
    stack = stack_of(*inputs, mask=2, resolution=resolution)
    image, step = whole(stack), 2 if resolution else 1
    np.testing.assert_allclose(
        values(image)[0, 1, ::step], [1, 1, 2, 2, 1, 1, 2, 2, 2, np.nan, 1, 1]
    )
    expected = [CLEAR] * 4 + [CLOUD] * 4 + [CLEAR, NO_DATA, CLEAR, CLEAR]
    assert image.quality[1, ::step].tolist() == expected


def test_tiles_with_different_units_are_joined_in_physical_ones(tmp_path):
    for name, scale, left in ("a", 2, 500_000), ("b", 0.5, 500_040):
        pixels = np.full((1, 4, 4), 10 / scale, "uint16")
        with rasterio.open(
            write(tmp_path / f"2020/{name}.tif", pixels, north_up(left=left)), "r+"
        ) as f:
            f.scales, f.offsets = (scale,), (1,)
    stack = stack_of(tmp_path / "2020")
    assert stack.pixel_bytes == 4
    np.testing.assert_array_equal(whole(stack).pixels, np.full((1, 4, 8), 11))
