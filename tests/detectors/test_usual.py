"""What a place's past takes away from the evidence of a pair."""

import math

import numpy as np
import pytest
import torch

import raycd
from raycd.core.errors import JobError
from raycd.detectors.usual import ENDED, discount, unusual
from tests.archives import as_stack, ground
from tests.detectors.running import assert_close, chosen


def left(*series):
    """The share of evidence that the last of one pixel's values keeps."""
    *earlier, new = series
    return unusual(torch.tensor(earlier[::-1]).float()[:, None, None] - new).item()


@pytest.mark.parametrize(
    "series",
    [
        (math.nan, math.nan, 0, 5),
        (0, 0, 0, 0, 0, 0, 5),
        (0, 0, 0, 9, 9, 9, 12),
        (0, 0, 0, 0, 0, 9, 5),
        (0, 0, 0, 5, 5, 5, 0),
        (0, 0, 0, 0, 5, 0, 5),
        (0, 0.1, 0, 0.2, 0),
    ],
    ids=[
        "no past",
        "quiet",
        "changed once",
        "just changed",
        "undone",
        "like an odd date",
        "in texture",
    ],
)
def test_a_real_change_keeps_all_its_evidence(series):
    assert left(*series) == pytest.approx(1)


@pytest.mark.parametrize(
    "series",
    [(0, 5, 0), (0, 0, 0, 9, 9, 5, 9), (0, 0, 5, 0, 5, 0), (0, 3, 1, 5, 2, 4, 7)],
    ids=["return", "return to a new look", "second return", "always varies"],
)
def test_what_is_usual_keeps_too_little_to_count(series):
    assert left(*series) * (series[-1] - series[-2]) ** 2 < 0.5


def test_only_pixels_with_evidence_are_looked_up():
    evidence, new = torch.zeros(3, 2, 2), torch.zeros(3, 1, 2, 2)
    evidence[0, 0, 1] = evidence[2, 1, 0] = 16
    whiten = torch.ones(3, 1, 1)

    def recall(indexes):
        assert indexes.tolist() == [1, 10]
        return torch.tensor([4.0, 0]).view(2, 1, 1).repeat(1, 1, 2)

    expected = torch.where(evidence > 0, ENDED, 0)
    discount(evidence, new, whiten, torch.ones(3, 2, 2), recall)
    assert_close(evidence, expected)


@pytest.mark.parametrize("history", [0, 13, 2.5, True, "off"])
def test_history_must_be_a_small_count(history):
    with pytest.raises(JobError, match="number of clear observations"):
        chosen({"name": "spectral", "args": {"history": history}})


def test_the_past_can_be_used_in_torchs_deterministic_mode():
    pixels = ground(0, 48, 48) + np.random.default_rng(0).integers(0, 20, (4, 3, 48, 48), "u2")
    pixels[3, :, 10:20, 10:20] += 3000
    torch.use_deterministic_algorithms(True)
    try:
        change = raycd.detect(as_stack(pixels), detector="spectral").change.values
    finally:
        torch.use_deterministic_algorithms(False)
    assert change[2, 11:19, 11:19].all()
