"""Promises 2 and 3: unseen is not unchanged, and a change is reported once."""

import json

import numpy as np
import pytest
import xarray as xr
from affine import Affine

import raycd
from benchmarks.series import planted, score
from raycd.sources import Reader
from tests.archives import (
    TRANSFORM,
    as_stack,
    assert_same_cube,
    days,
    ground,
    write_series,
    write_tiff,
)
from tests.engine.models import Blurred, Difference, Echo, Logged, noted

SQUARE = np.s_[20:40, 20:40]


def still(count, size=96):
    pixels = np.stack([ground(0, size, size) / np.float32(10_000)] * count)
    return pixels, np.zeros((count, size, size), bool)


@pytest.mark.parametrize("detector", [Difference(), "spectral"])
def test_change_under_cloud_is_reported_once_at_next_clear_date(detector):
    pixels, cloud = still(5)
    pixels[2:, :, *SQUARE] += 0.5
    cloud[2, :50] = True
    pixels[2, :, :50] = 1
    cube = raycd.detect(as_stack(pixels, cloud), detector=detector).compute()

    np.testing.assert_array_equal(cube.change[:, 30, 30], [0, np.nan, 1, 0])
    np.testing.assert_array_equal(cube.quality[:, 30, 30], [0, 2, 0, 0])
    np.testing.assert_array_equal(cube.gap[:, 30, 30], [10, np.nan, 20, 10])
    assert 400 <= cube.change.sum() <= 22 * 22


def test_with_a_baseline_a_change_repeats():
    pixels, cloud = still(5)
    pixels[1:, :, :10] += 0.5
    pixels[3:, :, *SQUARE] += 0.5
    stack = as_stack(pixels, cloud)
    first = raycd.detect(stack, detector=Difference(), pairing="baseline")
    named = raycd.detect(stack, detector=Difference(), baseline="2020-01-11")

    np.testing.assert_array_equal(first.change[:, 5, 5], [1, 1, 1, 1])
    np.testing.assert_array_equal(first.change[:, 30, 30], [0, 0, 1, 1])
    np.testing.assert_array_equal(first.gap[:, 5, 5], [10, 20, 30, 40])
    np.testing.assert_array_equal(named.change[:, 5, 5], [np.nan, 0, 0, 0])
    np.testing.assert_array_equal(named.quality[:, 5, 5], [4, 0, 0, 0])


@pytest.mark.parametrize("detector", [Blurred(), "spectral", "features"])
def test_clouds_holes_and_scene_edges_raise_no_change_in_or_around_them(detector):
    pixels, cloud = still(4)
    pixels[0, :, :, 70:] = pixels[1, :, 40:60, 60:80] = pixels[:, :, 85:, :10] = np.nan
    cloud[0, 10:30, 10:30] = cloud[2, 20:70, 20:50] = True
    pixels[np.broadcast_to(cloud[:, None], pixels.shape)] = 1
    cube = raycd.detect(as_stack(pixels, cloud), detector=detector, window=64, block=40).compute()

    assert cube.change.max() == 0
    assert set(np.unique(cube.quality)) == {0, 1, 2, 4}
    np.testing.assert_array_equal(cube.change.isnull(), cube.quality != 0)


@pytest.mark.parametrize(("cloudy", "lookback", "gap"), [(7, 0, 800), (8, 0, None), (8, 900, 900)])
def test_history_reaches_back_eight_dates_or_the_lookback(cloudy, lookback, gap):
    pixels, cloud = still(cloudy + 2, 8)
    cloud[1:-1] = True
    stack = as_stack(pixels, cloud, days(cloudy + 2, every=100))
    last = raycd.detect(stack, detector=Difference(), lookback=lookback).isel(time=-1, y=0, x=0)
    assert (last.gap == gap) if gap else (last.quality == 4)


def test_history_mixes_dates_that_are_stored_differently(tmp_path):
    import rasterio

    stored = [(100, "uint8", 0.01), (0, "uint16", 0.001), (3000, "int16", 0.001)]
    for day, (value, dtype, scale) in zip(days(3), stored, strict=True):
        pixels = np.full((1, 4, 4), value, dtype)
        pixels[0, 0, 0] = 200
        with rasterio.open(write_tiff(tmp_path / f"in/{day:%F}.tif", pixels, nodata=0), "r+") as f:
            f.scales = (scale,)
    values = raycd.detect(tmp_path / "in", detector=Echo(), model_output="values")["values"]
    np.testing.assert_allclose(values[1, :, 1, 1], [1, 3], rtol=1e-6)
    np.testing.assert_allclose(values[1, :, 0, 0], [0.2, 0.2], rtol=1e-6)


