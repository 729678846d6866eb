"""Dates that only the footprints can settle: years, months, and numbers that look like days."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import shapely

from raycd.core.errors import JobError, some
from raycd.sources.dating import NamedDate
from raycd.sources.grid import outlines
from raycd.sources.lattice import extent
from raycd.sources.product import Product

_RIM = 0.15  # the share of a tile, from each of its edges, that its neighbours may cover too


def join_year_mosaics(products: Sequence[Product], notes: list[str]) -> list[Product]:
    """Make one date of each year's folder whose would-be dates all show different ground."""
    folders = defaultdict(list)
    for product in products:
        if product.named and product.named.year_folder:
            folders[product.named.year_folder].append(product)
    mosaics = [folder for folder, tiles in folders.items() if _is_mosaic(tiles)]
    if mosaics:
        notes.append(f"Taken as one mosaic each, as no two of its dates overlap: {some(mosaics)}.")
    return [
        product.dated(NamedDate.of_period(product.named.day.year))
        if product.named and product.named.year_folder in mosaics
        else product
        for product in products
    ]


def check_unambiguous(products: Sequence[Product]) -> None:
    for product in products:
        if product.named and product.named.is_ambiguous:
            raise JobError(
                f"The date in {product.scene.address} could begin with the day or with the month. "
                'Give dates: a list, or a pattern such as "%d-%m-%Y".'
            )


def check_periods(products: Sequence[Product]) -> None:
    """Stop where a year or a month holds the date of another scene of the same place."""
    dated = defaultdict(list)
    for product in products:
        if not isinstance(product.scene.day, int):
            dated[_period(product)].append(product)
    for (first, last), vague in dated.items():
        if first == last:
            continue
        inner = [
            product
            for (start, end), group in dated.items()
            if first <= start and end <= last and group is not vague
            for product in group
        ]
        if inner and (pairs := _overlaps(vague, inner)).size:
            one, other = vague[pairs[0, 0]].scene, inner[pairs[1, 0]].scene
            raise JobError(
                f"{one.address} is dated only to between {first} and {last}, so it may be before "
                f"or after {other.address}. Give dates, or exclude one of them."
            )


def _period(product: Product) -> tuple:
    return product.scene.day, (product.named and product.named.last) or product.scene.day


def _is_mosaic(tiles: Sequence[Product]) -> bool:
    periods = [_period(tile) for tile in tiles]
    if len(set(periods)) == 1:
        return any(tile.named and tile.named.is_ambiguous for tile in tiles)
    return all(periods[one] == periods[other] for one, other in _overlaps(tiles, tiles).T)


def _overlaps(ones: Sequence[Product], others: Sequence[Product]) -> np.ndarray:
    """The positions, (2, n), of the pairs that share more than their rims."""
    crs = outlines(ones[0].scene)[0].crs

    def core(product: Product) -> shapely.Geometry | None:
        if not (product.scene.footprint or product.scene.bands[0].raster.grid):
            return None
        grid = outlines(product.scene)[0]
        if not (bounds := extent(grid, crs if crs and grid.crs else grid.crs)):
            return None
        left, bottom, right, top = bounds
        x, y = _RIM * (right - left), _RIM * (top - bottom)
        return shapely.box(left + x, bottom + y, right - x, top - y)

    return shapely.STRtree(list(map(core, others))).query(np.array(list(map(core, ones))))
