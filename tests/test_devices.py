"""CUDA gives the CPU's results, with few copies, synchronisations and operations.

Without a GPU, the comparisons run on a simulated one. The counts always do.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from affine import Affine

import raycd
from raycd.pipeline import spec
from tests import models
from tests.aligners.diffusion import tiny_pipeline
from tests.aligners.refiners import untrained
from tests.archives import TRANSFORM, as_stack, assert_same_cube, days, write_tiff
from tests.engine.test_alignment import land, view
from tests.networks.folders import saved
from tests.pretend_gpu import pretend_gpu

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")
HAS_GPU = torch.cuda.is_available()
needs_simulation = pytest.mark.skipif(HAS_GPU, reason="it would share constants with the real GPU")


@needs_simulation
def test_simulated_gpu_refuses_and_counts_what_a_real_one_does():
    with pretend_gpu() as counts:
        values = torch.ones(3).cuda()[1:] * torch.tensor(2.0)
        assert values.device.type == "cuda"
        assert values.cpu().numpy().tolist() == [2, 2]
        assert values.sum()
        assert (counts["uploads"], counts["downloads"]) == (1, 1)
        assert (counts["synchronisations"], counts["operations"]) == (1, 2)
        for fault in (
            values.numpy,
            lambda: values + torch.ones(2),
            lambda: torch.ones(3)[values.long()],
        ):
            with pytest.raises(RuntimeError, match="mixes"):
                fault()


def make_morph(directory):
    options = {"model": str(tiny_pipeline(directory)), "steps": 2, "lora_steps": 1, "frames": 3}
    return {"name": "morph", "everywhere": True, **options}


JOBS = {
    "spectral": lambda _: {"detector": "spectral"},
    "spectral, parts": lambda _: {"detector": "spectral", "window": 48, "block": 64, "workers": 2},
    "features": lambda _: {"detector": "features", "align": "match"},
    "classes": lambda _: {"detector": models.Classes(), "model_output": "classes", "window": 64},
    "batches": lambda _: {"window": 32, "batch_size": 5, "align": "none", "pairing": "baseline"},
    "fm-changenet": lambda path: {"detector": str(saved(path, "fm-changenet", window=64))},
    "changeflow": lambda path: {"detector": str(saved(path, "changeflow", window=64))},
    "far": lambda _: {"max_shift": 100},
    "bridge": lambda _: {"align": {"bridge": "fade", "frames": 3, "everywhere": True}},
    "morph": lambda path: {"align": make_morph(path)},
    "sift": lambda _: {"align": {"matcher": "sift", "everywhere": True}},
    "refiner": lambda path: {"align": {"name": "none", "refiner": str(untrained(path))}},
}


def compare_devices(inputs, directory, **settings):
    job = {"detector": models.Siamese(), "engine": "local", "precision": "fp32"} | settings
    raycd.run(inputs, directory / "cpu", device="cpu", **job)
    with nullcontext() if HAS_GPU else pretend_gpu():
        assert not raycd.run(inputs, directory / "gpu", device="cuda", **job).failures
    cpu, gpu = (raycd.open_cube(directory / device).compute() for device in ("cpu", "gpu"))
    np.testing.assert_allclose(gpu["shift"], cpu["shift"], atol=0.05)
    if not HAS_GPU:
        assert_same_cube(cpu, gpu)
    assert (gpu.change.fillna(2) == cpu.change.fillna(2)).mean() >= 0.999
    assert abs(gpu.confidence - cpu.confidence).mean() < 0.001


@pytest.mark.parametrize("name", JOBS)
def test_job_gives_the_same_cube_as_on_the_cpu(name, tmp_path):
    if name == "morph" and not HAS_GPU:
        pytest.skip("diffusers loads through the meta device, which the simulation lacks")
    ground = land(0, 128)[[0, 1, 0]]
    pixels = np.stack([view(ground, 2.3 * n, degrees=3 * n) for n in range(4)])
    pixels[2:, :, 40:60, 40:60] += 0.5
    cloud = np.zeros_like(pixels[:, 0], bool)
    cloud[0, :20, :20] = cloud[1, 100:, 50:] = True
    compare_devices(as_stack(pixels, cloud), tmp_path, **JOBS[name](tmp_path / "model"))


def write_archive(directory, date_count, side, is_cloudy=True):
    """Write shifted uint16 dates whose last band is a cloud mask."""
    ground, rng = land(1, side), np.random.default_rng(0)
    for day in days(date_count):
        pixels = view(ground, *rng.uniform(-3, 3, 2)) * 4000 + rng.normal(0, 10, (2, side, side))
        pixels[:, 30:60, 30:60] += rng.uniform(0, 2000)
        cloud = np.zeros((1, side, side))
        cloud[:, *np.s_[-40:, rng.integers(side - 40) :]] = is_cloudy
        write_tiff(directory / f"{day:%F}.tif", np.vstack([pixels.clip(1), cloud]).astype("u2"))
    return sorted(directory.iterdir())


@pytest.mark.parametrize("grid", [{}, {"resolution": 7}, {"resolution": 23}, {"crs": 3035}])
def test_warps_masks_and_mosaics_are_the_same_as_on_the_cpu(grid, tmp_path):
    paths = write_archive(tmp_path / "in", 3, 160)
    other = np.full((3, 50, 50), 2000, "u2") * np.array([1, 1, 0], "u2")[:, None, None]
    write_tiff(
        f"{paths[1]}".replace(".tif", "_b.tif"), other, TRANSFORM @ Affine.translation(130, 130)
    )
    mask = {"band": 3, "values": [1], "margin": 2}
    compare_devices(tmp_path / "in", tmp_path, detector="spectral", mask=mask, scale=1e-4, **grid)


@needs_simulation
@pytest.mark.parametrize(("side", "uses_sites"), [(300, False), (1100, False), (1100, True)])
def test_each_date_costs_few_copies_synchronisations_and_operations(
    side, uses_sites, tmp_path, monkeypatch
):
    monkeypatch.setattr("raycd.pipeline.alignment.tiles.SIDE", 400)
    monkeypatch.setattr(spec, "MAX_AREA_WITHOUT_SITES", 0 if uses_sites else side**2)
    paths, totals = write_archive(tmp_path / "in", 7, side), []
    job = {"device": "cuda", "engine": "local", "mask": {"band": 3, "margin": 2}}
    for run, date_count in enumerate([7, 6, 7]):  # the first run uploads the constants
        with pretend_gpu() as counts:
            assert raycd.run(paths[:date_count], tmp_path / str(run), **job).complete
        totals.append(counts)
    last_date = totals[2] - totals[1]
    assert 0 < last_date["uploads"] + last_date["downloads"] <= 8
    assert last_date["synchronisations"] <= 8
    assert last_date["operations"] <= 2000 * (1 + uses_sites)  # sites begin at 17 Mpx
    assert last_date["upload_bytes"] < 1.5 * side**2 * 3 * 2
