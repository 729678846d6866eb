"""Running out of device memory shrinks the work, and leaves the cube as it would be."""

import numpy as np
import pytest
import torch

import raycd
from raycd.pipeline import decode
from raycd.pipeline.alignment import tiles
from tests.archives import as_stack, assert_same_cube, weathered
from tests.engine.test_alignment import land, series
from tests.models import Difference


def limit_uploads(monkeypatch, max_side):
    """Simulate a device that has room for images up to `max_side` px. Return the refused boxes."""
    assemble_date, refused = decode.assemble_date, []

    def assemble_within_limit(*arguments):
        image = assemble_date(*arguments)
        if max(image.box.shape) > max_side:
            refused.append(image.box)
            raise torch.OutOfMemoryError
        return image

    monkeypatch.setattr(decode, "assemble_date", assemble_within_limit)
    return refused


@pytest.mark.parametrize("block", [None, 256], ids=["one task", "with passes"])
def test_block_and_tiles_are_split_until_they_fit(block, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "SIDE", 200)
    stack = as_stack(series(land(0, 600), [(0, 0), (2.5, -1), (-1, 3.25)]))
    job = {"window": 64, "block": block, "max_shift": 8, "engine": "local", "cpus_per_worker": 2}
    raycd.run(stack, tmp_path / "expected", **job)
    refused = limit_uploads(monkeypatch, 450)
    assert raycd.run(stack, tmp_path / "limited", **job).complete
    assert refused
    assert_same_cube(raycd.open_cube(tmp_path / "expected"), raycd.open_cube(tmp_path / "limited"))


def test_error_names_the_remedy_if_one_window_does_not_fit(tmp_path, monkeypatch):
    limit_uploads(monkeypatch, 10)
    with pytest.raises(raycd.JobError, match="Reduce --window"):
        raycd.run(weathered(0, 2, 64, 64), tmp_path, detector=Difference(), window=32, align="none")


def test_batch_size_bounds_each_model_call(tmp_path):
    sizes = []

    class Recording(Difference):
        def forward(self, before, after):
            sizes.append(len(before) if (before == 0.25).all() else 0)  # not the probe's calls
            return super().forward(before, after)

    stack = as_stack(np.full((2, 1, 128, 128), 0.25, np.float32))
    job = {"window": 32, "overlap": 0, "align": "none", "engine": "local", "cpus_per_worker": 2}
    raycd.run(stack, tmp_path, detector=Recording(), batch_size=5, **job)
    assert (max(sizes), sum(sizes)) == (5, 16)
