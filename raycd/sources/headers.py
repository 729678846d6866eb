"""The bands of a raster file, named as well as its header allows."""

from __future__ import annotations

import re
from dataclasses import replace

from raycd.sources.gdal import Header
from raycd.sources.labels import is_quality
from raycd.sources.scene import Band
from raycd.sources.sensors import Sensor

# A name, perhaps with a factor ("NIR x 10,000") or a remark. Anything longer is a history.
_DESCRIPTION = re.compile(r"([A-Za-z][\w .+-]{0,31}?)(?: [x*] ?(10[0,]*))?(?: \([^()]*\))?")
_COLOURS = ("red", "green", "blue", "nir")


def bands_of(header: Header, name: str = "", sensor: Sensor | None = None) -> list[Band]:
    """All bands but alpha. `name` is the one in the file's own name, for a file of one band."""
    described = [
        _DESCRIPTION.fullmatch((text or header.tags.get(f"Band_{index}", "")).strip())
        for index, text in enumerate(header.descriptions, 1)
    ]
    names = [match[1] if match else "" for match in described]
    if len(set(names) - {""}) < sum(map(bool, names)) or _only_counts(names):
        names = [""] * header.count
    if not any(names):
        colours = [colour if colour in _COLOURS else "" for colour in header.colors]
        names = _stack_names(header, sensor) or colours

    kept = [n for n in range(header.count) if names[n] or header.colors[n] != "alpha"]
    raster = replace(header.raster, alpha_is_data=any(header.colors[n] == "alpha" for n in kept))
    bands = []
    for n in kept:
        scale: float | None = header.scales[n]
        offset: float | None = header.offsets[n]
        if (scale, offset) == (1, 0):  # GDAL's way of saying nothing
            match = described[n]
            scale = 1 / float(match[2].replace(",", "")) if match and match[2] else None
            offset = None
        own = name if name and len(kept) == 1 else names[n]
        band = Band(raster, n + 1, own, None, header.dtypes[n], scale, offset)
        bands.append(replace(band, is_quality=True) if is_quality(name) else band)
    return bands


def _only_counts(names: list[str]) -> bool:
    """Whether these are "Band 1", "Band 2" and so on, which say no more than their order."""
    return all(
        re.fullmatch(rf"(band|layer)[ _]?{n}", name, re.IGNORECASE)
        for n, name in enumerate(names, 1)
    )


def _stack_names(header: Header, sensor: Sensor | None) -> list[str] | None:
    for pattern, bands in sensor.stacks if sensor else ():
        if len(bands.split()) == header.count and re.search(pattern, header.raster.address):
            return bands.split()
    return None
