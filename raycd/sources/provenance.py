"""How a product was made, from its name and from the metadata files that come with it."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from raycd.core.errors import JobError
from raycd.sources.dating import solar_day
from raycd.sources.listing import read_text
from raycd.sources.sensors import BASELINE_OFFSET, OFFSET_BASELINE
from raycd.storage import Access

_LANDSAT = re.compile(r"(L[COTE]0\d)_L\w{3}_(\d{6})_(\d{8})(?:_(\d{8}))?(?:_(0\d)_(?:T\d|RT))?")
_SENTINEL = re.compile(r"(S2[A-D])_MSIL\w\w_(\d{8}T\d{6})_\w*?T(\d\d[A-Z]{3})_(\d{8}T\d{6})")
_BASELINE = re.compile(r"_N(\d\d)\.?(\d\d)(?!\d)")
_STRIP = re.compile(r"(?:_DS_\w+_S|_A\d{6}_)(\d{8}T\d{6})")

_BASELINES = ("s2:processing_baseline", "sentinel:processing_baseline")
OFFSET_REMOVED = ("earthsearch:boa_offset_applied", "sentinel:boa_offset_applied")
PRODUCT_NAMES = ("s2:product_uri", "s2:product_type", "s2:datastrip_id", "sentinel:product_id")
PROPERTIES = (*_BASELINES, *OFFSET_REMOVED, *PRODUCT_NAMES)


@dataclass(frozen=True)
class Provenance:
    shot: str | None = None  # the same for every product of one tile from one pass
    strip: dt.datetime | None = None  # when its part of the pass began, if the pass may be split
    baseline: float | None = None  # Sentinel-2's processing baseline, or Landsat's collection
    made: str = ""  # when it was processed
    offset: float | None = None  # of reflectance, where the baseline decides it
    gains: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # scale, offset by band
    sun_elevation: float | None = None
    day: dt.date | None = None

    def format_record(self) -> str:
        """Return the text that a scene's version hashes. Cube format 1 fixes its spelling."""
        return (
            f"Provenance(shot={self.shot!r}, strip={self.strip!r}, baseline={self.baseline!r}, "
            f"made={self.made!r}, offset={self.offset!r}, gains={self.gains!r}, "
            f"sun_elevation={self.sun_elevation!r}, day={self.day!r})"
        )


def from_names(names: str, baseline: float | None = None) -> Provenance:
    """What the ids of Landsat and Sentinel-2 products tell."""
    if ids := list(_LANDSAT.finditer(names)):
        satellite, place, day, made, collection = max(ids, key=lambda id: len(id[0])).groups("")
        shot = f"{satellite} {place} {day}"
        return Provenance(shot, dt.datetime.min, float(collection or 0), made)
    if baseline is None and (match := _BASELINE.search(names)):
        baseline = float(f"{match[1]}.{match[2]}")
    if baseline is None and re.search(r"_MSI_L\w\w_TL_\w{4}_201\d{5}T", names):
        baseline = 2  # processed before 2020
    product, strip = _SENTINEL.search(names), _STRIP.search(names)
    offset = BASELINE_OFFSET if baseline and baseline >= OFFSET_BASELINE else 0
    return Provenance(
        shot=" ".join(product.group(1, 2, 3)) if product else None,
        strip=dt.datetime.fromisoformat(strip[1]) if strip else None,
        baseline=baseline,
        made=product[4] if product else "",
        offset=None if baseline is None else offset,
    )


def from_properties(names: str, properties: Mapping[str, Any]) -> Provenance:
    """What a STAC item's names and properties tell."""
    baseline = next((float(properties[key]) for key in _BASELINES if properties.get(key)), None)
    provenance = from_names(names, baseline)
    is_removed = any(properties.get(key) for key in OFFSET_REMOVED)
    return replace(provenance, offset=0) if is_removed else provenance


def from_files(address: str, access: Access) -> Provenance:
    """What the path of a scene's band file tells, and any MTL or MTD file where it belongs."""
    folder, _, name = address.rpartition("/")
    candidates = []
    if match := _LANDSAT.match(name) or re.match(r"L[COTE]\d{14}[A-Z]{3}\d\d", name):
        product = _LANDSAT.search(folder.rpartition("/")[2])
        ids = dict.fromkeys([match[0], product[0] if product else match[0]])
        candidates = [f"{folder}/{id}_MTL.{kind}" for id in ids for kind in ("txt", "xml", "json")]
    elif re.match(r"(T\d\d[A-Z]{3}_\d{8}T\d{6}_)?B[018][\dA](_\d0m)?\.", name):
        root = re.sub(r"(/GRANULE/[^/]+)?(/IMG_DATA)?(/R\d0m)?$", "", folder)
        candidates = [f"{root}/MTD_MSIL2A.xml", f"{root}/MTD_MSIL1C.xml"]
    for url in candidates:
        if (text := read_text(url, access)) is not None:
            try:
                return (_from_mtl if "_MTL." in url else _from_mtd)(text, address)
            except (KeyError, ValueError):
                raise JobError(f"{url} is damaged. Fetch it again, or exclude its scene.") from None
    return from_names(address)


def _fields(text: str) -> dict[str, str]:
    """The values in ODL, JSON or XML text. Where a key comes twice, the first is the product's."""
    pairs = re.findall(r'([A-Z][A-Z_\d]+)(?:"?\s*[=:]\s*"?|(?: [^<>]*)?>)([^"<\s,]+)', text)
    return dict(reversed(pairs))


def _from_mtl(text: str, address: str) -> Provenance:
    fields = _fields(text)
    is_level_1 = not fields.get("PROCESSING_LEVEL", "").startswith("L2")
    gains = {
        f"b{match[1]}": (float(value), float(fields[f"REFLECTANCE_ADD_BAND_{match[1]}"]))
        for key, value in fields.items()
        if is_level_1 and (match := re.fullmatch(r"REFLECTANCE_MULT_BAND_(\d)", key))
    }
    day = None
    if time := fields.get("SCENE_CENTER_TIME"):
        moment = dt.datetime.fromisoformat(f"{fields['DATE_ACQUIRED']}T{time}")
        day = solar_day(moment, float(fields.get("CORNER_UL_LON_PRODUCT", 0)))
    elevation = float(fields["SUN_ELEVATION"]) if gains else None
    return replace(from_names(address), gains=gains, sun_elevation=elevation, day=day)


def _from_mtd(text: str, address: str) -> Provenance:
    fields = _fields(text)
    names = f"{address} {fields.get('PRODUCT_URI', '')}"
    provenance = from_names(names, float(fields["PROCESSING_BASELINE"]))
    if added := fields.get("BOA_ADD_OFFSET") or fields.get("RADIO_ADD_OFFSET"):
        return replace(provenance, offset=float(added) / 10_000)
    return provenance
