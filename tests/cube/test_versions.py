"""`{fingerprint}` in the output: a cube for each set of settings, and a pointer to the latest."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from affine import Affine

import raycd
from raycd.cube.store import Store
from raycd.detectors import spectral
from raycd.jobfile import parse
from tests.archives import TRANSFORM, ground, snapshot, write_series, write_tiff
from tests.models import Convolutional, Difference

JOB = {"block": 48, "align": "none", "engine": "local", "detector": Difference(100)}
NEW = JOB | {"threshold": 0.9}


@pytest.fixture
def inputs(tmp_path):
    write_series(tmp_path / "in", 5)
    return tmp_path / "in"


@pytest.fixture
def pattern(tmp_path):
    return tmp_path / "out/{fingerprint}.zarr"


def widen(inputs, day):
    write_tiff(inputs / f"{day}.tif", ground(0, 96, 96), TRANSFORM @ Affine.translation(40, 0))


def interrupt(monkeypatch, inputs, pattern, job):
    put = Store.put

    def put_or_stop(store, key, data):
        if key.startswith("change/c/2"):
            raise KeyboardInterrupt
        put(store, key, data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "put", put_or_stop)
        raycd.run(inputs, pattern, **job)


@pytest.mark.parametrize("name", ["{fingerprint}.zarr", "v-{fingerprint}/change.zarr"])
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_every_name_for_the_latest_cube_leads_to_it(inputs, tmp_path, request, name, place):
    folder, storage = f"{tmp_path}/out", {}
    if place == "bucket":
        s3 = request.getfixturevalue("s3")
        folder, storage = f"{s3.bucket()}/out", {"endpoint": s3.endpoint}
    job = tmp_path / "job.yaml"
    job.write_text(f"inputs: in\noutput: {folder}/{name}\nend: 2020-01-11\n")
    first, second = (raycd.run(job, output_storage=storage, **one) for one in (JOB, NEW))

    assert first.output != second.output
    for path in (job, f"{folder}/{name}", f"{folder}/{name.format(fingerprint='latest')}", folder):
        assert raycd.status(path, output_storage=storage).output == second.output
    about = raycd.open_cube(folder, output_storage=storage).attrs["raycd"]
    assert second.output == f"{folder}/{name.format(fingerprint=about['fingerprint'])}"


def test_a_pattern_needs_no_quotes():
    assert parse("{fingerprint}.zarr", "--output") == "{fingerprint}.zarr"
    assert parse("output: {fingerprint}/a  # b", "job") == {"output": "{fingerprint}/a"}


def test_evaluate_follows_the_pointer(inputs, pattern, tmp_path):
    cube = raycd.run(inputs, pattern, end="2020-01-11", **JOB).output
    labels = write_tiff(tmp_path / "labels.tif", raycd.open_cube(cube).change.values.astype("u1"))
    assert raycd.evaluate(pattern, labels=str(labels)).f1 == 1


def test_reprocessing_leaves_readers_alone_until_it_is_complete(inputs, pattern, monkeypatch):
    old = raycd.run(inputs, pattern, **JOB).output
    before = snapshot(old)
    interrupt(monkeypatch, inputs, pattern, NEW)
    assert raycd.status(pattern).output == old

    widen(inputs, "2020-03-01")
    new = raycd.run(inputs, pattern, **NEW)
    assert new.blocks_skipped >= 2
    assert raycd.status(pattern).output == new.output
    assert len(list(pattern.parent.iterdir())) == 3
    assert snapshot(old) == before


def test_a_first_run_resumes_and_nightly_runs_keep_its_grid(inputs, pattern, monkeypatch):
    interrupt(monkeypatch, inputs, pattern, JOB)
    begun = raycd.status(pattern)
    assert not begun.complete
    for day in ("2020-03-01", "2020-03-11"):
        widen(inputs, day)
        summary = raycd.run(inputs, pattern, **JOB)
        assert summary.output == begun.output
    assert summary.blocks_computed == 4
    assert raycd.open_cube(pattern).change.shape == (6, 96, 96)


def test_going_back_to_old_settings_moves_the_pointer_back(inputs, pattern):
    old = raycd.run(inputs, pattern, **JOB).output
    raycd.run(inputs, pattern, resolution=20, **JOB)
    assert raycd.run(inputs, pattern, **JOB).blocks_computed == 0
    assert raycd.status(pattern).output == old
    moved = shutil.move(pattern.parent, pattern.parent.with_name("moved"))
    assert raycd.status(moved).output == str(moved / Path(old).name)


@pytest.mark.parametrize("job", [JOB | {"prune": True}, NEW])
def test_a_failed_listing_makes_no_new_cube(inputs, pattern, job):
    raycd.run(inputs, pattern, **JOB)
    before = snapshot(pattern.parent)
    with pytest.raises(raycd.JobError, match="these inputs have only 2"):
        raycd.run(sorted(inputs.iterdir())[:2], pattern, **job)
    assert snapshot(pattern.parent) == before


def test_a_folder_with_two_pointers_is_ambiguous(inputs, tmp_path):
    for site in "ab":
        raycd.run(inputs, tmp_path / "out" / (site + "-{fingerprint}"), end="2020-01-11", **JOB)
    with pytest.raises(raycd.JobError, match="Name one of them"):
        raycd.open_cube(tmp_path / "out")


def test_what_is_not_a_pointer_is_never_overwritten(inputs, pattern):
    pattern.parent.mkdir()
    pattern.with_name("latest.zarr").write_text("mine")
    with pytest.raises(raycd.JobError, match="not raycd's pointer"):
        raycd.run(inputs, pattern, **JOB)


def test_weights_code_and_versions_each_give_another_cube(inputs, pattern, monkeypatch):
    class Edited(Convolutional):
        def forward(self, before, after):
            return super().forward(after, before)

    def cube(detector, align="none"):
        return raycd.run(inputs, pattern, end="2020-01-11", detector=detector, align=align).output

    models = (Convolutional(), Convolutional(seed=1), Edited(), "spectral")
    cubes = [*map(cube, models), cube("spectral", "auto")]
    assert cube(Convolutional()) == cubes[0]
    monkeypatch.setattr("raycd.pipeline.alignment.spec.VERSION", -1)
    cubes.append(cube("spectral", "auto"))
    monkeypatch.setattr(spectral, "VERSION", -1)
    cubes.append(cube("spectral"))
    assert len(np.unique(cubes)) == 7


def test_a_slower_run_does_not_take_the_pointer_back(inputs, pattern, monkeypatch):
    put, newer = Store.put, []

    def put_and_be_overtaken(store, key, data):
        if key.startswith("records/done/3") and not newer:
            newer.append(None)
            newer[0] = raycd.run(inputs, pattern, **NEW)
        put(store, key, data)

    monkeypatch.setattr(Store, "put", put_and_be_overtaken)
    assert raycd.run(inputs, pattern, **JOB, cpus_per_worker=64).complete
    assert raycd.status(pattern).output == newer[0].output


def test_an_edit_to_a_model_that_computes_in_numpy_is_caught(inputs, pattern, tmp_path):
    outputs = set()
    for difference in "after - before", "before - after", "(after - before)[..., ::-1]":
        (tmp_path / "model.py").write_text(
            "import torch\n"
            "class Model(torch.nn.Module):\n"
            "    def forward(self, before, after):\n"
            "        before, after = before.numpy(), after.numpy()\n"
            f"        return torch.from_numpy(({difference}).mean(1, keepdims=True))\n"
        )
        job = JOB | {"detector": f"{tmp_path}/model.py:Model"}
        outputs.add(raycd.run(inputs, pattern, **job).output)
    assert len(outputs) == 3


def test_an_exclusion_does_not_excuse_a_failed_listing(inputs, tmp_path):
    raycd.run(inputs, tmp_path / "out", **JOB)
    for file in sorted(inputs.iterdir())[2:]:
        file.unlink()
    with pytest.raises(raycd.JobError, match="of 5 dates, of which these inputs have only 2"):
        raycd.run(inputs, tmp_path / "out", exclude="2031-01-01", prune=True, **JOB)


def test_a_cube_keeps_its_precision_on_other_machines(inputs, pattern, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("raycd.engine.resources._choose_precision", lambda *_: "bf16")
        first = raycd.run(inputs, pattern, end="2020-01-31", **JOB)
    second = raycd.run(inputs, pattern, **JOB)
    assert (second.output, second.blocks_skipped) == (first.output, first.blocks_total)
