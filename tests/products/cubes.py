"""Cubes with just the answers that a test wants, made by a real run."""

import json

import numpy as np
from torch import nn
from typer.testing import CliRunner

import raycd
from raycd.cli import app
from tests.archives import as_stack


class Told(nn.Module):
    """Takes the later image's first band for the confidence."""

    def forward(self, before, after):
        return after[:, :1]


def make_cube(path, confidence, cloud=None, block=32, **settings):
    """`confidence` is (step, y, x), from 0 to 1, with NaN for no data. `cloud` is shaped alike."""
    confidence = np.asarray(confidence, np.float32)
    pixels = np.concatenate([np.zeros_like(confidence[:1]), confidence])[:, None]
    if cloud is not None:
        cloud = np.concatenate([np.zeros_like(cloud[:1]), cloud])
    return run_on(as_stack(pixels, cloud), path, block=block, **settings)


def run_on(inputs, path, **settings):
    """The first band of each date but the first becomes that date's confidence."""
    told = {"detector": Told(), "model_output": "probabilities", "overlap": 0, "align": "none"}
    raycd.run(inputs, path, engine="local", workers=1, **(told | settings))
    return path


def command(*arguments):
    """The JSON of a command that succeeds. In this process, which has torch loaded already."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
