"""How fast one driver hands out blocks: python -m benchmarks.driver [BLOCKS] [ACTORS]

The plan, the passes, the scheduler and the Ray actors are the real ones. Only the block function
is replaced, by a sleep of a millisecond. Each task is one step of one block, which is the most
that a block can cost the driver.
"""

import math
import sys
import tempfile
import time
from unittest import mock

import dask.array as da
import psutil
import xarray as xr

import raycd
from raycd.engine.tasks import TaskResult
from raycd.progress import Progress

BLOCK = 2048


class Sleeper:
    def __init__(self, *_):
        pass

    def run(self, task):
        for step in task.records:
            time.sleep(0.001)
            yield TaskResult((step,), seconds={"detect": 0.001})

    def get_progress_count(self):
        return 0


def main(blocks=40_000, actors=4):
    import torch

    class Difference(torch.nn.Module):
        def forward(self, before, after):
            return (after - before).abs() - 2

    side = BLOCK * math.isqrt(blocks)
    pixels = da.zeros((2, 1, side, side), dtype="uint8", chunks=(1, 1, 8 * BLOCK, 8 * BLOCK))
    stack = xr.DataArray(pixels, dims=("time", "band", "y", "x"))
    driver, marks, advance, done = psutil.Process(), [], Progress.advance, iter(range(10**9))

    def noting(*arguments):
        if next(done) % (blocks // 10) == 0:
            marks.append((time.monotonic(), time.process_time(), driver.memory_info().rss))
        advance(*arguments)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("raycd.engine.passes.PipelineWorker", Sleeper),
        mock.patch.object(Progress, "advance", noting),
    ):
        settings = {"detector": Difference(), "align": "none", "block": BLOCK, "workers": actors}
        assert raycd.run(stack, folder, engine="ray", **settings).complete
    (start, cpu_start, _), (end, cpu_end, _) = marks[0], marks[-1]
    count = (len(marks) - 1) * (blocks // 10)
    print(f"{count / (end - start):.0f} blocks a second, with {actors} actors on the same machine")
    print(f"{count / (cpu_end - cpu_start):.0f} blocks for each second of the driver's CPU")
    print("MB of the driver at each tenth:", *(round(rss / 1e6) for *_, rss in marks))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
