"""What the engine asks of an aligner.

A shift is (dx, dy) along columns and rows, in pixels, and aligned(p) = image(p + shift(p)).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

SPACING = 32  # node (i, j) of a field lies on the centre of pixel (i * SPACING, j * SPACING)
RELIABLE = 0.5  # the least support of a shift that can be trusted


def nodes(length: int) -> int:
    """How many nodes it takes to enclose `length` pixels."""
    return -(-(length - 1) // SPACING) + 1


@dataclass(frozen=True)
class FeatureMap:
    """A batch of images as an aligner matches them. Maps of different dates can be mosaicked."""

    features: Tensor  # (batch, y, x, feature), 0 where not valid
    valid: Tensor  # bool (batch, y, x)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> FeatureMap:
        return FeatureMap(self.features[index], self.valid[index])


@dataclass(frozen=True)
class Reference:
    """A batch of images that others are matched against. Prepare it once for many dates."""

    feature_map: FeatureMap
    transforms: tuple[Tensor, ...]  # the aligner's own, each with the batch as its first dimension


@dataclass(frozen=True)
class Flow:
    """A smooth field on the nodes, which is bilinear between them."""

    shift: Tensor  # float32 (2, row, column), finite everywhere; all 0 if nothing matched
    support: Tensor  # float32 (row, column), 0 to 1: how well matches nearby confirm the shift
    residual: float  # the median distance of the accepted matches from the field; NaN with none


@dataclass(frozen=True)
class FlowBatch:
    """Flows on the device. Each tensor has the batch as its first dimension."""

    shift: Tensor
    support: Tensor
    residual: Tensor


class Aligner(Protocol):
    def extract_features(
        self, pixels: Tensor, clear: Tensor | None, units: Tensor | None = None
    ) -> FeatureMap:
        """Describe a batch of images.

        Args:
            pixels: (batch, band, y, x) of any type, which may hold anything where not clear.
            clear: bool (batch, y, x), or None if every pixel is clear.
            units: float32 (2, band, 1, 1) scale and offset, or None for physical pixels.
        """

    def prepare_reference(self, feature_map: FeatureMap) -> Reference: ...

    def match(self, reference: Reference, moving: FeatureMap) -> FlowBatch:
        """Return the field that moves each image onto its reference. It never waits for a GPU."""


def match_pair(aligner: Aligner, reference: FeatureMap, moving: FeatureMap) -> Flow:
    """Return the field of a batch of one image."""
    flows = aligner.match(aligner.prepare_reference(reference), moving)
    return Flow(flows.shift[0], flows.support[0], float(flows.residual[0]))
