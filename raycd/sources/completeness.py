"""Stop where a scene lacks a layer that its like have, as after a broken download."""

from __future__ import annotations

from collections.abc import Sequence

from raycd.core.errors import JobError, some
from raycd.sources.bands import DEFAULT_BANDS
from raycd.sources.product import Product
from raycd.sources.scene import CloudMask


def check_bands(products: Sequence[Product]) -> None:
    """Leaving out a default band for one scene's sake would change the answer on every date."""
    known = [product for product in products if product.sensor]
    kinds = {(product.sensor, product.labels) for product in known}
    offered = {(sensor, label.common) for sensor, labels in kinds for label in labels}
    for product in known:
        own = {label.common for label in product.labels}
        lacking = [b for b in DEFAULT_BANDS if b not in own and (product.sensor, b) in offered]
        if lacking:
            raise JobError(
                f"{product.scene.id} lacks {', '.join(lacking)}, which other scenes of its sensor "
                "have. Restore what is missing, exclude that scene, or set bands."
            )


def check_masks(products: Sequence[Product], masks: Sequence[CloudMask | None]) -> None:
    """The clouds of a scene that has lost its mask would be taken for change."""
    pairs = list(zip(products, masks, strict=True))
    usual = {kind: mask for product, mask in pairs if mask for kind in _kinds(product)}
    lacking = {
        product.scene.id: usual[kind].band.name
        for product, mask in pairs
        if not mask
        for kind in _kinds(product)
        if kind in usual
    }
    if lacking:
        raise JobError(
            f"The cloud mask that like scenes have ({next(iter(lacking.values()))}) is missing "
            f"from {some(lacking)}, so clouds would look like change. Restore it, exclude what "
            "lacks it, or set mask: none."
        )


def _kinds(product: Product) -> list[object]:
    """Scenes are alike by their sensor, or by their bands: the mask may be what told the sensor."""
    bands = tuple(sorted(label.key for label in product.labels if not label.is_quality))
    return [bands, product.sensor] if product.sensor else [bands]
