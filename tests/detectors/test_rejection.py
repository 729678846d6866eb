"""Dates that do not show the ground: unmasked overcast, and changes over the whole scene."""

import numpy as np
import pytest
from scipy import ndimage

import raycd
from raycd import display
from raycd.core.image import CLOUD, NO_EARLIER
from tests.archives import as_stack, assert_same_cube, ground

JOB = {"detector": "spectral", "align": "none"}
PATCH = np.s_[..., 8:20, 8:20]


def make_stack(kinds, side=96):
    """Return a date for each letter: ground, changed, overcast, hazy, flooded, snowy or masked."""
    random, land = np.random.default_rng(1), ground(0, side, side, 4).astype(float)
    changed = land.copy()
    changed[PATCH] += 1500
    dates = []
    for kind in kinds:
        cloud = 8000 + ndimage.gaussian_filter(random.normal(0, 2000, land.shape), (0, 3, 3))
        images = {"g": land, "c": changed, "o": cloud, "h": 0.9 * cloud + 0.1 * land}
        images |= {"f": 300, "s": 9000, "m": np.nan}
        dates.append(images[kind] + random.normal(0, 20, land.shape))
    return as_stack(np.array(dates, np.float32))


def get_changed_fractions(cube):
    return (cube.change == 1).mean(["y", "x"]).values.round(2).tolist()


@pytest.mark.parametrize("side", [32, 96])
@pytest.mark.parametrize("kinds", ["gocc", "gggocc", "ggoocc", "gghcc", "gogocc", "ggfcc"])
def test_a_change_after_a_rejected_date_is_reported_on_the_first_clear_date(kinds, side):
    cube = raycd.detect(make_stack(kinds, side), **JOB).compute()
    change, step = cube.change.values == 1, kinds.index("c") - 1
    assert change[step][PATCH].all()
    assert change.sum() <= 14 * 14
    is_rejected = [kind in "ohf" for kind in kinds[1:]]
    assert (cube.quality == CLOUD).all(["y", "x"]).values.tolist() == is_rejected


@pytest.mark.parametrize("kinds", ["ogc", "oogc"])
def test_an_overcast_first_date_is_dropped_from_the_history(kinds):
    cube = raycd.detect(make_stack(kinds), **JOB).compute()
    assert (cube.quality[-2] == NO_EARLIER).all()
    assert (cube.change[-1] == 1).values[PATCH].all()
    assert (cube.change[-1] == 1).sum() <= 14 * 14


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("gfff", [0, 1, 0]),
        ("ggsss", [0, 0, 1, 0]),
        ("ggfmoff", [0, 0, 0, 0, 1, 0]),
        ("gfffgg", [0, 1, 0, 1, 0]),
        ("gfgfg", [0, 0, 0, 0]),
    ],
)
def test_a_change_of_the_whole_scene_is_reported_once_a_later_date_agrees(kinds, expected):
    assert get_changed_fractions(raycd.detect(make_stack(kinds), **JOB)) == expected


def test_a_lasting_flood_differs_from_a_baseline_on_every_confirmed_date():
    cube = raycd.detect(make_stack("gfffg"), pairing="baseline", **JOB)
    assert get_changed_fractions(cube) == [0, 1, 1, 0]


@pytest.mark.parametrize("pairing", ["last-clear", "baseline"])
def test_appending_dates_in_small_blocks_equals_a_fresh_run(tmp_path, pairing):
    stack, job = make_stack("oggocffc", 64), JOB | {"pairing": pairing, "window": 32}
    stack[1, :, 40:] = np.nan
    for count in range(2, len(stack) + 1):
        raycd.run(stack[:count], tmp_path, block=32, engine="local", **job)
    assert_same_cube(raycd.open_cube(tmp_path), raycd.detect(stack, **job))


def test_a_rejected_date_is_a_suspect_date(tmp_path):
    summary = raycd.run(make_stack("ggog"), tmp_path, engine="local", **JOB)
    assert list(summary.suspect_dates) == ["2020-01-21"]


def test_a_summary_gives_the_changed_fraction_of_a_date_that_calibration_names(tmp_path):
    stack = make_stack("gggc")
    stack[3] += 3000
    summary = raycd.run(stack, tmp_path, engine="local", **JOB)
    fraction = float((raycd.open_cube(tmp_path).change[-1] == 1).mean())
    assert summary.suspect_dates == {"2020-01-31": pytest.approx(fraction, abs=1e-4)}
    assert summary.outlier_dates == {"2020-01-31": pytest.approx(1, abs=0.05)}
    assert f"{fraction:.1%} of the answered area" in display.summary(summary)
    assert "--exclude" not in display.summary(summary)
