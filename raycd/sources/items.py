"""A STAC item as a product, as far as possible without opening its assets."""

from __future__ import annotations

import datetime as dt
import math
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

import shapely
from affine import Affine
from odc.geo.crs import CRSError
from odc.geo.geobox import GeoBox
from odc.geo.geom import Geometry

from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.job import Job
from raycd.sources.dating import solar_day
from raycd.sources.dependencies import get_dependency_versions, may_have_dependencies
from raycd.sources.gdal import FileRaster, describe, list_dataset_files
from raycd.sources.headers import bands_of
from raycd.sources.labels import BAND_WORDS, band_key
from raycd.sources.lattice import LON_LAT
from raycd.sources.layers import RASTER_NAME
from raycd.sources.product import Product, digest
from raycd.sources.provenance import OFFSET_REMOVED, PRODUCT_NAMES, from_properties
from raycd.sources.scene import Band, Scene
from raycd.sources.sensors import recognise
from raycd.sources.stac import Item, own_address, resolve
from raycd.storage import Access

_RENDERINGS = {"thumbnail", "overview", "visual", "preview", "rendered_preview", "tci", "browse"}
_QUALITY_ROLES = {"cloud", "cloud-shadow", "snow-ice", "saturation", "data-mask", "water-mask"}

# All of an asset that `_bands` looks at.
_BAND_KEYS = (
    "bands", "eo:bands", "raster:bands", "roles", "nodata", "common_name", "eo:common_name",
    "data_type", "scale", "offset", "raster:scale", "raster:offset",
)  # fmt: skip


@dataclass(frozen=True)
class Samples:
    """What earlier items have shown of each kind of asset."""

    stored: dict[object, list[Band]] = field(default_factory=dict)  # in one remote file
    latest: dict[str, tuple[list[Any], list[Band]]] = field(default_factory=dict)

    def declared(
        self, key: str, asset: dict[str, Any], href: str, grid: GeoBox | None
    ) -> list[Band]:
        """An asset's bands. Most items declare the same as the one before."""
        told = list(map(asset.get, _BAND_KEYS))
        if key not in self.latest or self.latest[key][0] != told:
            self.latest[key] = told, _bands(FileRaster(href), key, asset)
        bands = self.latest[key][1]
        raster = FileRaster(href, grid, alpha_is_data=len(bands) > 3)
        return [band.of(raster) for band in bands]


def item_product(
    item: Item,
    base: str,
    input: int,
    day: dt.date,
    job: Job,
    access: Access,
    samples: Samples,
    sidecars: frozenset[str],
) -> Product:
    """Describe `item`. `sidecars` holds the addresses of those in the job's listings."""
    properties, id = item["properties"], str(item["id"])
    assets = _imagery_assets(item)
    if not assets:
        raise JobError(f"The STAC item {id} has no raster assets. Exclude it.")
    hrefs = {key: resolve(_href(asset, job), base) for key, asset in assets.items()}
    first = redact_urls(next(iter(hrefs.values())))
    address = f"{first.rpartition('/')[0]}/{id}"
    told = (properties.get(key) for key in (*PRODUCT_NAMES, "platform"))
    names = " ".join(filter(None, (id, item.get("collection"), first.rpartition("/")[2], *told)))

    bands: list[Band] = []
    stamps = {key: _local_version(href) for key, href in hrefs.items()}
    sensor = recognise(names, {*assets, *map(band_key, assets)}, job.sensor)
    is_one_band_each = any(map(_is_band_name, assets))
    # Products with short-wave infrared are for measuring, and come in more than 8 bits.
    may_be_8_bit = not (sensor or any(band_key(key).startswith("swir") for key in assets))
    for key, asset in assets.items():
        if not (is_one_band_each or _declared_bands(asset)):  # only the file can count its bands
            bands += bands_of(describe(hrefs[key], access), key, sensor)
            continue
        declared = samples.declared(key, asset, hrefs[key], _grid(asset, properties))
        if stamps[key] and not (sensor or declared[0].dtype):  # it is at hand to tell its units
            declared = _with_units(declared, bands_of(describe(hrefs[key], access)))
        elif may_be_8_bit and not (
            declared[0].dtype or declared[0].scale or declared[0].is_quality
        ):
            kind = item.get("collection"), key
            if kind not in samples.stored:
                samples.stored[kind] = bands_of(describe(hrefs[key], access))
            declared = _with_units(declared, samples.stored[kind])
        bands += declared

    checksums = [asset.get("file:checksum") for asset in assets.values()]
    updated = properties.get("updated") or properties.get("created")
    dependencies = [
        dependency
        for href in hrefs.values()
        if may_have_dependencies(href, sidecars)
        for dependency in get_dependency_versions(href, list_dataset_files(href, access), access)
    ]
    version = digest(updated, checksums, stamps, *dependencies)
    link = sys.intern(own_address(item, base).replace(id, "{id}"))
    scene = Scene(id, address, version, day, tuple(bands), footprint=_footprint(item), item=link)
    provenance = from_properties(names, properties)
    product = Product.of(scene, input, names, provenance, job)
    if any(properties.get(key) for key in OFFSET_REMOVED):  # some still declare it as well
        bands = [replace(band, offset=0) if band.offset else band for band in bands]
        product = replace(product, scene=replace(scene, bands=tuple(bands)))
    return product


