"""What is known of each sensor's products, as data. Band names are as `band_key` spells them."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from raycd.core.errors import JobError

SURFACE = "surface reflectance"
TOP_OF_ATMOSPHERE = "top-of-atmosphere reflectance"


@dataclass(frozen=True)
class MaskRule:
    band: str
    values: tuple[int, ...] = ()
    bits: tuple[int, ...] = ()
    fill_values: tuple[int, ...] = ()
    fill_bits: tuple[int, ...] = ()
    margin: int = 0


@dataclass(frozen=True, eq=False)
class Instrument:
    named: str  # a pattern for its products' names
    bands: Mapping[str, str]  # common names by the instrument's own, in its order
    telltales: Set[str] = frozenset()  # bands that its siblings lack
    aliases: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Sensor:
    name: str
    named: str  # a pattern for its products' names and STAC collections
    instruments: tuple[Instrument, ...]
    telltales: tuple[Set[str], ...] = ()  # any of these sets of bands gives it away
    quantity: str | None = None
    dtype: str = "uint16"  # bands of another type have been converted, so the scale is not theirs
    scale: float | None = None
    offset: float | None = 0  # None where it depends on the processing baseline
    kelvin: tuple[float, float] | None = None  # the scale and offset of thermal bands
    fill: tuple[float, ...] = (0,)
    masks: tuple[MaskRule, ...] = ()  # the first whose band is there is used
    stacks: tuple[tuple[str, str], ...] = ()  # a pattern for a file of unnamed bands, and its bands


# Sentinel-2 stores reflectance * 10,000 + 1,000 from this baseline, which began on this day.
OFFSET_BASELINE, OFFSET_SINCE, BASELINE_OFFSET = 4.0, dt.date(2022, 1, 25), -0.1

MSI = Instrument("", {
    "b1": "coastal", "b2": "blue", "b3": "green", "b4": "red", "b5": "rededge1", "b6": "rededge2",
    "b7": "rededge3", "b8": "nir", "b8a": "nir08", "b9": "nir09", "b10": "cirrus", "b11": "swir16",
    "b12": "swir22",
})  # fmt: skip
OLI = Instrument(r"L[CO]0?[89]|landsat[-_]?[89]|\.L30\.", {
    "b1": "coastal", "b2": "blue", "b3": "green", "b4": "red", "b5": "nir", "b6": "swir16",
    "b7": "swir22", "b8": "pan", "b9": "cirrus", "b10": "lwir11", "b11": "lwir12",
}, {"b9", "b10", "b11", "qa_aerosol"}, {"nir08": "nir"})  # fmt: skip
TM = Instrument(r"L[TE]0?[457]|landsat[-_]?[457]", {
    "b1": "blue", "b2": "green", "b3": "red", "b4": "nir", "b5": "swir16", "b6": "lwir",
    "b7": "swir22", "b8": "pan",
}, {"b6_vcid_1", "atmos_opacity", "cloud_qa"}, {"nir08": "nir"})  # fmt: skip
UNNUMBERED = Instrument("", {}, aliases={"nir08": "nir"})  # "B4" is red or nir, by the satellite
LANDSAT = (OLI, TM, UNNUMBERED)

SCL = MaskRule("scl", values=(1, 3, 8, 9, 10, 11), fill_values=(0,), margin=2)
QA60 = MaskRule("qa60", bits=(10, 11), margin=2)
QA_PIXEL = MaskRule("qa_pixel", bits=(1, 2, 3, 4, 5), fill_bits=(0,), margin=1)
PIXEL_QA = MaskRule("pixel_qa", bits=(3, 4, 5, 9), fill_bits=(0,), margin=1)
# Cloud, then the upper bit of the confidence in shadow, snow and cirrus.
BQA = MaskRule("bqa", bits=(4, 8, 10, 12), fill_bits=(0,), margin=1)
OLD_BQA = MaskRule("bqa", bits=(11, 13, 15), fill_bits=(0,), margin=1)
HLS_FMASK = MaskRule("fmask", bits=(1, 2, 3, 4), fill_values=(255,))
# These mean the same whatever the sensor. Their makers have already added a margin.
COMMON_MASKS = (
    *(MaskRule(band, values=(2, 3, 4), fill_values=(255,)) for band in ("fmask", "cfmask")),
    *(MaskRule(band) for band in ("clm", "cloud_mask", "cloudmask")),
)

_LANDSAT_ID = r"L[COTE]0[4-9]_"
SENSORS = (
    Sensor(
        "hls-s30", r"HLS\.S30\.", (MSI,), ({"b8a", "fmask"},), SURFACE,
        dtype="int16", scale=1e-4, fill=(-9999,), masks=(HLS_FMASK,),
    ),
    Sensor(
        "hls-l30", r"HLS\.L30\.", (OLI,), ({"b9", "fmask"},), SURFACE,
        dtype="int16", scale=1e-4, kelvin=(0.01, 273.15), fill=(-9999,), masks=(HLS_FMASK,),
    ),
    Sensor(
        "sentinel-2-l2a",
        r"MSI_?L2A|S2MSI2A|S2[A-D]2A_|S2[A-D]_\w+_L2A|sentinel-s?2\S*-l2a|T\d{6}_B\w\w_\d0m",
        (MSI,), ({"scl"},), SURFACE, scale=1e-4, offset=None, masks=(SCL, QA60),
        stacks=((r"S2[A-D]2A_\d{8}_.*_BOA_", "B1 B2 B3 B4 B5 B6 B7 B8 B9 B11 B12"),),  # sen2r
    ),
    Sensor(
        "sentinel-2-l1c", r"MSI_?L1C|S2MSI1C|S2[A-D]1C_|S2[A-D]_\w+_L1C|sentinel-s?2\S*-l1c",
        (MSI,), ({"b8a", "b10"},), TOP_OF_ATMOSPHERE, scale=1e-4, offset=None, masks=(QA60,),
        stacks=((r"S2[A-D]1C_\d{8}_.*_TOA_", "B1 B2 B3 B4 B5 B6 B7 B8 B9 B10 B11 B12"),),
    ),
    Sensor(
        "landsat-c2-l2", rf"{_LANDSAT_ID}L2S[PR]|landsat-c2-?l2", LANDSAT, ({"qa_pixel"},), SURFACE,
        scale=2.75e-5, offset=-0.2, kelvin=(0.00341802, 149), masks=(QA_PIXEL,),
    ),
    Sensor(
        "landsat-c1-l2", rf"{_LANDSAT_ID}.*\b(sr_band\d|pixel_qa)\b", LANDSAT, ({"pixel_qa"},),
        SURFACE, dtype="int16", scale=1e-4, fill=(-9999,), masks=(PIXEL_QA,),
    ),
    Sensor(
        "landsat-c2-l1", rf"{_LANDSAT_ID}L1\w\w_[\d_]+_02_|landsat-c2-?l1", LANDSAT, (),
        TOP_OF_ATMOSPHERE, scale=2e-5, offset=-0.1, masks=(QA_PIXEL,),
    ),
    Sensor(
        "landsat-c1-l1", rf"{_LANDSAT_ID}L1\w\w_|landsat-8-l1-c1", LANDSAT, ({"bqa"},),
        TOP_OF_ATMOSPHERE, scale=2e-5, offset=-0.1, masks=(BQA, QA_PIXEL),
    ),
    Sensor("landsat", r"L[COTE][4578]\d{13}[A-Z]{3}\d\d", LANDSAT, masks=(OLD_BQA,)),
    Sensor(
        "naip", r"\bnaip\b|(?<![a-z])m_\d{7}_[ns][ew]_\d\d_", (UNNUMBERED,),
        dtype="uint8", fill=(), stacks=(("", "red green blue nir"), ("", "red green blue")),
    ),
    Sensor(  # of either level
        "sentinel-2", r"T\d\d[A-Z]{3}_\d{8}T\d{6}|\bsentinel[-_ ]?2[a-d]?$", (MSI,),
        ({"b8a"}, {"qa60"}, {"B04", "B08"}),
        scale=1e-4, offset=None, masks=(SCL, QA60),
    ),
)  # fmt: skip
_PATTERNS = {sensor: re.compile(sensor.named, re.IGNORECASE) for sensor in SENSORS}


def recognise(names: str, bands: Set[str], chosen: str | None) -> Sensor | None:
    """The sensor that the job chose, or that a product's names or else its bands give away."""
    if chosen == "none":
        return None
    if chosen:
        if sensor := next((sensor for sensor in SENSORS if sensor.name == chosen), None):
            return sensor
        known = ", ".join(sorted(sensor.name for sensor in SENSORS))
        raise JobError(f"There is no sensor {chosen!r}. Choose from: {known}, none.")
    named = next((sensor for sensor in SENSORS if _PATTERNS[sensor].search(names)), None)
    # The last sensor's bands may tell its level. None has as many bands as "b13" implies.
    if (named and named is not SENSORS[-1]) or "b13" in bands:
        return named
    return next((s for s in SENSORS if any(bands >= signs for signs in s.telltales)), named)


def instrument_of(sensor: Sensor, names: str, bands: Set[str]) -> Instrument:
    *siblings, last = sensor.instruments
    named = (one for one in siblings if re.search(one.named, names, re.IGNORECASE))
    return next(named, None) or next((one for one in siblings if one.telltales & bands), last)
