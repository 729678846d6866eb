"""Bridges, matchers and the refiner inside jobs, and in `raycd align`."""

import json
import logging
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import raycd
from raycd.aligners import roma
from raycd.aligners.bridges import CrossFade
from raycd.aligners.dense import Dense, positions
from raycd.aligners.refiner import Trained
from raycd.aligners.roma import RoMa
from raycd.aligners.tie_matcher import TieMatcher
from raycd.cli import app
from raycd.pipeline.alignment import tiles
from tests.aligners import roma_weights
from tests.aligners.diffusion import tiny_pipeline
from tests.aligners.refiners import untrained
from tests.archives import as_stack, assert_same_cube, write_tiff
from tests.engine.models import Difference, Echo
from tests.engine.test_alignment import land, view

SIFT = {"name": "match", "matcher": "sift"}
ECHO = {"detector": Echo(), "model_output": "values", "overlap": 0}


@pytest.fixture(scope="module")
def morph(tmp_path_factory):
    model = tiny_pipeline(tmp_path_factory.mktemp("diffusion"))
    return {"name": "morph", "model": str(model), "steps": 2, "lora_steps": 1, "frames": 3}


@pytest.fixture
def bridged(monkeypatch):
    """The first frame of every cross-fade that is made."""
    made, frames = [], CrossFade.frames
    monkeypatch.setattr(CrossFade, "frames", lambda *args: made.append(args[1]) or frames(*args))
    return made


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def miss(shift, degrees, side=256, step=32):
    """The mean distance from a turn about the centre, over the middle of the image."""
    y, x = np.mgrid[:side:step, :side:step] - (side - 1) / 2
    truth = (x + 1j * y) * (np.exp(1j * np.radians(degrees)) - 1)
    dx, dy = np.asarray(shift)
    return np.abs(dx + 1j * dy - truth)[np.hypot(x, y) < side / 2.5].mean()


def turned(*angles, side=256):
    ground = land(2, side)
    return np.stack([view(ground, degrees=degrees) for degrees in angles])


def test_real_dates_bridge_a_turn_that_the_first_try_loses():
    stack = as_stack(turned(0, 30, 60, 90))
    plain = raycd.detect(stack, align="match", **ECHO)
    cube = raycd.detect(stack, align={"name": "match", "bridge": "dates"}, **ECHO).compute()
    assert miss(plain["shift"][-1], 90) > 30
    assert [miss(cube["shift"][n], 30 * (n + 1)) < 0.3 for n in range(3)] == [True] * 3
    assert (cube.quality[-1, 80:176, 80:176] == 0).all()


def test_only_windows_where_tie_points_fail_get_a_second_try(bridged):
    before = view(land(0, 640))
    after = np.roll(before, (2, 3), axis=(1, 2))
    fade = {"name": "match", "bridge": "fade", "frames": 3}
    assert raycd.align(before, after, align=fade).identical(
        raycd.align(before, after, align="match")
    )
    assert not bridged

    after[:, :256, :256] = view(land(1))
    fit, plain = (raycd.align(before, after, align=align) for align in (fade, "match"))
    assert len(bridged) == 1
    np.testing.assert_array_equal(fit["shift"], plain["shift"])


def test_the_margin_around_a_georeferenced_pair_adds_no_windows(tmp_path, bridged):
    paths = [write_tiff(tmp_path / f"{n}.tif", image) for n, image in enumerate(turned(0, 2))]
    fit = raycd.align(*paths, align=SIFT | {"bridge": "fade", "frames": 3, "everywhere": True})
    assert [bool(frame.clear.all()) for frame in bridged] == [True]
    assert miss(fit["shift"], 2, step=1) < 0.3


def test_a_confident_wrong_flow_is_not_kept(monkeypatch):
    def wrong(self, reference, moving):
        return Dense(torch.full_like(reference.pixels[:2], 9), torch.ones_like(moving.pixels[0]))

    monkeypatch.setattr(TieMatcher, "match", wrong)
    pair = view(land(0)), view(land(1))
    fit = raycd.align(*pair, align={"matcher": "ties"})
    assert not fit["shift"].any()
    assert not fit.reliable.any()
    taken = raycd.align(*pair, align={"matcher": "ties", "everywhere": True})
    np.testing.assert_allclose(taken["shift"], 9, atol=0.1)
    assert not taken.reliable.any()