def test_chunks_that_no_scene_touches_are_no_data_and_cost_nothing(tmp_path):
    land = ground(0, 64, 128)
    write_tiff(tmp_path / "in/2020-01-01.tif", land)
    write_tiff(tmp_path / "in/2020-02-01.tif", land[:, :, :40])
    write_tiff(
        tmp_path / "in/2020-03-01.tif", land[:, :, 80:], TRANSFORM @ Affine.translation(80, 0)
    )
    output = tmp_path / "out"
    summary = raycd.run(tmp_path / "in", output, block=64, detector=Difference(10_000))

    assert (summary.blocks_total, summary.blocks_computed, summary.blocks_empty) == (4, 2, 2)
    assert not (output / "quality/c/0/0/1").exists()
    assert xr.open_zarr(output).covered.values.tolist() == [[[1, 0]], [[0, 1]]]
    cube = raycd.open_cube(output)
    np.testing.assert_array_equal(cube.quality[0, 0], np.arange(128) >= 40)
    assert (cube.gap[1, :, 80:] == 60).all()


@pytest.mark.parametrize("pairing", ["last-clear", "baseline"])
def test_each_date_is_encoded_once_and_empty_windows_not_at_all(tmp_path, pairing):
    stack = raycd.open_stack(write_series(tmp_path / "in", 5, 64, 64)).compute()
    stack[..., 32:] = np.nan
    log = tmp_path / "log"
    job = {"window": 32, "overlap": 0, "engine": "local", "workers": 1, "pairing": pairing}
    raycd.run(stack, tmp_path / "out", detector=Logged(log), **job)
    assert len(noted(log, "encode")) == 5 * 2


def test_a_burn_that_covers_whole_blocks_is_not_normalised_away():
    pixels, cloud = still(2, 240)
    pixels[1] = pixels[1] * 1.2 + np.random.default_rng(0).normal(0, 0.002, pixels[1].shape)
    pixels[1, :, :80] *= 0.4
    change = (
        raycd.detect(as_stack(pixels, cloud), detector="spectral", block=40).change[0].compute()
    )
    assert change[:80].mean() > 0.9
    assert change[84:].mean() < 0.001


def test_a_corridor_between_the_surveys_patches_is_still_fitted():
    land = np.tile(ground(0, 100, 100, bands=2), (1, 14, 14)).astype(np.float32)
    pixels = np.full((2, *land.shape), np.nan, np.float32)
    pixels[:, :, 200:260] = land[:, 200:260]
    pixels[1] = pixels[1] * 1.5 + 300
    pixels[1, :, 210:230, 700:720] *= 0.3
    change = raycd.detect(as_stack(pixels), detector="spectral").change[0].compute()
    assert change[210:230, 700:720].mean() > 0.9
    assert change.sum() < 600


def test_a_band_ratio_survives_ground_that_no_date_has_seen():
    class Index(Blurred):
        def forward(self, before, after):
            indices = ((x[:, :1] - x[:, 1:2]) / (x[:, :1] + x[:, 1:2]) for x in (before, after))
            return super().forward(*indices)

    pixels, _ = still(2)
    pixels[:, :, :10, :10] = np.nan
    assert raycd.detect(as_stack(pixels), detector=Index()).change.max() == 0


def test_a_large_constant_level_hides_no_change():
    heights = 3000 + 300 * still(2)[0][:, :1].astype(float)
    heights += np.random.default_rng(0).normal(0, 0.15, heights.shape)
    heights[1, :, *SQUARE] += 9
    assert 380 <= raycd.detect(as_stack(heights), detector="spectral").change.sum() <= 22 * 22


SPECTRAL = {"detector": "spectral", "align": "none"}


def noisy(count, size=64):
    pixels, cloud = still(count, size)
    pixels += np.random.default_rng(0).normal(0, 0.003, pixels.shape)
    return pixels, cloud


def farmed(count, cloudy):
    """A field that looks different on every date, under clouds in squares of 8 px."""
    pixels, _ = noisy(count)
    random = np.random.default_rng(1)
    pixels[:, :, *SQUARE] += random.normal(0, 0.05, (*pixels.shape[:2], 1, 1))
    return pixels, (random.random((count, 8, 8)) < cloudy).repeat(8, 1).repeat(8, 2)


def dates_reported(pixels, cloud, **job):
    change = raycd.detect(as_stack(pixels, cloud), **SPECTRAL | job).change[:, 22:38, 22:38]
    return (np.flatnonzero(change.mean(("y", "x")) > 0.5) + 1).tolist()


def test_a_return_after_a_missed_cloud_is_no_change_and_blinds_nothing():
    pixels, cloud = noisy(8)
    pixels[[2, 6, 7], :, *SQUARE] += 0.3
    assert dates_reported(pixels, cloud) == [2, 6]
    pairs = {"name": "spectral", "args": {"history": 1}}
    assert dates_reported(pixels, cloud, detector=pairs) == [2, 3, 6]
    assert dates_reported(pixels, cloud, pairing="baseline") == [2, 6, 7]


@pytest.mark.parametrize("first", [1, 6])
def test_changes_on_dates_in_a_row_are_each_reported(first):
    pixels, cloud = noisy(first + 5)
    for date, step in enumerate([0.3, -0.15, 0.3], first):
        pixels[date:, :, *SQUARE] += step
    assert dates_reported(pixels, cloud) == [first, first + 1, first + 2]


