"""Several products of one picture: which of them is kept, and the order of those that remain."""

from __future__ import annotations

import datetime as dt
from collections import defaultdict
from collections.abc import Iterable

from raycd.core.errors import some
from raycd.sources.product import Product
from raycd.sources.sensors import SURFACE, TOP_OF_ATMOSPHERE

# Reprocessing moves the start of a strip by a few seconds. The parts of a pass are minutes apart.
_SAME_STRIP = dt.timedelta(seconds=20)


def _in_mosaic_order(products: Iterable[Product]) -> list[Product]:
    """By day, then by place or name, with the newest processing of a place first."""
    newest_first = sorted(
        sorted(products, key=lambda p: (p.scene.id, p.scene.address, p.scene.version)),
        key=lambda product: (product.provenance.baseline or 0, product.provenance.made),
        reverse=True,
    )
    return sorted(newest_first, key=lambda p: (p.scene.day, p.provenance.shot or p.scene.address))


def without_copies(products: Iterable[Product], notes: list[str]) -> list[Product]:
    """Drop repeats, older processings, and top-of-atmosphere twins of corrected scenes."""
    unique = {(p.scene.day, p.scene.address, p.scene.id, p.scene.version): p for p in products}
    ordered = _in_mosaic_order(unique.values())
    days = defaultdict(set)
    for product in ordered:
        days[product.sensor and product.sensor.quantity].add(product.scene.day)
    all_corrected = days[SURFACE] >= days[TOP_OF_ATMOSPHERE]

    kept, dropped = [], []
    rivals: dict[object, list[Product]] = defaultdict(list)
    for product in ordered:
        sensor, shot = product.sensor, product.provenance.shot
        newer = rivals[product.scene.day, sensor, shot] if shot else []
        is_twin = all_corrected and sensor and sensor.quantity == TOP_OF_ATMOSPHERE
        if is_twin or any(_replaces(other, product) for other in newer):
            dropped.append(product.scene.id)
        else:
            kept.append(product)
            newer.append(product)
    if dropped:
        notes.append(f"Left out, for a newer or corrected copy: {some(dropped)}.")
    return kept


def _replaces(new: Product, old: Product) -> bool:
    """Whether two products of one shot show the same part of it. If in doubt, both are kept."""
    if new.provenance.strip and old.provenance.strip:
        return abs(new.provenance.strip - old.provenance.strip) <= _SAME_STRIP
    if new.provenance.baseline == old.provenance.baseline:
        return False
    ours, theirs = new.scene.footprint, old.scene.footprint
    if ours is None or theirs is None:
        return True
    return (ours.geom.buffer(0) & theirs.geom.buffer(0)).area >= 0.95 * theirs.area
