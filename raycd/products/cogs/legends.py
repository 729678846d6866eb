"""What the numbers of each kind of COG mean, and their colours."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field

import numpy as np
from PIL.ImageColor import getrgb

from raycd.core.errors import JobError
from raycd.core.image import ALIGNMENT_UNRELIABLE, CLOUD, NO_DATA, NO_EARLIER
from raycd.cube.schema import CONFIDENCE_STEPS, LAYERS
from raycd.picture import LEGEND
from raycd.products.request import COUNT, HIGHEST, SUMMARY
from raycd.products.stored import Stored

type Colour = tuple[int, ...]

QUIET = (236, 236, 232)  # a TIFF's colour table has no transparency but that of no data
_TIME = ("#3b1f8f", "#1f78c8", "#12a56c", "#e8b400", "#e0321e")
_HEAT = ("#f5b43c", "#e82830", "#5a0a3c")
_CLASSES = ("#e82830", "#1f78c8", "#12a56c", "#f08c14", "#8c50be", "#8c5a32", "#e678b4", "#14b4c8")
_QUALITY: dict[int, tuple[str, Colour]] = {
    0: ("answered", QUIET),
    NO_DATA: ("no data", LEGEND["no data"]),
    CLOUD: ("cloud, shadow or snow", LEGEND["cloud, shadow or snow"]),
    NO_EARLIER: ("no earlier observation", LEGEND["no earlier observation"]),
    ALIGNMENT_UNRELIABLE: ("alignment unreliable", (240, 140, 20)),
}


@dataclass(frozen=True)
class Legend:
    """Of one file. No data is NaN, or else the largest number of its type."""

    name: str
    meaning: str
    dtype: str
    colours: dict[int, Colour] = field(default_factory=dict)
    labels: dict[int, str] = field(default_factory=dict)

    @property
    def nodata(self) -> float:
        return np.nan if self.dtype == "float32" else int(np.iinfo(self.dtype).max)


def legends(cube: Stored, layer: str, steps: list[int]) -> list[Legend]:
    """One for each file that `layer` gives for a date, or for a summary of `steps`."""
    if layer in ("summary", *SUMMARY):
        cube.need("change")
        return [_summary(cube, name, steps) for name in SUMMARY if layer in ("summary", name)]
    if layer not in LAYERS:
        known = [*cube.manifest.layers, "summary", *SUMMARY]
        near = difflib.get_close_matches(layer, known, n=1)
        remedy = f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(known)}."
        raise JobError(f"There is no layer {layer}. {remedy}")
    cube.need(layer)
    meaning, dtype = LAYERS[layer].attributes["long_name"], LAYERS[layer].dtype
    if layer == "values" and cube.manifest.channels > 1:
        channels = range(1, cube.manifest.channels + 1)
        return [Legend(f"values-{n}", f"channel {n} of the values", dtype) for n in channels]
    if layer == "confidence":
        return [_confidence(layer, meaning)]
    named: dict[int, tuple[str, Colour]] = {}
    if layer == "change":
        named = {0: ("unchanged", QUIET), 1: ("changed", LEGEND["change"])}
    elif layer == "quality":
        named = _QUALITY
    colours = {value: colour for value, (_, colour) in named.items()}
    if layer == "class":
        colours = {0: QUIET} | {n: getrgb(_CLASSES[(n - 1) % len(_CLASSES)]) for n in range(1, 255)}
    return [Legend(layer, meaning, dtype, colours, {n: label for n, (label, _) in named.items()})]


def _summary(cube: Stored, name: str, steps: list[int]) -> Legend:
    if name == HIGHEST:
        return _confidence(name, "highest likelihood of change")
    dtype = "uint8" if steps[-1] + 1 < 255 else "uint16"
    if name == COUNT:
        counts = np.arange(1, len(steps) + 1)
        # Few pixels change more than a few times, however long the series.
        colours = _ramp(_HEAT, counts, np.minimum(counts, 5))
        return Legend(name, "number of dates with change", dtype, {0: QUIET} | colours)
    numbers = np.array(steps) + 1
    labels = {n: cube.dates[n] if cube.is_dated else f"step {n}" for n in numbers.tolist()}
    meaning = f"number of the date of the {name.replace('-', ' ')}"
    colours = _ramp(_TIME, numbers, numbers)
    return Legend(name, meaning, dtype, {0: QUIET} | colours, {0: "unchanged"} | labels)


def _confidence(name: str, meaning: str) -> Legend:
    # The band states no scale, since a colour table goes by the stored numbers.
    values = np.arange(CONFIDENCE_STEPS + 1)
    colours = _ramp((f"rgb{QUIET}", "#f5e1a0", *_HEAT), values, values)
    return Legend(name, f"{meaning}, times {CONFIDENCE_STEPS}", "uint8", colours)


def _ramp(stops: tuple[str, ...], values: np.ndarray, places: np.ndarray) -> dict[int, Colour]:
    """The last value gets the last colour, also if it is the only one."""
    at = np.linspace(min(places[0], places[-1] - 1), places[-1], len(stops))
    channels = [np.interp(places, at, levels) for levels in zip(*map(getrgb, stops), strict=True)]
    colours = np.transpose(channels).round().astype(int).tolist()
    return dict(zip(values.tolist(), map(tuple, colours), strict=True))
