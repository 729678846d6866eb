"""Model folders in the engine."""

import json
import shutil

import numpy as np
import pytest
import torch

import raycd
from raycd.core.errors import JobError
from raycd.networks.fm_changenet import FMChangeNet
from raycd.settings import Storage
from raycd.storage import Access
from tests.archives import as_stack, assert_same_cube, days, weathered, write_tiff
from tests.detectors.running import LARGE, RGB, chosen, detected, loaded
from tests.networks.folders import saved, tiny

STEP = 0.0021  # half a stored step of confidence
PIXELS = np.random.default_rng(0).random((3, 3, 64, 64), np.float32)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: saved(root / name, name) for name in ("fm-changenet", "changeflow")}


@pytest.fixture
def model(models):
    return models["fm-changenet"]


@torch.no_grad()
def in_memory(pixels, model="fm-changenet", **about):
    """The confidence of each step, and then the network's other layers."""
    network, about = tiny(model, **about)
    mean, spread = (torch.tensor(values)[:, None, None] for values in (about.mean, about.spread))
    dates = (torch.tensor(pixels, dtype=torch.float32) - mean) / spread
    output = network.compare(network.encode(dates[:-1]), network.encode(dates[1:]))
    return (about.slope * output[:, 0] + about.bias).sigmoid().numpy(), output[:, 1:].numpy()


def detect(stack, name, args=None, **settings):
    detector = {"name": name, "args": args}
    return raycd.detect(stack, detector=detector, align="none", **settings).compute()


def named(pixels, *bands):
    return as_stack(pixels).assign_coords(band=list(bands))


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_a_run_gives_what_the_network_gave_in_memory(tmp_path, model, engine):
    detector = {"name": model, "args": {"velocity": True}}
    raycd.run(as_stack(PIXELS), tmp_path, detector=detector, align="none", engine=engine)
    cube, (confidence, layers) = raycd.open_cube(tmp_path), in_memory(PIXELS)
    assert confidence.std() > 0.02
    np.testing.assert_allclose(cube.confidence, confidence, atol=STEP)
    np.testing.assert_allclose(cube.velocity, layers[:, 0], atol=1e-4)
    np.testing.assert_array_equal(cube.change, cube.confidence > 0.399)


def test_a_large_grid_gets_the_same_from_onnx_runtime(tmp_path, monkeypatch, model):
    monkeypatch.setenv("RAYCD_CACHE", str(tmp_path))
    detector = loaded(chosen({"name": model, "args": {"velocity": True}}, shape=LARGE))
    found = detected(detector, torch.tensor(PIXELS[:-1]), torch.tensor(PIXELS[1:]))
    confidence, layers = in_memory(PIXELS)
    assert list(tmp_path.glob("onnx/*/compare.onnx"))
    np.testing.assert_allclose(found[:, 0], confidence, atol=1e-4)
    np.testing.assert_allclose(found[:, 1:], layers, atol=1e-4)


def test_a_users_own_network_runs_from_a_bucket(s3):
    own, storage = "tests.models:Siamese", {"endpoint": s3.endpoint}
    url = saved(f"{s3.bucket()}/model", own, Access(Storage(**storage)))
    cube = detect(as_stack(PIXELS), url, {"trust_code": True}, input_storage=storage)
    np.testing.assert_allclose(cube.confidence, in_memory(PIXELS, own)[0], atol=STEP)


@pytest.mark.parametrize("name", ["fm-changenet", "changeflow"])
def test_blocks_and_added_dates_change_nothing(tmp_path, models, name):
    stack = weathered(1, 4, 150, 40, bands=3)  # narrower than a window
    for count in (3, 4):
        raycd.run(stack[:count], tmp_path, detector=models[name], align="none", block=48)
    assert_same_cube(raycd.open_cube(tmp_path), detect(stack, models[name]))


def test_noise_follows_the_windows_place_and_day(models):
    stack = as_stack(np.tile(PIXELS[:1], (3, 1, 1, 2)))
    first, second = detect(stack, models["changeflow"], overlap=0).confidence.values
    assert (first != second).any() and (first[:, :64] != first[:, 64:]).any()
    later = detect(stack[1:], models["changeflow"], overlap=0).confidence.values[0]
    np.testing.assert_array_equal(later, second)


def test_velocity_is_verified_repaired_and_overwritten(tmp_path, model):
    stack, job = weathered(2, 3, 64, 64, bands=3), {"align": "none", "engine": "local"}
    detector = {"name": model, "args": {"velocity": True}}
    raycd.run(stack, tmp_path, detector=detector, **job)
    assert not raycd.status(tmp_path, verify=True).damaged
    (tmp_path / "velocity/c/0/0/0").write_bytes(b"rot")
    assert raycd.status(tmp_path, verify=True).damaged == ("velocity/c/0/0/0",)

    assert raycd.run(stack, tmp_path, detector=detector, **job).blocks_computed == 1
    cube = raycd.open_cube(tmp_path)
    np.testing.assert_array_equal(cube.velocity.isnull(), cube.change.isnull())
    raycd.run(stack, tmp_path, detector=model, overwrite=True, **job)
    assert "velocity" not in raycd.open_cube(tmp_path)
    assert not [path for path in tmp_path.glob("velocity/**/*") if path.is_file()]


