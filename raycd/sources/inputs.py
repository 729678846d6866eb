"""Tell what kind of thing each of the job's inputs is, and gather the products of them all."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Iterator
from typing import Any

from raycd.core.errors import JobError, some
from raycd.core.urls import redact_urls
from raycd.job import Job, PathInput, StacSearch
from raycd.sources.exclusion import Exclusion
from raycd.sources.exports import ExportsFoundError, is_exported_item
from raycd.sources.files import file_products
from raycd.sources.items import Samples, item_day, item_product
from raycd.sources.layers import is_sidecar, is_stac, without_previews
from raycd.sources.listing import File, in_parallel, list_files
from raycd.sources.product import Product, check_count
from raycd.sources.stac import Located, object_items, read_items, resolve, search_items
from raycd.sources.stores import array_products
from raycd.storage import Access


def gather(job: Job, given: dict[int, dt.date], notes: list[str]) -> list[Product]:
    """Every product that is not left out. `given` holds the dates of some inputs, by number."""
    access = Access.to_inputs(job)
    paths = {n: source.path for n, source in enumerate(job.inputs) if isinstance(source, PathInput)}
    listed = in_parallel(lambda path: list_files(path, access), paths.values())
    listings = dict(zip(paths, listed, strict=True))
    skipped: list[str] = []
    while True:
        attempt_notes = [f"Ignored, as exports or vector data: {some(skipped)}."] if skipped else []
        try:
            products = _gather_products(job, listings, given, access, attempt_notes)
        except ExportsFoundError as error:
            skipped += sorted(file.name for file in error.files)
            listings = {
                index: [file for file in files if file not in error.files]
                for index, files in listings.items()
            }
        else:
            notes += attempt_notes
            return products


def _gather_products(
    job: Job,
    listings: dict[int, list[File]],
    given: dict[int, dt.date],
    access: Access,
    notes: list[str],
) -> list[Product]:
    sidecars = frozenset(
        file.address for files in listings.values() for file in files if is_sidecar(file)
    )
    products: list[Product] = []
    files: list[tuple[int, File]] = []
    ignored: list[str] = []
    for n, source in enumerate(job.inputs):
        items: Iterable[Located] = ()
        if n in listings:
            items, rasters = _sort_out(listings[n], job, access, ignored)
            files += [(n, file) for file in rasters]
        elif isinstance(source, StacSearch):
            items = search_items(source, job, access)
        elif hasattr(source, "coords"):
            products += array_products(source, n, job)
        elif _is_stac_object(source):
            items = object_items(source, access)
        else:
            raise JobError(
                f"An input of type {type(source).__name__} cannot be read. "
                "Give paths, xarray objects or STAC items."
            )
        for product in _item_products(items, n, given.get(n), job, access, sidecars):
            products.append(product)
            check_count(len(products))
    if ignored:
        notes.append(f"Ignored, as previews: {some(ignored)}.")
    if files:
        products += file_products(files, given, job, access, notes)
    check_count(len(products))
    return products


def _is_stac_object(source: Any) -> bool:
    return isinstance(source, dict) or type(source).__module__.startswith("pystac")


def _sort_out(
    files: list[File], job: Job, access: Access, ignored: list[str]
) -> tuple[Iterable[Located], list[File]]:
    """The STAC items among one input's files, and the rasters that no item accounts for."""
    if not files:  # all were exports
        return (), []
    exclusion, first = Exclusion.of(job), files[0]
    if first.is_named and not is_stac(first):
        # A shell's glob hands over sidecars too.
        return (), [] if is_sidecar(first) and len(job.inputs) > 2 else files
    documents = [f.url for f in files if is_stac(f) and not exclusion.drops_id(f.name)]
    others = [file for file in files if not (is_sidecar(file) or is_stac(file))]
    if first.is_named and first.name.lower().endswith(".geojson") and len(job.inputs) > 2:
        return read_items(documents, access), []  # it may be exported polygons, with no items
    if not others:
        return _at_least_one(read_items(documents, access), first), []

    rasters = without_previews(others)
    ignored += [file.name for file in sorted(set(others) - set(rasters), key=lambda f: f.url)]
    here = {file.address for file in others}
    items, claimed = [], set()
    for item, base in read_items(documents, access, follow=False):
        hrefs = {redact_urls(resolve(one.get("href", ""), base)) for one in item["assets"].values()}
        # Without an asset here, it describes the originals, of which these are copies.
        if hrefs & here and not is_exported_item(item):
            items.append((item, base))
            claimed |= hrefs
    return items, [file for file in rasters if file.address not in claimed]


def _at_least_one(items: Iterator[Located], file: File) -> Iterator[Located]:
    if (first := next(items, None)) is None:
        place = file.address if file.is_named else file.address.rpartition("/")[0]
        raise JobError(f"{place} holds no imagery and no STAC items. Check the name.")
    yield first
    yield from items


def _item_products(
    items: Iterable[Located],
    input: int,
    given: dt.date | None,
    job: Job,
    access: Access,
    sidecars: frozenset[str],
) -> Iterator[Product]:
    exclusion, samples = Exclusion.of(job), Samples()
    for item, base in items:
        try:
            if exclusion.drops_id(str(item["id"])) or is_exported_item(item):
                continue
            if not exclusion.drops_day(day := given or item_day(item)):
                yield item_product(item, base, input, day, job, access, samples, sidecars)
        except JobError:
            raise
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise JobError(
                f"The STAC item {item.get('id', '')} in {base or 'the inputs'} is malformed "
                f"({error!r}). Mend it, or exclude it."
            ) from None
