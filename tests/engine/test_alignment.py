"""Alignment inside the job, and on its own."""

import json

import numpy as np
import pytest
import rasterio
from affine import Affine
from scipy.ndimage import gaussian_filter, map_coordinates

import raycd
from raycd.pipeline.alignment import tiles
from raycd.pipeline.alignment.tile_aligner import TileAligner
from tests.archives import TRANSFORM, as_stack, assert_same_cube, cli, days, write_tiff
from tests.engine.models import Difference, Echo
from tests.engine.test_faults import corrupt

PAD = 96


def land(seed, side=256):
    """Two bands with detail at several scales, and room around them to move in."""
    noise = np.random.default_rng(seed).normal(size=(3, 2, side + 2 * PAD, side + 2 * PAD))
    scales = [gaussian_filter(n, (0, s, s)) * s for n, s in zip(noise, (1.5, 3, 8), strict=True)]
    return 0.5 + 0.25 * sum(scales)


def view(ground, dx=0.0, dy=0.0, degrees=0.0):
    """What a date sees whose correction is (dx, dy): the ground at p appears at p + shift."""
    side = ground.shape[-1] - 2 * PAD
    y, x = np.mgrid[:side, :side] - (side - 1) / 2
    turned = ((x - dx) + 1j * (y - dy)) * np.exp(-1j * np.radians(degrees))
    places = np.stack([turned.imag, turned.real]) + (side - 1) / 2 + PAD
    return np.stack([map_coordinates(b, places, mode="mirror") for b in ground]).astype(np.float32)


def series(ground, offsets):
    return np.stack([view(ground, *offset) for offset in offsets])


def error(cube, offsets):
    """The mean distance of each step's field from the offset that it should have found."""
    wanted = np.array(offsets, float)[:, :, None, None]
    return np.hypot(*(cube["shift"].values - wanted).swapaxes(0, 1)).mean(axis=(1, 2))


def test_a_whole_pixel_offset_pins_the_sign_and_the_axes(tmp_path):
    before = view(land(0))
    after = np.roll(before, (-3, 5), axis=(1, 2))  # the ground lies 5 px right and 3 px up
    stack = as_stack(np.stack([before, after]))
    summary = raycd.run(stack, tmp_path, detector=Echo(), model_output="values")

    cube = raycd.open_cube(tmp_path).compute()
    assert cube["shift"].dims == ("time", "axis", "tie_y", "tie_x")
    assert error(cube, [(5, -3)]) < 0.02
    np.testing.assert_allclose(cube["values"][0, 1, 8:-8, 8:-8], before[0, 8:-8, 8:-8], atol=0.005)
    assert (cube.quality[0, :3] == 1).all()
    assert (cube.quality[0, :, -5:] == 1).all()
    assert (cube.quality[0, 4:, :-6] == 0).all()
    moved = summary.shifts["2020-01-11"]
    assert (moved.dx, moved.dy) == pytest.approx((5, -3), abs=0.02)
    assert moved.residual < 0.1


def test_dates_that_already_agree_keep_their_values():
    pixels = series(land(0), [(0, 0)] * 2)
    pixels[1] = pixels[1] * 1.1 + np.random.default_rng(0).normal(0, 0.002, pixels[1].shape)
    pixels[1, :, 50:90, 50:90] = 0.1
    cube = raycd.detect(as_stack(pixels), detector=Echo(), model_output="values", overlap=0)
    np.testing.assert_array_equal(cube["values"][0, 1], pixels[1, 0])
    assert (cube.quality == 0).all()


@pytest.mark.parametrize("detector", [Difference(), "spectral"])
def test_the_split_never_shows_and_the_field_has_no_step(tmp_path, monkeypatch, detector):
    monkeypatch.setattr(tiles, "SIDE", 300)
    ground, wave = land(1, 600), 2 * np.sin(np.arange(600) * 2 * np.pi / 700)
    pixels = np.stack([view(ground), view(ground, 4 + wave[:, None], -6), view(ground, -2.5, wave)])
    pixels += np.random.default_rng(0).normal(0, 0.005, pixels.shape)
    cloud = np.zeros((3, 600, 600), bool)
    cloud[1, 200:330, 150:420] = True
    job = {"detector": detector, "window": 128, "overlap": 16}
    raycd.run(as_stack(pixels, cloud), tmp_path, block=170, engine="local", workers=3, **job)

    cube, whole = raycd.open_cube(tmp_path), raycd.detect(as_stack(pixels, cloud), **job).compute()
    assert_same_cube(cube, whole)
    np.testing.assert_allclose(cube["shift"], whole["shift"], atol=1e-4)
    assert np.abs(cube["shift"][1, 1] - wave[::32]).mean() < 0.1
    for axis in ("tie_y", "tie_x"):
        assert np.abs(cube["shift"].diff(axis)).max() < 0.9  # the wave's own slope gives 0.57
    assert cube.change.mean() < 0.005


