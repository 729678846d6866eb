"""Write the fixtures of the released formats: `python generate.py OUTPUT.zip`.

Run it from a checkout of the release, with `PYTHONPATH=.`. `b283546.zip` is its output at that
commit. The inputs are in memory, because the version of a file includes its path and its mtime.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import raycd
from tests.aligners.refiners import untrained
from tests.archives import as_stack
from tests.networks.folders import saved

STORED_DATE_COUNT = 3
SIDE = 96


class MeanDifference(torch.nn.Module):
    def forward(self, before, after):
        return (after - before).abs().mean(1, keepdim=True) * 20 - 4


def make_stack():
    """Return four dates with offsets, a cloud and a change, from exact integer arithmetic."""
    indexes = np.arange(3 * (SIDE + 16) ** 2, dtype=np.uint64)
    noise = (indexes**3 % 65521 % 64).reshape(3, SIDE + 16, SIDE + 16)
    terrain = np.lib.stride_tricks.sliding_window_view(noise, (4, 4), (1, 2)).sum((3, 4))
    offsets = [(4, 4), (6, 3), (2, 5), (5, 7)]
    pixels = np.stack([terrain[:, y : y + SIDE, x : x + SIDE] for y, x in offsets])
    pixels[2:, :, 50:70, 40:70] += 512
    cloud = np.zeros((len(offsets), SIDE, SIDE), bool)
    cloud[1, :30, :40] = True
    stack = as_stack(pixels.astype(np.float32) / 1024, cloud)
    return stack.assign_coords(band=["red", "green", "blue"])


def get_jobs(directory):
    """Return the settings of each fixture cube, by its name."""
    return {
        "default": {},
        "user-model": {"detector": MeanDifference(), "align": "none"},
        "fm-changenet": {"detector": str(directory / "fm-changenet"), "align": "none"},
        "changeflow": {"detector": str(directory / "changeflow"), "align": "none"},
    }


def make_weights_periodic(path, period=61):
    """Repeat the first values of each random tensor, so that the archive is small."""
    weights = {
        name: tensor.flatten()[torch.arange(tensor.numel()) % period].view_as(tensor)
        for name, tensor in load_file(path).items()
    }
    save_file(weights, path)


def write_fixtures(archive_path):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for model_name in "fm-changenet", "changeflow":
            saved(directory / model_name, model_name)
        untrained(directory / "refiner")
        for path in directory.glob("*/model.safetensors"):
            make_weights_periodic(path)
        for cube_name, job in get_jobs(directory).items():
            output = directory / f"{cube_name}.zarr"
            raycd.run(make_stack()[:STORED_DATE_COUNT], output, block=64, **job)
            layers = raycd.open_cube(output).data_vars
            np.savez_compressed(directory / f"{cube_name}.npz", **layers)
        shutil.make_archive(str(archive_path.with_suffix("")), "zip", directory)


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