def test_windows_blend_into_one_field_and_the_split_never_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "SIDE", 300)
    stack = as_stack(turned(0, 6, side=480))
    job = {"detector": Difference(), "align": {"matcher": "ties", "everywhere": True}}
    raycd.run(stack, tmp_path, block=130, engine="local", workers=2, **job)

    cube, whole = raycd.open_cube(tmp_path), raycd.detect(stack, **job).compute()
    assert_same_cube(cube, whole)
    np.testing.assert_allclose(cube["shift"], whole["shift"], atol=1e-3)
    assert miss(cube["shift"][0], 6, 480) < 0.2
    assert np.abs(cube["shift"].diff("tie_x", 2)).max() < 1


def test_a_refiner_follows_any_aligner_and_the_split_never_shows(tmp_path):
    stack = as_stack(turned(0, 16, side=320))
    folder = str(untrained(tmp_path / "refiner"))
    job = {"detector": Difference(), "align": {"name": "none", "refiner": folder}}
    raycd.run(stack, tmp_path / "cube", block=130, engine="local", workers=2, **job)

    cube = raycd.open_cube(tmp_path / "cube")
    assert_same_cube(cube, raycd.detect(stack, **job).compute())
    assert miss(cube["shift"][0], 16, 320) < 1


def test_a_refiner_moves_nothing_on_unrelated_ground(tmp_path):
    align = {"name": "match", "refiner": str(untrained(tmp_path))}
    fit = raycd.align(view(land(0)), view(land(1)), align=align)
    assert not fit["shift"].any()
    assert not fit.reliable.any()
    assert "residual" not in fit.attrs


def test_a_refiner_that_is_sure_of_a_speck_moves_nothing(tmp_path, monkeypatch):
    def speck(self, reference, moving, flow):
        certainty = torch.zeros_like(flow.certainty)
        certainty[100:120, 100:120] = 1
        return Dense(flow.shift + 2, certainty)

    monkeypatch.setattr(Trained, "refine", speck)
    align = {"name": "none", "refiner": str(untrained(tmp_path))}
    assert not raycd.align(*turned(0, 0), align=align)["shift"].any()


@pytest.mark.parametrize(("ground", "error"), [(0, 1.5), (1, 9)], ids=["matched", "unrelated"])
def test_a_confident_wrong_refiner_spoils_nothing(tmp_path, monkeypatch, ground, error):
    def off(self, reference, moving, flow):
        return Dense(flow.shift + error, torch.ones_like(flow.certainty))

    monkeypatch.setattr(Trained, "refine", off)
    pair = view(land(0)), view(land(ground), 3)
    fit = raycd.align(*pair, align={"refiner": str(untrained(tmp_path))})
    assert fit.identical(raycd.align(*pair))


def test_roma_runs_in_a_job_and_its_untrained_guess_is_not_kept(tmp_path, monkeypatch):
    find = RoMa.find
    monkeypatch.setattr(RoMa, "find", lambda path: replace(find(path), coarse=28, fine=32))
    align = {"name": "roma", "weights": str(roma_weights.save(tmp_path))}
    stack = as_stack(np.stack([view(land(seed, 96)) for seed in (0, 1)]))
    flows, converted = [], roma.converted
    monkeypatch.setattr(roma, "converted", lambda *args: flows.append(converted(*args)) or flows[0])
    assert not raycd.detect(stack, align=align, **ECHO)["shift"].any()
    assert len(flows) == 1


def test_a_matcher_finds_a_turn_past_the_search():
    before, after = turned(0, 70)
    fit = raycd.align(before, after, align=SIFT)
    assert miss(fit["shift"], 70, step=1) < 0.3
    assert fit.reliable[80:176, 80:176].all()


def test_a_second_try_can_be_kept_in_the_smallest_window(monkeypatch):
    def right(self, reference, moving):
        here = torch.complex(*positions(reference.clear))
        shift = (here - here.mean()) * (1j - 1)
        return Dense(torch.stack([shift.real, shift.imag]), torch.ones_like(shift.real))

    monkeypatch.setattr(TieMatcher, "match", right)
    before = view(land(0))[:, :64, :64]
    after = np.rot90(before, -1, (1, 2)).copy()
    fit = raycd.align(before, after, align={"matcher": "ties", "window": 64})
    assert miss(fit["shift"], 90, 64, step=1) < 0.3


