"""Promise 5: new imagery costs only its own work, and the result equals a fresh run."""

import itertools
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from affine import Affine

import raycd
from raycd.cube.store import Store
from raycd.pipeline.detection import BlockDetector
from raycd.sources import Reader
from tests.archives import (
    TRANSFORM,
    as_stack,
    assert_same_cube,
    days,
    ground,
    snapshot,
    write_series,
    write_tiff,
)
from tests.models import Blurred, Difference

MODEL = {"detector": Blurred(cut=100), "window": 32, "align": "none"}
JOBS = pytest.mark.parametrize("job", [MODEL, {"detector": "spectral"}], ids=["model", "spectral"])


def scene(path, height=64, width=64, left=0):
    pixels = ground(0, 64, 64)[:, :height, left : left + width].copy()
    pixels[:, 4:14, 4:14] += 2500
    write_tiff(path, pixels, TRANSFORM @ Affine.translation(left, 0))


CHANGES = {
    "new date": lambda folder: scene(folder / "2020-03-01.tif"),
    "late date": lambda folder: scene(folder / "2020-01-15.tif"),
    "replaced scene": lambda folder: scene(folder / "2020-01-21.tif"),
    "second scene": lambda folder: scene(folder / "2020-01-21_a.tif", 32, 32, left=32),
    "withdrawn scene": lambda folder: (folder / "2020-01-31_a.tif").unlink(),
    "withdrawn date": lambda folder: (folder / "2020-01-11.tif").unlink(),
}


@JOBS
def test_each_change_of_the_archive_ends_as_a_fresh_run_also_if_cut_short(
    tmp_path, monkeypatch, job
):
    job, inputs, output = job | {"block": 32, "prune": True}, tmp_path / "in", tmp_path / "out"
    for path in write_series(inputs, 4, 64, 64)[2:]:
        scene(path, width=40)
    scene(inputs / "2020-01-31_a.tif", 32, 32, left=32)
    raycd.run(inputs, output, **job)
    put, writes = Store.put, []

    def put_or_stop(*given):
        if next(room) <= 0:
            raise KeyboardInterrupt
        put(*given)

    for name, change in CHANGES.items():
        change(inputs)
        stopped = shutil.copytree(output, tmp_path / name)
        writes.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Store, "put", lambda *given: writes.append(1) or put(*given))
            assert raycd.run(inputs, output, **job).blocks_computed, name
            patch.setattr(Store, "put", put_or_stop)
            room = itertools.count(len(writes) - 12, -1)  # among the chunks
            with pytest.raises(KeyboardInterrupt):
                raycd.run(inputs, stopped, **job)
        assert not raycd.status(stopped).complete
        raycd.run(inputs, stopped, **job)
        fresh = raycd.detect(inputs, **job).compute()
        assert_same_cube(raycd.open_cube(output), fresh)
        assert_same_cube(raycd.open_cube(stopped), fresh)


def test_a_changed_scene_redoes_only_the_blocks_near_it_from_its_date_on(tmp_path):
    def write(day, left, seed):
        place = TRANSFORM @ Affine.translation(left, 0)
        write_tiff(tmp_path / f"in/{day:%Y-%m-%d}_{left}.tif", ground(seed, 64, 64), place)

    for (seed, day), left in itertools.product(enumerate(days(4)), range(0, 320, 64)):
        write(day, left, seed)
    job = MODEL | {"block": 64}
    raycd.run(tmp_path / "in", tmp_path / "out", **job)
    write(days(4)[2], 0, seed=9)
    # Its own block, and the one whose windows reach it, for two of the three steps.
    assert raycd.run(tmp_path / "in", tmp_path / "out", **job).blocks_computed == 4
    assert_same_cube(raycd.open_cube(tmp_path / "out"), raycd.detect(tmp_path / "in", **job))


def test_with_nothing_new_no_cluster_is_joined_and_nothing_is_written(tmp_path, monkeypatch):
    files = write_series(tmp_path / "in", 2)
    for output in (tmp_path / "out", tmp_path / "{fingerprint}"):
        raycd.run(files, output, **MODEL)
        before = snapshot(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr("raycd.execution.launcher.has_cluster", lambda: True)
            patch.setattr("ray.init", lambda **_: pytest.fail("joined"))
            for write in ("create", "put_at", "delete"):
                patch.setattr(Store, write, lambda *_: pytest.fail("wrote"))
            assert raycd.run(files, output, engine="ray", **MODEL).workers == 0
        assert snapshot(tmp_path) == before


@pytest.mark.parametrize("job", [MODEL, {}], ids=["model", "defaults"])
def test_appending_to_a_cloudy_archive_costs_the_same_after_300_dates_as_after_50(
    tmp_path, monkeypatch, job
):
    rng, costs = np.random.default_rng(0), []
    pixels = ground(0, 32, 32) + rng.integers(0, 20, (301, 3, 32, 32), np.uint16)
    cloud = (rng.random((301, 2, 2)) < 0.6).repeat(16, 1).repeat(16, 2)
    cloud[-1] = False
    stack = as_stack(pixels, cloud, days(301, every=2))

    def counting(name, method):
        return lambda *given, **more: costs[-1].update([name]) or method(*given, **more)

    for count in (50, 300):  # both end in the same weather
        archive, output = stack[-count - 1 :], tmp_path / str(count)
        raycd.run(archive[:-1], output, **job)
        costs.append(Counter())
        with monkeypatch.context() as patch:
            for name in ("decode", "decode_many", "unmasked"):
                patch.setattr(Reader, name, counting("reads", getattr(Reader, name)))
            patch.setattr(BlockDetector, "detect", counting("detections", BlockDetector.detect))
            assert raycd.run(archive, output, **job).blocks_computed == 1
    assert costs[0]["detections"] == costs[1]["detections"] == 1
    assert 0 < costs[1]["reads"] <= 1.25 * costs[0]["reads"]


def test_a_cube_of_the_first_release_opens_whole_and_goes_on(tmp_path):
    """`format-1.zip` is what commit 6fe2ae5 made of the first three of these synthetic dates."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    stack = as_stack((np.arange(4 * 2 * 24 * 24, dtype=np.float32) ** 2 % 61).reshape(4, 2, 24, 24))
    job = {"detector": Difference(20, 1), "block": 16, "align": "none"}
    assert raycd.status(tmp_path, verify=True).complete
    assert_same_cube(raycd.open_cube(tmp_path), raycd.detect(stack[:3], **job))
    assert raycd.run(stack, tmp_path, **job).blocks_computed == 4
    assert_same_cube(raycd.open_cube(tmp_path), raycd.detect(stack, **job))
