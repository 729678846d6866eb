"""What the numbers in a label raster mean."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from raycd.core.errors import JobError, some
from raycd.training.metrics import UNSCORED

log = logging.getLogger("raycd")

MOST_CLASSES = 8  # more values than this may be two that compression or resizing has blurred


@dataclass(frozen=True)
class Census:
    """What one label raster holds."""

    address: str
    values: Mapping[float, int]  # how many pixels have each, no-data apart
    nodata: float | None  # what no-data pixels hold, 0 if they are transparent; None if none


@dataclass(frozen=True)
class Coding:
    cut: float  # greater values are change
    ignored: float | None = None
    nodata_is_unchanged: bool = False

    def truth(self, values: np.ma.MaskedArray) -> np.ndarray:
        """uint8: 0 unchanged, 1 changed, or UNSCORED."""
        truth = (values.data > self.cut).astype(np.uint8)
        if self.ignored is not None:
            truth[values.data == self.ignored] = UNSCORED
        truth[np.ma.getmaskarray(values)] = 0 if self.nodata_is_unchanged else UNSCORED
        return truth


def codings(labels: Sequence[Census]) -> list[Coding]:
    """Each raster speaks for itself. One that shows a single class goes by the others."""
    kinds = {frozenset(label.values) for label in labels}
    found = [_coding(label, kinds) for label in labels]
    if filled := [a.address for a, b in zip(labels, found, strict=True) if b.nodata_is_unchanged]:
        log.warning("The blank background of %s is taken as unchanged.", some(filled))
    return found


def _coding(label: Census, kinds: set[frozenset[float]]) -> Coding:
    values, has_one_two = set(label.values), {1, 2} in kinds
    if values == {1, 2} or (has_one_two and values in ({1}, {2})):
        return Coding(1.5)
    if values == {0, 1, 255} or ({0, 1, 255} in kinds and values <= {0, 1, 255}):
        return Coding(0.5, ignored=255)
    if values == {1} and label.nodata is None and not any(0 in kind for kind in kinds):
        raise JobError(
            f"{label.address} is 1 everywhere, which is change in a 0/1 coding and none in a 1/2 "
            "coding. Save it as 0 for unchanged and 255 for changed."
        )
    if values == {0} and label.nodata == 255 and not any(1 in kind for kind in kinds):
        raise JobError(
            f"{label.address} holds 0 and 255, and 255 is tagged as no data, so it marks no "
            "change. Remove the tag, or save change as 1."
        )
    if max(values, default=0) in range(2, 32) and any(255 in kind for kind in kinds):
        return Coding(127)  # nearly black, among labels that are black and white
    if len(values - {0}) <= 1 and min(values, default=0) >= 0:
        # Without its background a label could show no false alarm.
        return Coding(0, nodata_is_unchanged=label.nodata == 0 and 0 not in values)
    if _is_blurred(label.values):
        return Coding(max(values) / 2)
    raise JobError(
        f"{label.address} holds the values {some(f'{value:g}' for value in sorted(values))}, and "
        "it is not plain which mean change. Save it as 0 and 1, and tag what is unlabelled as "
        "no data."
    )


def _is_blurred(counts: Mapping[float, int]) -> bool:
    """Whether it is black and white with soft edges, and not a map of classes or of objects."""
    values, pixels = np.array(list(counts.items())).T
    top = values.max()
    white, grey = values > 0.75 * top, (values > 0.25 * top) & (values < 0.5 * top)
    is_full_scale = 0.75 < top <= 1 or 191 < top <= 255
    has_edges = pixels[grey].sum() < 0.75 * pixels[white].sum()
    is_crisp = not ((values > 0.25 * top) & ~white).any()
    return bool(is_full_scale and (is_crisp or (len(values) > MOST_CLASSES and has_edges)))
