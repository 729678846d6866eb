"""From stored numbers to physical values, and checks that every date ends in the same units."""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Mapping, Sequence

from raycd.core.errors import JobError, some
from raycd.job import Job
from raycd.sources.product import Product
from raycd.sources.scene import Band
from raycd.sources.sensors import BASELINE_OFFSET, OFFSET_SINCE

_BARE = "integers without a scale"


def final_band(product: Product, n: int, job: Job) -> Band:
    """Band `n` with the units of its source, else of its sensor, and then the job's overrides."""
    band, label, sensor = product.scene.bands[n], product.labels[n], product.sensor
    dtype, fill = band.dtype, band.fill
    scale, offset = _calibration(product, n) or (None, 0)
    if sensor and _is_as_delivered(product, n):
        dtype = dtype or (None if sensor.scale else sensor.dtype)
        fill = tuple(dict.fromkeys((*fill, *sensor.fill)))
    if band.scale is not None:
        scale = band.scale
    if band.offset is not None:
        offset = band.offset
    if scale is None:
        scale = 1 / 255 if dtype == "uint8" else 1

    if job.scale is not None:
        scale = job.scale
    if (given := _given_offset(product, job)) is not None:
        offset = given
    if job.units == "raw":
        scale, offset = 1, 0
    if job.nodata is not None:
        fill = (*fill, job.nodata)
    name = band.name or f"band{n + 1}"
    return Band(band.raster, band.index, name, label.common, dtype, scale, offset, fill)


def offset_witnesses(product: Product, job: Job, final: Mapping[int, Band]) -> tuple[Band, ...]:
    """Green, red and near infrared, where the offset rests on metadata that is often wrong."""
    sensor = product.sensor
    is_stated = job.scale is not None or _given_offset(product, job) is not None
    if not sensor or sensor.offset is not None or is_stated:
        return ()
    places = {label.common: n for n, label in enumerate(product.labels)}
    wanted = (places[common] for common in ("green", "red", "nir") if common in places)
    bands = (final.get(n) or final_band(product, n, job) for n in wanted)
    return tuple(band for band in bands if band.scale == sensor.scale)


def _is_as_delivered(product: Product, n: int) -> bool:
    """Whether a band holds the sensor's own numbers, not an index, floats or a rendering."""
    band, label, sensor = product.scene.bands[n], product.labels[n], product.sensor
    if not (sensor and label.common):
        return False
    is_8_bit_landsat = band.dtype == "uint8" and label.number and sensor.name.startswith("landsat")
    return (
        band.dtype in (None, sensor.dtype) or band.scale == sensor.scale or bool(is_8_bit_landsat)
    )


def _calibration(product: Product, n: int) -> tuple[float, float] | None:
    """The scale and offset that the sensor and the product's metadata give."""
    label, sensor, provenance = product.labels[n], product.sensor, product.provenance
    if not (sensor and _is_as_delivered(product, n)):
        return None
    if label.is_thermal:
        return sensor.kelvin
    if gain := provenance.gains.get(label.number or ""):
        sun = math.sin(math.radians(max(provenance.sun_elevation or 90, 1)))
        return gain[0] / sun, gain[1] / sun
    if sensor.scale is None or product.scene.bands[n].dtype == "uint8":
        return None
    return sensor.scale, _likely_offset(product) if sensor.offset is None else sensor.offset


def _likely_offset(product: Product) -> float:
    if product.provenance.offset is not None:
        return product.provenance.offset
    day = (product.named and product.named.last) or product.scene.day  # most of 2022 has it
    return BASELINE_OFFSET if isinstance(day, dt.date) and day >= OFFSET_SINCE else 0


def _given_offset(product: Product, job: Job) -> float | None:
    if isinstance(job.offset, dict):
        id, day = product.scene.id, product.scene.day
        return job.offset.get(id, job.offset.get(day) if isinstance(day, dt.date) else None)
    return job.offset


def check_units(firsts: Sequence[tuple[Product, int]], job: Job, notes: list[str]) -> None:
    """Stop where metadata shows that scenes differ in units. Each comes with its first band."""
    if job.units == "raw":
        return
    _check_baselines(firsts, job, notes)
    if job.scale is not None:
        return
    for product, n in firsts if job.offset is not None else ():
        if abs(offset := _given_offset(product, job) or 0) > 1 and _calibration(product, n):
            raise JobError(
                f"An offset of {offset:g} is far outside reflectance, to which it is added. "
                f"Give it in those units, such as {BASELINE_OFFSET}."
            )
    for kind_of, remedy in (
        (_storage, "Tag the files with their scale, or set scale if they are all stored alike."),
        (_quantity, "Use one kind of product, or set sensor: none to compare them as they are."),
    ):
        kinds = {kind: p.scene.id for p, n in firsts if (kind := kind_of(p, n))}
        if len(kinds) > 1:
            (one, first), (other, second), *_ = kinds.items()
            raise JobError(
                f"{first} holds {one} but {second} holds {other}, so all would look changed. "
                + remedy
            )
    floats = [p for p, n in firsts if str(p.scene.bands[n].dtype).startswith("float")]
    bare = [p for p, n in firsts if _storage(p, n) == _BARE]
    if floats and bare:
        notes.append(
            f"{floats[0].scene.id} holds floats but {bare[0].scene.id} holds {_BARE}. If their "
            "units differ, your own model sees change everywhere: tag the files with a scale."
        )


def _storage(product: Product, n: int) -> str | None:
    band = product.scene.bands[n]
    if band.scale not in (None, 1) or band.dtype == "uint8" or _calibration(product, n):
        return "scaled or 8-bit values"
    return _BARE if "int" in (band.dtype or "") else None


def _quantity(product: Product, n: int) -> str | None:
    sensor = product.sensor
    if not (sensor and sensor.quantity):
        return None
    if sensor.name.endswith("-l1") and not product.provenance.gains:
        bits = 8 if product.scene.bands[n].dtype == "uint8" else 16
        return f"{bits}-bit Level-1 numbers without an MTL file"
    return sensor.quantity


def _check_baselines(firsts: Sequence[tuple[Product, int]], job: Job, notes: list[str]) -> None:
    """A guess at Sentinel-2's offset is harmless only if it is the same for every scene."""
    offsets, doubtful = set(), []
    for product, n in firsts:
        band, sensor = product.scene.bands[n], product.sensor
        if not sensor or sensor.offset is not None or not product.labels[n].common:
            continue
        if band.dtype == "uint8" or _given_offset(product, job) is not None:
            continue
        offsets.add(_likely_offset(product) if band.offset is None else band.offset)
        is_known = product.provenance.offset is not None and _is_as_delivered(product, n)
        if band.offset is None and not is_known:
            doubtful.append(product.scene)
    if doubtful and len(offsets) > 1:
        raise JobError(
            f"Nothing says whether {doubtful[-1].id} holds the 1,000 that Sentinel-2 adds from "
            "baseline 04.00 (January 2022), and the dates may differ in it. Set offset for each "
            f"date ({BASELINE_OFFSET} where it does, 0 where not), or to one number for all."
        )
    if doubtful:
        notes.append(f"The offset is assumed, by the date, for {some(one.id for one in doubtful)}.")
