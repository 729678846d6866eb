"""Naming a model, carrying it to the workers, and telling it from another."""

import json
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from raycd.core.device import Device
from raycd.core.errors import JobError
from tests import models
from tests.detectors.running import assert_close, chosen, detected, images, loaded, one_by_one

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self, gain=1.0, token=None):
        super().__init__()
        self.layer, self.gain = torch.nn.Conv2d(3, 1, 3, padding=1), gain
        self.mean = torch.tensor(0.5)

    def forward(self, before, after):
        return self.layer(after - before - self.mean) * self.gain

model = Net()
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_net.py").write_text(SOURCE)
    yield tmp_path / "my_net.py"
    sys.modules.pop("my_net", None)


def test_auto_is_spectral_for_coarse_pixels_and_honours_the_job():
    recipe = chosen("auto", metres=10, threshold=0.7, window=48, overlap=16)
    assert recipe.name == "spectral"
    assert (recipe.threshold, recipe.window, recipe.overlap) == (0.7, 48, 16)


@pytest.mark.parametrize(
    ("detector", "message"),
    [
        ("spectrl", "Did you mean 'spectral'"),
        ("resnet", "Choose auto"),
        ("fm-changenet", "Train one first"),
        ("ChangeFlow", "Train one first"),
        ("./no/such/model", "is no model folder"),
        ("best.PTH", "is a checkpoint.*module:callable"),
        ("missing.onnx", "missing.onnx cannot be read"),
        ("missing.py:build", "missing.py cannot be read"),
        ("no_such_module:build", "No module named"),
        ("tests.models:Siamesse", "no attribute 'Siamesse'"),
        ("builtins:dict", "returned a dict"),
        ("torch.nn:Module", "has no forward"),
        ({"name": "tests.models:Siamese", "args": {"depth": 2}}, "argument 'depth'"),
        ({"name": "features", "args": {"encodr": "x"}}, "It takes: history, encoder"),
        ({"name": "spectral", "args": {"level": 1}}, "It takes: history"),
        ({"name": models.Difference(), "args": {"cut": 1}}, "Remove args"),
        (models.Difference, "not a torch.nn.Module"),
    ],
)
def test_a_wrong_name_gets_the_remedy(detector, message):
    with pytest.raises(JobError, match=message):
        chosen(detector)


def test_the_users_object_is_copied_and_left_alone():
    model = models.Convolutional().double()
    model.layers.insert(1, nn.BatchNorm2d(8).double())
    model.layers.insert(2, nn.Dropout())
    model.last = model(*(image.double() for image in images()))  # as training leaves it
    state = {key: value.clone() for key, value in model.state_dict().items()}
    recipe, pair = chosen(model), images()
    recipe.load(Device())
    assert model.training and model.layers[0].weight.is_contiguous()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)

    expected = one_by_one(model.eval().float(), *pair).softmax(1)[:, 1:]
    model.layers[0].weight.data.zero_()
    assert_close(detected(recipe.load(Device()), *pair), expected)


def test_a_local_class_still_sees_its_variables():
    settings = {"cut": 0.1}

    class Local(nn.Module):
        def forward(self, before, after):
            return (after - before)[:, :1] - settings["cut"]

    first = chosen(Local())
    first.load(Device())
    settings["cut"] = 0.2
    assert chosen(Local()).identity != first.identity


def test_an_object_that_cannot_travel_is_refused():
    model = models.Difference()
    model.lock = threading.Lock()
    with pytest.raises(JobError, match=r"cannot be copied.*module:callable"):
        chosen(model)


def test_another_process_gets_the_same_model_and_identity(file):
    class Local(models.Siamese):
        def compare(self, before, after):
            return super().compare(before, after) - 1

    recipes, pair = [chosen(Local()), chosen(f"{file}:Net")], images()
    file.unlink()
    code = (
        "import pickle, sys; from tests.detectors.running import *\n"
        "recipes, pair = pickle.load(sys.stdin.buffer); torch.set_num_threads(2)\n"
        "identity = chosen('tests.models:Siamese').identity\n"
        "pickle.dump([identity, [detected(loaded(r), *pair) for r in recipes]], sys.stdout.buffer)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps((recipes, pair)),
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        check=True,
    )
    identity, outputs = pickle.loads(done.stdout)
    assert identity == chosen(models.Siamese()).identity
    assert_close(outputs, [detected(recipe.load(Device()), *pair) for recipe in recipes])


@pytest.mark.parametrize("name", ["my_net:Net", "my_net.py:Net", "my_net:model", "my_net.py:model"])
def test_random_weights_are_alike_on_every_worker(file, name):
    state = torch.get_rng_state()
    recipe, pair = chosen(name), images()
    assert torch.get_rng_state().equal(state)
    first = detected(loaded(recipe), *pair)
    torch.rand(1)
    assert detected(loaded(recipe), *pair).equal(first)


def test_a_worker_with_other_weights_is_refused(file):
    file.write_text(
        SOURCE + "def build():\n"
        "    model.layer.bias.data.fill_(float(open('bias.txt').read()))\n"
        "    return model"
    )
    file.with_name("bias.txt").write_text("1")
    recipe = chosen("my_net.py:build")
    file.with_name("bias.txt").write_text("2")
    with pytest.raises(JobError, match="other weights on a worker"):
        loaded(recipe)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("gain=1.0", "gain=1.000001"),
        ("after - before", "before - after"),
        ("* self.gain", "+ self.gain"),
        ("tensor(0.5)", "tensor(0.6)"),
        ("padding=1", "padding=2, dilation=2"),
        ("(after - before", "((after / 255 if after.max() > 1 else after) - before"),
    ],
)
def test_an_edit_to_the_code_changes_the_identity(file, old, new):
    first = chosen("my_net.py:Net").identity
    file.write_text(SOURCE.replace(old, new))
    second = chosen("my_net.py:Net").identity
    assert first != second
    assert first["weights"] == second["weights"]


def test_identity_ignores_paths_comments_and_secrets_but_not_weights_or_args(file):
    first = chosen("my_net.py:Net").identity
    file.with_name("moved.py").write_text("# a comment\n" + SOURCE)
    second = chosen({"name": "moved.py:Net", "args": {"token": "hunter2"}})
    assert second.identity == first
    assert "hunter2" not in json.dumps(second.identity) + repr(second)
    assert chosen({"name": "moved.py:Net", "args": {"gain": 2.0}}).identity != first
    assert chosen("moved.py:Net", model_output="values").identity != first
    assert len({chosen(models.Siamese(seed=seed)).identity["weights"] for seed in (0, 1)}) == 2