def test_the_end_of_a_change_that_lasted_is_reported():
    pixels, cloud = noisy(8)
    pixels[3:6, :, *SQUARE] += 0.3
    assert dates_reported(pixels, cloud) == [3, 6]


def test_a_field_that_always_varies_raises_an_alarm_only_for_something_new():
    pixels, cloud = farmed(20, cloudy=0)
    pixels[15:, :, *SQUARE] += 0.5
    assert [date for date in dates_reported(pixels, cloud) if date > 5] == [15]


@pytest.mark.parametrize(("cloudy", "lookback"), [(0, 730), (0.3, 0), (0.7, 730)])
def test_a_task_that_starts_midway_remembers_what_one_from_the_start_does(
    tmp_path, cloudy, lookback
):
    stack = as_stack(*farmed(24, cloudy))
    job = SPECTRAL | {"lookback": lookback, "window": 32}
    raycd.run(stack, tmp_path, engine="local", workers=12, block=40, **job)
    assert_same_cube(raycd.open_cube(tmp_path), raycd.detect(stack, **job))


def test_appending_to_cloudy_strips_reads_few_dates_and_equals_a_fresh_run(tmp_path, monkeypatch):
    pixels, cloud = farmed(40, cloudy=0.6)
    cloud[-3:-1] = False
    pixels[np.broadcast_to(cloud[:, None], pixels.shape)] = np.nan
    for date, day in enumerate(days(40)):
        width = 30 if date % 8 == 3 else 64
        write_tiff(tmp_path / f"in/{day:%F}.tif", pixels[date, :, :, :width], nodata=np.nan)
    job = SPECTRAL | {"engine": "local", "workers": 1}
    raycd.run(sorted(tmp_path.glob("in/*"))[:-1], tmp_path / "out", **job)

    dates, decode = [], Reader.decode
    monkeypatch.setattr(Reader, "decode", lambda *args: dates.append(args[1]) or decode(*args))
    raycd.run(tmp_path / "in", tmp_path / "out", **job)
    assert 6 < len(dates) <= 1 + 16 + 2  # two of those dates miss a part of the grid
    fresh = raycd.detect(tmp_path / "in", **SPECTRAL | {"block": 40})
    assert_same_cube(raycd.open_cube(tmp_path / "out"), fresh)


@pytest.mark.parametrize("seed", [0, 1])
def test_history_halves_the_alarms_in_a_real_series_and_keeps_most_clearings(data, seed):
    series = planted(data, seed)
    pairs, history = score(series, history=1), score(series)
    assert history.alarms < pairs.alarms / 2, (pairs, history)
    assert history.found > max(0.8 * pairs.found, 0.5), (pairs, history)


def test_an_implausible_date_is_named_whichever_run_computed_it(tmp_path):
    pixels, cloud = still(7, 64)
    pixels[1:, :, :2] += 0.5
    pixels[2:, :, 16:32] += 0.5
    pixels[6, :, :2, :50] += 0.5
    cloud[6, 2:] = True  # what is left of this date is a trifle
    stack, job = as_stack(pixels, cloud), {"detector": Difference(), "align": "none"}
    suspect = {"2020-01-21": 0.25}

    assert raycd.run(stack[:4], tmp_path / "few", **job).suspect_dates == {}
    assert raycd.run(stack, tmp_path / "few", **job).suspect_dates == suspect
    assert raycd.run(stack, tmp_path / "few", **job).suspect_dates == suspect
    assert raycd.run(stack, tmp_path / "split", block=24, **job).suspect_dates == suspect


def test_a_pair_is_suspect_when_most_of_it_changed(tmp_path):
    pixels, cloud = still(2, 64)
    pixels[1, :, :24] += 0.5
    cloud[1, 32:] = True
    summary = raycd.run(as_stack(pixels, cloud), tmp_path, detector=Difference(), align="none")
    assert summary.suspect_dates == {"2020-01-11": 0.75}


def test_a_cube_from_before_pixels_were_counted_goes_on(tmp_path):
    pixels, cloud = still(3, 64)
    pixels[2] += 0.5
    stack, job = as_stack(pixels, cloud), {"detector": Difference(), "align": "none"}
    raycd.run(stack[:2], tmp_path, **job)
    [record] = tmp_path.glob("records/done/0/*")
    record.rename(record.with_name(record.name.removesuffix("-0-4096")))
    root = json.loads((tmp_path / "zarr.json").read_text())
    assert root["attributes"]["raycd"].pop("counts") == {"0": [0, 4096]}
    root["attributes"]["raycd"] |= {"complete": False, "unfinished": [0]}
    (tmp_path / "zarr.json").write_text(json.dumps(root))

    summary = raycd.run(stack, tmp_path, **job)
    assert (summary.blocks_computed, summary.suspect_dates) == (1, {"2020-01-21": 1})
