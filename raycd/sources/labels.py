"""What a band's name means: its common name, and whether it is imagery at all."""

from __future__ import annotations

import re
from collections import Counter
from functools import cache
from typing import NamedTuple

from raycd.sources.sensors import MSI, OLI, Instrument

COMMON = (
    "red", "green", "blue", "nir",
    *sorted({*MSI.bands.values(), *OLI.bands.values(), "lwir"} - {"red", "green", "blue", "nir"}),
)  # fmt: skip
_SPELLINGS = {
    "swir1": "swir16", "swir_1": "swir16", "swir2": "swir22", "swir_2": "swir22",
    "near_infrared": "nir", "panchromatic": "pan",
}  # fmt: skip
_QUALITY = (
    r"(?:s[rt]_)?(?:qa_(?:pixel|radsat|aerosol)|(?:pixel|radsat|cloud)_qa|atmos_opacity|aerosol"
    r"|[dtu]rad|emis|emsd|atran|cdist|qa)|bqa|qa\d0|scl|aot|wvp|c?fmask|cl[mp]|cloud_?mask|udm2?"
    r"|[sv][az]a"
)
_NUMBERED = r"(?:(?:s[rt]|toa|bt)_)?b(?:and)?_?\d\d?a?(?:_vcid_\d)?"
# These are quality bands too, but in a file's name they are more likely ordinary words.
_PLAIN_QUALITY = r"alpha|clouds?|snow|mask|quality|count|data_?mask|is_(?:data|valid)|(?:qa|msk)_.*"
_KNOWN = "|".join([_QUALITY, _NUMBERED, *COMMON, *_SPELLINGS])
BAND_WORDS = rf"{_KNOWN}|nd[vwbsm]i|evi|nbr|[vh][vh]"


class Label(NamedTuple):  # hashed for each band of each scene, which a tuple does quickly
    key: str  # the source's own name, spelt plainly; empty if it has none
    common: str | None = None
    number: str | None = None  # the instrument's name for it, such as "b4"
    is_quality: bool = False

    @property
    def identity(self) -> str:
        """What it is matched by from date to date."""
        return self.common or self.key

    @property
    def is_thermal(self) -> bool:
        return self.identity.startswith(("lwir", "b6_vcid"))

    def answers_to(self, name: str) -> bool:
        return band_key(name) in (self.key, self.common, self.number)


@cache
def band_key(name: str) -> str:
    """One spelling for SR_B4, B04_10m and Band 4."""
    key = re.sub(r"[-\s]+", "_", name.strip().lower())
    key = re.sub(r"^(?:sr|st|oli|tirs|tm|etm)_|_\d+m$|\.tiff?$", "", key)
    key = re.sub(r"^b(?:and)?_?0*(?=\d)", "b", key)
    return _SPELLINGS.get(key, key)


def band_order(name: str) -> tuple[int, list[str]]:
    """Sorts bands: B2 before B10, then the known colours, then other names by their numbers."""
    key = band_key(name)
    rank = -1 if re.match(r"b\d", key) else (*COMMON, key).index(key)
    return rank, counting_order(key)


def counting_order(name: str) -> list[str]:
    """Sorts names by their letters and the values of their numbers: img2 before img10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


@cache
def is_quality(name: str) -> bool:
    return bool(re.fullmatch(f"{_QUALITY}|{_PLAIN_QUALITY}", band_key(name)))


@cache
def label_bands(
    bands: tuple[tuple[str, str | None, bool], ...], instrument: Instrument | None
) -> tuple[Label, ...]:
    """Label a scene's bands, each given as its name, declared common name and quality flag."""
    commons, aliases = (instrument.bands, instrument.aliases) if instrument else ({}, {})
    numbers = {common: number for number, common in commons.items()}
    declared = Counter(common for _, common, _ in bands)
    # With nothing else there, "snow" or "count" is the subject.
    is_subject = all(re.fullmatch(_PLAIN_QUALITY, band_key(name)) for name, _, _ in bands)
    labels = []
    for name, given, quality in bands:
        key = "" if name.isdigit() else band_key(name)
        common = commons.get(key, key if key in COMMON else None)
        if not common and declared[given] == 1:  # three bands may all be "rededge"
            common = given
        common = aliases.get(common or "", common)
        quality = quality or (is_quality(name) and not is_subject)
        labels.append(Label(key, common, numbers.get(common or ""), quality))
    return tuple(labels)
