import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from urllib.error import URLError

import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from raycd.aligners import roma
from raycd.aligners.dense import Frame, inside, positions
from raycd.aligners.roma import DINOV2, OUTDOOR, RoMa, converted
from raycd.core import errors
from raycd.core.errors import JobError
from tests.aligners import roma_weights
from tests.needs import need

SHAPE = (40, 70)
MATRIX, OFFSET = torch.tensor([[1.05, -0.2], [0.15, 0.95]]), torch.tensor([4.0, -6.5])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty torch hub cache, and no way to download."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("online"))
    OUTDOOR.cached.parent.mkdir(parents=True)
    return OUTDOOR.cached.parent


@pytest.fixture(scope="module", autouse=True)
def weights(tmp_path_factory):
    need(find_spec("romatch"), "the extra `roma` is not installed")
    return roma_weights.save(tmp_path_factory.mktemp("roma"))


@pytest.fixture(scope="module")
def network(weights):
    """As romatch's users have it, with the helpers for its coordinates."""
    recipe = RoMa.find(str(weights))
    return roma.skeleton(recipe.own.state(), recipe.backbone.state(), 560, 864)


def small(weights):
    return replace(RoMa.find(weights and str(weights)), coarse=28, fine=32)


def frame(seed=0, shape=SHAPE):
    pixels = torch.rand(3, *shape, generator=torch.Generator().manual_seed(seed))
    return Frame(pixels, torch.ones(shape, dtype=torch.bool))


def known_warp(network, side):
    """What a perfect RoMa returns for MATRIX and OFFSET. Its pixels' centres are at halves."""
    axis = torch.linspace(-1 + 1 / side, 1 - 1 / side, side)
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)
    places = network.to_pixel_coordinates(grid, *SHAPE) - 0.5
    ends = places @ MATRIX.T + OFFSET + 0.5, (places - OFFSET) @ MATRIX.inverse().T + 0.5
    there, back = network.to_normalized_coordinates(ends, *SHAPE, *SHAPE)
    warp = torch.cat([torch.cat([grid, there], -1), torch.cat([back, grid], -1)], 1)
    return warp.clamp(-1, 1), 0.8 * (warp.abs() <= 1).all(-1)


@pytest.mark.parametrize("side", [96, 864])
def test_known_warp_is_converted_exactly(network, side):
    flow = converted(*known_warp(network, side), frame(), frame())
    start = positions(flow.shift)
    end = torch.einsum("ij,jyx->iyx", MATRIX, start) + OFFSET[:, None, None]
    seen = flow.certainty > 0
    assert (start + flow.shift - end)[:, seen].abs().max() < 1e-3
    assert not seen[~inside(end, seen)].any()
    assert ((flow.certainty - 0.8).abs() < 1e-3).sum() > 0.95 * inside(end, seen).sum()


def test_match_that_does_not_lead_back_has_no_certainty(network):
    warp, certainty = known_warp(network, 96)
    warp[:48, 96:, 0] += 0.2  # 7 px, from the upper half of the moving frame
    flow = converted(warp, certainty, frame(), frame())
    row = (positions(flow.shift) + flow.shift)[1]
    assert not flow.certainty[(row < 18) & (positions(row)[0] < 60)].any()
    assert flow.certainty[row > 22].median() == pytest.approx(0.8, abs=1e-3)


def test_mask_at_either_end_of_a_match_leaves_no_certainty(network):
    first, second = frame(), frame()
    first.clear[:, :20] = second.clear[:, 50:] = False
    flow = converted(*known_warp(network, 96), first, second)
    column = (positions(flow.shift) + flow.shift)[0]
    assert not flow.certainty[~first.clear | (column > 49.1)].any()
    assert flow.certainty[15:30, 22:40].min() > 0.79


def test_flow_is_that_of_romatch_loaded_and_called_in_its_own_way(weights, monkeypatch):
    # Its slow first draw of the weights is overwritten anyway.
    for name in ("kaiming_uniform_", "kaiming_normal_", "normal_", "_no_grad_trunc_normal_"):
        monkeypatch.setattr(torch.nn.init, name, lambda tensor, *_, **__: tensor)
    states = (torch.load(weights / file.name) for file in (OUTDOOR, DINOV2))
    theirs = roma.romatch().roma_outdoor("cpu", *states, 28, 28, use_custom_corr=False)
    pixels = [(frame(seed, (28, 28)).pixels * 255).byte() for seed in (0, 1)]
    warp, certainty = theirs.match(*(Image.fromarray(p.permute(1, 2, 0).numpy()) for p in pixels))
    start, end = theirs.to_pixel_coordinates(warp[0, :, :28], 28, 28, 28, 28)

    pair = [Frame(p / 255, torch.ones(28, 28, dtype=torch.bool)) for p in pixels]
    flow = replace(small(weights), fine=28).load("cpu").match(*pair)
    torch.testing.assert_close(flow.shift, (end - start).permute(2, 0, 1), atol=1e-3, rtol=0)
    assert flow.certainty.any() and (flow.certainty <= certainty[0, :, :28] + 1e-4).all()


