"""The spectral detector: how far a pixel moved, against the noise and its surroundings."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
from torch import Tensor

from raycd.core.device import GPU_BATCH_PIXELS, Device
from raycd.detectors.evidence import Evidence, compute_confidence, discount_odds
from raycd.detectors.protocol import Encoding, Past, Recipe
from raycd.detectors.radiometry import Radiometry
from raycd.detectors.usual import MEMORY
from raycd.inference.compilation import compile_function

VERSION = 3  # raise it whenever the results change
WINDOW = 256
OVERLAP = 16
BATCH_PIXELS = {"cpu": 2**18, "cuda": GPU_BATCH_PIXELS}  # a CPU is fastest on what fits its cache
# Times the noise that make a change, by the pixel's size in metres. Fine pixels show shadows and
# traffic, and a coarse one dilutes what is built in it.
BARS = {10: 2.6, 30: 1.4}


def recipe(
    bands: int,
    window: int | None,
    overlap: int | None,
    memory: int = MEMORY,
    metres: float = 10,
    side: int = WINDOW,
) -> Recipe:
    """The spectral detector for `bands` bands, on a grid whose longer side is `side` pixels."""
    window = window or max(min(WINDOW, math.ceil(side / 32) * 32), 2 * (overlap or 0))
    bar = bar_for(metres)
    return Recipe(
        name="spectral",
        identity={
            "name": "spectral",
            "version": VERSION,
            "history": memory,
            "weights": None,
            "bar": bar,
        },
        load=partial(Spectral, window, bar),
        window=window,
        overlap=min(OVERLAP, window // 2) if overlap is None else overlap,
        planes=bands + 1,
        calibration=Radiometry(),
        memory=memory,
    )


def bar_for(metres: float) -> float:
    return round(float(np.interp(math.log(metres), np.log([*BARS]), [*BARS.values()])), 2)


class Spectral:
    """Compares the planes that `Radiometry.prepare` makes."""

    def __init__(self, window: int, threshold_sigma: float, device: Device) -> None:
        self.batch_size = device.batch_size or max(BATCH_PIXELS[device.kind] // window**2, 1)
        self.is_thread_safe, self._threshold_sigma = not device.compile, threshold_sigma
        self._compute_odds = compile_function(_compute_odds, "spectral", device.compile)
        self._compute_confidence = compile_function(compute_confidence, "spectral", device.compile)

    def encode(self, windows: Tensor) -> Encoding:
        return (windows,)

    def compare(
        self, before: Encoding, after: Encoding, fit: Tensor | None, past: Past | None = None
    ) -> Tensor:
        assert fit is not None
        odds, evidence = self._compute_odds(before[0], after[0], fit, self._threshold_sigma)
        return self._compute_confidence(discount_odds(odds, evidence, past))


def _compute_odds(
    old: Tensor, new: Tensor, fit: Tensor, threshold_sigma: float
) -> tuple[Tensor, Evidence]:
    evidence = Evidence.from_planes(old, new, fit, threshold_sigma)
    return evidence.compute_odds(), evidence
