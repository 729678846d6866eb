"""Matches a batch of tiles, and downloads in one copy all that the host decides by."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raycd.aligners import sparse_tie_points
from raycd.aligners.protocol import (
    RELIABLE,
    SPACING,
    Aligner,
    FeatureMap,
    Flow,
    FlowBatch,
    Reference,
    nodes,
)
from raycd.core.tensors import DeviceImage, gather_lattice, may_contain, to_weights
from raycd.core.transfer import download_tensors
from raycd.pipeline.alignment.anchors import Anchor, join_transforms

_SAMPLE_STEP = 4  # px between the pixels that coverage is measured on
_MIN_NODE_COVERAGE = 0.25


@dataclass(frozen=True)
class Coverage:
    """Fractions of a tile, and bool (row, column) masks of its nodes."""

    valid: float
    reference_valid: float
    matchable: float  # valid in the reference, and with features in the moving image
    new: float  # valid only in the moving image
    valid_nodes: np.ndarray
    new_nodes: np.ndarray


def match_tiles(
    aligner: Aligner, reference: Reference | None, moving: FeatureMap
) -> list[tuple[Flow, Coverage]]:
    """Return each tile's flow, as CPU tensors. Without a reference, nothing matches."""
    node_shape, samples = _get_node_shape(moving.valid), _get_samples(moving.valid.shape[1:])
    known = reference.feature_map.valid[samples] if reference else None
    has_features = moving.features[samples][..., 0] != 0
    coverage = _measure_coverage(moving.valid[samples], known, has_features, node_shape)
    flows = aligner.match(reference, moving) if reference and may_contain(moving.valid) else None
    return _download_matches(coverage, flows, node_shape)


def match_offsets(
    aligner: Aligner,
    anchors: Sequence[Anchor],
    image: DeviceImage,
    origins: Tensor,
    max_shift: int,
) -> list[tuple[Flow, Coverage]]:
    """Like `match_tiles`, by sparse tie points. A flow whose residual is NaN was not confirmed."""
    like = anchors[0].feature_map.valid
    shape, node_shape = (like.shape[1], like.shape[2]), _get_node_shape(like)

    def sample_clear(rows: Tensor, columns: Tensor) -> Tensor | None:
        if image.quality is None:
            return None
        quality = gather_lattice(
            image.quality[None], rows + origins[:, :1], columns + origins[:, 1:]
        )
        return ~quality[:, 0].bool() if may_contain(quality) else None

    def sample_features(rows: Tensor, columns: Tensor) -> FeatureMap:
        pixels = gather_lattice(image.pixels, rows + origins[:, :1], columns + origins[:, 1:])
        return aligner.extract_features(pixels, sample_clear(rows, columns), image.units)

    known = torch.cat([anchor.feature_map.valid[_get_samples(shape)] for anchor in anchors])
    valid = sample_clear(*(torch.arange(1, n - 1, _SAMPLE_STEP, device=like.device) for n in shape))
    valid = torch.ones_like(known) if valid is None else valid
    flows = None
    if may_contain(valid):
        transforms = join_transforms(anchors, sparse_tie_points.prepare_reference)
        flows = sparse_tie_points.match_offsets(transforms, sample_features, shape, max_shift)
    return _download_matches(_measure_coverage(valid, known, valid, node_shape), flows, node_shape)


def _download_matches(
    coverage: list[Tensor], batch: FlowBatch | None, node_shape: tuple[int, int]
) -> list[tuple[Flow, Coverage]]:
    tensors = [*coverage, batch.shift, batch.support, batch.residual] if batch else coverage
    fractions, node_masks, *arrays = download_tensors(tensors)
    flows = [make_unmatched_flow(node_shape)] * len(fractions)
    if arrays:
        shifts, supports = map(torch.from_numpy, arrays[:2])
        flows = list(map(Flow, shifts, supports, arrays[2].tolist()))
    return [
        (flow, Coverage(*values, *masks))
        for flow, values, masks in zip(flows, fractions.tolist(), node_masks, strict=True)
    ]


def make_unmatched_flow(node_shape: tuple[int, ...]) -> Flow:
    zeros = torch.zeros(3, *node_shape)
    return Flow(zeros[:2], zeros[2], math.nan)


def get_reliable_fraction(flow: Flow) -> float:
    return float(np.mean(flow.support.numpy() >= RELIABLE))


def _get_node_shape(valid: Tensor) -> tuple[int, int]:
    return nodes(valid.shape[1]), nodes(valid.shape[2])


def _get_samples(shape: Sequence[int]) -> tuple[slice, ...]:
    border = int(min(shape) > 2)  # features are never valid there
    return (slice(None), *[slice(border, -border or None, _SAMPLE_STEP)] * 2)


def _measure_coverage(
    valid: Tensor, known: Tensor | None, has_features: Tensor, node_shape: tuple[int, int]
) -> list[Tensor]:
    """Take bool (batch, y, x) samples. `known` is where the reference, if any, is valid."""
    known = torch.zeros_like(valid) if known is None else known
    planes = to_weights(torch.stack([valid, known, known & has_features, valid & ~known], 1))
    cell = SPACING // _SAMPLE_STEP
    below, right = (
        n * cell - cell // 2 - side for n, side in zip(node_shape, valid.shape[1:], strict=True)
    )
    padded = functional.pad(planes[:, ::3], (cell // 2, right, cell // 2, below), "replicate")
    return [planes.mean((2, 3)), functional.avg_pool2d(padded, cell) > _MIN_NODE_COVERAGE]
