import math
import pickle

import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks import moved
from raycd.aligners.protocol import RELIABLE, nodes
from raycd.aligners.tie_points import TiePoints

SIDE = 320


def land(seed=0, grain=1.5, side=SIDE, bands=3):
    noise = np.random.default_rng(seed).normal(size=(bands, side, side))
    image = ndimage.gaussian_filter(noise, (0, grain, grain), mode="wrap")
    return torch.tensor(image / image.std()).float()


def polygons():
    rng, image = np.random.default_rng(0), torch.zeros(3, SIDE, SIDE)
    for top, left, height, width in rng.integers([0, 0, 10, 10], [SIDE, SIDE, 60, 60], (40, 4)):
        image[:, top : top + height, left : left + width] = rng.normal()
    return image


def chequers():
    return (moved.positions((SIDE, SIDE)) // 6).sum(0, keepdim=True).expand(3, -1, -1) % 2


def constant(dx, dy, side=SIDE):
    return torch.tensor([dx, dy]).float()[:, None, None].expand(2, side, side)


def flow(before, after, clear=True, clear_before=True, max_shift=32, bands=None):
    aligner = TiePoints(bands or tuple(str(n + 1) for n in range(len(before))), max_shift)

    def apply_mask(image, mask):
        mask = torch.ones(image.shape[1:], dtype=torch.bool) & mask
        return image.where(mask, torch.nan), mask

    return aligner.match_images(*apply_mask(before, clear_before), *apply_mask(after, clear))


def miss(found, truth):
    return torch.hypot(*(moved.dense(found.shift, truth.shape) - truth))


def assert_unmatched(found):
    assert not found.shift.any() and not found.support.any() and math.isnan(found.residual)


@pytest.mark.parametrize(
    ("dx", "dy", "max_shift"), [(3, -5, 32), (-32, 31, 32), (1, -2, 2), (-150, 90, 200)]
)
def test_whole_pixel_offset_has_the_documented_sign_and_axes(dx, dy, max_shift):
    before = land()
    after = before.roll((dy, dx), (1, 2))  # after(p + shift) = before(p)
    found = flow(before, after, max_shift=max_shift)
    assert miss(found, constant(dx, dy)).max() < 0.02


def test_a_tenth_of_a_pixel_is_found():
    truth = constant(0.1, 0)
    assert miss(flow(land(), *moved.move(land(), truth)), truth).max() < 0.03


def test_wave_is_followed_through_reversed_contrast_and_other_units():
    truth = moved.wave((512, 512), 20, 3, seed=1)
    after, clear = moved.move(land(side=512), truth)
    found = flow(land(side=512) * 1e-3, 4000 - 300 * after, clear)
    assert moved.error(moved.dense(found.shift, truth.shape), truth) < 0.15
    assert (found.support >= RELIABLE).float().mean() > 0.9
    assert found.residual < 0.15


@pytest.mark.parametrize("noise", [0, 0.03, 0.3])
@pytest.mark.parametrize(
    "before",
    [land(), land(grain=0), land(grain=6), polygons(), chequers(), land(side=96)],
    ids=["land", "white", "smooth", "polygons", "chequers", "small"],
)
def test_images_in_register_get_exactly_no_shift(before, noise):
    side = before.shape[-1]
    after = 1.3 * before + 2 + noise * land(7, grain=0, side=side)
    after[:, side // 2 : -side // 4, side // 2 : -side // 8] += 3
    clear = torch.ones(side, side, dtype=torch.bool)
    clear[: side // 3, : side // 2] = False
    found = flow(before, after, clear)
    assert not found.shift.any()
    assert found.support.max() >= RELIABLE


@pytest.mark.parametrize("step", [2, 5, 20])
@pytest.mark.parametrize("offset", [0, 2.4])
def test_moved_object_does_not_bend_the_field(step, offset):
    after, truth = land(), constant(offset, -offset)
    after[:, 100:220, 80:200] = land().roll(step, 2)[:, 100:220, 80:200]
    assert miss(flow(land(), *moved.move(after, truth)), truth).max() < 0.1


@pytest.mark.parametrize("lost", ["clouded", "changed"])
def test_rest_is_aligned_and_the_lost_part_flagged(lost):
    truth = moved.wave((512, 512), 6, 1, seed=2)
    after, clear = moved.move(land(side=512), truth)
    if lost == "clouded":
        clear[:, :256] = False
    else:
        after[:, :, :171] = land(1, side=512)[:, :, :171]
    found = flow(land(side=512), after, clear)
    assert miss(found, truth)[:, 270:].mean() < 0.12
    assert miss(found, truth).max() < 3
    assert (found.support[:, :3] < RELIABLE).all()
    assert (found.support[1:-1, 9:] >= RELIABLE).all()


def test_holes_in_the_same_place_do_not_hold_the_shift_at_zero():
    truth, holes = constant(2.5, -1.3), land(5, grain=4)[0] > 0.3
    after, clear = moved.move(land(), truth)
    assert miss(flow(land(), after, clear & ~holes, ~holes), truth).mean() < 0.1
    assert_unmatched(flow(land(), land(1), ~holes, ~holes))


def test_pattern_on_water_is_ignored():
    before, truth = 0.2 + 0.02 * land(bands=2), constant(-2, 3)
    after, clear = moved.move(before, truth)
    for image, drift in (before, 0), (after, 9):
        swell = 1 + 0.1 * land(3, bands=1).roll(drift, 2)[:, :, :220]
        image[:, :, :220] = swell * torch.tensor([0.06, 0.01])[:, None, None]
    assert miss(flow(before, after, clear, bands=("green", "nir")), truth).mean() < 0.2


@pytest.mark.parametrize(
    ("before", "after", "clear"),
    [
        (land(0, grain=0), land(1, grain=0), True),
        (land(0), land(1), True),
        (land(), torch.zeros(3, SIDE, SIDE), True),
        (torch.ones(3, SIDE, SIDE), torch.ones(3, SIDE, SIDE), True),
        (land(), land(), False),
        (land(), land().roll(60, 1), True),
    ],
    ids=["noise", "unrelated", "one blank", "both blank", "all cloud", "beyond max_shift"],
)
def test_what_cannot_be_matched_is_flagged_and_left_alone(before, after, clear):
    assert_unmatched(flow(before, after, clear))


@pytest.mark.parametrize("max_shift", [0, 1, 500])
@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (300, 3), (12, 12), (13, 320), (33, 65)])
def test_any_size_gives_a_field_on_its_nodes(shape, max_shift):
    image = land(bands=2)[:, : shape[0], : shape[1]]
    found = flow(image, image, max_shift=max_shift, bands=("green", "nir"))
    assert found.shift.shape == (2, *found.support.shape) == (2, nodes(shape[0]), nodes(shape[1]))
    assert not found.shift.any() and found.support.isfinite().all()


def test_aligner_survives_pickling():
    assert pickle.loads(pickle.dumps(TiePoints(("red",), 8))) == TiePoints(("red",), 8)


@pytest.mark.parametrize(("load", "offset", "wave", "limit"), [
    (moved.oscd_bands, 8, 1.5, 0.15), (moved.sztaki, 24, 4, 0.8),
])  # fmt: skip
def test_known_field_is_recovered_on_a_real_pair(data, load, offset, wave, limit):
    pair = next(load(data))
    truth = moved.wave(pair.after.shape, offset, wave, seed=0)
    own, found = flow(pair.before, pair.after), flow(pair.before, *moved.move(pair.after, truth))
    expected = moved.compose(truth, moved.dense(own.shift, truth.shape))
    assert moved.error(moved.dense(found.shift, truth.shape), expected) < limit
    assert (own.support >= RELIABLE).float().mean() > 0.95


def test_unrelated_real_places_do_not_lock(data):
    pairs = moved.sztaki(data)
    assert_unmatched(flow(next(pairs).before, next(pairs).after))


@pytest.mark.parametrize("seed", [1, 4])
def test_cloud_edges_do_not_bend_the_field_of_smooth_ground(seed):
    rng = np.random.default_rng(seed)
    ground = ndimage.gaussian_filter(rng.normal(size=(4, 1000, 1000)), (0, 4, 4)) * 3 + 1
    clear = ndimage.gaussian_filter(rng.normal(size=(2, 125, 125)), (0, 12.5, 12.5)) > 0
    clear = torch.tensor(clear.repeat(8, 1).repeat(8, 2))
    dates = torch.tensor(ground + rng.normal(0, 0.01, (2, *ground.shape))).float()
    flow = TiePoints(tuple("abcd"), 32).match_images(dates[0], clear[0], dates[1], clear[1])
    assert flow.support.max() >= RELIABLE
    assert not flow.shift.any()