def test_matching_is_repeatable_in_threads_and_leaves_no_trace(weights, capfd, recwarn):
    before = torch.get_rng_state()
    matcher = pickle.loads(pickle.dumps(small(weights))).load("cpu")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(matcher.match, [frame(0)] * 2, [frame(1)] * 2)
    assert first.shift.shape == (2, *SHAPE) and first.shift.isfinite().all() and first.shift.any()
    assert first.shift.equal(second.shift) and first.certainty.equal(second.certainty)
    assert torch.get_rng_state().equal(before)
    assert capfd.readouterr() == ("", "") and not recwarn.list


def test_frames_with_nothing_to_match_have_no_certainty(weights):
    matcher, good = small(weights).load("cpu"), frame()
    for bad in Frame(good.pixels * 0, good.clear), Frame(good.pixels, ~good.clear):
        assert not matcher.match(good, bad).certainty.any()
        assert not matcher.match(bad, good).certainty.any()
    assert matcher.match(frame(0, (1, 3)), frame(1, (1, 3))).shift.shape == (2, 1, 3)


def test_operations_are_those_that_torch_counts(weights, network):
    network.train(False)
    coarse, fine = (torch.empty(1, 3, side, side, device="meta") for side in (560, 864))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        found = network.forward_symmetric({"im_A": coarse, "im_B": coarse})[1]
        network.forward_symmetric({"im_A": fine, "im_B": fine, "corresps": found}, upsample=True)
    assert RoMa.find(str(weights)).flops(256) == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_finding_loads_no_matcher_and_loading_no_opencv_or_tracker(weights):
    script = f"""
import sys
import raycd.aligners.keypoints
from raycd.aligners.roma import RoMa
recipe = RoMa.find({str(weights)!r})
assert not {{"romatch", "kornia"}} & set(sys.modules)
recipe.load("cpu")
assert not {{"cv2", "wandb", "albumentations"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_digest_follows_weights_and_settings_but_not_the_path(weights, cache, tmp_path):
    recipe = RoMa.find(str(weights))
    shutil.copy(weights / OUTDOOR.name, tmp_path / "mine.pth")
    shutil.copy(weights / DINOV2.name, cache)
    for path in weights / OUTDOOR.name, weights / DINOV2.name, tmp_path / "mine.pth":
        assert RoMa.find(str(path)).digest == recipe.digest
    other = RoMa.find(str(roma_weights.save(tmp_path / "other", seed=1)))
    recipes = [recipe, replace(recipe, own=other.own), replace(recipe, backbone=other.backbone)]
    assert len({each.digest for each in [*recipes, replace(recipe, fine=560)]}) == 4


def test_published_weights_are_downloaded_once_on_each_node(weights, monkeypatch, tmp_path):
    asked = []

    def download(url, target, progress):
        asked.append(url)
        shutil.copy(weights / Path(url).name, target)

    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    recipe = small(None)
    assert small(None).digest == recipe.digest == small(weights).digest
    urls = roma.romatch().models.model_zoo.weight_urls
    assert asked == [urls["romatch"]["outdoor"], urls["dinov2"]]
    shutil.rmtree(tmp_path / "torch")
    recipe.load("cpu")
    assert len(asked) == 4


def refusal(weights, fact):
    with pytest.raises(JobError, match=fact) as caught:
        small(weights).load("cpu")
    for part in OUTDOOR.url, DINOV2.url, "align: {name: roma, weights: PATH}":
        assert part in str(caught.value)


def test_weights_out_of_reach_give_the_remedy(monkeypatch):
    def download(*_, **__):
        raise URLError("no route")

    refusal(None, "HF_HUB_OFFLINE")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    refusal(None, "could not be downloaded.*no route")


def test_missing_damaged_and_wrong_files_give_the_remedy(weights, tmp_path):
    file = tmp_path / OUTDOOR.name
    refusal(tmp_path, "RoMa's weights are not at")
    shutil.copy(weights / OUTDOOR.name, file)
    refusal(tmp_path, "DINOv2.*weights are not at")
    shutil.copy(weights / DINOV2.name, tmp_path)
    for content in b"", b"<html>Not found</html>", file.read_bytes()[:100_000]:
        file.write_bytes(content)
        refusal(file, "is damaged")
    torch.save({"code": Path("not weights")}, file)
    refusal(file, "is no PyTorch file of weights")
    shutil.copy(weights / DINOV2.name, file)
    refusal(file, "does not hold RoMa's weights")
    torch.save({OUTDOOR.key: torch.zeros(1).expand(OUTDOOR.shape)}, file)
    refusal(file, "does not fit")


def test_weights_that_changed_since_the_plan_are_refused(tmp_path):
    recipe = small(roma_weights.save(tmp_path))
    roma_weights.save(tmp_path, seed=1)
    with pytest.raises(JobError, match="not the file that the job started with"):
        recipe.load("cpu")


def test_missing_extra_gives_the_command(weights, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(JobError, match=r"pip install '.\[roma\]'"):
        RoMa.find(str(weights))
