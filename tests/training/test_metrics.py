import numpy as np
import pytest

from raycd.training.metrics import UNSCORED, Counts, reaches, stored


def counts(truth, confidence):
    confidence = stored(np.array(confidence))
    return Counts.of(np.array(truth, np.uint8), confidence, reaches(confidence, 0.5))


def test_scores_are_those_worked_out_by_hand():
    scores = counts([1, 0, 1, 1, 0, UNSCORED], [1.0, 0.8, 0.5, 0.4, 0.0, 1.0]).scores()
    assert (scores.pixels, scores.changed_pixels) == (5, 3)
    assert (scores.precision, scores.recall, scores.f1) == pytest.approx((2 / 3,) * 3)
    assert scores.iou == 0.5
    assert scores.average_precision == pytest.approx((1 + 2 / 3 + 3 / 4) / 3)
    assert scores.best_f1 == pytest.approx(6 / 7)
    assert scores.best_threshold == pytest.approx(0.2, abs=0.005)  # midway between 0 and 0.4
    table = [(row.low, row.pixels, row.confidence, row.changed) for row in scores.reliability]
    assert table == [
        (0, 1, 0, 0),
        (0.4, 1, 0.4, 1),
        (0.5, 1, 0.5, 1),
        (0.8, 1, 0.8, 0),
        (0.9, 1, 1, 1),
    ]


def test_change_with_no_answer_is_missed_at_every_threshold():
    scores = counts([1, 1, 0, 0], [0.9, np.nan, 0.1, 0.1]).scores()
    assert (scores.precision, scores.recall, scores.average_precision) == (1, 0.5, 0.5)
    assert scores.best_f1 == pytest.approx(2 / 3)
    assert (scores.unanswered, scores.unanswered_change) == (0.25, 0.5)


def test_counts_of_parts_add_up_to_those_of_the_whole():
    rng = np.random.default_rng(0)
    truth, confidence = rng.integers(0, 2, 100), rng.random(100)
    parts = counts(truth[:30], confidence[:30]) + counts(truth[30:], confidence[30:])
    assert parts.scores() == counts(truth, confidence).scores()
