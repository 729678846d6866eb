"""State that outlives a date is safe from a user's model, and from a damaged record."""

import pytest

import raycd
from tests.archives import as_stack, assert_same_cube, weathered
from tests.engine.test_alignment import land, series
from tests.models import Difference


def test_model_that_writes_into_its_inputs_leaves_the_history_intact():
    class InPlace(Difference):
        def forward(self, before, after):
            return super().forward(before.mul_(2) / 2, after.sub_(0).mul_(4) / 4)

    stack, job = weathered(2, 5, 64, 64), {"window": 32, "align": "none"}
    assert_same_cube(
        raycd.detect(stack, detector=InPlace(), **job),
        raycd.detect(stack, detector=Difference(), **job),
    )


@pytest.mark.parametrize("kept_bytes", [0, 20])
def test_truncated_records_are_computed_again(kept_bytes, tmp_path):
    pixels = series(land(0), [(0, 0), (1.4, -2), (-3, 0.6), (2, 2)])
    raycd.run(as_stack(pixels[:3]), tmp_path)
    directories = (tmp_path / "records" / name for name in ("ties", "survey"))
    for directory in directories:
        paths = [path for path in directory.rglob("*") if path.is_file()]
        assert paths
        for path in paths:
            path.write_bytes(path.read_bytes()[:kept_bytes])
    assert raycd.run(as_stack(pixels), tmp_path).complete
    assert_same_cube(raycd.open_cube(tmp_path), raycd.detect(as_stack(pixels)))
