"""What was found, as the page's template and its script want it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raycd.aligners.protocol import SPACING
from raycd.picture import LEGEND
from raycd.products.report import shifts, states
from raycd.products.report.budget import cut
from raycd.products.report.census import CHANGED_IN_DOUBT, Census
from raycd.products.report.pictures import Closeup, clearest
from raycd.products.report.subject import Subject

COLOURS = {
    "changed": LEGEND["change"],
    "cloud": LEGEND["cloud, shadow or snow"],
    "nodata": LEGEND["no data"],
    "unpaired": LEGEND["no earlier observation"],
    "uncomputed": LEGEND["not computed"],
    "doubtful": (245, 140, 30),
    "unchanged": (228, 231, 226),
}
PARTS = {
    "changed": [states.CHANGED, CHANGED_IN_DOUBT],
    "unchanged": [states.DOUBTFUL, states.UNCHANGED],
    "cloud": [states.CLOUD],
    "nodata": [states.NO_DATA],
    "unpaired": [states.NO_EARLIER],
    "uncomputed": [states.UNCOMPUTED],
}
ANSWERED = [*PARTS["changed"], *PARTS["unchanged"]]


@dataclass(frozen=True)
class Findings:
    subject: Subject
    census: Census
    backdrops: Mapping[int, str]
    moves: Sequence[Mapping[str, Any]]  # for each frame, unless nothing was aligned
    suspects: Mapping[str, float]

    def for_page(self, closeups: Sequence[Closeup], trouble: str | None) -> dict[str, Any]:
        subject, census = self.subject, self.census
        frames = [self._frame(steps) for steps in census.frames]
        steps = list(itertools.chain(*census.frames))
        changes = [self._change(closeup) for closeup in closeups]
        total = self._frame(steps) | {"label": "All dates"}
        data = {
            "shape": subject.cube.whole.shape,
            "pixel": subject.pixel,
            "flipped": subject.is_flipped,
            "metres": subject.cube.areas.are_known,
            "transform": subject.cube.grid.transform[:6] if subject.cube.grid.crs else None,
            "colours": COLOURS,
            "frames": frames,
            "maps": census.maps,
            "whole": census.whole and total | {"map": census.whole},
            "start": subject.name(steps[0]) if steps[0] in self.backdrops else None,
            "startDate": steps[0],
            "backdrops": self.backdrops,
            "names": {date: subject.name(date) for date in self.backdrops},
            "changes": [{key: one[key] for key in ("frame", "box")} for one in changes],
            "moves": self.moves,
            "nodes": [(nodes * SPACING).tolist() for nodes in shifts.lattice(subject.cube)],
        }
        return {
            "data": data,
            "total": total,
            "parts": self._parts(steps),
            "changes": changes,
            "trouble": trouble and cut(trouble, 1000),
            "has_change": subject.has_change,
            "repeats": subject.cube.has_baseline,
            "steps": len(steps),
            "first": subject.name(steps[0]),
            "last": subject.name(steps[-1] + 1),
        }

    def _frame(self, steps: Sequence[int]) -> dict[str, Any]:
        """Shares are means over the steps. Changed areas add up, unless they repeat."""
        subject, areas = self.subject, self.census.areas[list(steps)]
        dates = [step + 1 for step in steps]
        changed = areas[:, states.CHANGED :].sum(axis=1)
        area = changed.max() if subject.cube.has_baseline else changed.sum()
        answered = areas[:, ANSWERED]
        first, last = subject.name(dates[0]), subject.name(dates[-1])
        shown = [date for date in dates if date in self.backdrops]
        shown = shown or [date for date in self.backdrops if len(self.backdrops) == 1]
        doubtful = areas[:, [states.DOUBTFUL, CHANGED_IN_DOUBT]]
        return {
            "label": first if first == last else f"{first} to {last}",
            "day": last if subject.cube.is_dated else None,
            "dates": len(dates),
            "changed": float(area),
            "changedText": self._area(area),
            "unseenText": self._area(areas[:, states.UNSEEN].sum() / len(areas)),
            "ofAnswered": _share(changed, answered),
            "doubtful": _share(doubtful, answered),
            "unseen": _share(areas[:, states.UNSEEN], areas),
            "shares": {name: _share(areas[:, own], areas) for name, own in PARTS.items()},
            "suspect": any(subject.cube.dates[date] in self.suspects for date in dates),
            "backdrop": clearest(self.census, shown) if shown[1:] else min(shown, default=None),
        }

    def _parts(self, steps: Sequence[int]) -> dict[str, tuple[str, float]]:
        """The area and the share of the grid in each colour, on an average date."""
        areas = self.census.areas[list(steps)].mean(axis=0)
        return {
            name: (self._area(areas[own].sum()), _share(areas[own], areas))
            for name, own in PARTS.items()
        }

    def _change(self, closeup: Closeup) -> dict[str, Any]:
        subject, (area, step, _, box) = self.subject, closeup.change
        row, column = (box.top + box.bottom) / 2, (box.left + box.right) / 2
        place = f"row {row:,.0f}, column {column:,.0f}"
        if degrees := subject.degrees(row, column):
            longitude, latitude = degrees
            place = f"{abs(latitude):.5f}° {'NS'[latitude < 0]}, "
            place += f"{abs(longitude):.5f}° {'EW'[longitude < 0]}"
        across = closeup.window.shape[1] * subject.pixel[1]
        return vars(closeup) | {
            "area": self._area(area),
            "of_largest": area / self.census.changes[0].area,
            "box": box,
            "date": subject.name(step + 1),
            "earlier": subject.name(closeup.earlier),
            "frame": next(n for n, steps in enumerate(self.census.frames) if step in steps),
            "place": place,
            "across": _length(across) if subject.cube.areas.are_known else f"{across:,.0f} px",
            "in_part": box & closeup.window != box,
            "suspect": subject.cube.dates[step + 1] in self.suspects,
        }

    def _area(self, area: float) -> str:
        if not self.subject.cube.areas.are_known:
            return f"{area:,.0f} px"
        size, unit = (1e6, "km²") if area >= 1e6 else (1e4, "ha") if area >= 1e4 else (1, "m²")
        return f"{figure(area / size)} {unit}"


def _length(metres: float) -> str:
    return f"{figure(metres / 1000)} km" if metres >= 1000 else f"{figure(metres)} m"


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _share(part: np.ndarray, whole: np.ndarray) -> float:
    return float(f"{part.sum() / whole.sum():.4g}") if whole.any() else 0.0
