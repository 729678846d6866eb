"""Accuracy and speed of alignment: `python -m benchmarks.alignment [DATA] [--arosics PYTHON]`.

The second image of real pairs is moved by a known field. The plain error is the mean distance from
that field, in pixels. The net error allows for what the method finds on the unmoved pair. Speed is
for one core, in CPU time, and includes resampling three bands.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from torch import Tensor

import raycd
from benchmarks import moved

MAX_SHIFT = 32
CASES = {  # the pairs, the largest offset and the wave's amplitude
    "OSCD bands": ((moved.oscd_bands,), 8, 1.5),
    "OSCD renderings": ((moved.oscd,), 8, 1.5),
    "LEVIR and SZTAKI": ((moved.levir, moved.sztaki), 24, 4),
}
# From two images and where the second has data, to the field at every pixel and the seconds taken.
type Method = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, float]]


def none(before: Tensor, after: Tensor, clear: Tensor) -> tuple[Tensor, float]:
    return torch.zeros(2, *clear.shape), np.nan


def ours(before: Tensor, after: Tensor, clear: Tensor, align: str = "auto") -> tuple[Tensor, float]:
    start = time.process_time()
    images = (
        xr.DataArray(x.numpy(), dims=("band", "y", "x"))
        for x in (before, after.where(clear, np.nan))
    )
    fit = raycd.align(*images, align=align, max_shift=MAX_SHIFT).compute(scheduler="synchronous")
    return torch.from_numpy(fit["shift"].values), time.process_time() - start


def arosics(python: str, before: Tensor, after: Tensor, clear: Tensor) -> tuple[Tensor, float]:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "pair.npz"), Path(folder, "field.npz")
        np.savez(source, before=before, after=after, clear=clear, max_shift=MAX_SHIFT)
        command = [python, "-W", "ignore", Path(__file__).with_name("arosics_peer.py")]
        proj = Path(python).parents[1] / "share" / "proj"  # what activating conda would set
        env = os.environ | {"OMP_NUM_THREADS": "1", "PROJ_DATA": str(proj)}
        subprocess.run([*command, source, target], check=True, env=env)
        result = np.load(target)
        return torch.from_numpy(result["field"]), float(result["seconds"])


def measure(method: Method, pairs: list[moved.Pair], offset: float, amplitude: float) -> str:
    errors, seconds, pixels = [], 0.0, 0
    for seed, pair in enumerate(pairs):
        truth = moved.wave(pair.after.shape, offset, amplitude, seed)
        own, _ = method(pair.before, pair.after, torch.ones(truth.shape[1:], dtype=torch.bool))
        found, taken = method(pair.before, *moved.move(pair.after, truth))
        errors.append([moved.error(found, moved.compose(truth, own)), moved.error(found, truth)])
        seconds, pixels = seconds + taken, pixels + truth[0].numel()
    net, plain = np.mean(errors, 0)
    return f"{net:.3f} | {plain:.3f} | {pixels / seconds / 1e6:.2f}".replace("nan", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=moved.DATA)
    parser.add_argument("--arosics", metavar="PYTHON", help="a conda Python that has AROSICS")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth pair")
    parser.add_argument("--case", choices=CASES, action="append", help="default: all")
    arguments = parser.parse_args()
    methods: dict[str, Method] = {"none": none, "raycd": ours}
    if arguments.arosics:
        methods["AROSICS"] = partial(arosics, arguments.arosics)

    print("| Case | Pairs | Method | Net | Plain | Mpx/s |\n|---|---|---|---|---|---|")
    for case in arguments.case or CASES:
        loaders, offset, amplitude = CASES[case]
        pairs = [pair for load in loaders for pair in load(arguments.data)][:: arguments.every]
        for name, method in methods.items():
            figures = measure(method, pairs, offset, amplitude)
            print(f"| {case} | {len(pairs)} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
