"""Saving a network, and reading it from a disk, a bucket or the hub's cache."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from raycd.core.errors import JobError
from raycd.cube.store import Store
from raycd.networks import folder
from raycd.settings import Storage
from raycd.storage import Access
from tests.detectors.running import images
from tests.networks.folders import ACCESS, saved, tiny

OWN = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.tied = torch.nn.Conv2d(3, 1, 1)

    def forward(self, before, after):
        return self.first(before) - self.tied(after)
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "net.py").write_text(OWN)
    return f"{tmp_path}/net.py:Net"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Where the cache keeps someone/model, with no network."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    repository, commit = tmp_path / "hub/models--someone--model", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    return repository / "snapshots" / commit


@torch.no_grad()
def assert_same(found, network):
    assert torch.equal(pickle.loads(pickle.dumps(found)).network()(*images()), network(*images()))


@pytest.mark.parametrize("model", ["fm-changenet", "changeflow", "tests.models:Siamese"])
def test_a_folder_gives_back_the_network(tmp_path, model):
    network, about = tiny(model)
    found = folder.read(saved(tmp_path, model), ACCESS)
    assert found.about == about
    assert_same(found, network)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"config.json", "model.safetensors", "README.md"}


def test_a_file_of_code_travels_from_folder_to_folder(tmp_path, own):
    network, _ = tiny(own)
    first = folder.read(saved(tmp_path / "first", own), ACCESS)
    (tmp_path / "net.py").unlink()
    folder.save(
        Store.at(str(tmp_path / "second"), ACCESS), first.network(), first.about, "", first.code
    )
    shutil.rmtree(tmp_path / "first")

    assert json.loads((tmp_path / "second/config.json").read_text())["model"] == "net.py:Net"
    second = folder.read(str(tmp_path / "second"), ACCESS)
    shutil.rmtree(tmp_path / "second")
    assert_same(second, network)


def test_code_in_a_bucket_runs_only_if_it_is_trusted(s3, own):
    access, url = Access(Storage(endpoint=s3.endpoint)), f"{s3.bucket()}/model"
    assert not folder.is_model(url, access)
    assert folder.is_model(saved(url, own, access), access)
    with pytest.raises(JobError, match="trust_code"):
        folder.read(url, access)
    assert_same(folder.read(url, access, trust_code=True), tiny(own)[0])


def test_the_hubs_cache_is_enough(hub):
    saved(hub)
    assert_same(folder.read("someone/model", ACCESS), tiny()[0])


def test_the_hubs_cache_is_no_local_disk_to_trust(hub, own):
    saved(hub, own)
    with pytest.raises(JobError, match="trust_code"):
        folder.read("someone/model", ACCESS)


def test_a_mistyped_path_is_called_one(hub):
    Path("models").mkdir()
    assert not folder.is_model("models/levri", ACCESS)
    with pytest.raises(JobError, match="models/levri is no model folder"):
        folder.read("models/levri", ACCESS)
    with pytest.raises(JobError, match="There is no folder modles/levir here"):
        folder.read("modles/levir", ACCESS)


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes).encode()


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", None, "is no model folder"),
        ("config.json", lambda text: text[:40], "cut short"),
        ("config.json", lambda _: b'{"model_type": "vit"}', "not written by `raycd train`"),
        ("config.json", edited(format_version=2), "Upgrade raycd"),
        ("config.json", edited(model="newer-net"), "Upgrade raycd"),
        ("config.json", edited(spread=[1, 0, 1]), "wrong at 'spread'"),
        ("config.json", edited(mean=[1]), "one mean and one spread"),
        ("config.json", edited(options={"width": 4}), "do not fit"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", lambda data: data[:-4], "cut short"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, file, damage, message):
    name, path = saved(tmp_path, "tests.models:Siamese"), tmp_path / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(JobError, match=message):
        folder.read(name, ACCESS).network()
