"""What the engine asks of a detector."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from raycd.core.device import Device

if TYPE_CHECKING:
    from torch import Tensor

# The least that is left of a return to the look before last. Its confidence of 0.33 is under the
# threshold, yet tells an export that the last change has ended. Stored cubes rely on its value.
ENDED = 0.7

type Encoding = tuple[Tensor, ...]  # each with the batch as its first dimension
# From flat indexes into a batch's (window, y, x) to those pixels' last clear observations, as a new
# float32 (observation, band, pixel): the latest first, and NaN where a pixel has no more.
type Past = Callable[[Tensor], Tensor]


class Detector(Protocol):
    """A loaded model, used under `torch.no_grad`."""

    is_thread_safe: bool  # threads may call it at once, each on one core
    batch_size: int  # the most windows for each call; it takes fewer too

    def encode(self, windows: Tensor) -> Encoding:
        """Take float32 (batch, plane, window, window) on the device, to keep but not to modify."""

    def compare(
        self, before: Encoding, after: Encoding, fit: Tensor | None, past: Past | None = None
    ) -> Tensor:
        """Return float32 (batch, channel, window, window), which the caller may overwrite.

        `fit` is the calibration's (batch, parameter) for the later date at each window's centre.
        With `Recipe.seeded` it is instead each window's seed, as int64 (batch,) on the CPU.
        `past` is None while there is nothing to know beyond `before`; see `Recipe.memory`.
        Encodings are used again, and must stay intact.
        """


class DateStatus(IntEnum):
    """How a date relates to the history of a cell or a window."""

    ACCEPTED = 0
    REJECTED = 1  # it does not show the history's ground, so it is masked
    CONFIRMED = 2  # it would be rejected, but it agrees with an earlier date
    RESTARTED = 3  # the history was overcast, and this date replaces it


class Calibration(Protocol):
    """Brings each date to one common radiometry, from samples of its cell."""

    def fit(
        self,
        before: np.ndarray,
        after: np.ndarray,
        both: np.ndarray,
        previous: np.ndarray | None,
        alternatives: Iterable[tuple[np.ndarray, np.ndarray]] = (),
        has_known_units: bool = False,
    ) -> np.ndarray:
        """Fit one date in one cell, and return finite float32 parameters.

        `before` is the samples' prepared history (plane, y, x), `after` this date's physical
        values (band, y, x), and `both` (y, x) is true where both are clear, which may be nowhere.
        `previous` is the cell's last fit. The engine interpolates fits linearly between cells.
        `alternatives` are the physical values and the masks of earlier dates that differ from the
        history. They are read lazily, and only to confirm a date that would be rejected.
        `has_known_units` says that the physical values of all dates are on one scale.
        """

    def get_status(self, fits: np.ndarray, bands: int) -> np.ndarray:
        """Return the `DateStatus` of (..., parameter) fits, which may be interpolated."""

    def has_dominant_cover(self, fit: np.ndarray, bands: int) -> bool:
        """Return whether a uniform cover, such as sea, was fitted apart from the other ground."""

    def get_outlier_fraction(self, fit: np.ndarray, bands: int) -> float:
        """Return the fraction of a date's ground that was implausible before the fit."""

    def prepare(self, pixels: Tensor, fit: Tensor) -> Tensor:
        """Turn physical (batch, band, y, x) into a new (batch, plane, y, x), pixel by pixel.

        `fit` is (batch, parameter).
        """


@dataclass(frozen=True)
class Recipe:
    """A checked detector, as the driver hands it to the workers. Picklable."""

    name: str  # for people, such as "spectral"
    identity: Mapping[str, object]  # JSON; changes when its results do, and holds `weights`
    load: Callable[[Device], Detector]  # each call gives an independent detector
    window: int
    overlap: int
    planes: int  # what `encode` takes: the bands, or what the calibration makes of them
    threshold: float = 0.5
    # change: one probability. classes: a probability for each, 0 is unchanged. values: anything.
    output: Literal["change", "classes", "values"] = "change"
    channels: int = 1
    extras: tuple[str, ...] = ()  # float layers of the cube, in the channels after that of change
    encoding_bytes: int = 0  # of one window; 0 if encoding is too cheap to be worth keeping
    neural: bool = False  # whether the model costs far more than decoding does
    seeded: bool = False  # whether it may draw noise; it then has no calibration
    calibration: Calibration | None = None  # with None, no calibration is fitted
    memory: int = 1  # clear observations to keep of each pixel; more than 1 needs a calibration
    leeway: float = 0  # pixels of misalignment that it was trained on, which are left alone
