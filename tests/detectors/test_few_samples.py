"""Grids with too few pixels for a radiometric fit."""

import numpy as np
import pytest

import raycd
from tests.archives import as_stack

FOREST, CLEARED = (0.02, 0.03, 0.02, 0.17, 0.07, 0.03), (0.04, 0.06, 0.07, 0.16, 0.21, 0.15)


def test_forest_loss_over_half_of_a_real_tiny_grid_is_found(data):
    cube = raycd.detect(data / "landsat-p035r032-series", start="1997-06-01", end="1999-12-31")
    is_changed = (cube.change == 1).compute()
    in_1999 = is_changed.sel(time="1999").any("time").values.ravel()
    assert in_1999[13:].all()  # these pixels lose 0.5 or more of NBR
    assert not in_1999[:12].any()
    assert is_changed.sel(time="1997").sum() == 0


@pytest.mark.parametrize(("side", "changed_rows"), [(2, 1), (5, 3), (5, 5), (16, 10), (48, 30)])
def test_forest_loss_over_most_of_a_small_grid_is_found_once(side, changed_rows):
    random = np.random.default_rng(0)
    texture = random.uniform(0.9, 1.1, (6, side, side))
    pixels = np.stack([np.array(FOREST)[:, None, None] * texture] * 5)
    pixels[3:, :, :changed_rows] = np.array(CLEARED)[:, None, None] * texture[:, :changed_rows]
    pixels = pixels * random.uniform(0.95, 1.05, (5, 1, 1, 1)) + random.normal(
        0, 0.002, pixels.shape
    )
    stack = as_stack((pixels * 10_000).astype(np.int16))
    change = raycd.detect(stack, scale=1e-4, align="none").change.values == 1
    assert change[2, :changed_rows].all()
    assert not change[2, changed_rows + 1 :].any()
    assert not change[[0, 1, 3]].any()
