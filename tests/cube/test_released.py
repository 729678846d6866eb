"""Cubes and model directories written by a release open, export and continue."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import raycd
from tests.archives import assert_same_cube, write_tiff
from tests.cube.released.generate import STORED_DATE_COUNT, get_jobs, make_stack
from tests.sources.rasters import stack_of

MODEL_CUBES = ["user-model", "fm-changenet", "changeflow"]


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "released" / "b283546.zip", tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["default", *MODEL_CUBES])
def test_cube_opens_with_every_layer_and_verifies(released, name):
    cube = raycd.open_cube(released / f"{name}.zarr")
    with np.load(released / f"{name}.npz") as expected:
        assert set(cube.data_vars) == set(expected)
        for layer in expected:
            np.testing.assert_array_equal(cube[layer], expected[layer], err_msg=layer)
    status = raycd.status(released / f"{name}.zarr", verify=True)
    assert (status.complete, status.damaged) == (True, ())


@pytest.mark.parametrize("suffix", [".gpkg", ".tif", ".csv", ".json", ".html"])
@pytest.mark.parametrize("name", ["default", "user-model"])
def test_cube_exports(released, name, suffix):
    exported = raycd.export(released / f"{name}.zarr", released / f"exports/out{suffix}")
    assert exported.files
    assert all(Path(file).stat().st_size for file in exported.files)


@pytest.mark.parametrize("name", MODEL_CUBES)
def test_model_cube_appends_a_date_without_recomputing(released, name):
    job, output = get_jobs(released)[name], released / f"{name}.zarr"
    assert raycd.run(make_stack()[:STORED_DATE_COUNT], output, **job).blocks_computed == 0
    summary = raycd.run(make_stack(), output, block=64, **job)
    assert (summary.blocks_computed, summary.blocks_skipped) == (4, 8)
    assert_same_cube(raycd.open_cube(output), raycd.detect(make_stack(), **job))


def test_refiner_directory_loads(released):
    reference, moving = make_stack()[[0, 3]]
    aligned = raycd.align(reference, moving, align={"refiner": str(released / "refiner")})
    np.testing.assert_allclose(aligned["shift"].median(["y", "x"]), (-3, -1), atol=0.1)


def test_file_scene_keeps_its_released_version(tmp_path):
    path = tmp_path / "LC08_L2SP_190028_20200101_20200823_02_T1_SR_B4.TIF"
    write_tiff(path, np.ones((1, 8, 8), np.uint16), compress=None)
    os.truncate(path, 4096)
    os.utime(path, (10**9, 10**9))
    assert stack_of(path).dates[0].scenes[0].scene.version == "52dc96c72563a0a6"