def test_over_thirty_dates_the_last_is_aligned_as_well_as_the_second():
    rng = np.random.default_rng(2)
    offsets = np.vstack([(0, 0), rng.uniform(-10, 10, (29, 2))])
    pixels = series(land(2, 160), offsets)
    pixels += rng.normal(0, 0.01, pixels.shape)
    errors = error(raycd.detect(as_stack(pixels), detector=Difference()), offsets[1:])
    assert errors.max() < 0.1
    assert errors[-5:].mean() < errors[:5].mean() + 0.02


@pytest.mark.parametrize("first", ["masked", "half masked", "a sliver", "unmasked"])
def test_a_cloudy_first_date_leaves_one_geometry(first):
    offsets = np.array([(0, 0), (3, 1), (-4, 2.5), (6, -5)])
    pixels, cloud = series(land(3), offsets), np.zeros((4, 256, 256), bool)
    hidden = {"half masked": 128, "a sliver": 250}.get(first, 256)
    pixels[0, :, :hidden] = 1
    cloud[0, :hidden] = first != "unmasked"
    cube = raycd.detect(as_stack(pixels, cloud), detector=Difference()).compute()

    second = cube["shift"][0].mean(["tie_y", "tie_x"]).values
    assert error(cube, offsets[1:] - offsets[1] + second).max() < 0.15
    assert first != "half masked" or second == pytest.approx(offsets[1], abs=0.1)
    assert (cube.quality[-1, 16:-16, 16:-16] == 0).all()


def test_dates_too_unlike_the_first_are_chained_through_those_between():
    grounds = [land(seed) for seed in range(4, 8)]
    offsets = np.array([(0, 0), (3, 1), (-4, 2.5), (6, -5), (1, 7)])
    pairs = [(0, 0), (0, 1), (1, 2), (2, 3), (3, 3)]  # each shares ground with its neighbours only
    pixels = [view(grounds[a] + grounds[b], *o) for (a, b), o in zip(pairs, offsets, strict=True)]
    cube = raycd.detect(as_stack(np.stack(pixels)), detector=Difference()).compute()
    assert error(cube, offsets[1:]).max() < 0.6
    assert (cube.quality[-1] == 8).mean() < 0.1


@pytest.mark.parametrize("odd", ["noise", "blank", "elsewhere"])
def test_what_cannot_be_matched_is_flagged_and_not_moved(odd):
    pixels = series(land(8), [(0, 0), (2, 2), (0, 0), (-3, 1), (1, 1)])
    noise = np.random.default_rng(0).random(pixels[2].shape)
    pixels[2] = {"noise": noise, "blank": 0.3, "elsewhere": view(land(9))}[odd]
    cube = raycd.detect(as_stack(pixels), detector=Difference()).compute()

    assert (cube["shift"][1] == 0).all()
    assert cube.quality[:, 128, 128].values.tolist() == [0, 8, 8, 0]  # also as the earlier date
    assert cube.change[:, 128, 128].notnull().all()
    assert error(cube.isel(time=[2, 3]), [(-3, 1), (1, 1)]).max() < 0.1


@pytest.mark.parametrize(("align", "tile"), [("auto", 1536), ("match", 1536), ("match", 200)])
def test_a_turned_date_is_found_by_the_search(monkeypatch, align, tile):
    monkeypatch.setattr(tiles, "SIDE", tile)
    ground = land(10, 400)
    stack = as_stack(np.stack([view(ground), view(ground, 45, -10, degrees=14)]))
    cube = raycd.detect(stack, detector=Difference(), align=align).compute()
    centre = cube.isel(time=0, y=slice(100, 300), x=slice(100, 300))
    assert centre.change.mean() < 0.001
    assert (centre.quality == 0).all()


