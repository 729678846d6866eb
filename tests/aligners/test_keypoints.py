import cmath
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from kornia.feature import LoFTR
from kornia.feature.loftr.loftr import urls
from torch.utils.flop_counter import FlopCounterMode

from raycd.aligners import keypoints
from raycd.aligners.dense import Frame, at, inside, positions
from raycd.aligners.keypoints import OUTDOOR, Keypoints
from raycd.core.errors import JobError

SHAPE = (112, 144)
SIFT = Keypoints.find().load("cpu")


def ground(seed):
    generator = torch.Generator().manual_seed(seed)
    layers = (torch.randn(1, 3, n, n, generator=generator) for n in (20, 40, 80, 160))
    return sum(F.interpolate(layer, 320, mode="bicubic")[0] for layer in layers)


def pair(degrees=0, scale=1, offset=0j, shape=SHAPE, seeds=(0, 0)):
    """Two frames, and the true shift between them."""
    turn = cmath.rect(scale, math.radians(degrees))
    clear = torch.ones(shape, dtype=torch.bool)
    places = torch.complex(*positions(clear)) - complex(shape[1] // 2, shape[0] // 2)

    def planes(values):
        return torch.stack([values.real, values.imag])

    views = places, (places - offset) / turn
    frames = (
        Frame.of(at(ground(seed), planes(view) + 160), clear.clone())
        for seed, view in zip(seeds, views, strict=True)
    )
    return *frames, planes(places * turn + offset - places)


def error(flow, truth):
    return torch.hypot(*(flow.shift - truth)).mean()


def masked(frame, clear):
    return Frame.of(frame.pixels, clear)


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Untrained, but with norms set so that equal patches match, as they do 8 px apart."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        network = LoFTR(pretrained=None)
        for name, values in network.named_parameters():
            if name.startswith("loftr_") and "norm2" in name:
                values.zero_()
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        network.backbone(pair()[0].pixels.mean(0)[None, None])
    path = tmp_path_factory.mktemp("loftr") / OUTDOOR.name
    torch.save({"state_dict": network.state_dict(prefix="matcher.")}, path)
    return path


@pytest.fixture(scope="module")
def loftr(weights):
    return Keypoints.find("loftr", str(weights)).load("cpu")


@pytest.mark.parametrize("warp", [(0, 1, 3.3 - 7.6j), (20, 1.15, 16j), (-135, 0.8, 5)])
def test_sift_recovers_a_known_warp(warp):
    first, second, truth = pair(*warp)
    flow = SIFT.match(first, second)
    assert error(flow, truth) < 0.15
    within = inside(positions(truth) + flow.shift, truth)
    assert flow.certainty[within].mean() > 0.9 and not flow.certainty[~within].any()


def test_large_frames_are_matched_reduced_and_answered_in_their_own_pixels(monkeypatch):
    monkeypatch.setattr(keypoints._SIFT, "largest", 128)
    first, second, truth = pair(160, 1, 9 - 4j, (151, 240))
    assert error(SIFT.match(first, second), truth) < 0.25


def test_certainty_is_only_where_matches_bear_the_fit_out():
    first, second, truth = pair(5, 1, 2j, (112, 224))
    second.pixels[..., 100:] = pair(shape=(112, 224), seeds=(1, 1))[0].pixels[..., 100:]
    flow = SIFT.match(first, second)
    assert error(flow, truth) < 0.5
    assert flow.certainty[20:90, 20:80].min() > 0.9 and not flow.certainty[:, 180:].any()


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_unrelated_images_have_no_certainty_even_under_one_mask(seed):
    first, second, _ = pair(seeds=(0, seed))
    assert not SIFT.match(first, second).certainty.any()
    # The holes are bright in both, so they are all that the two have in common.
    clear = ground(9)[0, : SHAPE[0], : SHAPE[1]] < 2.5
    holed = [(frame.pixels / 4).where(clear, 1) for frame in (first, second)]
    assert SIFT.match(*(Frame(pixels, first.clear) for pixels in holed)).certainty.any()
    assert not SIFT.match(*(Frame(pixels, clear) for pixels in holed)).certainty.any()


def test_clear_part_of_a_masked_pair_is_matched():
    first, second, truth = pair(10, 1, 4)
    first.clear[:40] = second.clear[:, 110:] = False
    flow = SIFT.match(masked(first, first.clear), masked(second, second.clear))
    assert error(flow, truth) < 0.25
    assert flow.certainty[60:90, 30:90].min() > 0.9
    assert not flow.certainty[~first.clear | ((positions(truth) + truth)[0] > 110)].any()


def test_loftr_recovers_a_shift_and_refuses_unrelated_images(loftr):
    first, second, truth = pair(offset=16 - 8j)
    flow = loftr.match(first, second)
    assert error(flow, truth) < 1 and flow.certainty[40:80, 40:90].min() > 0.9
    assert not loftr.match(*pair(seeds=(0, 1))[:2]).certainty.any()
    fine = (positions(truth) % 12 != 0).any(0)
    assert not loftr.match(masked(first, fine), second).certainty.any()


@pytest.mark.parametrize("kind", keypoints.KINDS)
def test_any_frame_gives_a_finite_flow(kind, loftr):
    matcher = loftr if kind == "loftr" else SIFT
    for shape in (1, 1), (5, 90), (33, 47):
        flow = matcher.match(*pair(shape=shape)[:2])
        assert flow.shift.shape == (2, *shape) and flow.shift.isfinite().all()
    good = pair(shape=(40, 48))[0]
    ramp = Frame.of(positions(good.clear)[:1], good.clear)
    nearly = masked(good, positions(good.clear).sum(0) < 3)
    for bad in Frame(good.pixels * 0, good.clear), masked(good, ~good.clear), ramp, nearly:
        assert not matcher.match(good, bad).certainty.any()
        assert not matcher.match(bad, bad).certainty.any()


@pytest.mark.parametrize("kind", keypoints.KINDS)
def test_matching_is_repeatable_in_threads_and_leaves_no_trace(kind, weights, capfd, recwarn):
    first, second, _ = pair(offset=8, shape=(96, 96))
    before = torch.get_rng_state()
    recipe = Keypoints.find(kind, str(weights) if kind == "loftr" else None)
    matcher = pickle.loads(pickle.dumps(recipe)).load("cpu")
    with ThreadPoolExecutor(2) as pool:
        one, two = pool.map(matcher.match, [first] * 2, [second] * 2)
    assert one.certainty.any() and one.shift.equal(two.shift) and one.certainty.equal(two.certainty)
    assert torch.get_rng_state().equal(before)
    assert capfd.readouterr() == ("", "") and not recwarn.list


def test_operations_are_a_close_bound_on_those_that_torch_counts(weights, loftr):
    with FlopCounterMode(display=False) as counter:
        loftr.match(*pair(shape=(96, 96))[:2])
    assert 0.75 < counter.get_total_flops() / Keypoints.find("loftr", str(weights)).flops(96) <= 1
    assert Keypoints.find().flops(256) == 0


def test_digest_follows_the_weights_but_not_the_path(weights, tmp_path):
    OUTDOOR.cached.parent.mkdir(parents=True)
    OUTDOOR.cached.symlink_to(weights)
    assert OUTDOOR.url in urls["outdoor"]
    torch.save({OUTDOOR.key: torch.zeros(OUTDOOR.shape)}, tmp_path / "other.pt")
    paths = None, str(weights), str(weights.parent), str(tmp_path / "other.pt")
    *same, other = (Keypoints.find("loftr", path).digest for path in paths)
    assert len(set(same)) == 1 and len({same[0], other, Keypoints.find().digest}) == 3


def test_wrong_settings_and_files_give_the_remedy(tmp_path):
    torch.save({OUTDOOR.key: torch.zeros(OUTDOOR.shape)}, tmp_path / "part.pt")
    for kind, path, message in [
        ("orb", None, "Choose sift or loftr"),
        ("sift", "file", "takes no weights"),
        ("loftr", None, f"HF_HUB_OFFLINE.*{OUTDOOR.url}.*weights: PATH"),
        ("loftr", str(tmp_path), "are not at.*weights: PATH"),
        ("loftr", str(tmp_path / "part.pt"), "does not fit.*weights: PATH"),
    ]:
        with pytest.raises(JobError, match=message):
            Keypoints.find(kind, path).load("cpu")
