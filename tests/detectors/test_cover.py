"""A dominant, uniform cover must not set the fit or the noise of the other ground."""

import numpy as np
import pytest

import raycd
from tests.archives import as_stack

HEIGHT, LAND_WIDTH = 192, 64
PLANTED = np.s_[..., 100:116, 20:36]
LEVELS = {"sea": (0.09, 0.065, 0.04, 0.02), "desert": (0.25, 0.3, 0.38, 0.45)}


@pytest.fixture(scope="module")
def read_city(data):
    def read_pair(name):
        inputs = [data / "oscd" / name / f"imgs_{number}" for number in (1, 2)]
        return raycd.open_stack(inputs, bands="blue,green,red,nir").values

    return read_pair


@pytest.fixture(scope="module")
def land(read_city):
    pair = read_city("bercy")[..., :HEIGHT, :LAND_WIDTH].copy()
    pair[1][PLANTED] += 0.1
    return pair


def detect_change(pair):
    stack = as_stack(pair.astype(np.float32))
    return raycd.detect(stack, detector="spectral", align="none").change.values[0] == 1


def make_cover(name, width):
    noise = np.random.default_rng(0).normal(0, 0.0012, (2, 4, HEIGHT, width))
    return np.array(LEVELS[name])[:, None, None] + noise


def assert_land_is_unaffected(land, pair, left):
    columns = np.s_[..., left : left + LAND_WIDTH]
    pair[columns] = land
    change = detect_change(pair)
    assert np.mean(change[columns] != detect_change(land)) < 0.005
    assert change[columns][PLANTED].mean() > 0.9
    change[columns] = False
    return change


@pytest.mark.parametrize(
    ("name", "width", "left"),
    [("sea", 128, 0), ("sea", 640, 0), ("desert", 640, 0), ("sea", 640, 192)],
    ids=["half", "nine tenths", "bright", "between the patches"],
)
def test_land_has_the_same_change_beside_a_uniform_cover(land, name, width, left):
    assert assert_land_is_unaffected(land, make_cover(name, width), left).mean() < 0.001


def test_land_has_the_same_change_beside_real_sea(land, read_city):
    sea = read_city("hongkong")[..., 575:685, 290:400]
    pair = np.pad(sea, ((0, 0), (0, 0), (0, HEIGHT - 110), (0, 210)), "symmetric")
    assert assert_land_is_unaffected(land, pair, 0).mean() < 0.005


def test_the_sea_has_its_own_offset_and_noise(land):
    pair, ship = make_cover("sea", 320), np.s_[..., 50:60, 200:210]
    pair[1] += 0.015
    pair[1][ship] += 0.02
    change = assert_land_is_unaffected(land, pair, 0)
    assert change[ship].mean() > 0.9
    assert change.sum() <= 12 * 12


def test_land_that_floods_beside_the_sea_is_change(land):
    pair, land = make_cover("sea", 320), 1.5 * land
    pair[0, ..., :LAND_WIDTH] = land[0]
    pair[1, :, 60:, :LAND_WIDTH] = land[1, :, 60:]
    assert detect_change(pair)[:60, :LAND_WIDTH].mean() > 0.85
