"""Files that only their footprints show to be one scene."""

from __future__ import annotations

import operator
import re
from collections import Counter, defaultdict
from dataclasses import replace
from functools import reduce

from raycd.core.errors import JobError
from raycd.job import Job
from raycd.sources.dating import MONTH_NAME
from raycd.sources.labels import band_order, is_quality
from raycd.sources.layers import RASTER_NAME
from raycd.sources.product import Product, digest

_TIME_OR_ID = re.compile(r"\d{4}|(part|pass|strip|scene|tile)_?\d", re.IGNORECASE)
_PART_OF_A_YEAR = re.compile(
    rf"\d|^({MONTH_NAME}|spring|summer|autumn|fall|winter)$", re.IGNORECASE
)


def place_of(product: Product) -> object:
    """Equal for scenes that cover the same ground, as do all that are not georeferenced."""
    grid = product.scene.bands[0].raster.grid
    if grid is None:
        return product.scene.address
    if grid.crs is None and grid.affine.is_identity:
        return None
    return tuple(f"{edge:.8g}" for edge in grid.boundingbox), str(grid.crs)


def join_loose_layers(products: list[Product], job: Job) -> list[Product]:
    """Join masks to their imagery, and bands whose names we do not know to each other."""
    places = defaultdict(list)
    for product in products:
        # Inputs without a date are not known to be of the same one.
        input = product.input if product.is_guessed else None
        places[product.scene.day, input, place_of(product)].append(product)

    imagery = [[one for one in group if not _is_mask(one)] for group in places.values()]
    if len({(day, input) for day, input, _ in places}) > 1 and _are_layers(imagery):
        imagery = [[_merged(_as_bands(group), job)] for group in imagery]

    joined = []
    for group, images in zip(places.values(), imagery, strict=True):
        masks = [_named(one, _last_word(one)) for one in group if _is_mask(one)]
        if len(images) == 1:
            joined.append(_merged(images + masks, job) if masks else images[0])
        else:
            joined += group
    return joined


def _are_layers(groups: list[list[Product]]) -> bool:
    """Whether the same names share a footprint on every date, as scenes of a split pass do not."""
    if not all(map(_could_be_layers, groups)):
        return False
    return len(set.intersection(*(set(_own_words(group)) for group in groups))) > 1


def _could_be_layers(group: list[Product]) -> bool:
    if len(group) < 2 or any(one.sensor or not place_of(one) for one in group):
        return False
    words, named = _own_words(group), group[0].named
    if named and not named.is_exact and any(map(_PART_OF_A_YEAR.search, words)):
        return False  # 2019/01.tif may as well be January
    files = {one.scene.bands[0].raster.address for one in group}
    return len(set(words)) == len(files) == len(group) and not all(map(_TIME_OR_ID.search, words))


def _own_words(group: list[Product]) -> list[str]:
    """For each product, the words of its path that the others do not all have."""
    paths = (RASTER_NAME.sub("", product.scene.address) for product in group)
    counts = [Counter(re.split(r"[-_./ ]", path)) for path in paths]
    shared = reduce(operator.and_, counts)
    return ["_".join(sorted(count - shared)) or "image" for count in counts]


def _as_bands(group: list[Product]) -> list[Product]:
    if any(band.index > 1 for product in group for band in product.scene.bands):
        raise JobError(
            f"{group[0].scene.address} and {group[1].scene.address} show the same place on the "
            "same date, and every date has such files, so only one would be seen. Leave the others "
            "out with exclude, or give dates if they are different times."
        )
    names = [product.scene.bands[0].name for product in group]
    if len(set(names) - {""}) < len(group):
        words = [f"band{word}" if word.isdigit() else word for word in _own_words(group)]
        names = [a if names.count(a) == 1 and a else b for a, b in zip(names, words, strict=True)]
    named = sorted(zip(group, names, strict=True), key=lambda pair: band_order(pair[1]))
    return [_named(product, name) for product, name in named]


def _last_word(product: Product) -> str:
    stem = product.scene.address.rpartition("/")[2].rsplit(".", 1)[0]
    return product.scene.bands[0].name or re.split(r"[-_. ]", stem)[-1]


def _is_mask(product: Product) -> bool:
    if all(label.is_quality for label in product.labels):
        return True
    return len(product.labels) == 1 and is_quality(_last_word(product))


def _named(product: Product, name: str) -> Product:
    first, *others = product.scene.bands
    bands = (replace(first, name=name), *others)
    return replace(product, scene=replace(product.scene, bands=bands))


def _merged(products: list[Product], job: Job) -> Product:
    first = products[0]
    scene = replace(
        first.scene,
        version=digest([product.scene.version for product in products]),
        bands=tuple(band for product in products for band in product.scene.bands),
    )
    merged = Product.of(scene, first.input, scene.address, first.provenance, job)
    return replace(merged, is_guessed=first.is_guessed, named=first.named)
