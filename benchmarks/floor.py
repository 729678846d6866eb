"""The least that a job can take, on all cores: decoding alone, or the model alone.

python -m benchmarks.floor decode FILE...
python -m benchmarks.floor chunks CUBE
python -m benchmarks.floor model DATES SIDE [DETECTOR [PRECISION]]
"""

from __future__ import annotations

import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from raycd.core.box import Box

CORES = len(os.sched_getaffinity(0))


def decode(files: list[str]) -> float:
    import rasterio

    start = time.perf_counter()
    for path in files:
        with rasterio.Env(GDAL_CACHEMAX=64 * 2**20), rasterio.open(path) as file:
            for _, window in file.block_windows():
                file.read(window=window)
    return time.perf_counter() - start


def chunks(files: list[Path]) -> float:
    from raycd.cube.chunks import CODEC

    start = time.perf_counter()
    for path in files:
        CODEC.decode(path.read_bytes())
    return time.perf_counter() - start


def model(
    dates: int, side: int, name: str = "benchmarks.models:siamese", bits: str = "fp32"
) -> float:
    """One core's share: each window of each date encoded once, in raycd's own runtime."""
    import torch

    from raycd.core.device import Device
    from raycd.detectors import choose
    from raycd.inference.windows import WindowGrid
    from raycd.job import Job

    job = Job.of({"inputs": "none", "detector": name, "precision": bits})
    recipe = choose(job, ("red", "green", "blue"), (side, side))
    detector = recipe.load(Device(precision=bits))
    torch.set_num_threads(1)
    windows = len(
        WindowGrid((side, side), recipe.window, recipe.overlap).get_windows(Box.of((side, side)))
    )
    pixels, timed = torch.rand(detector.batch_size, recipe.planes, recipe.window, recipe.window), 8
    # A label-free detector's model is its encoder.
    compare = (lambda *_: None) if recipe.calibration else detector.compare
    with torch.no_grad():
        compare(detector.encode(pixels), detector.encode(pixels), None)
        start = time.perf_counter()
        for _ in range(timed):
            before = detector.encode(pixels.clone())
            for _ in range(dates - 1):
                after = detector.encode(pixels.clone())
                compare(before, after, None)
                before = after
    return (time.perf_counter() - start) / timed / detector.batch_size * windows / CORES


if __name__ == "__main__":
    kind, *rest = sys.argv[1:]
    with ProcessPoolExecutor(CORES) as pool:
        if kind == "model":
            given = [*map(int, rest[:2]), *rest[2:]]
            seconds = pool.map(model, *([value] * CORES for value in given))
        else:
            stored = Path(rest[0]).glob("change/c/*/*/*")
            work, files = (decode, rest) if kind == "decode" else (chunks, list(stored))
            seconds = pool.map(work, [files[core::CORES] for core in range(CORES)])
        print(sum(seconds) / CORES)
