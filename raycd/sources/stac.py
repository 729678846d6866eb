"""STAC items as plain dictionaries: from documents, catalogues, pystac objects and searches."""

from __future__ import annotations

import datetime as dt
import json
import posixpath
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any
from urllib.parse import urljoin

from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.job import Job, StacSearch
from raycd.sources.aoi import load_aoi
from raycd.sources.lattice import LON_LAT
from raycd.sources.listing import read_text
from raycd.sources.product import check_count
from raycd.storage import Access

type Item = dict[str, Any]
type Located = tuple[Item, str]  # with the address that its relative links start from


def resolve(href: str, base: str) -> str:
    if "://" in href or not base:
        return href.removeprefix("file://")
    if base.startswith(("http://", "https://")):
        return urljoin(base, href)
    scheme, mark, path = base.rpartition("://")
    return scheme + mark + posixpath.normpath(posixpath.join(posixpath.dirname(path), href))


def own_address(item: Item, base: str) -> str:
    """Unsigned: its `self` link, or else the file that it was read from. Empty if unknown."""
    address = redact_urls(_at_home(item, base)[1])
    return address if _links(item, "self") or address.lower().endswith("json") else ""


def read_items(urls: Sequence[str], access: Access, follow: bool = True) -> Iterator[Located]:
    """The items in these documents, and with `follow` in all that they lead down or on to."""
    seen, queue = set(urls), deque(urls)
    texts: deque[Future[str | None]] = deque()  # of the first in the queue, which may be large
    with ThreadPoolExecutor(16) as pool:
        while queue:
            for url in islice(queue, len(texts), 32):
                texts.append(pool.submit(read_text, url, access))
            url = queue.popleft()
            document = _document(url, texts.popleft().result())
            yield from _items_in(document, url)
            for target in _onward(document, url) if follow else ():
                if target not in seen:
                    seen.add(target)
                    queue.append(target)


def object_items(source: Any, access: Access) -> Iterator[Located]:
    """The items of a STAC dictionary, or of an object from pystac or pystac-client."""
    if hasattr(source, "items_as_dicts"):  # a search
        yield from (_at_home(item) for item in source.items_as_dicts())
    elif hasattr(source, "get_items"):  # a catalogue or collection
        for item in source.get_items(recursive=True):
            yield from object_items(item, access)
    else:
        document = source if isinstance(source, dict) else source.to_dict(transform_hrefs=False)
        home = _at_home(document)[1]
        yield from (_at_home(item) for item, _ in _items_in(document, home))
        yield from read_items(_onward(document, home), access)


def search_items(search: StacSearch, job: Job, access: Access) -> Iterator[Located]:
    """Search an API page by page, or sift a static catalogue."""
    is_static = redact_urls(search.stac).lower().endswith("json")
    if is_static and search.query:
        raise JobError(f"{search.stac} is a static catalogue, which takes no query. Remove it.")
    items = read_items([search.stac], access) if is_static else _ask(search, job, access)
    for item, base in items:  # a server may ignore a filter that it does not know
        cloud = item.get("properties", {}).get("eo:cloud_cover") or 0
        collection = item.get("collection")
        if (search.max_cloud is None or cloud <= search.max_cloud) and (
            not (search.collections and collection) or collection in search.collections
        ):
            yield item, base


def _ask(search: StacSearch, job: Job, access: Access) -> Iterator[Located]:
    from pystac_client import ItemSearch
    from pystac_client.exceptions import APIError
    from pystac_client.stac_api_io import StacApiIO

    def is_passing(error: Exception) -> bool:
        status = getattr(error, "status_code", 500)
        return status >= 500 or status in (408, 429)

    class PatientIO(StacApiIO):
        def request(self, *args: Any, **kwargs: Any) -> str:
            send = super().request
            return access.retry(lambda: send(*args, **kwargs), is_passing)

    query = dict(search.query or {})
    if search.max_cloud is not None:
        query["eo:cloud_cover"] = {**query.get("eo:cloud_cover", {}), "lte": search.max_cloud}
    margin = dt.timedelta(days=1)  # start and end are solar days, and the server's are UTC
    span = f"{job.start - margin if job.start else '..'}/{job.end + margin if job.end else '..'}"
    root, mark, token = search.stac.partition("?")
    url = f"{root.rstrip('/').removesuffix('/search')}/search{mark}{token}"
    pages = ItemSearch(
        url,
        stac_io=PatientIO(timeout=access.timeout, max_retries=0),
        collections=list(search.collections) or None,
        bbox=_search_box(job, access),
        datetime=span if job.start or job.end else None,
        query=query or None,
        limit=100,
    )
    try:
        for page in pages.pages_as_dicts():
            check_count(page.get("numberMatched") or page.get("context", {}).get("matched") or 0)
            yield from (_at_home(item, url) for item in page["features"])
    except (APIError, ValueError) as error:
        raise JobError(
            f"The search of {search.stac} failed: {' '.join(str(error).split())[:200]}. "
            "Check the address and the query."
        ) from None


def _search_box(job: Job, access: Access) -> tuple[float, ...] | None:
    """The area of interest as STAC spells a box: west exceeds east across the antimeridian."""
    if job.aoi is None:
        return None
    aoi = load_aoi(job.aoi, access)
    box = aoi.bounds(LON_LAT) if isinstance(job.aoi, str) and aoi.outline.crs else job.aoi
    if box is None or isinstance(box, str):
        raise JobError(f"The aoi {job.aoi} has no place on Earth to search. Give it a CRS.")
    west, south, east, north = box
    west, east = (x if abs(x) <= 180 else (x + 180) % 360 - 180 for x in (west, east))
    return west, south, east, north


def _document(url: str, text: str | None) -> Any:
    if text is None:
        raise JobError(f"{url} is missing or closed to you. Check the address, or the link to it.")
    try:
        return json.loads(text)
    except ValueError as error:
        raise JobError(f"{url} is not valid JSON: {error}. Mend it, or exclude it.") from None


def _items_in(document: Any, url: str) -> Iterator[Located]:
    entries = document.get("features", [document]) if isinstance(document, dict) else document
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and entry.get("type") == "Feature" and "assets" in entry:
            yield entry, url


def _at_home(item: Item, fallback: str = "") -> Located:
    """An item that is not read from a file came from the place that its `self` link names."""
    homes = _links(item, "self")
    return item, resolve(homes[0], fallback) if homes else fallback


def _onward(document: Any, url: str) -> list[str]:
    if not isinstance(document, dict):
        return []
    # A page that was saved to a file is not the start of a search.
    pages = ["next"] if url.startswith(("http://", "https://")) else []
    links = _links(document, "child", "item") or _links(document, "items", *pages)
    return [resolve(link, url) for link in links]


def _links(document: Item, *relations: str) -> list[str]:
    links = document.get("links") or ()
    return [link["href"] for link in links if link.get("rel") in relations and link.get("href")]