def item_day(item: Item) -> dt.date:
    properties = item["properties"]
    moment = dt.datetime.fromisoformat(properties.get("datetime") or properties["start_datetime"])
    if moment.time() == dt.time():  # a date that was written as a time, as composites have
        return moment.date()
    if moment.tzinfo:
        moment = moment.astimezone(dt.UTC)
    # The mean on the circle also suits a footprint that is cut at the antimeridian.
    angles = [math.radians(longitude) for longitude in _longitudes(item)]
    middle = math.atan2(sum(map(math.sin, angles)), sum(map(math.cos, angles)))
    return solar_day(moment, math.degrees(middle))


def _longitudes(item: Item) -> list[float]:
    if box := item.get("bbox"):
        return [box[0], box[len(box) // 2]]
    return list(footprint.geom.bounds[::2]) if (footprint := _footprint(item)) else []


def _imagery_assets(item: Item) -> dict[str, Any]:
    """The raster assets, less renderings and second formats, unless there is nothing else."""
    rasters = {key: asset for key, asset in item["assets"].items() if _is_raster(asset)}
    data = {
        key: asset
        for key, asset in rasters.items()
        if not (key.endswith("-jp2") and key[:-4] in rasters)
        and key.lower() not in _RENDERINGS
        and ("data" in (roles := asset.get("roles") or ()) or _RENDERINGS.isdisjoint(roles))
    }
    visual = {k: one for k, one in rasters.items() if "visual" in (k, *(one.get("roles") or ()))}
    return data or visual


def _href(asset: dict[str, Any], job: Job) -> str:
    """USGS puts its own links behind a login, and offers a requester-pays bucket beside them."""
    in_bucket = job.input_storage.requester_pays and asset.get("alternate", {}).get("s3")
    return (in_bucket or asset)["href"]


def _is_raster(asset: dict[str, Any]) -> bool:
    kind = asset.get("type") or ""
    return kind.startswith("image/") or bool(RASTER_NAME.search(asset["href"].partition("?")[0]))


@cache
def _is_band_name(key: str) -> bool:
    return bool(re.fullmatch(BAND_WORDS, band_key(key)))


def _declared_bands(asset: dict[str, Any]) -> list[dict[str, Any]]:
    """STAC 1.1's `bands`, or 1.0's two lists as one."""
    pairs = zip_longest(asset.get("eo:bands") or (), asset.get("raster:bands") or ())
    # Before STAC 1.0, eo:bands held numbers.
    return asset.get("bands") or [
        (eo if isinstance(eo, dict) else {}) | (raster or {}) for eo, raster in pairs
    ]


def _bands(raster: FileRaster, key: str, asset: dict[str, Any]) -> list[Band]:
    declared = _declared_bands(asset) or [{}]
    is_quality = not _QUALITY_ROLES.isdisjoint(asset.get("roles") or ()) and len(declared) == 1
    bands = []
    for index, own in enumerate(declared, 1):
        fields = asset | own
        name = own.get("name") or ""
        if len(declared) == 1 and (_is_band_name(key) or not _is_band_name(name)):
            name = key
        nodata = fields.get("nodata")
        band = Band(
            raster,
            index,
            name,
            common=fields.get("common_name") or fields.get("eo:common_name"),
            dtype=fields.get("data_type"),
            scale=fields.get("scale", fields.get("raster:scale")),
            offset=fields.get("offset", fields.get("raster:offset")),
            fill=(nodata,) if isinstance(nodata, int | float) else (),
            is_quality=is_quality and not _is_band_name(name),
        )
        bands.append(band)
    return bands


def _with_units(declared: list[Band], stored: list[Band]) -> list[Band]:
    tagged = {band.index: band for band in stored}
    return [
        replace(band, dtype=own.dtype, scale=own.scale, offset=own.offset)
        if (own := tagged.get(band.index, stored[0])) and band.scale is None
        else band
        for band in declared
    ]


def _grid(asset: dict[str, Any], properties: dict[str, Any]) -> GeoBox | None:
    shape = asset.get("proj:shape") or properties.get("proj:shape")
    transform = asset.get("proj:transform") or properties.get("proj:transform")
    crs = _crs(asset) or _crs(properties)
    return _geobox(tuple(shape), tuple(transform[:6]), crs) if shape and transform and crs else None


def _crs(fields: dict[str, Any]) -> str | int | None:
    return fields.get("proj:code") or fields.get("proj:epsg") or fields.get("proj:wkt2")


@lru_cache(maxsize=2**16)
def _geobox(shape: tuple[int, int], transform: tuple[float, ...], crs: str | int) -> GeoBox | None:
    with suppress(CRSError):  # the file will tell
        return GeoBox(shape, Affine(*transform), f"EPSG:{crs}" if isinstance(crs, int) else crs)
    return None


def _footprint(item: Item) -> Geometry | None:
    if not item.get("geometry"):
        return None
    shape = shapely.geometry.shape(item["geometry"])
    west, _, east, _ = shape.bounds
    if shape.geom_type == "Polygon" and 180 < east - west < 360:  # it jumps the antimeridian
        whole = shapely.transform(shape, lambda xy: xy + (xy[:, :1] < 0) * [360, 0])
        parts = [shapely.clip_by_rect(whole, x, -90, x + 180, 90) for x in (0, 180)]
        shape = parts[0] | shapely.transform(parts[1], lambda xy: xy - [360, 0])
    return Geometry(shape, LON_LAT)


def _local_version(href: str) -> tuple[int, int] | None:
    """Nobody updates an item when a file beside it is replaced."""
    if "://" not in href:
        with suppress(OSError):
            status = Path(href).stat()
            return status.st_size, status.st_mtime_ns
    return None
