"""Compares CPU runtimes on the Siamese model: `python -m benchmarks.runtimes [--compile]`.

A step is what a job does for each window and date: one encode and one compare, on one thread.
Times are CPU times, and the runtimes take turns, so that a busy machine harms all alike.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.models import siamese
from raycd.core.device import Device
from raycd.detectors import choose
from raycd.job import Job

WINDOW = 512
type Step = Callable[[], object]


def step(encode: Callable[..., Any], compare: Callable[..., Any], windows: torch.Tensor) -> Step:
    before = encode(windows.flip(-1))
    return lambda: compare(before, encode(windows))


def windows(batch: int = 1, layout: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
    return torch.rand(batch, 3, WINDOW, WINDOW).contiguous(memory_format=layout)


def bare(layout: torch.memory_format, batch: int = 1, compiled: bool = False) -> Step:
    model: Any = siamese().to(memory_format=layout)
    wrap = partial(torch.compile, options={"freezing": True}) if compiled else lambda stage: stage
    return step(wrap(model.encode), wrap(model.compare), windows(batch, layout))


def through_raycd(side: int) -> Step:
    """The detector that a job gets on a grid of this side."""
    job = Job.of({"inputs": ["unused"], "detector": siamese()})
    detector = choose(job, ("red", "green", "blue"), (side, side)).load(Device(threads=1))
    return step(detector.encode, partial(detector.compare, fit=None), windows())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="add torch.compile (needs C++)")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    torch.set_num_threads(1)
    siamese()  # keeps timm's import out of the first start-up
    runtimes: list[tuple[str, int, Callable[[], Step]]] = [
        ("eager", 1, partial(bare, torch.contiguous_format)),
        ("channels-last", 1, partial(bare, torch.channels_last)),
        ("channels-last, batch 4", 4, partial(bare, torch.channels_last, 4)),
        ("raycd, eager", 1, partial(through_raycd, WINDOW)),
        ("raycd, ONNX Runtime, cold", 1, partial(through_raycd, 4096)),
        ("raycd, ONNX Runtime, cached", 1, partial(through_raycd, 4096)),
    ]
    if options.compile:
        runtimes.append(("torch.compile", 1, partial(bare, torch.channels_last, compiled=True)))

    steps, starts = {}, {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(RAYCD_CACHE=cache, TORCHINDUCTOR_CACHE_DIR=cache)
        for name, _, make in runtimes:
            began = time.perf_counter()
            steps[name] = make()
            steps[name]()
            starts[name] = time.perf_counter() - began
        times: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(options.rounds):
            for name, run in steps.items():
                began = time.process_time()
                run()
                times[name].append(time.process_time() - began)
    print(f"{'runtime':30}{'ms a window':>12}{'start-up, s':>14}")
    for name, batch, _ in runtimes:
        print(f"{name:30}{statistics.median(times[name]) / batch * 1000:12.1f}{starts[name]:14.1f}")


if __name__ == "__main__":
    main()