def test_no_generated_pixel_reaches_the_detector_on_any_engine(tmp_path, morph, caplog):
    stack = as_stack(turned(0, 4, side=96))
    job = {"align": morph | {"everywhere": True}, **ECHO}
    with caplog.at_level(logging.WARNING, "raycd"):
        raycd.run(stack, tmp_path, block=40, engine="ray", workers=1, **job)
    assert "slow on a CPU: 1 window" in caplog.text
    cube = raycd.open_cube(tmp_path)
    np.testing.assert_allclose(cube["values"], raycd.detect(stack, **job)["values"], atol=1e-3)

    # A ramp shows where each pixel came from, and nothing that is generated would be one.
    ramps = np.broadcast_to(np.arange(96, dtype="f4") / 96, (2, 1, 96, 96))
    cube = raycd.detect(as_stack(np.concatenate([ramps, stack.values], 1)), **job).compute()
    dx = cube["shift"][0, 0].interp(tie_y=cube.y, tie_x=cube.x).values
    seen = cube["values"][0].values[:, 24:60, 24:60]
    np.testing.assert_array_equal(seen[0], ramps[0, 0, 24:60, 24:60])
    np.testing.assert_allclose(96 * (seen[1] - seen[0]), dx[24:60, 24:60], atol=0.1)


def test_plan_shows_the_cost_and_the_fingerprint_follows_the_settings(tmp_path, morph):
    paths = [
        write_tiff(tmp_path / f"{2020 + n}.tif", np.zeros((1, 400, 600), "u1")) for n in range(3)
    ]

    def plan(align):
        arguments = [*paths, "--detector", "spectral", "--align", json.dumps(align)]
        return json.loads(cli("plan", *arguments, "--json").stdout), cli("plan", *arguments).stdout

    (facts, text), (longer, _) = plan(morph), plan(morph | {"steps": 4})
    assert facts["second_try"]["windows"] == 2 * 2 * 3
    assert "up to 12 windows" in text
    assert longer["second_try"]["flops"] > facts["second_try"]["flops"] > 0
    assert longer["fingerprint"] != facts["fingerprint"]


@pytest.mark.parametrize("degrees", [3, 80])
def test_the_frames_and_the_flow_are_saved(tmp_path, morph, degrees, caplog):
    pixels = turned(0, degrees, side=128)
    paths = [write_tiff(tmp_path / f"{n}.tif", image) for n, image in enumerate(pixels)]
    command = ["align", *paths, "-o", tmp_path / "out.tif", "--frames", tmp_path / "frames"]
    assert cli(*command, "--align", json.dumps(morph)).exit_code == 0
    frames = sorted((tmp_path / "frames").glob("window-*"))
    assert frames
    assert [path.stem[-2:] for path in frames] == ["00", "01", "02"] * (len(frames) // 3)
    assert np.ptp(Image.open(tmp_path / "frames/flow.png")) > 0
    (tmp_path / "out.tif").unlink()
    assert cli(*command).exit_code == 2
    assert "flow.png exists" in caplog.text
    assert cli(*command, "--overwrite", "--align", "{refiner: ./nowhere}").exit_code == 2
    assert all(path.exists() for path in frames)
    assert cli(*command, "--overwrite").exit_code == 0
    assert len(list((tmp_path / "frames").glob("window-*"))) == 2


@pytest.mark.parametrize(
    ("align", "message"),
    [
        ({"name": "morph", "model": "./nowhere"}, "nowhere"),
        ({"name": "roma", "weights": "nowhere.pth"}, "nowhere.pth"),
        ({"name": "match", "refiner": "./nowhere"}, "nowhere"),
        ({"name": "roma", "model": "roma.pth"}, "weights"),
        ({"name": "match", "frames": 7}, "without a bridge"),
        ({"name": "morph", "bridge": "none", "steps": 2}, "without the morph"),
        ({"name": "none", "bridge": "fade"}, "without alignment"),
        ({"name": "morph", "window": 100}, "multiple of 32"),
        ({"name": "morph", "step": 3}, "Did you mean 'steps'"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(tmp_path, align, message):
    with pytest.raises(raycd.JobError, match=message):
        raycd.run(as_stack(turned(0, 0, side=32)), tmp_path / "cube", align=align)
    assert not (tmp_path / "cube").exists()


@pytest.mark.parametrize(("name", "module"), [("morph", "peft"), ("roma", "romatch")])
def test_a_missing_extra_gives_the_install_command(monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(raycd.JobError, match=rf"pip install '\.\[{name}\]'"):
        raycd.align(*turned(0, 0, side=32), align=name)
