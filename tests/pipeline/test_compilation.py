"""`compile: true` gives the cube of an eager run, or falls back to one."""

import os
import shutil

import pytest
import torch

import raycd
from tests import models
from tests.archives import assert_same_cube, cli, weathered, write_series
from tests.needs import need


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("detector", ["spectral", models.Siamese()], ids=["spectral", "model"])
def test_compiled_cube_equals_eager_cube(detector, tmp_path, caplog):
    need(shutil.which("g++"), "install g++")
    stack = weathered(1, 4, 150, 150, bands=3)
    job = {"detector": detector, "window": 64, "batch_size": 4, "align": "none"}
    for name, is_compiled in ("eager", False), ("compiled", True):
        assert raycd.run(stack, tmp_path / name, compile=is_compiled, **job).complete
    assert "eagerly" not in caplog.text
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
    assert_same_cube(raycd.open_cube(tmp_path / "eager"), raycd.open_cube(tmp_path / "compiled"))


def test_job_runs_eagerly_without_a_compiler(tmp_path):
    paths = write_series(tmp_path / "in", 2)
    options = "--compile", "true", "--window", "32", "--device", "cpu"
    environment = os.environ | {"CXX": str(tmp_path / "missing")}
    result = cli("run", *paths, "-o", tmp_path / "cube", *options, env=environment)
    assert result.returncode == 0
    assert "runs eagerly" in result.stderr
    assert_same_cube(raycd.open_cube(tmp_path / "cube"), raycd.detect(paths, window=32))
