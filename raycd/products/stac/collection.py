"""The collection and its items."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from raycd.cube import story
from raycd.cube.shares import changed_shares, suspect_dates
from raycd.products.export import Order
from raycd.products.request import Export
from raycd.products.stac.assets import Asset, find_assets, href, keyed
from raycd.products.stac.places import PROJECTION, footprint, projection
from raycd.products.stored import Stored
from raycd.sources.layers import RASTER_NAME
from raycd.sources.listing import in_parallel

log = logging.getLogger("raycd")

type Json = dict[str, Any]

VERSION = {"stac_version": "1.1.0"}
JSON, GEOJSON = "application/json", "application/geo+json"
IN_MEMORY = "xarray@"  # how the address of a scene begins that was never stored


def write(order: Order) -> dict[str, int]:
    cube, path = order.cube, order.request.path
    folder, items = _locate_items(path, cube, order.steps)
    files = {address: order.files.file(address) for address in (path, *items.values())}
    assets = find_assets(order.request.assets, order.files.access, (path, folder))
    # A file's name may hold a date that is no step, such as the day on which it was made.
    shared = [asset for asset in assets if not items or asset.date not in cube.dates[1:]]
    if not items:
        log.warning("A STAC item needs a date, so %s lists all as its own assets.", path)
    catalogue = Catalogue(cube, path)

    def save(address: str, document: Json) -> None:
        files[address].write_text(json.dumps(document, indent=2, allow_nan=False) + "\n")

    def save_item(step: int) -> int:
        own = [asset for asset in assets if asset.date == cube.dates[step + 1]]
        save(items[step], catalogue.item(step, items[step], own))
        return len(own)

    listed = len(shared) + sum(in_parallel(save_item, items))
    save(path, catalogue.collection(order.steps, items, shared))
    return {"items": len(items), "exports": listed}


def list_targets(request: Export, cube: Stored, steps: list[int]) -> list[str]:
    return [request.path, *_locate_items(request.path, cube, steps)[1].values()]


def _locate_items(path: str, cube: Stored, steps: list[int]) -> tuple[str, dict[int, str]]:
    """Return the directory of the collection's items, and the path of each step's item."""
    directory = f"{path.rpartition('.')[0]}_items"
    dated_steps = steps if cube.is_dated else []
    return directory, {step: f"{directory}/{cube.dates[step + 1]}.json" for step in dated_steps}


@dataclass(frozen=True)
class Catalogue:
    cube: Stored
    path: str  # of the collection

    def collection(self, steps: list[int], items: dict[int, str], assets: list[Asset]) -> Json:
        cube, job = self.cube, self.cube.manifest.job
        place = footprint(cube.grid, cube.covered[steps].any(axis=0), cube.manifest.chunk)
        links = [_link("root", self.path, self.path, JSON)]
        links += [_link("item", address, self.path, GEOJSON) for address in items.values()]
        interval: list[str | None] = [None, None]
        if items:
            spans = [moment for step in steps for moment in self._span(step)]
            interval = [min(spans), max(spans)]
        else:
            links += self._sources(steps, self.path)
        return {
            "type": "Collection",
            **VERSION,
            "stac_extensions": [PROJECTION],
            "id": self._id,
            "title": self._name,
            "description": f"Change found by raycd, with the detector {job['detector']} "
            f"and {job['pairing']} pairing.",
            "license": "other",
            "extent": {
                "spatial": {"bbox": [place.get("bbox", [-180, -90, 180, 90])]},
                "temporal": {"interval": [interval]},
            },
            "raycd:fingerprint": cube.manifest.fingerprint,
            "raycd:complete": cube.manifest.complete,
            "links": links,
            "assets": keyed([self._cube, *assets], self.path),
        }

    def item(self, step: int, address: str, assets: list[Asset]) -> Json:
        cube, date = self.cube, self.cube.dates[step + 1]
        start, end = self._span(step)
        properties = {
            "datetime": f"{date}T00:00:00Z",
            "start_datetime": start,
            "end_datetime": end,
            **self._projection,
            "raycd:time_index": step,
            "raycd:complete": not (cube.covered[step] > cube.done[step]).any(),
        }
        if step in cube.manifest.counts and "change" in cube.manifest.layers:
            changed, answered = cube.manifest.counts[step]
            properties |= {
                "raycd:changed_pixels": changed,
                "raycd:answered_pixels": answered,
                "raycd:suspect": date in self._suspects,
            }
        links = [_link(rel, self.path, address, JSON) for rel in ("root", "parent", "collection")]
        return {
            "type": "Feature",
            **VERSION,
            "stac_extensions": [PROJECTION],
            "id": f"{self._id}_{date}",
            "collection": self._id,
            **footprint(cube.grid, cube.covered[step], cube.manifest.chunk),
            "properties": properties,
            "links": links + self._sources([step], address),
            "assets": keyed([self._cube, *assets], address),
        }

    def _before(self, step: int) -> int:
        """The date that a step was compared with, wherever that was clear."""
        job, dates = self.cube.manifest.job, self.cube.dates
        if not self.cube.has_baseline:
            return step
        baseline = str(job["baseline"])
        return min(dates.index(baseline) if baseline in dates else 0, step + 1)

    def _span(self, step: int) -> tuple[str, str]:
        dates = self.cube.dates
        return f"{dates[self._before(step)]}T00:00:00Z", f"{dates[step + 1]}T23:59:59Z"

    def _sources(self, steps: Iterable[int], document: str) -> list[Json]:
        links = {}
        for date in sorted({date for step in steps for date in (self._before(step), step + 1)}):
            for id, address, item in story.sources(self.cube.store, date):
                if not address.startswith(IN_MEMORY):
                    address = item or _holder(address, self.cube.dates[date])
                    link = _link("derived_from", address, document, GEOJSON if item else None)
                    links[address, id] = link | {"title": id}
        return list(links.values())

    @property
    def _name(self) -> str:
        return PurePosixPath(self.cube.store.root).name.removesuffix(".zarr")

    @property
    def _id(self) -> str:
        return re.sub(r"[^\w.-]+", "-", self._name).strip("-.") or "change"

    @cached_property
    def _projection(self) -> Json:
        return projection(self.cube.grid)

    @cached_property
    def _suspects(self) -> dict[str, float]:
        return suspect_dates(changed_shares(self.cube.manifest))

    @cached_property
    def _cube(self) -> Asset:
        store = self.cube.store
        fields = {
            "title": "The cube, with all its dates",
            "type": "application/vnd.zarr; version=3",
            "roles": ["data"],
            **self._projection,
        }
        return Asset("cube", store.root if store.is_local else store.url.rstrip("/"), fields)


def _holder(address: str, date: str) -> str:
    """What holds a scene. Its own address may be a stack's with `@date`, or how its files begin."""
    stack = re.sub(rf"@{date}(\.\d+)?$", "", address)
    if stack != address or RASTER_NAME.search(address) or Path(address).exists():
        return stack
    return f"{address.rpartition('/')[0]}/"


def _link(rel: str, address: str, document: str, type: str | None = None) -> Json:
    return {"rel": rel, "href": href(address, document)} | ({"type": type} if type else {})
