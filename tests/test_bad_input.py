import sys

import numpy as np
import pytest
import torch
from affine import Affine
from typer.testing import CliRunner

import raycd
from raycd.cli import app
from tests.archives import TRANSFORM, as_stack, cli, ground, snapshot, write_series, write_tiff

MODELS = """
import torch

class Small(torch.nn.Module):
    def forward(self, before, after):
        return (after - before)[:, :1, ::2, ::2]

class NotANumber(torch.nn.Module):
    def forward(self, before, after):
        return (after - before)[:, :1] * float("nan")
"""
A, B = "2020-01-01.tif", "2020-01-11.tif"
OUTPUT = ("-o", "out.zarr", "--overwrite")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    _, second = write_series(folder, 2)
    (folder / "2021-01-01.tif").write_bytes(second.read_bytes()[:-3000])
    write_tiff(folder / "2022-01-01.tif", ground(0, 96, 96), TRANSFORM @ Affine.translation(900, 0))
    (folder / "broken.py").write_text(MODELS)
    raycd.run([folder / A, folder / B], folder / "out.zarr")
    return folder


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([A, "2020-05-05.tif"], "2020-05-05.tif"),
        ([A], "only one date"),
        ([A, "2022-01-01.tif"], "overlap"),
        ([A, B, "--bands", "nir"], "nir"),
        ([A, B, "--treshold", "0.3"], "--threshold"),
        ([A, B, "--detector", "broken:Small"], "shape"),
        ([A, B, "--detector", "broken:NotANumber"], "NaN"),
        ([A, B, "--baseline", "1999-01-01"], "baseline"),
        ([A, B, "--precision", "fp16", "--device", "cpu"], "fp16 needs a GPU"),
        (["nothing.yaml"], "nothing.yaml"),
    ],
)
def test_bad_input_gets_a_short_error_and_harms_no_output(
    folder, arguments, cause, monkeypatch, caplog
):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [*sys.path])  # a model's folder is added to it
    caplog.set_level("INFO", "raycd")
    before = snapshot(folder / "out.zarr")
    result = CliRunner().invoke(app, ["run", *arguments, *OUTPUT], catch_exceptions=False)

    told = "\n".join([*caplog.messages, result.stderr])
    assert result.exit_code == 2
    assert cause in told
    assert len(told) < 600
    assert snapshot(folder / "out.zarr") == before


def test_the_command_itself_tells_of_a_truncated_file_in_a_few_words(folder):
    before = snapshot(folder / "out.zarr")
    result = cli("run", A, "2021-01-01.tif", *OUTPUT, cwd=folder)

    assert result.returncode == 2
    assert "2021-01-01.tif" in result.stderr
    assert "Traceback" not in result.stderr
    assert len(result.stderr) < 600
    assert snapshot(folder / "out.zarr") == before


def test_nan_that_only_real_pixels_cause_is_never_stored_as_an_answer(tmp_path):
    class Logarithm(torch.nn.Module):
        def forward(self, before, after):
            return (after + 1e5).log() - (before + 1e5).log() - 1

    pixels = np.ones((2, 1, 8, 8), np.float32)
    pixels[1, 0, 3, 5] = -1e9
    with pytest.raises(raycd.JobError, match="NaN for valid imagery, at row 3, column 5"):
        raycd.run(as_stack(pixels), tmp_path, detector=Logarithm())
    assert not raycd.status(tmp_path).complete
    assert raycd.run(as_stack(pixels), tmp_path).complete  # nothing was there to overwrite


def test_two_channels_that_could_be_logits_or_probabilities_are_asked_about():
    class TwoSigmoids(torch.nn.Module):
        def forward(self, before, after):
            return (after - before).sigmoid()

    stack = as_stack(np.ones((2, 2, 8, 8), np.float32))
    with pytest.raises(raycd.JobError, match="Set model_output"):
        raycd.detect(stack, detector=TwoSigmoids())
    assert raycd.detect(stack, detector=TwoSigmoids(), model_output="probabilities").change.all()


def test_an_output_may_have_any_name(folder, tmp_path):
    raycd.run([folder / A, folder / B], tmp_path / "a#b?c [1].zarr")
    assert raycd.open_cube(tmp_path / "a#b?c [1].zarr").change.sum() > 100
