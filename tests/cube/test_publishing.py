"""Promises 4 and 8: a reader sees one complete version, whatever happens to an update."""

import pickle
import shutil
import threading
from pathlib import Path

import pytest
import xarray as xr

import raycd
from tests.archives import snapshot
from tests.cube.lifecycle import (
    Archive,
    get_date,
    intercept_writes,
    kill_after,
    kill_at,
    read_change,
)
from tests.engine.test_faults import corrupt

# Each alters the archive, and returns the job's new settings.
UPDATES = {
    "append": lambda archive: archive.write_scene(30) or {},
    "insert": lambda archive: archive.write_scene(15) or {},
    "replace": lambda archive: archive.write_scene(20, width=16) or {},
    "exclude": lambda archive: archive.pixels.pop(10) is None or {"exclude": get_date(10)},
    "overwrite": lambda _: {"overwrite": True, "cut": 1.5, "block": 32},
}
each_update = pytest.mark.parametrize("update", UPDATES)


@pytest.fixture
def archive(tmp_path):
    return Archive(tmp_path / "in")


@pytest.fixture
def output(archive, tmp_path):
    archive.run_job(tmp_path / "out")
    return tmp_path / "out"


def apply_update(archive, update):
    """Return the job's settings, and the expected change before and after the update."""
    before, settings = archive.get_expected_change(), UPDATES[update](archive)
    return settings, before, archive.get_expected_change(settings.get("cut", 0.5))


def list_arrays(output):
    keys = (str(path.relative_to(output)) for path in snapshot(output))
    return {key for key in keys if not key.startswith("records/") or "staging" in key}


@each_update
def test_cube_is_the_old_or_the_new_version_before_every_write(archive, output, tmp_path, update):
    settings, old, new = apply_update(archive, update)
    versions, lock = [], threading.Lock()

    def read_version(*_):
        with lock:
            versions.append([old, new].index(read_change(raycd.open_cube(output))))

    with intercept_writes(read_version):
        assert archive.run_job(output, **settings).complete
    assert versions == sorted(versions) and set(versions) == {0, 1}
    assert read_change(xr.open_zarr(output, consolidated=False)) == new
    archive.run_job(tmp_path / "fresh", **settings)
    assert list_arrays(output) == list_arrays(tmp_path / "fresh")


@each_update
def test_killed_update_is_finished_by_the_next_run(archive, output, tmp_path, update):
    settings, old, new = apply_update(archive, update)
    writes = []
    with intercept_writes(lambda *write: writes.append(write)):
        archive.run_job(shutil.copytree(output, tmp_path / "whole"), **settings)
    commit_index = writes.index(("put", "zarr.json"))
    for index in {8, commit_index, commit_index + 1, len(writes) - 8, len(writes) - 3}:
        killed = shutil.copytree(output, tmp_path / str(index))
        with kill_after(index) as kills:
            archive.run_job(killed, **settings)
        assert kills
        assert read_change(raycd.open_cube(killed)) == (new if index > commit_index else old)
        summary = archive.run_job(killed, **settings)
        assert index < commit_index or summary.blocks_computed == 0
        assert read_change(xr.open_zarr(killed)) == new
        assert raycd.status(killed, verify=True).complete
        assert list_arrays(killed) == list_arrays(tmp_path / "whole")


@pytest.mark.parametrize("update", ["append", "insert", "overwrite"])
def test_failed_update_leaves_the_published_cube(archive, output, tmp_path, update):
    published = {
        path: data for path, data in snapshot(output).items() if "records" not in path.parts
    }
    settings, old, new = apply_update(archive, update)
    restore_scene = corrupt(archive.get_path(max(archive.pixels)), (0, 0))
    failed = archive.run_job(output, **settings)

    assert not failed.complete
    assert published.items() <= snapshot(output).items()
    assert read_change(raycd.open_cube(output)) == old
    assert raycd.export(output, tmp_path / "totals.csv").files
    status = raycd.status(output)
    assert (status.complete, status.published_date) == (False, get_date(20))
    assert (status.blocks_left, status.exclude) == (failed.blocks_failed, failed.exclude)

    restore_scene()
    summary = archive.run_job(output, **settings | {"block": 16})
    assert summary.blocks_computed == failed.blocks_failed
    assert read_change(raycd.open_cube(output)) == new


@pytest.mark.parametrize("key", ["change/c/3/0/1", "zarr.json"])
def test_abandoned_append_leaves_nothing_behind(archive, output, key):
    expected, keys = archive.get_expected_change(), list_arrays(output)
    archive.write_scene(30)
    archive.write_scene(40)
    with kill_at(lambda _, written: written == key):
        archive.run_job(output)
    assert read_change(xr.open_zarr(output)) == expected
    archive.remove_scene(30)
    archive.remove_scene(40)

    assert archive.run_job(output).blocks_computed == 0
    assert raycd.status(output).complete
    assert list_arrays(output) == keys
    assert read_change(xr.open_zarr(output, consolidated=False)) == expected


