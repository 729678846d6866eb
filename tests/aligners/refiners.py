"""Folders of tiny refiners."""

from pathlib import Path

import torch

from raycd.cube.store import Store
from raycd.networks import choose, folder
from raycd.training.refining import about
from tests.networks.folders import ACCESS

TINY = {"small": {"encoder": "test_resnet", "width": 16}, "paper": {"preset": "paper", "width": 2}}


def untrained(place, preset="small", seed=0, access=ACCESS) -> Path:
    options = choose.resolved("refiner", TINY[preset])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = choose.build("refiner", options, 3, pretrained=False)
    folder.save(Store.at(str(place), access), network, about(options, 256, None), "A card.")
    return Path(place)
