"""The order in time of scenes whose names do not tell it: given dates, or before and after."""

from __future__ import annotations

import datetime as dt
from collections import defaultdict

from raycd.core.errors import JobError, some
from raycd.job import Job, PathInput
from raycd.sources.joining import place_of
from raycd.sources.labels import counting_order
from raycd.sources.product import Product
from raycd.sources.scene import Scene


def given_dates(job: Job) -> dict[int, dt.date]:
    """The dates that the job gives to whole inputs, by their number."""
    given = {
        n: one.date for n, one in enumerate(job.inputs) if isinstance(one, PathInput) and one.date
    }
    if isinstance(job.dates, tuple) and len(job.dates) == len(job.inputs):
        return dict(enumerate(job.dates)) | given
    return given


def settle_dates(
    products: list[Product], given: dict[int, dt.date], job: Job, notes: list[str]
) -> list[Product]:
    """Date what its name has not, and stop where that would be a guess."""
    if isinstance(job.dates, tuple) and len(job.dates) != len(job.inputs):
        return _dated_in_order(products, job.dates)
    products = [one.on(given[one.input]) if one.input in given else one for one in products]
    inputs = defaultdict(list)
    for product in sorted(products, key=lambda product: product.input):
        inputs[product.input].append(product)

    undated = [product.scene.id for product in products if isinstance(product.scene.day, int)]
    if len(inputs) == 2 and not given and _are_before_and_after(*inputs.values()):
        before, after = (some(one.scene.id for one in group) for group in inputs.values())
        notes.append(f"No dates tell the inputs apart, so {before} is before and {after} is after.")
        products = [one.on(n, True) for n, group in enumerate(inputs.values()) for one in group]
    elif undated and (len(undated) < len(products) or len(inputs) > 1):
        raise JobError(
            f"No date is known for {some(dict.fromkeys(undated))}. "
            "Give dates (a list, or a pattern for the names), or exclude what is not a scene."
        )
    if twins := _twins([product for product in products if product.is_guessed]):
        raise JobError(
            f"{twins[0].address} and {twins[1].address} show the same place, and no dates tell "
            "them apart. Name the two images as inputs, before and then after, or give dates."
        )
    return products


def _are_before_and_after(first: list[Product], second: list[Product]) -> bool:
    days = [{product.scene.day for product in group} for group in (first, second)]
    if all(product.is_guessed for product in first + second):
        if max(map(len, days)) > 1:  # years that both have for one place are tile numbers
            is_dated = all(isinstance(day, dt.date) for day in days[0])
            return is_dated and days[0] == days[1] and bool(_twins(first + second))
        return days[0] == days[1] or any(0 in one for one in days)
    # A file with itself, or with an edited copy. Other scenes of one day are a mosaic.
    names = [{one.scene.address.rpartition("/")[2] for one in group} for group in (first, second)]
    places = [set(map(place_of, group)) for group in (first, second)]
    is_one_day = len(days[0] | days[1]) == 1
    is_catalogued = any(product.scene.footprint for product in first)
    return is_one_day and not is_catalogued and names[0] == names[1] and places[0] == places[1]


def _twins(products: list[Product]) -> tuple[Scene, Scene] | None:
    """Two different scenes of the same day and place."""
    seen: dict[object, Scene] = {}
    for product in products:
        other = seen.setdefault((product.scene.day, place_of(product)), product.scene)
        if other.address != product.scene.address:
            return other, product.scene
    return None


def _dated_in_order(products: list[Product], dates: tuple[dt.date, ...]) -> list[Product]:
    """Give a date to each scene: in the order of the inputs, and by name within each."""
    if len(dates) != len(products):
        raise JobError(
            f"dates lists {len(dates)} dates for {len(products)} scenes. "
            "Give one for each input, or one for each scene."
        )

    def order(product: Product) -> tuple[int, list[str], list[str]]:
        scene = product.scene
        return product.input, counting_order(scene.address), counting_order(str(scene.day))

    return [one.on(day) for one, day in zip(sorted(products, key=order), dates, strict=True)]