@pytest.mark.parametrize("day", [20, 30], ids=["staged", "appended"])
def test_unpublished_chunks_of_a_replaced_scene_are_deleted(archive, output, day):
    archive.write_scene(day)
    with kill_at(lambda _, key: key == "records/root.json"):
        archive.run_job(output)
    archive.write_scene(day, width=16)
    archive.run_job(output)
    assert read_change(xr.open_zarr(output)) == archive.get_expected_change()


def test_append_writes_the_root_group_once_and_last(archive, output):
    archive.write_scene(30)
    writes = []
    with intercept_writes(lambda operation, key: operation == "put" and writes.append(key)):
        archive.run_job(output)
    assert [key for key in writes if not key.startswith("records/")][-1] == "zarr.json"
    assert writes.count("zarr.json") == 1


def test_append_crosses_a_chunk_of_the_time_coordinate(archive, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("raycd.cube.metadata.MAX_CHUNK_STEPS", 2)  # as in a released cube
        archive.run_job(output := tmp_path / "out")
    for day in (30, 40, 50):
        archive.write_scene(day, width=16)
        archive.run_job(output)
    assert read_change(raycd.open_cube(output)) == archive.get_expected_change()
    status = raycd.status(output, verify=True)
    assert (status.complete, status.damaged) == (True, ())


@each_update
def test_open_cube_keeps_its_version_or_raises(archive, output, update):
    cube = pickle.loads(pickle.dumps(raycd.open_cube(output)))
    settings, old, _ = apply_update(archive, update)
    assert read_change(cube) == old
    archive.run_job(output, **settings)
    valid_step_count = {"append": 2, "insert": 1, "replace": 1}.get(update, 0)
    valid_steps = cube.isel(time=slice(valid_step_count))
    assert read_change(valid_steps) == dict(list(old.items())[:valid_step_count])
    for step in range(valid_step_count, 2):
        with pytest.raises(raycd.RaycdError, match="after it was opened"):
            cube.confidence[step].compute()


def test_cube_opened_during_a_switch_ignores_the_next_update(archive, output, tmp_path):
    archive.write_scene(20)
    expected = archive.get_expected_change()
    with kill_at(lambda operation, _: operation == "copy"):
        archive.run_job(output)
    cube = raycd.open_cube(output)
    assert not xr.open_zarr(output).data_vars
    during = raycd.export(output, tmp_path / "during.csv").files[0]
    archive.run_job(output)
    after = raycd.export(output, tmp_path / "after.csv").files[0]
    assert Path(during).read_text() == Path(after).read_text()

    archive.write_scene(20)
    with kill_at(lambda _, key: key == "records/root.json"):
        archive.run_job(output)
    assert read_change(cube) == expected


def test_interrupted_switch_is_reported_and_then_superseded(archive, output, tmp_path):
    archive.write_scene(20)
    with kill_at(lambda operation, _: operation == "copy"):
        archive.run_job(output)
    assert not raycd.status(output, verify=True).damaged
    assert raycd.report(output, tmp_path / "report.html").files
    archive.write_scene(5)
    assert archive.run_job(output).complete
    assert read_change(xr.open_zarr(output)) == archive.get_expected_change()


def damage_root(output, length):
    """Truncate the root group to `length` bytes, or delete it if that is None."""
    root = output / "zarr.json"
    if length is None:
        root.unlink()
    else:
        root.write_bytes(root.read_bytes()[:length])


@pytest.mark.parametrize("length", [None, 0, 500])
@pytest.mark.parametrize("verify", [False, True])
def test_damaged_root_is_restored_from_its_backup(archive, output, length, verify):
    damage_root(output, length)
    assert read_change(raycd.open_cube(output)) == archive.get_expected_change()
    status = raycd.status(output, verify=verify)
    assert (status.complete, status.damaged) == (False, ("zarr.json",))
    assert archive.run_job(output).blocks_computed == 0
    assert read_change(xr.open_zarr(output)) == archive.get_expected_change()
    assert raycd.status(output).complete


@pytest.mark.parametrize("length", [None, 500])
def test_damaged_root_without_a_backup_is_rebuilt_by_its_own_job(archive, output, length):
    damage_root(output, length)
    (output / "records/root.json").unlink()  # a released cube has none
    before = snapshot(output)
    with pytest.raises(raycd.JobError, match="Run the cube's job again"):
        raycd.open_cube(output)
    with pytest.raises(raycd.JobError, match="do not match this job"):
        archive.run_job(output, cut=1.5)
    assert snapshot(output) == before

    overwritten = shutil.copytree(output, output.with_name("overwritten"))
    archive.run_job(overwritten, cut=1.5, overwrite=True)
    assert read_change(raycd.open_cube(overwritten)) == archive.get_expected_change(1.5)
    assert archive.run_job(output, block=32).blocks_computed == 0
    assert read_change(raycd.open_cube(output)) == archive.get_expected_change()


def test_damaged_root_of_the_latest_version_is_restored(archive, tmp_path):
    pattern = tmp_path / "out/{fingerprint}.zarr"
    output = Path(archive.run_job(pattern).output)
    damage_root(output, None)
    assert archive.run_job(pattern).blocks_computed == 0
    assert read_change(xr.open_zarr(output)) == archive.get_expected_change()
