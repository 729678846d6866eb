"""How a cube came about: its failures, its suspect dates, its time and its job."""

from __future__ import annotations

import json
from pathlib import PurePosixPath
from typing import Any

import yaml

from raycd.core.stopwatch import format_duration
from raycd.core.urls import redact_urls
from raycd.cube import story
from raycd.cube.shares import find_suspect_shares
from raycd.cube.status import status
from raycd.products.report.budget import cut
from raycd.products.report.census import Census
from raycd.products.report.findings import figure
from raycd.products.report.subject import Subject

MOST_LISTED = 20
BY = " \N{MULTIPLICATION SIGN} "
STAGES = {
    "plan": "Planning",
    "load": "Loading the model",
    "survey": "Surveying",
    "align": "Aligning",
    "read": "Reading",
    "detect": "Detecting",
    "write": "Writing",
}


def about_run(subject: Subject, census: Census) -> dict[str, Any]:
    cube, manifest = subject.cube, subject.cube.manifest
    last, state, url = story.last_run(cube.store), status(cube.store), redact_urls(cube.store.url)
    # A cube that is not complete has yet to count its finished dates.
    counted = manifest.replace(counts=census.counts | manifest.counts)
    suspects = find_suspect_shares(counted, last.get("suspect_dates", {}))
    asked = {cube.dates[step + 1] for frame in census.frames for step in frame}
    failures = [(one.blocks, cut(redact_urls(one.cause), 1000)) for one in state.failures]
    return {
        "title": cut(PurePosixPath(url).name, 120),
        "url": cut(url, 500),
        "state": state,
        "failures": failures[:MOST_LISTED],
        "exclude": state.exclude and cut(f"exclude: {json.dumps(state.exclude)}", 10_000),
        "suspects": {date: share for date, share in sorted(suspects.items()) if date in asked},
        "most_listed": MOST_LISTED,
        "last_run": last and last | _time(last["seconds"]),
        "settings": {name: cut(text, 500) for name, text in _settings(subject).items()},
        "job": _job(manifest.job),
        "libraries": cut(", ".join(map(" ".join, manifest.libraries.items())), 500),
    }


def _time(seconds: dict[str, float]) -> dict[str, Any]:
    def text(time: float) -> str:
        return f"{time:.1f} seconds" if time < 10 else format_duration(time)

    stages = {stage: time for stage, time in seconds.items() if stage != "total"}
    return {
        "took": text(seconds["total"]),
        "stages": [
            (STAGES.get(stage, stage), text(time), time / (max(stages.values()) or 1))
            for stage, time in sorted(stages.items(), key=lambda item: -item[1])
        ],
    }


def _settings(subject: Subject) -> dict[str, Any]:
    cube, settings, job = subject.cube, subject.cube.manifest.settings, subject.cube.manifest.job
    (height, width), (tall, wide), crs = cube.whole.shape, subject.pixel, cube.grid.crs
    pixel = BY.join(dict.fromkeys(map(figure, (wide, tall))))
    return {
        "Grid": f"{width:,}{BY}{height:,} px" + f" of {pixel} m" * cube.areas.are_known,
        "CRS": crs.proj.name + f" (EPSG:{crs.epsg})" * bool(crs.epsg) if crs else "none",
        "Bands": ", ".join(map(str, settings["bands"])),
        "Detector": job["detector"],
        **({"Threshold": settings["threshold"]} if subject.has_change else {}),
        "Pairing": settings["pairing"],
        "Alignment": settings["align"]["name"],
        "Fingerprint": cube.manifest.fingerprint,
    }


def _job(job: dict[str, Any]) -> str:
    """As YAML, with the inputs first and long lists cut short."""

    def short(value: Any) -> Any:
        if isinstance(value, list) and len(value) > 3 * MOST_LISTED:
            return [*value[:MOST_LISTED], f"... and {len(value) - MOST_LISTED:,} more"]
        return value

    given = {name: job[name] for name in ("inputs", *job) if job[name] not in (None, [])}
    shown = {name: short(value) for name, value in given.items()}
    text = yaml.safe_dump(shown, default_flow_style=None, sort_keys=False, allow_unicode=True)
    return cut(text, 40_000)
