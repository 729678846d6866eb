"""A batch of windows of two dates, ready to be compared."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from raycd.detectors.protocol import Past


@dataclass(frozen=True)
class Pair:
    """Images are float32 (window, plane, y, x), and masks bool (window, 1, y, x).

    A pixel that one date lacks has the other's value, so that the edge of a hole is no change.
    """

    before: Tensor
    after: Tensor
    answerable: Tensor | None  # both dates observed the pixel; None for everywhere
    modified: Tensor | None  # `before` differs from the last pair's `after`; None for nowhere
    is_remembered: bool  # whether `after` becomes the history
    recall: Past | None = None  # None without older observations
