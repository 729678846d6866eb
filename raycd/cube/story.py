"""What runs leave beside the pixels for exports to tell: the scenes, and how the last run went."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from raycd.core.urls import redact_urls
from raycd.cube.staging import SCENES
from raycd.cube.store import REQUESTS, Store

if TYPE_CHECKING:
    from raycd.sources.scene import Scene

LAST_RUN = "records/last-run.json"


class Source(NamedTuple):
    id: str
    address: str  # unsigned
    item: str = ""  # the address of its STAC item, if it has one


def note_sources(store: Store, by_date: Mapping[int, Iterable[Scene]]) -> None:
    def put(date: int) -> None:
        listed = [
            Source(scene.id, scene.address, scene.item.replace("{id}", scene.id))
            for scene in by_date[date]
        ]
        store.put(_key(date), json.dumps(listed).encode())

    with ThreadPoolExecutor(REQUESTS) as threads:
        list(threads.map(put, by_date))


def sources(store: Store, date: int) -> list[Source]:
    """The scenes of one of the manifest's dates. Older cubes do not say."""
    return [Source(*source) for source in json.loads(store.get(_key(date)) or "[]")]


def note_run(store: Store, summary: Mapping[str, Any]) -> None:
    store.put(LAST_RUN, redact_urls(json.dumps(summary)).encode())


def last_run(store: Store) -> dict[str, Any]:
    """The summary of the last run that computed anything. Older cubes have none."""
    return json.loads(store.get(LAST_RUN) or "{}")


def _key(date: int) -> str:
    return f"{SCENES}/{date}.json"
