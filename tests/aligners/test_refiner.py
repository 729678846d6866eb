"""Both refiners on known warps. Untrained descriptors are enough to match one date with itself."""

import pytest
import torch

from raycd.aligners import refiner
from raycd.aligners.dense import Dense, Frame
from raycd.aligners.protocol import RELIABLE
from raycd.training import moving
from tests.aligners.refiners import untrained
from tests.engine.test_alignment import land, view
from tests.networks.folders import ACCESS


@pytest.fixture(scope="module", params=["small", "paper"])
def either(request, tmp_path_factory):
    return load(untrained(tmp_path_factory.mktemp("refiner"), request.param))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return load(untrained(tmp_path_factory.mktemp("refiner")))


def load(folder):
    return refiner.find(str(folder), ACCESS).load("cpu")


def frame(pixels):
    pixels = torch.as_tensor(pixels)
    return Frame.of(pixels, torch.ones_like(pixels[0], dtype=torch.bool))


def moved(seed):
    image = torch.from_numpy(view(land(seed)))
    truth = moving.similarity(image.shape, seed)
    return frame(image), frame(moving.move(image, truth)[0]), truth


@pytest.mark.parametrize("seed", range(2))
def test_a_lost_flow_is_found(small, seed):
    reference, other, truth = moved(seed)
    flow = small.refine(reference, other, Dense.unmatched(reference))
    assert moving.error(0 * truth, truth) > 10
    assert moving.error(flow.shift, truth) < 1
    assert flow.certainty.median() >= RELIABLE


def test_a_rough_flow_is_improved_and_a_right_one_is_left_exact(small):
    reference, other, truth = moved(2)
    sure = torch.ones_like(truth[0])
    assert moving.error(small.refine(reference, other, Dense(truth + 4, sure)).shift, truth) < 0.7
    assert torch.equal(small.refine(reference, other, Dense(truth, sure)).shift, truth)


def test_unrelated_ground_is_not_vouched_for(small):
    reference, other = (frame(view(land(seed))) for seed in (0, 1))
    assert small.refine(reference, other, Dense.unmatched(reference)).certainty.max() < RELIABLE


@pytest.mark.parametrize("shape", [(20, 300), (33, 47), (100, 77)])
def test_any_size_gives_a_finite_flow_with_no_certainty_under_a_mask(either, shape):
    reference = frame(view(land(0, 320))[:, : shape[0], : shape[1]])
    clear = reference.clear.clone()
    clear[:, :8] = False
    flow = either.refine(Frame(reference.pixels, clear), reference, Dense.unmatched(reference))
    assert flow.shift.shape == (2, *shape)
    assert flow.shift.abs().max() < 8
    assert not flow.certainty[:, :8].any()


def test_a_blank_window_keeps_its_flow(either):
    blank = frame(torch.full((3, 64, 64), 0.3))
    given = Dense(torch.full((2, 64, 64), 1.5), torch.zeros(64, 64))
    flow = either.refine(blank, blank, given)
    assert torch.equal(flow.shift, given.shift)
    assert not flow.certainty.any()
