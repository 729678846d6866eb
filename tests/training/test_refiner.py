"""`raycd train --model refiner`, on imagery with no labels."""

import json
import shlex

import numpy as np
import pytest
import torch

import raycd
from raycd.aligners.dense import Frame
from raycd.networks import choose
from raycd.networks.protocol import Moves
from raycd.training.config import make_config
from raycd.training.unlabelled import Pictures, Tile
from raycd.training.warps import Warps
from tests.aligners.refiners import untrained
from tests.archives import ground, write_tiff
from tests.engine.test_alignment import land, view
from tests.engine.test_second_try import cli, miss, turned
from tests.training.pairs import images, save, write_envi

QUICK = {"window": 64, "batch": 4, "precision": "fp32"}


@pytest.fixture
def imagery(tmp_path):
    place = land(0)
    for year, offset in (2020, 0), (2021, 3):
        write_tiff(tmp_path / f"scenes/{year}.tif", view(place, offset))
    return tmp_path / "scenes"


@pytest.fixture
def tile(tmp_path):
    planes = torch.ones(1, 4, 256, 256)
    planes[0, :3] = torch.from_numpy(view(land(0))[[0, 1, 0]])
    np.save(tmp_path / "tile.npy", planes.numpy())
    return Tile("scene", tmp_path / "tile.npy", 256**2)


def test_it_learns_from_an_archive_and_follows_an_aligner_as_told(imagery, tmp_path):
    start, folder = untrained(tmp_path / "start"), tmp_path / "my refiner"
    options = [f"--{name}={value}" for name, value in QUICK.items()]
    done = cli("train", "--model", start, "--data", imagery, "-o", folder, "--epochs=6", *options)
    assert done.exit_code == 0
    assert "flow refiner" in (folder / "README.md").read_text()

    align = json.loads(shlex.split(done.stdout.partition("Use it with")[2])[1]) | {"name": "none"}
    assert miss(raycd.align(*turned(0, 18), align=align)["shift"], 18, step=1) < 3  # of 22


@pytest.mark.parametrize("name", ["{}", "{}.dat"])
def test_unrelated_envi_files_are_the_scenes_and_their_previews_are_not(tmp_path, name):
    data = tmp_path / "data"
    for seed, place in enumerate(("north", "south")):
        write_envi(data / name.format(place), ground(seed, 64, 64))
        save(data / f"{place}_preview.png", images()[0])
    config = make_config({"model": "refiner", "data": data, "output": "unused", "epochs": 1}, {})
    pictures = Pictures.read(config, tmp_path)
    scenes = sorted(tile.scene for tile in pictures.training + pictures.validation)
    assert scenes == [name.format("north"), name.format("south")]


def test_the_lessons_hold_the_flow_that_relates_their_pictures(tile):
    pair = Warps([tile], 96, 1, Moves()).pair(np.random.default_rng(0))
    back = Frame(pair.moving[:3], pair.moving[3] > 0).warped(pair.truth)
    assert (back.pixels - pair.reference[:3])[:, back.clear].abs().mean() < 0.01
    assert (pair.moving - pair.reference)[:3].abs().mean() > 0.05


def test_the_papers_network_overfits_a_batch(tile):
    torch.manual_seed(0)
    options = choose.resolved("refiner", {"preset": "paper", "width": 2, "rate": 0.01})
    network = choose.build("refiner", options, 3, pretrained=False)
    batch, (optimizer,) = Warps([tile], 64, 2, network.moves).batch(0), network.optimizers()
    for _ in range(60):
        optimizer.zero_grad()
        sum(network.losses(batch).values()).backward()
        optimizer.step()
    flows = network(*batch[:3])[0].detach(), batch.flow
    refined, given = ((flow - batch.truth).norm(dim=1).mean() for flow in flows)
    assert refined < 0.5 * given


@pytest.mark.parametrize(("width", "millions"), [(64, 126), (16, 7.9)])
def test_the_papers_network_has_the_published_size(width, millions):
    options = choose.resolved("refiner", {"preset": "paper", "width": width})
    with torch.device("meta"):
        network = choose.build("refiner", options, 3, pretrained=False)
    assert sum(p.numel() for p in network.parameters()) / 1e6 == pytest.approx(millions, rel=0.03)


def test_a_refiner_is_no_detector(imagery, tmp_path):
    with pytest.raises(raycd.JobError, match="refiner"):
        raycd.detect(imagery, detector=str(untrained(tmp_path / "start")))
