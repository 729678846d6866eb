"""What the engine may assume of every detector."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests import models
from tests.detectors.running import (
    LARGE,
    assert_close,
    chosen,
    detected,
    features,
    images,
    loaded,
    prepare_image,
)
from tests.networks.folders import saved

WINDOW = 32


def exported(file):
    program = torch.export.export(models.Convolutional().eval(), images(WINDOW, batch=2))
    if file.suffix == ".pt2":
        torch.export.save(program, file)
    else:
        torch.onnx.export(program, f=file, verbose=False)
    return chosen(file)


RECIPES = {
    "spectral": lambda _: chosen("spectral", window=WINDOW),
    "features": lambda _: features(window=WINDOW),
    "pixelwise": lambda _: chosen(models.Difference(), window=WINDOW),
    "forward": lambda _: chosen("tests.models:Convolutional", window=WINDOW),
    "pair": lambda _: chosen(models.Siamese(), window=WINDOW),
    "compiled": lambda _: chosen(models.Siamese(width=112), shape=LARGE, window=WINDOW),
    "classes": lambda _: chosen(models.Classes(), window=WINDOW, model_output="classes"),
    "values": lambda _: chosen(models.Both(), window=WINDOW, model_output="values"),
    "fm-changenet": lambda folder: chosen(saved(folder, "fm-changenet", window=WINDOW)),
    "changeflow": lambda folder: chosen(saved(folder, "changeflow", window=WINDOW)),
    "trained": lambda folder: chosen(saved(folder, "tests.models:Siamese", window=WINDOW)),
    "pt2": lambda folder: exported(folder / "model.pt2"),
    "onnx": lambda folder: exported(folder / "model.onnx"),
}


@pytest.fixture(scope="module", params=RECIPES)
def recipe(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYCD_CACHE", str(folder))
        yield RECIPES[request.param](folder)


@pytest.fixture(scope="module")
def detector(recipe):
    return loaded(recipe)


@pytest.fixture(scope="module")
def windows(recipe):
    """Three windows of two dates and their fit. The first has a changed square."""
    before, noise = images(WINDOW, batch=3)
    after = before + 0.02 * noise
    after[0, :, 8:24, 8:24] = 2
    if not (calibration := recipe.calibration):
        return before, after, None
    clear = np.ones((WINDOW, WINDOW), bool)
    nothing = np.zeros((recipe.planes, WINDOW, WINDOW), np.float32)

    def prepared(date, fit):
        return np.stack([prepare_image(calibration, one, fit) for one in date.numpy()])

    first = calibration.fit(nothing, before[1].numpy(), ~clear, None)
    history = prepared(before, first)
    fit = calibration.fit(history[1], after[1].numpy(), clear, first)
    return tuple(map(torch.from_numpy, (history, prepared(after, fit), fit[None])))


def test_recipe_describes_itself(recipe):
    assert "weights" in json.loads(json.dumps(recipe.identity))
    assert 0 <= recipe.overlap < recipe.window == WINDOW


def test_output_has_the_promised_shape_and_range(recipe, detector, windows):
    output = detected(detector, *windows)
    assert windows[0].shape[1] == recipe.planes
    assert (output.dtype, output.shape) == (torch.float32, (3, recipe.channels, WINDOW, WINDOW))
    assert output.isfinite().all()
    assert recipe.output == "values" or 0 <= output.min() <= output.max() <= 1


def test_a_window_gives_the_same_alone_as_in_a_batch(detector, windows):
    before, after, fit = windows
    together = detected(detector, before, after, fit)
    for index in range(3):
        assert_close(detected(detector, before[[index]], after[[index]], fit)[0], together[index])


def test_inputs_stay_intact(detector, windows):
    before, after, fit = windows
    copies = before.clone(), after.clone()
    detected(detector, *copies, fit)
    assert torch.equal(copies[0], before) and torch.equal(copies[1], after)


def test_memory_layout_does_not_matter(detector, windows):
    *pair, fit = windows
    turned = (image.contiguous(memory_format=torch.channels_last) for image in pair)
    assert_close(detected(detector, *turned, fit), detected(detector, *windows))


def test_every_worker_gives_the_same(recipe, detector, windows):
    other = loaded(recipe, threads=2)
    assert other is not detector
    assert_close(detected(other, *windows), detected(detector, *windows))
    torch.set_num_threads(1)


@torch.no_grad()
def test_kept_encodings_and_outputs_survive_later_work(recipe, detector, windows):
    before, after, fit = windows
    expected = detected(detector, before[:1], after[:1], fit)
    kept = detector.encode(before[:1].clone()), detector.encode(after[:1].clone())
    output = detector.compare(*kept, fit)
    detected(detector, after[1:], before[1:], fit)
    assert_close(output, expected)
    if recipe.encoding_bytes:
        output.fill_(7)
        assert_close(detector.compare(*kept, fit), expected)
        assert sum(part.nbytes for part in kept[0]) == recipe.encoding_bytes


def test_a_window_that_nobody_has_seen_gives_numbers(detector, windows):
    before, _, fit = windows
    assert detected(detector, before * 0, before * 0, fit).isfinite().all()


def test_detectors_need_no_ray_gdal_or_zarr():
    code = (
        "import sys; sys.modules.update(ray=None, rasterio=None, zarr=None, xarray=None)\n"
        "from raycd.detectors import exported, features, spectral\n"
        "from raycd.inference import onnx_runtime\n"
        "assert not {'timm', 'onnx', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
