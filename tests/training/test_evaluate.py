import dataclasses
import json

import pytest
from typer.testing import CliRunner

import raycd
from benchmarks import detectors
from raycd import JobError, display
from raycd.cli import app
from raycd.inference.eager import Eager
from tests.archives import write_series, write_tiff
from tests.training.pairs import (
    CHANGED,
    F1,
    PRECISION,
    RECALL,
    evaluate,
    images,
    mask,
    save,
    write_pair,
)


def command(*arguments):
    return CliRunner().invoke(app, ["evaluate", *map(str, arguments)])


def test_the_command_prints_json_or_a_table(tmp_path):
    write_pair(write_pair(tmp_path), "quiet.png", label=0 * mask())
    arguments = tmp_path, "--detector", "tests.models:Difference", "--align", "none"
    scores = json.loads(command(*arguments, "--json").stdout)
    assert (scores["precision"], scores["recall"]) == (PRECISION / 2, RECALL)
    assert [(pair["name"], pair["f1"]) for pair in scores["pairs"]] == [("one", F1), ("quiet", 0)]
    assert scores.keys() >= {"iou", "average_precision", "best_threshold", "reliability"}
    assert "0.750     0.375     0.500" in command(*arguments).stdout
    assert command(tmp_path / "absent").exit_code == 2


def test_it_scores_what_a_run_stores(tmp_path):
    folder, settings = write_pair(tmp_path / "pairs"), {"detector": "spectral", "threshold": 0.3}
    inputs = [folder / side / "one.png" for side in "AB"]
    raycd.run(inputs, tmp_path / "cube", engine="local", **settings)
    of_cube = raycd.evaluate(tmp_path / "cube", labels=folder / "label/one.png")
    of_pairs = raycd.evaluate(folder, **settings)
    assert of_pairs.f1 > 0.3
    assert dataclasses.replace(of_cube, pairs=()) == dataclasses.replace(of_pairs, pairs=())


def test_labelled_change_in_a_hole_counts_as_missed(tmp_path):
    before, after = images()
    after[:, 16:] = 0
    for part, pixels in (("A", before), ("B", after), ("label", mask()[None])):
        write_tiff(tmp_path / part / "one.tif", pixels, nodata=None if part == "label" else 0)
    scores = evaluate(tmp_path)
    assert (scores.recall, scores.unanswered, scores.unanswered_change) == (RECALL / 2, 0.75, 0.5)


def test_the_detector_is_loaded_once_for_all_pairs(tmp_path, monkeypatch):
    used, compare = set(), Eager.compare

    def spy(self, *arguments):
        used.update([self] * (self.batch_size > 1))  # a plan tries the model on a single window
        return compare(self, *arguments)

    monkeypatch.setattr(Eager, "compare", spy)
    evaluate(write_pair(write_pair(tmp_path), "two.png"))
    assert len(used) == 1


@pytest.mark.parametrize(("move", "align"), [(12, "auto"), ("severe", "match")])
def test_moving_costs_score_and_an_aligner_wins_it_back(tmp_path, move, align):
    label = mask(CHANGED, (256, 256))
    for part, pixels in zip(("A", "B", "label"), (*images(256), label), strict=True):
        save(tmp_path / part / "one.png", pixels)
    lost, won = (evaluate(tmp_path, move=move, align=name) for name in ("none", align))
    assert lost.end_point_error > 3
    assert won.end_point_error < 0.5
    assert lost.f1 < 0.3
    assert won.precision > 0.9
    assert evaluate(tmp_path, move=move) == lost != evaluate(tmp_path, move=move, seed=1)


def test_a_move_of_nothing_changes_no_score_whatever_the_bands_and_units(tmp_path):
    for settings in ({"bands": [3, 1]}, {"scale": 0.002}, {"units": "raw"}):
        moved = evaluate(write_pair(tmp_path), move=0, **settings)
        assert moved.reliability == evaluate(tmp_path, **settings).reliability


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"splitt": "test"}, "Did you mean 'split'"),
        ({"move": "far"}, "move"),
        ({"aoi": (0, 0, 1, 1)}, "aoi has no use"),
        ({"model_output": "values"}, "one: .* marks no change"),
        ({"labels": "truth.tif"}, "has no use in scoring a finished cube"),
    ],
)
def test_settings_that_cannot_apply_are_refused(tmp_path, settings, message):
    with pytest.raises(JobError, match=message):
        evaluate(write_pair(tmp_path), **settings)


@pytest.mark.parametrize(("method", "f1"), [("cva", 0.916), ("ir-mad", 0.947)])
def test_the_baselines_reach_their_known_scores(data, tmp_path, method, f1):
    pairs = detectors.pairs_of("taizhou", data, tmp_path)
    assert detectors.score(method, pairs, "taizhou", "none").f1 == pytest.approx(f1, abs=0.005)


def test_a_summary_names_suspect_dates(tmp_path):
    run = raycd.run(
        write_series(tmp_path, 2), tmp_path / "cube", detector="spectral", engine="local"
    )
    assert "haze" not in display.summary(run)
    text = display.summary(dataclasses.replace(run, suspect_dates={"2020-01-11": 0.62}))
    assert "2020-01-11 (62%)" in text
    assert "--exclude" not in text
