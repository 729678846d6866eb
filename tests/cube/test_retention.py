"""The cube is the record: scenes that leave the inputs take no step with them."""

import shutil

import geopandas
import numpy as np
import pytest
from affine import Affine

import raycd
from tests.archives import TRANSFORM, assert_same_cube, days, snapshot, write_tiff
from tests.cube.lifecycle import kill_at
from tests.engine.test_alignment import error, land, view
from tests.models import Difference

MODEL = {"detector": Difference(cut=0.2), "align": "none", "window": 32}
SIDE = 128


def write_date(directory, index, offset=(0, 0), columns=slice(0, SIDE), suffix=""):
    """Each date adds one square of change to those of the earlier dates."""
    pixels = view(land(0, SIDE), *offset) + np.random.default_rng(index).normal(
        0, 0.004, (SIDE,) * 2
    )
    for square in range(1, index + 1):
        pixels[:, 12 * square : 12 * square + 8, 20:28] += 0.6
    path = directory / f"{days(index + 1)[-1]:%F}{suffix}.tif"
    transform = TRANSFORM @ Affine.translation(columns.start, 0)
    write_tiff(path, pixels[..., columns].astype("f4"), transform)
    return path


@pytest.fixture
def archive(tmp_path):
    return [write_date(tmp_path / "in", index) for index in range(5)]


@pytest.mark.parametrize("output", ["cube", "{fingerprint}"])
@pytest.mark.parametrize("job", [MODEL, {}], ids=["model", "defaults"])
def test_new_date_after_expiry_equals_a_run_over_all_scenes(job, output, archive, tmp_path, caplog):
    inputs, output = tmp_path / "in", tmp_path / output
    raycd.run(inputs, output, **job)
    archive.append(write_date(inputs, 5))
    expected = raycd.detect(inputs, **job).compute()
    for path in archive[:4]:
        path.unlink()
    with caplog.at_level("INFO", "raycd"):
        summary = raycd.run(inputs, output, **job)
    assert "left the inputs: 2020-01-01, 2020-01-11" in caplog.text
    assert (summary.complete, summary.blocks_computed) == (True, 1)
    cube = raycd.open_cube(summary.output).compute()
    np.testing.assert_array_equal(cube.change, expected.change)
    assert_same_cube(cube.isel(time=slice(4)), expected.isel(time=slice(4)))


@pytest.mark.parametrize("limit", [{"start": "2020-01-21"}, {"end": "2020-01-21"}])
def test_start_and_end_drop_steps_only_with_prune(limit, archive, tmp_path, caplog):
    raycd.run(archive, tmp_path / "cube", **MODEL)
    before = snapshot(tmp_path / "cube")
    assert raycd.run(archive, tmp_path / "cube", **MODEL, **limit).blocks_computed == 0
    assert snapshot(tmp_path / "cube") == before

    raycd.run(archive, tmp_path / "cube", prune=True, **MODEL, **limit)
    assert "Dropping from the cube: 2020-0" in caplog.text
    assert_same_cube(raycd.open_cube(tmp_path / "cube"), raycd.detect(archive, **MODEL, **limit))


def test_rolling_archive_stays_on_the_first_geometry(tmp_path):
    offsets = np.random.default_rng(0).uniform(-3, 3, (7, 2)).round(1)
    offsets[0], paths = 0, []
    for index, offset in enumerate(offsets):
        paths.append(write_date(tmp_path / "in", index, offset))
        if index > 1:
            paths[index - 2].unlink()
        if index:
            assert raycd.run(tmp_path / "in", tmp_path / "cube").blocks_computed == 1
    cube = raycd.open_cube(tmp_path / "cube").compute()
    assert error(cube, offsets[1:]).max() < 0.15
    assert not (cube.quality[:, 48:-48, 48:-48] & 8).any()


def test_expired_part_of_a_mosaic_keeps_its_results(tmp_path):
    halves = {"_west": slice(0, 64), "_east": slice(64, SIDE)}
    for index in range(3):
        for suffix, columns in halves.items():
            write_date(tmp_path / "in", index, columns=columns, suffix=suffix)
    raycd.run(tmp_path / "in", tmp_path / "cube", **MODEL)
    write_date(tmp_path / "in", 3)
    expected = raycd.detect(tmp_path / "in", **MODEL).compute()
    (tmp_path / "in/2020-01-11_west.tif").unlink()
    raycd.run(tmp_path / "in", tmp_path / "cube", **MODEL)
    assert_same_cube(raycd.open_cube(tmp_path / "cube"), expected)


UPDATES = {
    "late date": lambda paths: shutil.copy(paths[3], paths[0].with_name("2020-01-05.tif")),
    "replaced scene": lambda paths: shutil.copy(paths[3], paths[2]),
    "no predecessor": lambda paths: paths[4].rename(paths[4].with_name("2021-01-01.tif")),
    "no inventory": lambda paths: shutil.rmtree(paths[0].parents[1] / "cube/records/inventory"),
}


