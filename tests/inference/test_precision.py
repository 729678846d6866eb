"""bf16 and int8 on a CPU."""

import numpy as np
import pytest
import torch
from torch import nn

import raycd
from raycd.inference import int8
from tests import models
from tests.archives import as_stack
from tests.detectors.running import chosen, detected, features, images, loaded
from tests.networks.folders import saved

needs_int8 = pytest.mark.skipif(not int8.has_int8(), reason="this CPU has no VNNI")
either = pytest.mark.parametrize("precision", ["bf16", pytest.param("int8", marks=needs_int8)])


class Tapped(nn.Module):
    """It may look at a convolution's output before its batch norm, so that they cannot fold."""

    def __init__(self, taps):
        super().__init__()
        self.layers, self.taps = nn.Sequential(nn.Conv2d(3, 32, 3, 1, 1), nn.BatchNorm2d(32)), taps
        self.head = nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1), nn.Conv2d(32, 1, 1))
        models.seeded(self, 0)
        self.layers[1].running_var.fill_(0.1)

    def forward(self, before, after):
        return self.head((self.layers[0] if self.taps else self.layers)(after - before))


class Viewed(Tapped):
    """It needs the usual layout."""

    def forward(self, before, after):
        features = self.head[0](self.layers(after - before))
        return self.head[1](features.view(len(features), -1).view(features.shape))


def shared(model=Tapped(False)):  # noqa: B008
    return model


RECIPES = {
    "viewed": lambda _, **job: chosen(Viewed(False), **job),
    "shared": lambda _, **job: chosen(f"{__name__}:shared", **job),
    "pair": lambda _, **job: chosen(models.Siamese(width=32), **job),
    "folded": lambda _, **job: chosen(Tapped(False), **job),
    "tapped": lambda _, **job: chosen(Tapped(True), **job),
    "fm-changenet": lambda folder, **job: chosen(saved(folder, "fm-changenet", window=64), **job),
    "changeflow": lambda folder, **job: chosen(saved(folder, "changeflow", window=64), **job),
}


@either
@pytest.mark.parametrize("name", RECIPES)
def test_the_confidence_is_close_to_that_in_full_precision(name, precision, tmp_path):
    exact, reduced = (
        detected(loaded(RECIPES[name](tmp_path, precision=p), precision=p), *images())
        for p in ("fp32", precision)
    )
    assert not reduced.equal(exact)
    assert (reduced - exact).abs().mean() < 0.01


@either
def test_a_transformers_features_keep_their_direction(precision):
    recipe = features(window=56)
    windows = torch.rand(1, recipe.planes, 56, 56, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        exact, reduced = (
            loaded(recipe, precision=p).encode(windows)[1] for p in ("fp32", precision)
        )
    assert not reduced.equal(exact)
    assert (exact * reduced).sum(1).min() > 0.99


@either
def test_neither_the_split_nor_a_new_and_far_brighter_date_shows(precision, tmp_path):
    pixels = np.random.default_rng(0).random((3, 3, 100, 100), np.float32)
    pixels[2] *= 20
    job = {"detector": models.Siamese(width=32), "window": 32, "align": "none"}
    exact, job["precision"] = raycd.detect(as_stack(pixels), **job).confidence, precision
    for dates in 2, 3:
        raycd.run(as_stack(pixels[:dates]), tmp_path, block=40, engine="local", **job)
    grown = raycd.open_cube(tmp_path).confidence
    np.testing.assert_allclose(grown, raycd.detect(as_stack(pixels), **job).confidence, atol=0.005)
    assert abs(grown - exact).mean() < 0.01


@needs_int8
@pytest.mark.parametrize("value", [0.0, -3.0, 1e20, float("nan")])
@torch.no_grad()
def test_int8_takes_any_values(value):
    for layer, shape in (nn.Conv2d(32, 32, 1), (1, 32, 4, 4)), (nn.Linear(32, 32), (2, 5, 32)):
        models.seeded(layer, 0)
        values = torch.full(shape, value)
        with int8.Int8():
            found = layer(values)
        tolerance = 0.02 * max(1, abs(value))
        torch.testing.assert_close(found, layer(values), rtol=0, atol=tolerance, equal_nan=True)


def test_int8_is_refused_on_a_cpu_that_would_overflow(monkeypatch, tmp_path):
    monkeypatch.setattr(int8, "has_int8", lambda: False)
    stack, model = as_stack(np.ones((2, 3, 32, 32), "f4")), models.Siamese()
    with pytest.raises(raycd.JobError, match="VNNI"):
        raycd.run(stack, tmp_path, detector=model, precision="int8", engine="local")
    assert not list(tmp_path.iterdir())