def test_the_models_bands_are_picked_in_its_order(model):
    stack = named(PIXELS[:, [2, 1, 0, 0]], "blue", "green", "red", "nir")
    np.testing.assert_allclose(detect(stack, model).confidence, in_memory(PIXELS)[0], atol=STEP)
    with pytest.raises(JobError, match="needs 3: red, green, blue"):
        detect(stack, model, bands="blue,green,red")
    with pytest.raises(JobError, match="needs 3: red, green, blue"):
        detect(named(PIXELS, "red", "green", "nir"), model)


def test_numbered_bands_fit_by_their_count(tmp_path):
    model = saved(tmp_path, bands=("band1", "band2", "band3"))
    cube = detect(named(PIXELS, *RGB), model)
    np.testing.assert_allclose(cube.confidence, in_memory(PIXELS)[0], atol=STEP)
    with pytest.raises(JobError, match="needs 3"):
        detect(as_stack(PIXELS[:, [0, 1, 2, 2]]), model)


def test_the_models_units_hold(tmp_path, model):
    about = {"units": "raw", "mean": (120,) * 3, "spread": (60,) * 3}
    raw, numbers = saved(tmp_path / "raw", **about), (255 * PIXELS).astype(np.uint8)
    cube = detect(as_stack(numbers), raw)
    np.testing.assert_allclose(cube.confidence, in_memory(numbers, **about)[0], atol=STEP)
    with pytest.raises(JobError, match="trained on raw units"):
        detect(as_stack(numbers), raw, units="physical")
    with pytest.raises(JobError, match="Set scale"):
        detect(as_stack(numbers.astype(np.uint16)), model)


@pytest.mark.parametrize(("metres", "noted"), [(0.5, True), (12, False), (None, False)])
def test_a_very_different_pixel_is_pointed_out(tmp_path, caplog, metres, noted):
    model = saved(tmp_path / "model", "tests.models:Siamese", pixel_metres=metres)
    with caplog.at_level("INFO", "raycd"):
        raycd.run(as_stack(PIXELS), tmp_path / "out", detector=model, align="none")
    assert ("pixel size of 0.5 m, and these pixels are 10 m" in caplog.text) == noted


def test_labelled_pairs_are_scored_with_a_folder(tmp_path, model):
    for part, pixels in zip("AB", PIXELS, strict=False):
        write_tiff(tmp_path / part / "one.tif", pixels)
    change = detect(as_stack(PIXELS[:2], times=days(2)), model).change.values
    write_tiff(tmp_path / "label/one.tif", change.astype(np.uint8))
    assert raycd.evaluate(tmp_path, detector=model, align="none").f1 == 1


@pytest.mark.parametrize(
    ("name", "args", "settings", "message"),
    [
        ("changeflow", {"velocity": True}, {}, "It takes: steps, samples"),
        ("fm-changenet", {}, {"window": 100}, "multiple of 32"),
        ("fm-changenet", {}, {"overlap": 64}, "less than window"),
        ("fm-changenet", {}, {"model_output": "values"}, "no model_output"),
        ("fm-changenet", {"encoder": "resnet50"}, {}, "It takes: times, velocity"),
        ("fm-changenet", {"times": 0}, {}, "times"),
        ("fm-changenet", {"velocity": "no"}, {}, "true or false"),
    ],
)
def test_settings_that_do_not_suit_are_refused(models, name, args, settings, message):
    with pytest.raises(JobError, match=message):
        chosen({"name": models[name], "args": args}, **settings)


def test_a_network_that_is_tied_to_its_window_refuses_another(model, monkeypatch):
    assert chosen(model, window=128).window == 128
    monkeypatch.setattr(FMChangeNet, "free_window", False)
    with pytest.raises(JobError, match="only on the windows of 64 px"):
        chosen(model, window=128)


def test_identity_covers_weights_config_and_args_but_not_the_place(tmp_path, model):
    def identity(name, **args):
        return json.dumps(chosen({"name": str(name), "args": args}).identity)

    assert identity(shutil.copytree(model, tmp_path / "copy"), trust_code=True) == identity(model)
    others = [
        identity(model),
        identity(model, times=1),
        identity(model, velocity=True),
        identity(saved(tmp_path / "weights", seed=1)),
        identity(saved(tmp_path / "config", bias=1)),
    ]
    assert len(set(others)) == len(others)
