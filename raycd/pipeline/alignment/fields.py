"""Shift fields on the nodes, and the blend of the tiles' fields into one for the grid."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raycd.aligners.protocol import RELIABLE
from raycd.core.box import Box
from raycd.pipeline.alignment.tiles import Tile, TileGrid, get_node_box

MAX_DISAGREEMENT = 0.5  # px between reliable tiles, as a weighted deviation


class ShiftField(NamedTuple):
    shift: np.ndarray  # float32 (2, row, column)
    support: np.ndarray  # float32 (row, column)
    reference_date: int | np.ndarray  # whose geometry the reliable nodes bring this date onto

    def get_geometry(self, date: int) -> np.ndarray:
        """Return the date on whose geometry each node lies. An unreliable one has its own."""
        return np.where(self.support >= RELIABLE, self.reference_date, date)


@dataclass(frozen=True)
class ChainState:
    """The dates that later ones of a tile are matched against."""

    anchors: tuple[int, ...] = ()  # each pixel's earliest clear date, on the reference geometry
    is_confirmed: bool = False  # some date has matched the anchor, so it is no unmasked cloud
    latest_locked: int | None = None  # the last date that is on the reference geometry
    latest_unlocked: int | None = None  # the last one since then that is not


@dataclass(frozen=True)
class TileAlignment:
    """One date of one tile."""

    field: ShiftField
    residual: float
    state: ChainState  # after it


def blend_fields(
    tiles: TileGrid,
    get_field: Callable[[Tile], ShiftField | None],
    date: int,
    box: Box,
    deadband: float,
) -> ShiftField:
    """Return the field on the nodes around `box`. A tile that matched outweighs one that did not.

    Args:
        tiles: The tiles of the grid.
        get_field: Returns the date's field of a tile, or None if it has no scene there.
        date: The date's index.
        box: In pixels.
        deadband: A shift up to this many pixels is not applied, and twice as much is in full.
    """
    node_box = get_node_box(box)
    weight, max_weight = np.zeros((2, *node_box.shape))
    total, moments = np.zeros((3, *node_box.shape)), np.zeros((4, *node_box.shape))
    reference_date = np.full(node_box.shape, date, np.int32)
    for tile in tiles.find_tiles(box):
        if (field := get_field(tile)) is None:
            continue
        tile_nodes = get_node_box(tiles.get_box(tile))
        shared = tile_nodes & node_box
        source, target = shared.within(tile_nodes), shared.within(node_box)
        (dx, dy), support = field.shift[:, *source].astype(float), field.support[source]
        tile_weight = tiles.get_weights(tile)[source] * (support + 0.002)
        total[:, *target] += tile_weight * np.stack([dx, dy, support])
        weight[target] += tile_weight
        terms = np.stack([dx, dy, dx**2 + dy**2, np.ones_like(dx)])
        moments[:, *target] += tile_weight * (support >= RELIABLE) * terms
        is_strongest = tile_weight > max_weight[target]
        np.copyto(reference_date[target], field.reference_date, where=is_strongest)
        np.maximum(max_weight[target], tile_weight, out=max_weight[target])
    blended = (total / np.maximum(weight, 1e-12)).astype(np.float32)
    if deadband:
        blended[:2] *= (np.hypot(*blended[:2]) / deadband - 1).clip(0, 1)
    dx, dy, square = moments[:3] / np.maximum(moments[3], 1e-12)
    agrees = square - dx**2 - dy**2 < MAX_DISAGREEMENT**2
    return ShiftField(blended[:2], blended[2] * agrees, reference_date)
