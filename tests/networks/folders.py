"""Tiny networks with random weights, and their folders."""

import torch

from raycd.cube.store import Store
from raycd.networks import choose, folder
from raycd.networks.about import About
from raycd.settings import Storage
from raycd.storage import Access

ACCESS = Access(Storage())
TINY = {
    "fm-changenet": {"encoder": "test_resnet", "widths": (8, 8, 8, 8), "times": 2},
    "changeflow": {
        "encoder": "test_resnet", "width": 16, "depth": 1, "heads": 2, "fusion": 8,
        "predicts": "velocity", "steps": 2, "samples": 2,
    },
}  # fmt: skip
ABOUT = {
    "bands": ("red", "green", "blue"), "units": "physical", "mean": (0.4, 0.5, 0.6),
    "spread": (0.2, 0.3, 0.25), "pixel_metres": 10, "window": 64, "slope": 2, "bias": -0.1,
    "threshold": 0.4,
}  # fmt: skip


@torch.no_grad()
def tiny(model="fm-changenet", seed=0, **about):
    """A network and its About. No layer is left at zero, and no batch norm at the identity."""
    options = choose.resolved(model, TINY[model]) if model in TINY else {}
    about = About(model=model, options=options, **ABOUT | about)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = choose.build(model, options, len(about.bands), pretrained=False)
        for name, value in network.state_dict().items():
            if value.is_floating_point() and "running_var" not in name:
                value += 0.05 * torch.randn_like(value)
    return network.eval(), about


def saved(place, model="fm-changenet", access=ACCESS, **about):
    folder.save(Store.at(str(place), access), *tiny(model, **about), "A card.")
    return str(place)