def test_a_job_may_name_its_reference(tmp_path):
    ground, offsets = land(11), [(2, 3), (-5, 1.5)]
    reference = write_tiff(tmp_path / "base.tif", (view(ground)[:1] * 200).astype(np.uint8))
    align = {"reference": reference}
    cube = raycd.detect(as_stack(series(ground, offsets)), detector=Difference(), align=align)
    assert error(cube, offsets[1:]) < 0.2
    assert cube.change.mean() < 0.001


def test_the_aoi_lies_on_the_reference_geometry(tmp_path):
    inside = np.zeros((1, 256, 256), np.uint8)
    inside[0, 60:200, 50:190] = 1
    aoi = write_tiff(tmp_path / "aoi.tif", inside)
    cube = raycd.detect(as_stack(series(land(0), [(0, 0), (6, 6)])), detector=Difference(), aoi=aoi)
    answered = cube.change[0].notnull()
    assert answered.sel(x=TRANSFORM.c + 10 * 50.5, y=TRANSFORM.f - 10 * 60.5)
    assert 134 * 134 <= answered.sum() <= 140 * 140


@pytest.fixture
def files(tmp_path):
    pixels = series(land(12), [(0, 0), (3, 1), (-4, 2.5), (6, -5)]) * 4000
    dated = zip(days(4), pixels.clip(1).astype(np.uint16), strict=True)
    return [write_tiff(tmp_path / f"in/{day:%F}.tif", one) for day, one in dated]


def test_a_new_date_is_the_only_one_aligned_and_equals_a_fresh_run(files, tmp_path, monkeypatch):
    raycd.run(files[:3], tmp_path / "out", block=128)
    add, aligned = TileAligner.align_date, []
    monkeypatch.setattr(
        TileAligner, "align_date", lambda *given: aligned.append(given[2]) or add(*given)
    )
    assert raycd.run(files, tmp_path / "out").blocks_computed == 1
    assert aligned == [3]
    cube, fresh = raycd.open_cube(tmp_path / "out"), raycd.detect(files)
    assert_same_cube(cube, fresh)
    np.testing.assert_allclose(cube["shift"], fresh["shift"], atol=1e-4)


def test_a_failed_read_or_a_lost_shift_is_redone_by_the_next_run(files, tmp_path):
    mend, output = corrupt(files[2], (1, 1)), tmp_path / "out"
    summary = raycd.run(files, output)
    assert (summary.blocks_computed, summary.blocks_failed) == (1, 2)
    assert files[2].name in summary.failures[0].cause

    mend()
    (output / "shift/c/0/0/0/0").unlink()
    assert raycd.status(output, verify=True).damaged == ("shift/c/0/0/0/0",)
    assert raycd.run(files, output).blocks_computed == 3
    assert error(raycd.open_cube(output), [(3, 1), (-4, 2.5), (6, -5)]).max() < 0.1


def test_the_summary_has_each_dates_shift(files, tmp_path):
    shifts = json.loads(cli("run", *files, "-o", tmp_path / "out", "--json").stdout)["shifts"]
    assert shifts["2020-01-21"]["shift"] == pytest.approx(np.hypot(4, 2.5), abs=0.05)


def test_align_takes_arrays_and_keeps_their_numbers():
    reference, moving = (as_stack(view(land(0), *o)[None] * 100)[0] for o in [(0, 0), (2.5, -7)])
    fit = raycd.align(reference, moving, max_shift=16).compute()

    assert (fit.aligned.dims, fit["shift"].dims) == (("band", "y", "x"), ("axis", "y", "x"))
    assert fit.aligned.rio.transform() == TRANSFORM
    np.testing.assert_allclose(fit["shift"].mean(["y", "x"]), (2.5, -7), atol=0.03)
    assert np.abs(fit.aligned.values - reference.values)[:, 10:-10, 10:-10].mean() < 0.2
    assert fit.aligned[:, :6].isnull().all()
    assert fit.reliable.mean() > 0.95


