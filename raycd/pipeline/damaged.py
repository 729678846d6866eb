"""Decodes around corrupt source tiles, for the stages that estimate from many pixels.

Alignment and calibration treat such a tile as no data. Detection does not, so only the blocks that
need its pixels fail.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from raycd.core.box import Box
from raycd.core.errors import ReadError
from raycd.core.image import NO_DATA, Image
from raycd.sources import Reader

MIN_SQUARE_SIDE = 32  # px: what is left out is a union of these squares of the grid
MAX_DAMAGED_FRACTION = 0.5  # the remainder would give an estimate that is stored, and poor


def decode_readable(
    reader: Reader, date: int, boxes: Sequence[Box], band_count: int, error: ReadError
) -> list[Image]:
    """Return `boxes` in physical units, with NO_DATA where they cannot be decoded.

    `error` is what decoding them whole raised. It is raised again unless the damage is local.
    """
    if not error.in_part:
        raise error
    images, allowed_area = [], MAX_DAMAGED_FRACTION * sum(box.area for box in boxes)
    for box in boxes:
        pixels = np.zeros((band_count, *box.shape), np.float32)
        quality, pending = np.full(box.shape, NO_DATA, np.uint8), [box]
        while pending:
            part = pending.pop()
            try:
                image = reader.decode(date, part).to_image().physical()
            except ReadError as part_error:
                if not part_error.in_part:
                    raise
                if halves := _split_box(part):
                    pending += halves
                elif (allowed_area := allowed_area - part.area) < 0:
                    raise error from None
            else:
                pixels[:, *part.within(box)] = image.pixels
                quality[part.within(box)] = image.quality
        images.append(Image.of(box, pixels, quality))
    return images


def _split_box(box: Box) -> list[Box]:
    """Return two halves that meet on the lattice of squares, or none if `box` is within one."""
    squares = box.cells(MIN_SQUARE_SIDE)
    if squares.area == 1:
        return []
    if squares.shape[0] > squares.shape[1]:
        row = (squares.top + squares.bottom) // 2 * MIN_SQUARE_SIDE
        return [box._replace(bottom=row), box._replace(top=row)]
    column = (squares.left + squares.right) // 2 * MIN_SQUARE_SIDE
    return [box._replace(right=column), box._replace(left=column)]
