"""Plans, summaries, statuses and scores as text for people."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from raycd.core.stopwatch import format_duration

if TYPE_CHECKING:
    from raycd.cube.ledger import Failure
    from raycd.cube.status import Status
    from raycd.engine.run import Summary
    from raycd.pipeline.alignment.summary import ShiftSummary
    from raycd.products.export import Exported
    from raycd.training.metrics import Bin, Evaluation, PairScores

MOST_LISTED = 20


def plan(facts: Mapping[str, Any]) -> str:
    grid, dates = facts["grid"], facts["dates"]
    (height, width), (across, _, _, _, down, _) = grid["shape"], grid["transform"]
    crs = textwrap.shorten(grid["crs"] or "pixel space", 60)
    ends = MOST_LISTED // 2
    shown = dates if len(dates) <= MOST_LISTED else [*dates[:ends], "...", *dates[-ends:]]
    rows = {
        "dates": f"{len(dates)}, from {facts['scenes']} scenes: {', '.join(shown)}",
        "sensor": ", ".join(facts["sensors"]) or "not recognised",
        "grid": f"{width} x {height} px of {abs(across):.6g} x {abs(down):.6g}, {crs}",
        "bands": ", ".join(facts["bands"]),
        "units": "; ".join(_some(facts["units"], 4)),
        "masks": "; ".join(_some(facts["masks"], 4)) or "no data only",
        "align": facts["align"] + f", within {facts['max_shift']} px" * (facts["align"] != "none"),
        "refiner": facts["refiner"],
        "again": facts["second_try"] and "a second try at " + facts["second_try"]["text"],
        "detector": "{detector}, window {window}, overlap {overlap}, threshold {threshold}, "
        "{pairing}".format_map(facts),
        "work": "{blocks_left} of {blocks_total} blocks left, of {block} px; ".format_map(facts)
        + f"{decimal(facts['bytes_to_decode'])} to decode",
        "reads": f"{decimal(facts['bytes_to_read'])} uncompressed, "
        f"in about {facts['read_requests']:,} requests",
        "writes": f"{decimal(facts['bytes_to_write'])} uncompressed, "
        f"in about {facts['write_requests']:,} requests",
        "workers": "{workers} ({engine}, {device}, {precision}), ".format_map(facts)
        + f"about {decimal(facts['memory_per_worker'])} each",
        "time": _forecast(facts["sample"], facts["device"]),
        "output": facts["output"] or "none",
    }
    lines = [
        textwrap.fill(
            text, 100, initial_indent=f"{name:10}", subsequent_indent=" " * 10,
            break_on_hyphens=False, break_long_words=False,
        )
        for name, text in rows.items() if text
    ]  # fmt: skip
    return "\n".join([*lines, *facts["notes"]])


def _forecast(sample: Mapping[str, Any] | None, device: str) -> str:
    if not sample:
        return "not measured; --sample times a little of the work that is left"
    text = (
        f"about {format_duration(sample['hours'] * 3600)}, and "
        f"{decimal(sample['bytes_stored'])} stored; from {sample['pieces']} of the blocks, "
        f"timed on {sample['hardware']}"
    )
    return text + ", not on the workers' GPUs" * (sample["device"] != device)


def summary(run: Summary) -> str:
    counts = (
        f"{run.blocks_computed} block{'s' * (run.blocks_computed != 1)} computed, "
        f"{run.blocks_skipped} skipped, {run.blocks_failed} failed, "
        f"in {run.seconds['total']:.1f} s."
    )
    moves = _some([f"{day}: {moved(one)}" for day, one in run.shifts.items() if _tells(one)])
    return "\n".join(
        [
            *moves,
            f"{_state(run.output, run.complete)} {counts}",
            *_format_suspect_dates(run.suspect_dates, run.outlier_dates),
            *_failures(run.failures, run.exclude),
            *(f"Wrote {file}" for file in _some(run.exports)),
        ]
    )


def exported(written: Exported) -> str:
    counts = ", ".join(f"{name}: {count:,}" for name, count in written.counts.items())
    files = "\n".join(f"Wrote {file}" for file in _some(written.files))
    return f"{files} ({counts})" if counts else files


def _format_suspect_dates(
    changed_shares: Mapping[str, float], outlier_shares: Mapping[str, float]
) -> list[str]:
    lines = []
    for day, share in changed_shares.items():
        if day in outlier_shares:
            lines.append(
                f"On {day}, {outlier_shares[day]:.0%} of the calibration samples differ from "
                f"earlier dates by more than lighting explains, and {share:.1%} of the answered "
                "area is reported as change."
            )
        else:
            lines.append(f"An unusual share of the answered area changed on {day} ({share:.0%}).")
    advice = "raycd report shows whether that is a real disturbance, or haze, snow or cloud."
    return [*_some(lines), advice] if lines else []


def moved(date: ShiftSummary) -> str:
    if date.residual is None and not (date.shift or date.reliable):
        return "not moved, as nothing clear matched"
    residual = "no tie points" if date.residual is None else f"residual {date.residual:.2f} px"
    shift = f"shift {date.shift:.2f} px ({date.dx:+.2f}, {date.dy:+.2f})"
    return f"{shift}, {residual}, {date.reliable:.0%} reliable"


def _tells(date: ShiftSummary) -> bool:
    """A date that set the reference geometry has nothing to tell."""
    return date.residual is not None or not date.reliable


def status(cube: Status) -> str:
    counts = (
        f"{cube.blocks_done} of {cube.blocks_total} blocks done, {cube.blocks_left} left, "
        f"{cube.blocks_failed} of them failed."
    )
    lines = [
        f"{_state(cube.output, cube.complete)} {counts}",
        *_failures(cube.failures, cube.exclude),
    ]
    lines += _some([f"Missing or damaged: {key}" for key in cube.damaged])
    if cube.holder:
        lines.append(f"A run holds it: {cube.holder}.")
    elif not cube.complete and not cube.failures:
        lines.append("Run the job again to finish it.")
    elif cube.complete:
        lines.append("That is as of its last run. raycd plan also looks for new imagery.")
    return "\n".join(lines)


def evaluation(scores: Evaluation) -> str:
    pairs = [pair for pair in scores.pairs if len(scores.pairs) > 1]
    width = max(map(len, ["all", *(pair.name for pair in pairs)]))
    header = "precision    recall        F1       IoU        AP   best F1  at threshold"
    lines = [
        " " * (width + 1) + header + "  error, px" * (scores.end_point_error is not None),
        *(pair.name.ljust(width) + _figures(pair) for pair in pairs),
        "all".ljust(width) + _figures(scores),
        "",
        f"{scores.pixels:,} pixels are labelled, {scores.changed_pixels:,} of them as changed.",
    ]
    if scores.unanswered:
        lines.append(
            f"{scores.unanswered:.2%} have no answer. They hold {scores.unanswered_change:.2%} of "
            "the change, which counts as missed."
        )
    return "\n".join([*lines, "", reliability(scores.reliability)])


def _figures(row: Evaluation | PairScores) -> str:
    shares = (row.precision, row.recall, row.f1, row.iou, row.average_precision, row.best_f1)
    text = "".join(f"{share:10.3f}" for share in shares) + f"{row.best_threshold:14.3f}"
    if not row.changed_pixels:
        text = f"{'no change is labelled':>{len(text)}}"
    return text if row.end_point_error is None else f"{text}{row.end_point_error:11.2f}"


def reliability(bins: Sequence[Bin]) -> str:
    rows = (
        f"{row.low:.1f} to {row.high:.1f}{row.pixels:16,}{row.confidence:8.3f}{row.changed:15.3f}"
        for row in bins
    )
    return "\n".join(["confidence          pixels    mean  truly changed", *rows])


def _state(output: str, complete: bool) -> str:
    return f"{output} is {'complete' if complete else 'not complete'}:"


def _failures(failures: Sequence[Failure], exclude: Sequence[str]) -> list[str]:
    lines = _some([f"{failure.blocks} failed: {failure.cause}" for failure in failures])
    if exclude:
        lines.append("If a scene cannot be mended, give the job this line and run it again:")
        lines.append(f"exclude: {json.dumps(exclude)}")
    return lines


def _some(lines: Sequence[str], most: int = MOST_LISTED) -> list[str]:
    more = len(lines) - most
    return [*lines[:most]] + [f"... and {more} more; --json lists all."] * (more > 0)