@pytest.mark.parametrize("update", UPDATES)
def test_update_that_needs_expired_scenes_is_refused(update, archive, tmp_path):
    raycd.run(tmp_path / "in", tmp_path / "cube", **MODEL)
    for path in archive[:2]:
        path.unlink()
    UPDATES[update](archive)
    before = snapshot(tmp_path / "cube")
    with pytest.raises(raycd.JobError, match=r"left as it is.*--prune"):
        raycd.run(tmp_path / "in", tmp_path / "cube", **MODEL)
    assert snapshot(tmp_path / "cube") == before


@pytest.mark.parametrize("name", ["2020-02-10", "2020-02-10.tif"])
def test_exclude_drops_its_step_and_no_other(name, archive, tmp_path, caplog):
    raycd.run(tmp_path / "in", tmp_path / "cube", **MODEL)
    expected = raycd.open_cube(tmp_path / "cube").isel(time=slice(3)).compute()
    archive[0].unlink()
    raycd.run(tmp_path / "in", tmp_path / "cube", exclude=name, **MODEL)
    assert "Dropping from the cube: 2020-02-10." in caplog.text
    assert_same_cube(raycd.open_cube(tmp_path / "cube"), expected)

    archive[1].unlink()
    raycd.run(tmp_path / "in", tmp_path / "cube", exclude=name, **MODEL)
    assert_same_cube(raycd.open_cube(tmp_path / "cube"), expected)


def test_exports_that_read_imagery_outlive_its_expiry(archive, tmp_path):
    exports = [
        {"path": str(tmp_path / "changes.gpkg"), "means": True},
        str(tmp_path / "report.html"),
    ]
    raycd.run(tmp_path / "in", tmp_path / "cube", exports=exports, **MODEL)
    before = geopandas.read_file(tmp_path / "changes.gpkg")
    archive[0].unlink()
    write_date(tmp_path / "in", 5)
    raycd.run(tmp_path / "in", tmp_path / "cube", exports=exports, **MODEL)
    after = geopandas.read_file(tmp_path / "changes.gpkg").sort_values("date")
    assert set(before.id) < set(after.id)
    assert after.filter(like="before_").isna().all(axis=1).tolist() == [True] + [False] * 4


def test_tile_that_arrives_as_another_expires_does_not_hide_that(tmp_path):
    west, east = (
        {"columns": slice(0, 64), "suffix": "_w"},
        {"columns": slice(64, SIDE), "suffix": "_e"},
    )
    expiring = write_date(tmp_path / "in", 0, **west)
    for index, half in (0, east), (1, west), (1, east), (2, west):
        write_date(tmp_path / "in", index, **half)
    raycd.run(tmp_path / "in", tmp_path / "cube", **MODEL)
    write_date(tmp_path / "in", 2, **east)
    expected = raycd.detect(tmp_path / "in", **MODEL).compute()
    expiring.unlink()
    raycd.run(tmp_path / "in", tmp_path / "cube", **MODEL)
    assert_same_cube(raycd.open_cube(tmp_path / "cube"), expected)


def test_exclude_does_not_match_the_directories_above_expired_scenes(tmp_path):
    paths = [write_date(tmp_path / "landing_tmp/in", index) for index in range(3)]
    raycd.run(paths, tmp_path / "cube", **MODEL)
    raycd.run(paths[1:], tmp_path / "cube", exclude="*_tmp*", **MODEL)
    assert raycd.open_cube(tmp_path / "cube").sizes["time"] == 2


def test_monitoring_resumes_after_a_gap_longer_than_the_retention(archive, tmp_path):
    raycd.run(archive[:3], tmp_path / "cube", **MODEL)
    raycd.run(archive[3:], tmp_path / "cube", **MODEL)
    change = raycd.open_cube(tmp_path / "cube").change
    assert change.sum(["y", "x"], skipna=False).fillna(-1).values.tolist() == [64, 64, -1, 64]


def test_killed_prune_leaves_the_geometry_of_later_dates(tmp_path):
    offsets = [(0, 0), (1, 2), (2.5, 2), (-1, 1), (2, -1)]
    paths = [write_date(tmp_path / "in", *item) for item in enumerate(offsets)]
    raycd.run(paths[:4], tmp_path / "cube")
    with kill_at(lambda _, key: key.startswith("records/done")) as kills:
        raycd.run(paths[2:4], tmp_path / "cube", prune=True)
    assert kills
    raycd.run(paths[2:], tmp_path / "cube")
    assert error(raycd.open_cube(tmp_path / "cube"), offsets[1:]).max() < 0.15
