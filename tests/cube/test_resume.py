"""Promise 4: nothing is lost or done twice."""

import itertools
import shutil
import subprocess
import sys

import pytest

import raycd
from raycd.cube.store import Store
from tests.archives import ROOT, assert_same_cube, cli, ground, snapshot, write_series, write_tiff

JOB = {"block": 48, "window": 32, "engine": "local", "workers": 1, "align": "none"}

# Forks one run for each write that it is told to die at, so that imports are paid for once.
KILLED_RUNS = f"""
import itertools, os, signal, sys
import raycd, raycd.engine.run, torch, zarr
from raycd.cube.store import Store

inputs, folder, *points = sys.argv[1:]
put = Store.put
for point in points:
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        continue
    writes = itertools.count(1)

    def put_or_die(*arguments):
        if "lease" not in arguments[1] and next(writes) == int(point):
            os.kill(os.getpid(), signal.SIGKILL)
        put(*arguments)

    Store.put = put_or_die
    raycd.run(inputs, folder + point, **{JOB})
    os._exit(0)
"""


@pytest.fixture
def inputs(tmp_path):
    write_series(tmp_path / "in")
    return tmp_path / "in"


@pytest.fixture
def finished(inputs, tmp_path):
    raycd.run(inputs, tmp_path / "out", **JOB)
    return tmp_path / "out"


def test_a_run_killed_at_any_write_redoes_only_what_was_in_flight(inputs, tmp_path, monkeypatch):
    put, writes = Store.put, []
    monkeypatch.setattr(Store, "put", lambda *given: writes.append(given[1]) or put(*given))
    raycd.run(inputs, tmp_path / "whole", **JOB)
    monkeypatch.undo()
    last = sum("lease" not in key and "last-run" not in key for key in writes)
    last -= 1  # the root group's backup, which precedes the root group
    points = [
        1,
        2,
        8,
        last - 61,
        last - 60,
        last - 42,
        last - 26,
        last - 13,
        last - 1,
        last,
        last + 1,
    ]
    script = [sys.executable, "-c", KILLED_RUNS, inputs, tmp_path / "out", *map(str, points)]
    subprocess.run(script, check=True, cwd=ROOT, timeout=200)

    for point in points:
        output = tmp_path / f"out{point}"
        with pytest.raises(raycd.RaycdError, match=r"not complete|no raycd cube"):
            raycd.open_cube(output)
        summary = raycd.run(inputs, output, **JOB)
        assert summary.blocks_skipped == max(12 - (last - point + 4) // 5, 0)  # 5 writes a block
        assert_same_cube(raycd.open_cube(output), raycd.open_cube(tmp_path / "whole"))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("change", ["withdraw", "overwrite"])
def test_an_update_that_is_cut_short_ends_as_a_fresh_run(inputs, finished, monkeypatch, change):
    job = JOB | ({"exclude": "2020-01-11"} if change == "withdraw" else {"threshold": 0.9})
    fresh = raycd.detect(inputs, **job).compute()
    for point in (0, 2, 3, 4, 5, 8, 16, 32):
        output, calls = shutil.copytree(finished, f"{finished}{point}"), itertools.count()

        def or_die(method, point=point, calls=calls):
            def call(*arguments):
                if next(calls) >= point:
                    raise Killed
                return method(*arguments)

            return call

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Store, "put", or_die(Store.put))
            patch.setattr(Store, "delete", or_die(Store.delete))
            raycd.run(inputs, output, overwrite=change == "overwrite", **job)
        assert_same_cube(raycd.open_cube(output), raycd.open_cube(finished))
        raycd.run(inputs, output, overwrite=change == "overwrite", **job)
        assert_same_cube(raycd.open_cube(output), fresh)


def test_a_finished_cube_is_left_untouched(inputs, finished):
    before = snapshot(finished)
    summary = raycd.run(inputs, finished, **JOB | {"block": 96})
    assert (summary.blocks_computed, summary.blocks_skipped, summary.workers) == (0, 3, 0)
    assert snapshot(finished) == before


def test_a_new_date_costs_only_its_own_work(inputs, tmp_path):
    raycd.run(inputs, tmp_path / "out", end="2020-01-21", **JOB)
    summary = raycd.run(inputs, tmp_path / "out", **JOB)
    assert (summary.blocks_computed, summary.blocks_skipped) == (4, 8)
    assert_same_cube(raycd.open_cube(tmp_path / "out"), raycd.detect(inputs, **JOB))


def test_a_replaced_scene_is_redone_from_its_date_on(inputs, finished):
    write_tiff(inputs / "2020-01-21.tif", ground(0, 96, 96))
    assert raycd.run(inputs, finished, **JOB).blocks_computed == 8
    assert_same_cube(raycd.open_cube(finished), raycd.detect(inputs, **JOB))


def test_verify_finds_damage_and_the_next_run_mends_it(inputs, finished):
    whole = raycd.open_cube(finished).compute()
    assert cli("status", finished, "--verify").returncode == 0
    (finished / "change/c/0/0/0").unlink()
    (finished / "gap/c/1/1/0").write_bytes(b"")
    (finished / "x/c/0").unlink()
    flipped = bytearray((finished / "confidence/c/2/0/1").read_bytes())
    flipped[len(flipped) // 2] ^= 4
    (finished / "confidence/c/2/0/1").write_bytes(flipped)

    result = cli("status", finished, "--verify")
    assert result.returncode == 1
    assert "9 of 12 blocks done" in result.stdout
    assert result.stdout.count("Missing or damaged") == 4
    with pytest.raises(raycd.IncompleteCubeError):
        raycd.open_cube(finished)
    assert raycd.run(inputs, finished, **JOB | {"block": 50}).blocks_computed == 3
    assert_same_cube(raycd.open_cube(finished), whole)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"threshold": 0.7}, r"other settings \(threshold\)"),
        ({"bands": "1,2"}, r"other settings \(bands"),
        ({"resolution": 20}, "other settings"),
        ({"dates": "2001,2002,2003,2004"}, "which have left the inputs"),
        ({"dates": "2001,2002,2003,2004", "prune": True}, "these inputs have only 0"),
    ],
)
def test_another_job_never_mixes_with_a_cube(inputs, finished, other, cause):
    files, before = sorted(inputs.iterdir()), snapshot(finished)
    with pytest.raises(raycd.JobError, match=cause):
        raycd.run(files, finished, **JOB | other)
    assert snapshot(finished) == before

    (finished / "notes.txt").write_text("mine")
    raycd.run(files, finished, overwrite=True, **JOB | other)
    assert_same_cube(raycd.open_cube(finished), raycd.detect(files, **JOB | other))
    assert (finished / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("existing", ["out", "out/thesis.txt", "out/zarr.json", "out/records/a"])
def test_what_is_not_a_cube_is_never_overwritten(inputs, tmp_path, existing):
    (tmp_path / existing).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / existing).write_text("{}")
    before = snapshot(tmp_path)
    with pytest.raises(raycd.JobError, match="not a raycd cube"):
        raycd.run(inputs, tmp_path / "out", overwrite=True)
    assert snapshot(tmp_path) == before


def test_another_site_with_the_same_dates_does_not_replace_a_cube(finished, tmp_path):
    with pytest.raises(raycd.JobError, match="scenes that are not among these inputs"):
        raycd.run(write_series(tmp_path / "other", seed=1), finished, **JOB)