def test_align_writes_a_geotiff_like_its_input_and_replaces_nothing(files, tmp_path):
    result = cli("align", files[0], files[3], "-o", tmp_path / "aligned.tif")
    assert result.returncode == 0, result.stderr
    with rasterio.open(tmp_path / "aligned.tif") as aligned, rasterio.open(files[0]) as reference:
        assert (aligned.dtypes, aligned.transform) == (reference.dtypes, reference.transform)
        pixels = aligned.read(masked=True)
        assert np.abs(pixels - reference.read().astype(float)).mean() < 5
        assert pixels.mask[:, :5].all()
    again = cli("align", files[0], files[1], "-o", files[1])
    assert (again.returncode, "--overwrite" in again.stderr) == (2, True)


@pytest.mark.parametrize("drawing", ["ramp", "stripes", "polygons"])
def test_a_drawn_image_is_not_moved_against_itself(drawing):
    y, x = np.mgrid[:100, :100]
    drawn = {"ramp": x + 2 * y, "stripes": np.sin(x / 3), "polygons": (x // 40 + y // 70) % 3}
    cube = raycd.detect(as_stack(np.stack([drawn[drawing][None]] * 2).astype(np.float32)))
    assert (cube["shift"] == 0).all()


def unchanged_ground(offsets, *cloudy_columns, side=600):
    pixels, cloud = series(land(13, side), offsets), np.zeros((len(offsets), side, side), bool)
    for date, columns in enumerate(cloudy_columns):
        cloud[date, :, columns] = True
    return raycd.detect(as_stack(pixels, cloud), detector=Difference()).compute()


def test_a_tile_under_cloud_on_the_first_date_joins_its_neighbours_geometry(monkeypatch):
    monkeypatch.setattr(tiles, "SIDE", 300)
    offsets = [(0, 0), (8, 2), (-4, 3)]
    cube = unchanged_ground(offsets, np.s_[:430])
    assert error(cube, offsets[1:]).max() < 0.1
    assert cube.change.max() == 0
    assert (cube.quality[1, 20:-20, 20:-20] == 0).all()


@pytest.mark.parametrize(
    ("tile", "clouds"), [(300, (np.s_[:430], np.s_[280:])), (1536, (np.s_[60:], np.s_[:100]))]
)
def test_dates_that_share_no_ground_give_no_false_change_without_a_flag(monkeypatch, tile, clouds):
    monkeypatch.setattr(tiles, "SIDE", tile)
    cube = unchanged_ground([(0, 0), (8, 2), (-4, 3), (1, 1)], *clouds)
    assert cube.change.where(cube.quality == 0).sum() < 20
    assert (cube.quality[2] == 0).mean() > 0.5


def test_an_unmasked_cloud_on_the_first_date_does_not_spoil_its_place_for_ever():
    offsets = [(0, 0), (3, 1), (-4, 2.5), (6, -5), (0, 1)]
    pixels = series(land(14, 400), offsets)
    pixels[0, :, :140] = 1
    cube = raycd.detect(as_stack(pixels), detector=Difference()).compute()
    assert (cube.quality[0, 20:60, 20:-20] == 8).all()
    assert (cube.quality[-1, 20:-20, 20:-20] == 0).all()


def test_a_slight_turn_is_corrected_to_the_corners():
    ground = land(15, 900)
    fit = raycd.align(view(ground), view(ground, degrees=4))
    assert np.nanmean(np.abs(fit.aligned.values - view(ground))) < 0.002


def test_align_loses_nothing_of_an_image_with_wrong_georeferencing(tmp_path):
    pixels = (view(land(16)) * 4000).clip(1).astype(np.uint16)
    inner = TRANSFORM @ Affine.translation(64, 64)
    reference = write_tiff(tmp_path / "a.tif", pixels[:, 64:192, 64:192], inner)
    misplaced = inner @ Affine.translation(20, -10)
    moving = write_tiff(tmp_path / "b.tif", pixels[:, 64:192, 64:192], misplaced, nodata=0)
    assert cli("align", reference, moving, "-o", tmp_path / "c.tif").returncode == 0
    with rasterio.open(tmp_path / "c.tif") as aligned:
        assert (aligned.nodata, aligned.transform) == (0, inner)
        np.testing.assert_array_equal(aligned.read(), pixels[:, 64:192, 64:192])
