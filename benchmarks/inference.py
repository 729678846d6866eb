"""A trained model over a stack, against the same weights run pair by pair as its paper describes.

python -m benchmarks.inference FOLDER [DATES] [SIDE]
"""

import sys
import time
from itertools import pairwise, product

import numpy as np
import torch
import xarray as xr

import raycd
from benchmarks.moved import DATA
from raycd.inference.windows import WindowAxis
from raycd.networks import folder
from raycd.settings import Storage
from raycd.storage import Access


@torch.no_grad()
def pair_by_pair(saved, pixels):
    """Eager torch on all cores, on the engine's windows. Each t or sample is a pass of its own."""
    about = saved.about
    flows = about.model == "changeflow"
    network = saved.network({"steps": 10, "samples": 1} if flows else {})
    mean, spread = (torch.tensor(part)[:, None, None] for part in (about.mean, about.spread))
    side = pixels.shape[-1]
    spans = WindowAxis(side, about.window, about.window // 8).spans(0, side)
    for dates, rows in product(pairwise(torch.from_numpy(pixels)), spans):
        before, after = (
            network.encode(
                (torch.stack([d[:, slice(*rows), slice(*s)] for s in spans]) - mean) / spread
            )
            for d in dates
        )
        if flows:
            for sample in range(5):
                network.compare(before, after, torch.full((len(spans),), sample))
        else:
            for t in 0.2, 0.4, 0.6, 0.8:
                network.decode(before, after, torch.full((1, len(spans)), t))


def main(path, dates=8, side=2048):
    photos = raycd.open_stack([DATA / "levir-cd" / date / "test_2.png" for date in "AB"]).values
    padding = [(0, 0), (0, 0), (0, side - 1024), (0, side - 1024)]
    pixels = np.pad(photos, padding, "symmetric")[np.arange(dates) % 2]
    stack = xr.DataArray(pixels, {"time": np.arange(dates)}, ("time", "band", "y", "x"))
    # The first run of a model may export it, which later ones do not.
    raycd.detect(stack[:2], detector=path, align="none").change.compute()

    start = time.perf_counter()
    raycd.detect(stack, detector=path, align="none").change.compute()
    ours = time.perf_counter() - start
    pair_by_pair(folder.read(path, Access(Storage())), pixels)
    theirs = time.perf_counter() - start - ours
    print(f"raycd {ours:.1f} s, pair by pair {theirs:.1f} s: {theirs / ours:.1f}x")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
