"""A failure is a failure: never no data, never no change, and never the end of other work."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch

import raycd
from tests.archives import as_stack, assert_same_cube, cli, weathered, write_series
from tests.engine.models import Difference, Wide

JOB = {"block": 32, "window": 32, "overlap": 0, "engine": "local", "align": "none"}
MODEL = {"name": "tests.engine.models:Difference", "args": {"unit": 10_000}}


def corrupt(path, *tiles):
    """Overwrite some (row, column) tiles of a TIFF, and return what mends it."""
    intact, times = path.read_bytes(), path.stat()
    broken = bytearray(intact)
    with rasterio.open(path) as file:
        for row, column in tiles:
            start = int(file.get_tag_item(f"BLOCK_OFFSET_{column}_{row}", "TIFF", bidx=1))
            broken[start : start + 40] = b"\xff" * 40

    def put(content):  # as if the fault lay in the storage, so the scene's version stays
        path.write_bytes(content)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    put(broken)
    return lambda: put(intact)


def test_a_corrupt_tile_fails_its_block_from_that_date_on_and_nothing_else(tmp_path):
    files, output = write_series(tmp_path / "in"), tmp_path / "out"
    whole = raycd.detect(files, detector=MODEL, **JOB).compute()
    mend = corrupt(files[2], (1, 1))
    summary = raycd.run(files, output, detector=MODEL, workers=1, **JOB)

    assert (summary.complete, summary.blocks_computed, summary.blocks_failed) == (False, 25, 2)
    assert files[2].name in summary.failures[0].cause
    with pytest.raises(raycd.IncompleteCubeError):
        raycd.open_cube(output)
    partial = raycd.open_cube(output, allow_incomplete=True)
    assert (partial.quality[1:, 32:64, 32:64] == 255).all()
    assert partial.change.isnull().sum() == 2 * 32 * 32
    with pytest.raises(raycd.ReadError):
        raycd.detect(files, detector=MODEL, **JOB).compute()

    mend()
    assert raycd.run(files, output, detector=MODEL, **JOB).blocks_computed == 2
    assert_same_cube(raycd.open_cube(output), whole)
    assert raycd.status(output).failures == ()


@pytest.mark.parametrize("detector", [MODEL, "spectral"])
def test_with_a_baseline_later_dates_do_not_wait_for_a_failed_one(tmp_path, detector):
    files = write_series(tmp_path / "in")
    corrupt(files[1], (0, 0))
    summary = raycd.run(files, tmp_path / "out", detector=detector, pairing="baseline", **JOB)
    assert (summary.blocks_failed, summary.blocks_computed) == (1, 26)


@pytest.mark.parametrize("align", ["none", "auto"])
@pytest.mark.parametrize("date", [0, 1])
def test_a_corrupt_tile_fails_no_other_block_of_its_calibration_cell(tmp_path, align, date):
    files, output = write_series(tmp_path / "in", 3, 256, 256), tmp_path / "out"
    job = JOB | {"detector": "spectral", "align": align, "block": 128, "max_shift": 8}
    expected = raycd.detect(files, **job).change.values
    restore = corrupt(files[date], (0, 0))
    summary = raycd.run(files, output, **job)
    assert (summary.blocks_failed, summary.blocks_computed) == (2, 6)
    assert files[date].name in summary.failures[0].cause

    restore()
    assert raycd.run(files, output, **job).blocks_computed == 2
    assert np.mean(raycd.open_cube(output).change.values != expected) < 1e-4


def test_a_mostly_corrupt_scene_is_not_calibrated_from_the_remainder(tmp_path):
    files, output = write_series(tmp_path / "in", 2), tmp_path / "out"
    restore = corrupt(files[1], *np.ndindex(3, 2))
    assert raycd.run(files, output, **JOB).blocks_computed == 0
    restore()
    raycd.run(files, output, **JOB)
    assert_same_cube(raycd.open_cube(output), raycd.detect(files, **JOB))


def test_status_prints_the_line_that_drops_a_scene_which_cannot_be_mended(tmp_path):
    files = write_series(tmp_path / "in")
    corrupt(files[2], (1, 1))
    job = tmp_path / "job.yaml"
    job.write_text("inputs: in\noutput: out\nblock: 48\n")
    run = cli("run", job, "--json")
    status = cli("status", tmp_path / "out")

    assert (run.returncode, status.returncode) == (1, 1)
    assert "Traceback" not in run.stderr
    assert json.loads(run.stdout)["blocks_failed"] == 8  # the tile lies in every block
    assert files[2].name in status.stdout
    job.write_text(job.read_text() + status.stdout.splitlines()[-1])
    assert raycd.run(job).blocks_computed == 4
    assert_same_cube(raycd.open_cube(tmp_path / "out"), raycd.detect([*files[:2], files[3]]))


def test_a_full_disk_leaves_blocks_not_computed(tmp_path, monkeypatch):
    files, output = write_series(tmp_path / "in"), tmp_path / "out"
    write = Path.write_bytes

    def until_full(path, data):
        if len(list(output.glob("records/done/*/*"))) >= 5:
            write(path, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", until_full)
        summary = raycd.run(files, output, workers=1, **JOB)
    assert "No space left on device" in summary.failures[0].cause
    assert raycd.status(output, verify=True).blocks_done == summary.blocks_computed == 5
    assert raycd.run(files, output, **JOB).blocks_computed == 22
    assert_same_cube(raycd.open_cube(output), raycd.detect(files, **JOB))


def test_a_run_stops_early_when_everything_fails_alike(tmp_path):
    def unreachable(chunk):
        raise PermissionError("wrong credentials")

    stack = as_stack(np.ones((2, 1, 256, 256), np.float32)).chunk()
    stack.data = stack.data.map_blocks(unreachable, meta=stack.data)
    summary = raycd.run(stack, tmp_path, detector=MODEL, **JOB)
    untried = next(failure for failure in summary.failures if "Not tried" in failure.cause)
    assert (summary.blocks_failed, untried.blocks) == (64, 56)


def test_many_corrupt_tiles_at_the_start_do_not_stop_the_rest(tmp_path):
    files = write_series(tmp_path / "in", 2, 256, 256)
    corrupt(files[0], *np.ndindex(2, 8))
    summary = raycd.run(files, tmp_path / "out", detector=MODEL, **JOB)
    assert (summary.blocks_failed, summary.blocks_computed) == (16, 48)


def test_scenes_that_are_excluded_one_after_another_stay_excluded(tmp_path):
    files, exclude = write_series(tmp_path / "in", 5), ()
    for path in files[1:4]:
        corrupt(path, (0, 0))
    for _ in range(4):
        summary = raycd.run(files, tmp_path / "out", detector=MODEL, exclude=exclude, **JOB)
        exclude = summary.exclude
    assert summary.complete
    assert raycd.open_cube(tmp_path / "out").sizes["time"] == 1


def test_damaged_records_of_alignment_and_survey_are_made_again(tmp_path):
    files, output = write_series(tmp_path / "in"), tmp_path / "out"
    raycd.run(files[:3], output)
    records = [*output.glob("records/ties/*/*"), *output.glob("records/survey/*")]
    assert len(records) == 4
    for record in records:
        record.write_bytes(record.read_bytes()[:40])
    assert raycd.run(files, output).complete
    assert_same_cube(raycd.open_cube(output), raycd.detect(files))


def test_a_model_that_raises_fails_only_its_own_blocks(tmp_path):
    class Fussy(Difference):
        def forward(self, before, after):
            if (after == 7).any():
                raise ValueError("seven")
            return super().forward(before, after)

    pixels = np.ones((2, 1, 64, 64), np.float32)
    pixels[1, 0, 40, 40] = 7
    summary = raycd.run(as_stack(pixels), tmp_path, detector=Fussy(), **JOB)
    assert (summary.blocks_computed, summary.blocks_failed) == (3, 1)
    assert "seven" in summary.failures[0].cause


def test_running_out_of_device_memory_halves_the_batch():
    class Cramped(Wide):
        def compare(self, before, after):
            if len(before) > 3:
                raise torch.OutOfMemoryError
            return super().compare(before, after)

    stack, sizes = weathered(4, 4, 64, 64), {"window": 16, "overlap": 4}
    assert_same_cube(
        raycd.detect(stack, detector=Cramped(), **sizes),
        raycd.detect(stack, detector=Wide(), **sizes),
    )
