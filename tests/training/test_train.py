"""`raycd train`, on tiny synthetic datasets."""

import json
import os
import signal
import subprocess
import time

import numpy as np
import pytest
import rasterio.warp
import torch
from PIL import Image
from typer.testing import CliRunner

import raycd
from raycd.cli import app
from raycd.core.errors import JobError
from raycd.training.calibration import calibrate, histogram
from tests.archives import CRS, ROOT, TRANSFORM, command, ground, write_tiff
from tests.networks.folders import TINY

OWN = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(6, width, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(width, 2, 1)
        )

    def forward(self, before, after):
        return self.layers(torch.cat([before, after], 1))

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), 0.03)
"""
QUICK = {"window": 32, "precision": "fp32"}


def pair(seed, side=64):
    """Two dates of bytes, with some new red roofs."""
    random = np.random.default_rng(seed)
    before = random.integers(60, 120, (side, side, 3), np.uint8)
    after, truth = before.copy(), np.zeros((side, side), bool)
    for top, left in random.integers(0, side - 12, (side**2 // 1300, 2)):
        truth[top : top + 12, left : left + 12] = True
    after[truth] = 230, 40, 40
    return before, after, truth


def write_pairs(folder, seeds=range(5), codes=(0, 255)):
    for seed in seeds:
        *dates, truth = pair(seed)
        images = zip(("A", "B", "label"), (*dates, np.uint8(codes)[truth * 1]), strict=True)
        for name, pixels in images:
            (folder / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / name / f"{seed}.png")
    return folder


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    data = write_pairs(tmp_path / "data")
    return {
        "model": f"{tmp_path}/own.py:Model",
        "data": data,
        "output": tmp_path / "model",
        **QUICK,
    }


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_four_lines_train_a_model_that_scores_on_other_scenes(settings, tmp_path):
    config = tmp_path / "train.yaml"
    config.write_text("model: own.py:Model\ndata: data\noutput: model\nepochs: 60\nwindow: 32\n")
    result = CliRunner().invoke(app, ["train", str(config), "--json"])
    assert result.exit_code == 0, result.stderr
    run = json.loads(result.stdout)
    assert len(run["validation_scenes"]) == 1
    assert not set(run["validation_scenes"]) & set(run["training_scenes"])
    files = {file.name for file in (tmp_path / "model").iterdir()}
    assert files == {"config.json", "model.safetensors", "README.md", "own.py"}
    assert f"{run['validation']['f1']:.3f}" in (tmp_path / "model/README.md").read_text()
    others = write_pairs(tmp_path / "others", seeds=[8, 9])
    assert raycd.evaluate(others, detector=tmp_path / "model", align="none").f1 > 0.93


@pytest.mark.parametrize("model", TINY)
def test_the_engine_gives_the_scores_that_validation_gave(settings, model):
    own = {"draws": 1} if model == "fm-changenet" else {"predicts": "latent", "steps": 1}
    options = {"name": model, "rate": 0.02} | TINY[model] | own
    run = raycd.train(settings | {"model": options, "window": 64}, epochs=60, batch=4)
    assert run.validation.f1 > 0.5  # or any two sets of scores might agree
    found = raycd.evaluate(
        settings["data"], scenes=run.validation_scenes, detector=run.output, align="none"
    )
    tolerance = 0.1 if model == "changeflow" else 0.005  # its noise is seeded otherwise
    assert found.f1 == pytest.approx(run.validation.f1, abs=tolerance)


def test_a_seed_repeats_a_run_and_label_codes_mean_the_same(settings, tmp_path):
    def trained(name, codes, seed=0):
        data = write_pairs(tmp_path / name, codes=codes)
        raycd.train(settings, data=data, output=tmp_path / f"{name}-model", epochs=3, seed=seed)
        return weights(tmp_path / f"{name}-model")

    first = trained("a", (0, 255))
    assert first == trained("b", (0, 1)) == trained("c", (1, 2)) != trained("d", (0, 1), seed=1)


def test_a_killed_run_resumes_to_the_same_weights(settings, tmp_path, caplog):
    config = tmp_path / "train.yaml"
    config.write_text(json.dumps({**settings, "epochs": 100}, default=str))
    # The last bits of a weight depend on the number of threads.
    env = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.Popen(
        command("train", config), cwd=ROOT, env=env, stderr=subprocess.DEVNULL
    )
    while not (tmp_path / "model/checkpoint.pt").exists():
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(signal.SIGKILL)
    process.wait()
    with pytest.raises(JobError, match="unfinished run with other settings"):
        raycd.train(config, seed=5)

    with caplog.at_level("INFO", "raycd"):
        raycd.train(config)
    assert "Resuming at step" in caplog.text
    raycd.train(config, output=tmp_path / "whole")
    assert weights(tmp_path / "model") == weights(tmp_path / "whole")


def test_two_cpu_workers_train_through_ray_train(settings):
    run = raycd.train(settings, epochs=80, workers=2)
    assert (run.workers, run.steps) == (2, 80)  # each step takes twice the windows
    assert run.validation.f1 > 0.9


def test_fine_tuning_starts_from_the_folder(settings, tmp_path):
    first = raycd.train(settings, epochs=60)
    (tmp_path / "own.py").unlink()
    tuned = raycd.train(settings, model=first.output, output=tmp_path / "tuned", epochs=0.5)
    assert tuned.steps == 1
    assert tuned.validation.f1 > 0.9


def test_a_datasets_own_split_is_kept(settings, tmp_path):
    for part, seeds in ("train", [0, 1]), ("val", [2]), ("test", [3]):
        write_pairs(tmp_path / "split" / part, seeds)
    run = raycd.train(settings, data=tmp_path / "split", epochs=1)
    assert (run.training_scenes, run.validation_scenes) == (("train/0", "train/1"), ("val/2",))


def test_a_pair_of_rasters_with_polygons(settings, tmp_path):
    before, features = ground(0, 192, 192), []
    after = before.copy()
    for top in range(10, 192, 48):
        for left in range(10, 192, 48):
            after[0, top : top + 16, left : left + 16] += 4000
            ring = [(left, top), (left + 16, top), (left + 16, top + 16), (left, top + 16)]
            shape = {"type": "Polygon", "coordinates": [[TRANSFORM @ p for p in [*ring, ring[0]]]]}
            geometry = rasterio.warp.transform_geom(CRS, "EPSG:4326", shape)
            features.append({"type": "Feature", "properties": {}, "geometry": geometry})
    data = {name: tmp_path / f"{name}.tif" for name in ("before", "after")}
    write_tiff(data["before"], before)
    write_tiff(data["after"], after)
    data["labels"] = tmp_path / "labels.geojson"
    data["labels"].write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    run = raycd.train(settings, data=data, epochs=30)
    assert run.validation.f1 > 0.9
    assert json.loads((tmp_path / "model/config.json").read_text())["pixel_metres"] == 10


def test_oscd(settings, data):
    run = raycd.train(settings, data=data / "oscd", bands="red,green,blue", epochs=0.02)
    assert len({*run.training_scenes, *run.validation_scenes}) == 9


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("empty", "labels mark no change"),
        ("size", "is 50 x 64 px"),
        ("unpaired", "3"),
        ("taken", "is not a model folder"),
        ("misspelt", "Did you mean 'changeflow'"),
        ("endless", "Set max_minutes or epochs"),
    ],
)
def test_bad_input_is_explained(settings, tmp_path, fault, message):
    data = settings["data"]
    if fault == "empty":
        write_pairs(data, codes=(0, 0))
    elif fault == "size":
        Image.new("L", (50, 64)).save(data / "label/2.png")
    elif fault == "unpaired":
        (data / "B/3.png").unlink()
    elif fault == "taken":
        settings["output"] = data
    elif fault == "misspelt":
        settings["model"] = "chageflow"
    with pytest.raises(JobError, match=message):
        raycd.train(settings, epochs=None if fault == "endless" else 1)
    assert not (tmp_path / "model/config.json").exists()


def test_a_model_is_replaced_only_when_asked(settings):
    raycd.train(settings, epochs=1)
    with pytest.raises(JobError, match="holds a model"):
        raycd.train(settings, epochs=2)
    (notes := settings["output"] / "records/notes.txt").parent.mkdir()
    notes.write_text("mine")
    assert raycd.train(settings, epochs=2, overwrite=True).steps == 4
    assert notes.read_text() == "mine"


def test_calibration_undoes_overconfidence():
    random = np.random.default_rng(0)
    logits = random.normal(-2, 2, 200_000)
    truth = random.random(len(logits)) < torch.tensor(logits).sigmoid().numpy()
    slope, bias, threshold, scores = calibrate(histogram(2 * logits + 1, truth))
    assert (slope, bias) == pytest.approx((0.5, -0.5), abs=0.03)
    assert threshold == pytest.approx(scores.f1 / 2, abs=0.03)  # the best cut of a true probability


def test_a_job_leaves_alone_the_misalignment_that_the_model_was_trained_on(settings, tmp_path):
    def write(name, seed, shift):
        before, truth = ground(seed, 256, 256), np.zeros((1, 256, 256), np.uint8)
        after = np.roll(before, shift, axis=2)
        after[0, 40:60, 40:60], truth[0, 40:60, 40:60] = 9000, 1
        for part, pixels in ("A", before), ("B", after), ("label", truth):
            write_tiff(tmp_path / name / part / f"{seed}.tif", pixels)
        return [tmp_path / name / part / f"{seed}.tif" for part in "AB"]

    for seed in range(3):
        write("apart", seed, 3)
    model = raycd.train(settings, data=tmp_path / "apart", epochs=0.1).output
    for shift, applied in (2, 0), (9, 9):
        cube = raycd.detect(write(f"by-{shift}", 7, shift), detector=model)
        assert np.median(cube["shift"].values[0, 0]) == pytest.approx(applied, abs=0.1)


def test_rare_change_is_validated_on_however_few_windows_there_is_time_for(settings, tmp_path):
    for seed in range(2):
        before = pair(seed, 512)[0]
        after, truth = before.copy(), np.zeros((512, 512), np.uint8)
        after[100:112, 300:312], truth[100:112, 300:312] = (230, 40, 40), 255
        for name, pixels in ("A", before), ("B", after), ("label", truth):
            (tmp_path / "rare" / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "rare" / name / f"{seed}.png")
    scores = raycd.train(settings, data=tmp_path / "rare", max_minutes=1e-4).validation
    assert scores.changed_pixels == 144
    assert scores.pixels == pytest.approx(512**2, rel=0.01)


def test_fine_tuning_follows_imagery_of_another_range(settings, tmp_path):
    first = raycd.train(settings, epochs=60)
    tuned = raycd.train(settings, model=first.output, output=tmp_path / "b", epochs=1, scale=40)
    assert tuned.validation.f1 > 0.9


def interrupted(settings, monkeypatch, **more):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("raycd.training.calibration.calibrate", stop)
        raycd.train(settings, epochs=2, **more)


@pytest.mark.parametrize("edit", ["code", "data"])
def test_a_run_does_not_resume_on_other_code_or_data(settings, tmp_path, monkeypatch, edit):
    interrupted(settings, monkeypatch)
    if edit == "code":
        (tmp_path / "own.py").write_text(OWN.replace("width=8", "width=4"))
    else:
        write_pairs(settings["data"], seeds=[6])
    with pytest.raises(JobError, match="unfinished run with other settings, data or code"):
        raycd.train(settings, epochs=2)
    assert raycd.train(settings, epochs=2, overwrite=True).steps


def test_the_folder_holds_the_code_that_was_trained(settings, tmp_path, monkeypatch):
    def edit_and_calibrate(counts):
        (tmp_path / "own.py").write_text("")
        return calibrate(counts)

    monkeypatch.setattr("raycd.training.calibration.calibrate", edit_and_calibrate)
    raycd.train(settings, epochs=1)
    assert (tmp_path / "model/own.py").read_text() == OWN


def test_a_failed_overwrite_leaves_the_model_guarded(settings, tmp_path):
    raycd.train(settings, epochs=1)
    with pytest.raises(JobError, match="does not exist"):
        raycd.train(settings, data=tmp_path / "mistyped", epochs=1, overwrite=True)
    with pytest.raises(JobError, match="holds a model"):
        raycd.train(settings, epochs=1)
