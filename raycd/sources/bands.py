"""Choose the bands, find each of them in every scene, and find each scene's cloud mask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from raycd.core.errors import JobError, some
from raycd.job import Job, Mask
from raycd.sources.labels import Label
from raycd.sources.product import Product
from raycd.sources.scene import CloudMask
from raycd.sources.sensors import COMMON_MASKS, MaskRule

type Layout = tuple[Label, ...]  # the bands of a scene; many scenes share one
type Pick = dict[Layout, int]  # where one band is in each layout

DEFAULT_BANDS = ("blue", "green", "red", "nir", "swir16", "swir22")


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...]
    positions: dict[Layout, tuple[int, ...]]


def select_bands(products: Sequence[Product], job: Job, notes: list[str]) -> Selection:
    """Match bands by name where they have names, and by position where they have not."""
    examples: dict[Layout, Product] = {}
    for product in products:
        examples.setdefault(product.labels, product)
    mask = job.mask.band if isinstance(job.mask, Mask) else ""
    imagery = {
        layout: [n for n, one in enumerate(layout) if not one.is_quality and str(n + 1) != mask]
        for layout in examples
    }
    for layout, product in examples.items():
        if not imagery[layout]:
            raise JobError(
                f"{product.scene.address} holds only quality bands ({_listed(product)}). "
                "Add its imagery, or exclude it."
            )

    by_name, by_position = _by_name(imagery), _by_position(imagery)
    all_named = all(layout[n].key for layout in imagery for n in imagery[layout])
    picks = by_name if by_name and all_named else by_position or by_name
    first = products[0]
    if job.bands:
        picks = [_asked(word, picks, examples, imagery) for word in job.bands]
    elif not picks:
        other = list(examples.values())[-1]
        raise JobError(
            f"The bands of {first.scene.id} ({_listed(first)}) cannot be matched with those of "
            f"{other.scene.id} ({_listed(other)}). Name the bands with --bands, or exclude a scene."
        )
    else:
        picks = _default(picks, examples, imagery, notes)

    names = tuple(band_name(first, pick[first.labels]) for pick in picks)
    if len(set(names)) < len(names) and not job.bands:
        names = tuple(f"band{pick[first.labels] + 1}" for pick in picks)
    return Selection(names, {layout: tuple(pick[layout] for pick in picks) for layout in examples})


def band_name(product: Product, n: int) -> str:
    label = product.labels[n]
    return label.common or (product.scene.bands[n].name if label.key else f"band{n + 1}")


def _listed(product: Product) -> str:
    return ", ".join(band_name(product, n) for n in range(len(product.labels)))


def _by_name(imagery: dict[Layout, list[int]]) -> list[Pick]:
    """The bands whose names every layout has."""
    first = next(iter(imagery))
    places = {
        layout: {layout[n].identity: n for n in reversed(numbers)}
        for layout, numbers in imagery.items()
    }
    return [
        {layout: places[layout][name] for layout in imagery}
        for name in dict.fromkeys(first[n].identity for n in imagery[first])
        if name and all(name in named for named in places.values())
    ]


def _by_position(imagery: dict[Layout, list[int]]) -> list[Pick]:
    """All bands in their order, unless the counts differ or such names as there are disagree."""
    if len(set(map(len, imagery.values()))) > 1:
        return []
    picks = [
        dict(zip(imagery, column, strict=True)) for column in zip(*imagery.values(), strict=True)
    ]
    commons = [{layout[n].common for layout, n in pick.items()} - {None} for pick in picks]
    names = [{layout[n].identity for layout, n in pick.items()} - {""} for pick in picks]
    moved = len(set().union(*names)) < sum(map(len, names))
    return [] if moved or any(len(common) > 1 for common in commons) else picks


def _default(
    picks: list[Pick],
    examples: dict[Layout, Product],
    imagery: dict[Layout, list[int]],
    notes: list[str],
) -> list[Pick]:
    usual = {layout[n].common: pick for pick in picks for layout, n in pick.items()}
    is_known = all(product.sensor for product in examples.values()) and usual.keys() & DEFAULT_BANDS
    if is_known:
        picks = [usual[common] for common in DEFAULT_BANDS if common in usual]
    lacking = {
        band_name(product, n)
        for layout, product in examples.items()
        for n in set(imagery[layout]) - {pick[layout] for pick in picks}
        if not is_known or layout[n].common in DEFAULT_BANDS
    }
    if lacking:
        notes.append(f"Bands left out, as not every scene has them: {some(sorted(lacking))}.")
    return picks


def _asked(
    word: str,
    matched: list[Pick],
    examples: dict[Layout, Product],
    imagery: dict[Layout, list[int]],
) -> Pick:
    found = {layout: n for layout in examples if (n := _position(layout, word)) is not None}
    if found:
        layout, n = next(iter(found.items()))
        if n not in imagery[layout]:
            raise JobError(f"Band {word} is a quality band. Take it out of bands.")
        # A number counts in the first scene, and a name reaches the scenes that have no names.
        if word.isdigit() or len(found) < len(examples):
            found = next((pick for pick in matched if pick[layout] == n), found)
    for layout, product in examples.items():
        if layout not in found:
            raise JobError(
                f"{product.scene.id} has no band {word!r}. Choose from: {_listed(product)}."
            )
    if len(meanings := {layout[n].common for layout, n in found.items()} - {None}) > 1:
        raise JobError(
            f"Band {word} is {' or '.join(sorted(map(str, meanings)))}, depending on the scene. "
            "Name it by its common name."
        )
    return found


def _position(layout: Layout, word: str) -> int | None:
    if word.isdigit():
        return int(word) - 1 if 1 <= int(word) <= len(layout) else None
    named = (n for n, label in enumerate(layout) if label.answers_to(word))
    unnamed = (n for n, one in enumerate(layout) if not one.key and word.lower() == f"band{n + 1}")
    return next(named, next(unnamed, None))


def find_mask(product: Product, job: Job) -> CloudMask | None:
    """The job's own mask, else the one that the source came with, else one that is known."""
    if job.mask == "none":
        return None
    labels = product.labels
    rules = (*(product.sensor.masks if product.sensor else ()), *COMMON_MASKS)
    if job.mask is None:
        known = ((r, n) for r in rules for n, label in enumerate(labels) if label.key == r.band)
        found = next(known, None)
        return product.scene.mask or (_mask(product, *found) if found else None)

    n = _position(labels, job.mask.band)
    if n is None:
        raise JobError(
            f"{product.scene.id} has no band {job.mask.band!r} for the mask. "
            f"Choose from: {_listed(product)}."
        )
    rule = next((rule for rule in rules if rule.band == labels[n].key), MaskRule(""))
    if job.mask.values or job.mask.bits:
        rule = replace(rule, values=job.mask.values, bits=job.mask.bits, margin=0)
    if "margin" in job.mask.model_fields_set:
        rule = replace(rule, margin=job.mask.margin)
    return _mask(product, rule, n)


def _mask(product: Product, rule: MaskRule, n: int) -> CloudMask:
    name = band_name(product, n)
    band = replace(product.scene.bands[n], name=name, scale=1, offset=0, is_quality=True)
    return CloudMask(band, rule.values, rule.bits, rule.fill_values, rule.fill_bits, rule.margin)
