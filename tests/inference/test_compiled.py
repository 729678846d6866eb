"""ONNX Runtime gives PyTorch's answer, or is not used."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from raycd.inference.onnx_runtime import OnnxDetector
from tests import models
from tests.detectors.running import (
    LARGE,
    assert_close,
    chosen,
    detected,
    images,
    loaded,
    one_by_one,
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "raycd")
    monkeypatch.setenv("RAYCD_CACHE", str(tmp_path))
    return tmp_path


def worker(model, shape=LARGE, window=16, **device):
    """A detector whose answer has been checked against the model's."""
    detector = loaded(chosen(model, shape=shape, window=window), **device)
    pair = [image * 255 for image in images(window, batch=2)]
    assert_close(detected(detector, *pair), one_by_one(model, *pair).sigmoid(), 1e-3)
    return detector


class InPlace(models.Siamese):
    def encode(self, image):
        return {"levels": super().encode(image.sub_(0.5)), "unused": image}

    def compare(self, before, after):
        after["levels"][0].mul_(0.5)
        return super().compare(before["levels"], after["levels"])


class OnlyForward(InPlace):
    encode = None

    def forward(self, before, after):
        return self.compare(InPlace.encode(self, before), InPlace.encode(self, after))


class Branching(models.Siamese):
    def encode(self, image):
        return super().encode(image / 255 if image.max() > 1 else image)


class WrongWhenExported(models.Siamese):
    def compare(self, before, after):
        return super().compare(before, after) + torch.compiler.is_exporting()


@pytest.mark.parametrize("kind", [InPlace, OnlyForward])
def test_a_large_job_runs_compiled_and_quietly(kind, capfd):
    assert isinstance(worker(kind(width=112)), OnnxDetector)
    assert capfd.readouterr() == ("", "")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_small_jobs_and_small_models_are_not_compiled(cache):
    worker(models.Siamese(width=112), shape=(1999, 2000))
    worker(models.Siamese())
    loaded(chosen(models.Siamese(width=112), shape=LARGE, window=16), precision="bf16")
    assert not list(cache.iterdir())


def test_workers_export_once_for_each_model_and_window(caplog):
    recipe = chosen(models.Siamese(width=112), shape=LARGE, window=16)
    with ThreadPoolExecutor(3) as pool:
        assert all(isinstance(one, OnnxDetector) for one in pool.map(loaded, [recipe] * 3))
    worker(models.Siamese(width=112))
    assert caplog.text.count("Exporting") == 1
    worker(models.Siamese(width=112, seed=1))
    worker(models.Siamese(width=112), window=18)
    assert caplog.text.count("Exporting") == 3


@pytest.mark.parametrize("kind", [Branching, WrongWhenExported])
def test_a_model_that_cannot_be_exported_runs_and_is_not_tried_again(kind, caplog, capfd):
    for _ in range(2):
        assert not isinstance(worker(kind(width=112)), OnnxDetector)
    assert caplog.text.count("Exporting") == 1
    assert capfd.readouterr() == ("", "")


def test_a_damaged_or_unusable_cache_only_costs_speed(cache, monkeypatch, caplog):
    worker(models.Siamese(width=112))
    graph = next(cache.rglob("encode.onnx"))
    graph.write_bytes(graph.read_bytes()[:100])
    worker(models.Siamese(width=112))
    monkeypatch.setenv("RAYCD_CACHE", str(graph))
    worker(models.Siamese(width=112))
    assert caplog.text.count("runs in PyTorch") == 2
