"""What only large grids use: sparse tie points, calibration sites, and decoding once."""

import numpy as np
import psutil
import pytest
from scipy.ndimage import map_coordinates

import raycd
from raycd.aligners.tie_points import TiePoints
from raycd.core.image import ALIGNMENT_UNRELIABLE
from raycd.pipeline import spec
from raycd.pipeline.alignment import tiles
from tests.archives import as_stack, assert_same_cube, days, write_tiff
from tests.engine.test_alignment import error, land, series, view
from tests.models import Difference

SIDE = 900


@pytest.fixture(scope="module")
def ground():
    return land(3, SIDE)


@pytest.fixture
def dense_matches(monkeypatch):
    """A list that grows with each call of the dense matcher."""
    calls, match = [], TiePoints.match
    monkeypatch.setattr(TiePoints, "match", lambda *args: calls.append(1) or match(*args))
    return calls


def align_pair(directory, before, after, cloud=None):
    noise = np.random.default_rng(0).normal(0, 0.01, (2, *before.shape))
    stack = as_stack((np.stack([before, after]) + noise).astype(np.float32), cloud)
    raycd.run(stack, directory, detector=Difference(), engine="local")
    return raycd.open_cube(directory).compute()


@pytest.mark.parametrize("offset", [(0, 0), (3, -2), (0.3, -0.45), (-14.6, 9.2)])
def test_sparse_tie_points_find_an_offset_between_clouds(offset, ground, dense_matches, tmp_path):
    cloud = np.zeros((2, SIDE, SIDE), bool)
    cloud[0, :300, :400] = cloud[1, 500:, 350:] = True
    cube = align_pair(tmp_path, view(ground), view(ground, *offset), cloud)
    assert not dense_matches
    assert error(cube, [offset]) < (0.03 if offset[0] % 1 else 1e-6)
    assert not (cube.quality & ALIGNMENT_UNRELIABLE).any()


def test_offset_beyond_the_sparse_range_is_found(ground, tmp_path):
    assert error(align_pair(tmp_path, view(ground), view(ground, 25.5, -20)), [(25.5, -20)]) < 0.05


@pytest.mark.parametrize(("amplitude", "sigma"), [(3, 120), (0.4, 200), (1, 200), (12, 150)])
def test_local_warp_is_followed(amplitude, sigma, ground, tmp_path):
    y, x = np.mgrid[:SIDE, :SIDE]
    dx = amplitude * np.exp(-((x - 520) ** 2 + (y - 380) ** 2) / (2 * sigma**2))
    after = view(ground)
    before = np.stack([map_coordinates(band, [y, x + dx], mode="mirror") for band in after])
    found = align_pair(tmp_path, before, after)["shift"][0, 0].values
    assert found.max() == pytest.approx(amplitude, rel=0.25)


def test_strip_with_another_offset_is_flagged(ground, tmp_path):
    after = view(ground)
    after[..., 700:] = view(ground, 0, 10)[..., 700:]
    is_flagged = (align_pair(tmp_path, view(ground), after).quality[0] & ALIGNMENT_UNRELIABLE) > 0
    assert is_flagged[:, 780:].mean() > 0.9
    assert not is_flagged[:, :640].any()


def test_calibration_sites_give_one_cube_for_any_split(ground, tmp_path, monkeypatch):
    monkeypatch.setattr(spec, "MAX_AREA_WITHOUT_SITES", 0)
    monkeypatch.setattr(tiles, "SIDE", 450)
    pixels = series(ground, [(0, 0), (1.4, -2), (-3, 0.6), (2, 2)])
    pixels[2:, :, 200:260, 600:660] += 0.5
    pixels *= np.float32([1, 1.2, 0.9, 1.1])[:, None, None, None]
    pixels += np.random.default_rng(0).normal(0, 0.005, pixels.shape).astype(np.float32)
    raycd.run(as_stack(pixels), tmp_path / "whole", engine="local")
    for date_count in 3, 4:
        raycd.run(as_stack(pixels[:date_count]), tmp_path / "parts", engine="local", block=512)
    whole, parts = (raycd.open_cube(tmp_path / name).compute() for name in ("whole", "parts"))
    assert_same_cube(whole, parts)
    assert whole.change[1, 205:255, 605:655].mean() == 1
    assert whole.change.sum() < 1.3 * 60**2


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="no count of bytes read")
def test_defaults_read_the_archive_about_once(ground, tmp_path):
    pixels = series(ground, [(0, 0), (1.4, -2), (-3, 0.6), (2, 2), (0.5, 1)])
    paths = [tmp_path / "in" / f"{day:%F}.tif" for day in days(len(pixels))]
    for path, date in zip(paths, pixels, strict=True):
        write_tiff(path, date)
    raycd.run(paths[:2], tmp_path / "imports", engine="local")
    start = psutil.Process().io_counters().read_chars
    raycd.run(paths, tmp_path / "cube", engine="local")
    byte_count = psutil.Process().io_counters().read_chars - start
    assert byte_count < 1.3 * sum(path.stat().st_size for path in paths)
