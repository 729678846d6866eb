"""Small inputs and settings cannot demand unbounded memory."""

import numpy as np
import pytest

import raycd
from tests import models
from tests.archives import as_stack, assert_same_cube, ground, write_series
from tests.detectors.running import chosen, features
from tests.networks.folders import saved


def format_aliases(template, level_count, alias_count=9):
    """Return a YAML mapping in which each level has `alias_count` aliases of the previous one."""
    levels = (
        f"  a{level}: &a{level} {template % ', '.join([f'*a{level - 1}'] * alias_count)}\n"
        for level in range(1, level_count)
    )
    return "\n  a0: &a0 {x: x}\n" + "".join(levels)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (format_aliases("[%s]", 10), "aliases expand"),
        (format_aliases("{<<: [%s]}", 10), "aliases expand"),
        (f"[&a {'x' * 10_000}, {'*a, ' * 1000}]", "aliases expand"),
        (format_aliases("[%s]", 100, alias_count=1), "nested more than"),
        ("[" * 2000 + "]" * 2000, "nested more than"),
        ("&a [*a]", "contains it"),
        ("9" * 5000, "invalid value"),
    ],
    ids=["lists", "merges", "text", "alias-chain", "brackets", "cycle", "integer"],
)
def test_job_file_that_expands_without_bound_is_refused(tmp_path, value, message):
    (tmp_path / "job.yaml").write_text(f"inputs: in\nthreshold: {value}")
    with pytest.raises(raycd.JobError, match=message):
        raycd.open_stack(tmp_path / "job.yaml")


def test_job_file_may_use_aliases_and_merges(tmp_path):
    write_series(tmp_path / "in", count=2, height=32, width=32)
    (tmp_path / "job.yaml").write_text(
        "inputs: in\ninput_storage: &storage {anonymous: true}\n"
        "output_storage: {<<: *storage, requester_pays: true}"
    )
    assert raycd.open_stack(tmp_path / "job.yaml").sizes["time"] == 2


DETECTORS = {
    "spectral": lambda _, **settings: chosen("spectral", **settings),
    "features": lambda _, **settings: features(**settings),
    "module": lambda _, **settings: chosen(models.Blurred(), **settings),
    "trained": lambda path, **settings: chosen(saved(path, "fm-changenet"), **settings),
}


@pytest.mark.parametrize("name", DETECTORS)
def test_window_far_larger_than_the_grid_is_clamped(tmp_path, name):
    detector_spec = DETECTORS[name](tmp_path, shape=(100, 70), window=8192, overlap=1024)
    assert (detector_spec.window, detector_spec.overlap) == (128, 64)


@pytest.mark.parametrize(
    ("shape", "settings", "expected_window"),
    [
        ((64, 64), {"window": 1024}, 1024),
        ((1100, 1100), {"window": 2048}, 2048),
        ((64, 8000), {"window": 8192}, 1024),
        ((64, 64), {"overlap": 100_000}, 64),
    ],
)
def test_window_limit_follows_the_grid_area(shape, settings, expected_window):
    assert chosen("spectral", shape=shape, **settings).window == expected_window


def test_overlap_that_implies_too_large_a_window_is_refused():
    with pytest.raises(raycd.JobError, match="overlap=5000"):
        chosen("spectral", shape=(20_000, 20_000), overlap=5000)


def test_clamped_window_gives_the_cube_of_a_fitting_one():
    noise = np.random.default_rng(0).integers(0, 20, (2, 3, 64, 64), "uint16")
    stack = as_stack(ground(0, 64, 64) + noise)
    assert_same_cube(raycd.detect(stack, window=8192), raycd.detect(stack, window=64))
