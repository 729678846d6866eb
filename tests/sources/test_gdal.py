import os
import subprocess
import sys

import numpy as np
import psutil
import pytest
import rasterio

from raycd.core.box import Box
from raycd.core.errors import JobError, ReadError
from raycd.core.image import CLEAR, NO_DATA
from raycd.settings import Storage
from raycd.sources.gdal import NotARaster, describe
from raycd.storage import Access
from tests.sources.rasters import noise, north_up, read_patches, stack_of, whole, write

ACCESS = Access(Storage())
DRIVERS = {"GTiff": "tif", "COG": "tif", "PNG": "png", "JPEG": "jpg", "BMP": "bmp", "ENVI": "img"}


def gaps(path, **settings):
    return np.argwhere(whole(stack_of(path, path, **settings)).quality == NO_DATA).tolist()


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_truncated_file_is_refused_before_any_work(tmp_path, driver):
    pixels = noise(3, 200, 300, dtype="uint8")
    path = write(tmp_path / f"a.{DRIVERS[driver]}", pixels, driver=driver)
    assert describe(str(path), ACCESS).count == 3
    os.truncate(path, path.stat().st_size * 19 // 20)
    with pytest.raises(JobError, match=f"{path.name}.*truncated"):
        describe(str(path), ACCESS)


def test_a_file_that_lost_only_its_mask_is_refused(tmp_path):
    path = write(tmp_path / "a.tif", noise(1, 50, 50))
    size = path.stat().st_size
    with rasterio.open(path, "r+") as file:
        file.write_mask(noise(50, 50) > 100)
    os.truncate(path, size + 4)
    with pytest.raises(JobError, match="truncated"):
        describe(str(path), ACCESS)


def test_an_unknown_format_is_told_from_a_missing_file(tmp_path):
    (tmp_path / "notes.txt").write_text("no picture")
    with pytest.raises(NotARaster):
        describe(str(tmp_path / "notes.txt"), ACCESS)
    with pytest.raises(JobError, match=r"gone\.tif") as caught:
        describe(str(tmp_path / "gone.tif"), ACCESS)
    assert not isinstance(caught.value, NotARaster)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("damage", ["corrupt", "deleted"])
def test_a_failed_read_names_the_scene(tmp_path, damage, threads):
    path = write(tmp_path / "a.tif", noise(1, 600, 600), compress="deflate", tiled=True)
    stack = stack_of(path, path)
    content = path.read_bytes()
    path.unlink()
    if damage == "corrupt":
        path.write_bytes(content[:9000] + bytes(3000) + content[12000:])
    with pytest.raises(ReadError, match=r"a\.tif cannot be read") as caught:
        stack.reader(threads).read(0, Box(0, 0, 600, 600))
    assert caught.value.scene == stack.dates[0].scenes[0].scene.id


def test_one_missing_band_makes_the_pixel_missing(tmp_path):
    pixels = noise(3, 4, 4)
    pixels[2, 1, 2], pixels[0, 3, 3] = 0, 777
    path = write(tmp_path / "a.tif", pixels, nodata=0)
    assert gaps(path) == [[1, 2]]
    assert gaps(path, bands="1,2") == []
    assert [3, 3] in gaps(path, nodata=777)


def test_a_shadow_in_8_bit_colour_is_not_a_gap(tmp_path):
    pixels = noise(3, 4, 4, dtype="uint8")
    pixels[0, 1, 1] = pixels[:, 2, 3] = 0
    assert gaps(write(tmp_path / "a.tif", pixels, nodata=0)) == [[2, 3]]


@pytest.mark.parametrize("internal", [True, False])
def test_mask_bands_count_besides_the_tag(tmp_path, internal):
    pixels, mask = noise(1, 4, 4), np.ones((4, 4), bool)
    pixels[0, 3, 0] = mask[0, 1] = 0
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal):
        path = write(tmp_path / "a.tif", pixels, mask=mask, nodata=0)
    assert gaps(path) == [[0, 1], [3, 0]]


def test_only_an_alpha_of_zero_is_a_gap(tmp_path):
    pixels = noise(4, 4, 4, dtype="uint8")
    pixels[3, 2, 1] = 0
    path = write(tmp_path / "a.png", pixels)
    assert gaps(path, bands="1,2,3") == [[2, 1]]


def test_open_files_are_bounded_and_closed(tmp_path):
    for n in range(200):
        write(tmp_path / f"2020/t{n}.tif", noise(1, 2, 2), north_up(left=20 * n))
    process, reader = psutil.Process(), stack_of(tmp_path / "2020").reader(1)
    before = process.num_fds()
    assert not reader.read(0, Box(0, 0, 2, 400)).quality.any()
    assert process.num_fds() - before <= 128
    reader.close()
    assert process.num_fds() <= before


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes as Linux does")
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_patches_decode_a_file_once(tmp_path, name):
    path = write(tmp_path / name, noise(3, 1000, 1000, dtype="uint8"))
    reader = stack_of(path, path).reader(1)
    boxes = [Box(y, x, y + 32, x + 32) for x in range(0, 900, 100) for y in range(900, 0, -100)]
    reader.read(0, boxes[-1])
    before = psutil.Process().io_counters().read_chars
    read_patches(reader, 0, boxes)
    assert psutil.Process().io_counters().read_chars - before < 1.2 * path.stat().st_size


def test_files_need_no_heavy_library(tmp_path):
    path = write(tmp_path / "a.tif", noise(1, 4, 4))
    script = (
        "import sys; from tests.sources.rasters import *; whole(stack_of(*[sys.argv[1]] * 2));"
        "assert not {'xarray', 'dask.array', 'scipy', 'torch', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_every_kind_of_geotiff_is_read(data):
    paths = [p for p in data.glob("geotiff-fixtures/*/*.tif*") if p.suffix != ".msk"]
    assert len(paths) > 20
    for path in paths:
        stack = stack_of(path, path, nodata=np.nan)  # GDAL's mask leaves out untagged collars
        height, width = stack.grid.shape.yx
        box = Box(height // 2, width // 2, height // 2, width // 2).grown(300) & Box(
            0, 0, height, width
        )
        image = stack.reader(1).read(1, box)
        assert np.isfinite(image.pixels[:, image.quality == CLEAR]).all(), path
        with rasterio.open(path) as file:
            if file.transform == stack.grid.transform:
                window = (box.top, box.bottom), (box.left, box.right)
                stored = file.read(range(1, len(stack.bands) + 1), window=window)
                valid = (file.dataset_mask(window=window) > 0) & np.isfinite(stored).all(0)
                np.testing.assert_array_equal(image.quality == CLEAR, valid, str(path))
                np.testing.assert_array_equal(
                    np.sort(image.pixels, 0), np.sort(stored, 0), str(path)
                )
            elif path.name != "inverted_lat.tif":  # which holds no data
                assert (image.quality == CLEAR).any(), path
