"""Promise 1: the split never shows."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import raycd
from raycd.engine import dask_runner, resources
from raycd.execution.local import LocalPool
from raycd.pipeline import calibration_field
from raycd.sources import Reader
from tests.archives import as_stack, assert_same_cube, expected, ground, weathered, write_tiff
from tests.engine.models import Difference, Echo, Wide

quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@st.composite
def splits(draw):
    """Sizes from 1 x 1 up, with no more than a few blocks and windows a side."""
    height, width = draw(st.integers(1, 40)), draw(st.integers(1, 40))
    side = max(height, width)
    stride = draw(st.integers(side // 7 + 1, 44))
    overlap = draw(st.integers(0, 2 * stride))
    block = draw(st.integers(side // 4 + 1, 48))
    return (height, width), {"window": stride + overlap, "overlap": overlap, "block": block}


@quick
@given(splits(), st.integers(0, 999), st.sampled_from([None, 0, 1]))
@example(((1, 1), {"window": 1, "overlap": 0, "block": 1}), 3, None)
@example(((3, 4), {"window": 2, "overlap": 1, "block": 1}), 1, None)
def test_every_pixel_lands_where_it_belongs(tmp_path_factory, split, seed, baseline):
    shape, sizes = split
    stack, output = weathered(seed, 4, *shape), tmp_path_factory.mktemp("cube")
    day = None if baseline is None else stack.time.dt.date.values[baseline]
    raycd.run(
        stack, output, detector=Echo(), model_output="values", baseline=day, align="none", **sizes
    )

    cube = raycd.open_cube(output).compute()
    before, quality, gap = expected(stack, baseline=baseline)
    after = np.where(quality == 0, stack.values[1:, 0], np.nan)
    np.testing.assert_array_equal(cube.quality, quality)
    np.testing.assert_array_equal(cube.gap, gap)
    np.testing.assert_allclose(cube["values"][:, 0], before, atol=1e-6)
    np.testing.assert_allclose(cube["values"][:, 1], after, atol=1e-6)


@quick
@given(splits(), st.integers(0, 999), st.sampled_from(["last-clear", "baseline"]))
def test_blocks_workers_and_runners_give_one_cube(tmp_path_factory, split, seed, pairing):
    shape, sizes = split
    stack, output = weathered(seed, 5, *shape), tmp_path_factory.mktemp("cube")
    job = {"detector": Wide(), "pairing": pairing, **sizes}
    raycd.run(stack, output, engine="local", workers=1 + seed % 4, **job)

    assert_same_cube(raycd.open_cube(output), raycd.detect(stack, **job | {"block": 64}))


def test_a_task_that_starts_midway_forgets_what_one_from_the_start_does(tmp_path):
    stack = weathered(5, 16, 24, 24)
    stack.cloud[2:13, :12] = True
    job = {"detector": Wide(), "lookback": 0, "align": "none", "window": 12, "overlap": 4}
    raycd.run(stack, tmp_path / "whole", engine="local", workers=1, **job)
    raycd.run(stack, tmp_path / "parts", engine="local", workers=15, **job)

    whole = raycd.open_cube(tmp_path / "whole")
    assert_same_cube(whole, raycd.open_cube(tmp_path / "parts"))
    np.testing.assert_array_equal(whole.quality, expected(stack, lookback=0)[1])


@pytest.mark.parametrize("detector", ["spectral", "features"])
def test_surveyed_detectors_do_not_show_the_split(tmp_path, monkeypatch, detector):
    monkeypatch.setattr(calibration_field, "MIN_CELL_SIDE", 128)
    land = ground(0, 280, 270).astype(np.float32)
    slope = np.linspace(1, 1.2, 270, dtype=np.float32)
    pixels = np.stack([land, land * slope, land * 0.9 + 50])
    pixels += np.random.default_rng(0).normal(0, 20, pixels.shape)
    pixels[2, :, 100:160, 100:160] *= 0.3
    pixels[1, :, :, 250:] = np.nan
    job = {"detector": detector, "window": 128, "overlap": 16}
    raycd.run(as_stack(pixels), tmp_path, block=100, **job)

    cube = raycd.open_cube(tmp_path)
    assert_same_cube(cube, raycd.detect(as_stack(pixels), **job))
    assert cube.confidence[1, 110:150, 110:150].mean() > 3 * cube.confidence[0].mean()


def test_overlap_hides_what_a_model_does_at_the_edge_of_a_window():
    class BadAtEdges(torch.nn.Module):
        def forward(self, before, after):
            output = torch.ones_like(after[:, :1])
            output[..., 2:-2, 2:-2] = 0
            return output

    stack = as_stack(np.ones((2, 1, 150, 150), np.float32))
    cube = raycd.detect(
        stack, detector=BadAtEdges(), model_output="values", window=48, overlap=16, block=50
    )
    assert cube["values"][..., 2:-2, 2:-2].max() < 0.1  # a plain mean would leave 0.5


@pytest.mark.parametrize("detector", ["spectral", Difference()], ids=["spectral", "pixelwise"])
def test_the_rows_of_a_striped_file_are_decoded_once(tmp_path, monkeypatch, detector):
    pixels = ground(0, 40, 9000) + np.random.default_rng(0).integers(0, 99, (3, 3, 40, 9000), "u2")
    for layout, profile in ("tiled", {}), ("striped", {"tiled": False}):
        for year, date in enumerate(pixels, 2020):
            write_tiff(tmp_path / layout / f"{year}.tif", date, **profile)
    job = {"detector": detector, "align": "none", "engine": "local", "workers": 1}
    raycd.run(tmp_path / "tiled", tmp_path / "tiled.zarr", **job)
    widths, read = [], Reader.decode
    monkeypatch.setattr(
        Reader, "decode", lambda *args: widths.append(args[2].shape[1]) or read(*args)
    )

    published = []
    monkeypatch.setattr(
        LocalPool, "publish_metrics", lambda _, blocks, *rest: published.append(blocks)
    )

    summary = raycd.run(tmp_path / "striped", tmp_path / "striped.zarr", **job)
    assert widths == [9000] * 3
    assert summary.blocks_computed == summary.blocks_total == sum(published) == 18
    assert_same_cube(raycd.open_cube(summary.output), raycd.open_cube(tmp_path / "tiled.zarr"))
    assert_same_cube(raycd.open_cube(summary.output), raycd.detect(tmp_path / "striped", **job))


@pytest.mark.parametrize("depth", [1, 3])
def test_a_lazy_cube_is_cut_as_a_stored_one_but_for_small_steps(tmp_path, monkeypatch, depth):
    monkeypatch.setattr(resources, "LARGEST_CHUNK", 16)
    monkeypatch.setattr(dask_runner, "CHUNK_PIXELS", depth * 16**2)
    monkeypatch.setattr(dask_runner, "TASK_PIXELS", 1)
    stack, job = weathered(0, 9, 40, 50), {"detector": Wide(), "align": "none", "block": 32}
    raycd.run(stack, tmp_path, **job)
    lazy, stored = raycd.detect(stack, **job), raycd.open_cube(tmp_path)
    assert lazy.change.chunks[0][0] == depth
    assert lazy.change.chunks[1:] == stored.change.chunks[1:] == ((16, 16, 8), (16, 16, 16, 2))
    assert_same_cube(lazy, stored)
