"""Models in .pt2 and ONNX files."""

import shutil

import fsspec
import onnx
import pytest
import torch
from torch.export import Dim

from raycd.core.errors import JobError
from tests import models
from tests.detectors.running import assert_close, chosen, detected, images, loaded, one_by_one

SUFFIXES = [".pt2", ".onnx"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    dynamic = {0: Dim("batch", max=3), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    for name, shapes in {"fixed": None, "dynamic": (dynamic, dynamic)}.items():
        model = models.Convolutional(bands=4).eval()
        program = torch.export.export(model, images(24, 2, 4), dynamic_shapes=shapes)
        torch.export.save(program, folder / f"{name}.pt2")
        graph = torch.onnx.export(program, verbose=False).model_proto
        external = {"save_as_external_data": name == "fixed", "size_threshold": 256}
        onnx.save(graph, folder / f"{name}.onnx", location="weights.data", **external)
    return folder


def check(recipe):
    pair = images(recipe.window, batch=5, bands=4)
    expected = one_by_one(models.Convolutional(bands=4), *pair).softmax(1)[:, 1:]
    assert_close(detected(loaded(recipe), *pair), expected)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_fixed_file_sets_the_window_and_takes_short_batches(folder, suffix):
    recipe = chosen(folder / f"fixed{suffix}", tuple("abcd"), (900, 900))
    assert (recipe.window, recipe.overlap, recipe.neural) == (24, 3, True)
    check(recipe)
    with pytest.raises(JobError, match="exported for windows of 24 px, not 32"):
        chosen(folder / f"fixed{suffix}", tuple("abcd"), window=32)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_dynamic_file_takes_any_window(folder, suffix):
    check(chosen(folder / f"dynamic{suffix}", tuple("abcd"), window=37))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_in_a_store_is_read_once_and_known_by_its_content(folder, suffix):
    store = fsspec.filesystem("memory")
    store.pipe(f"/models/RENAMED{suffix.upper()}", (folder / f"fixed{suffix}").read_bytes())
    store.pipe("/models/weights.data", (folder / "weights.data").read_bytes())
    recipe = chosen(f"memory://models/RENAMED{suffix.upper()}", tuple("abcd"))
    store.rm("/models", recursive=True)
    assert recipe.identity == chosen(folder / f"fixed{suffix}", tuple("abcd")).identity
    check(recipe)


def test_external_data_is_needed_and_counts_as_weights(folder, tmp_path):
    file = shutil.copy(folder / "fixed.onnx", tmp_path)
    with pytest.raises(JobError, match=r"weights\.data cannot be read"):
        chosen(file, tuple("abcd"))
    (tmp_path / "weights.data").write_bytes(bytes(4) + (folder / "weights.data").read_bytes()[4:])
    original = chosen(folder / "fixed.onnx", tuple("abcd"))
    assert chosen(file, tuple("abcd")).identity["weights"] != original.identity["weights"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_wrong_bands_and_damaged_files_are_refused_quietly(folder, tmp_path, suffix, capfd):
    with pytest.raises(JobError, match=f"fixed{suffix} fails .* red, green, blue"):
        chosen(folder / f"fixed{suffix}")
    (tmp_path / f"cut{suffix}").write_bytes((folder / f"dynamic{suffix}").read_bytes()[:999])
    with pytest.raises(JobError, match=f"^cut{suffix} "):
        chosen(tmp_path / f"cut{suffix}")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("model", "shapes", "message"),
    [
        (torch.nn.ReLU(), [(1, 6, 8, 8)], "Export it with two"),
        (models.Difference(), [(1, 3, 8, 16)] * 2, "square windows"),
    ],
)
def test_inputs_that_are_no_pair_of_windows_are_refused(tmp_path, model, shapes, message):
    program = torch.export.export(model, tuple(map(torch.ones, shapes)))
    torch.export.save(program, tmp_path / "model.pt2")
    with pytest.raises(JobError, match=message):
        chosen(tmp_path / "model.pt2")
