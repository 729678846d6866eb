"""Sort files by their names: which are imagery, and which are layers of one scene."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from raycd.job import Job
from raycd.sources.labels import BAND_WORDS, band_key, band_order
from raycd.sources.listing import File

_PICTURE = r"png|jpe?g|bmp|gif|webp"
RASTER_NAME = re.compile(
    rf"\.({_PICTURE}|g?tiff?|cog|jp2|j2k|img|vrt|nc4?|hdf|h5|he5|ntf|nitf|bil|bip|bsq|kea|ecw|sid)$",
    re.IGNORECASE,
)
_SIDECAR = re.compile(
    r"(\.(msk|ovr|aux|rrd|xml|xsd|xsl|hdr|sta|enp|[tjpgb][a-z2]{1,3}w|wld|prj|rpb|imd|til|txt|md"
    r"|html?|pdf|csv|log|ya?ml|toml|ini|py|ipynb|sh|md5|sha\d*|safe|gml|kml|qml|qgz|shp|shx|dbf|cpg"
    r"|db|(geo|nd)?json)|~)$",
    re.IGNORECASE,
)
_PREVIEW = re.compile(
    r"(^|[-_.])(thumb(nail)?|preview|browse|quicklook|ql|pvi|tci)([-_.]|$)", re.IGNORECASE
)
_PRODUCT_EXTRAS = re.compile(r"/(QI_DATA|AUX_DATA|HTML|rep_info)/")
_STACKS = "boa|toa|rgb"  # words for a layer of several bands


@dataclass(frozen=True)
class Layer:
    """A file, and the scene that its name puts it in."""

    file: File
    input: int
    scene: str  # its path, less the band and the extension
    band: str  # empty if its name tells none


def has_raster_name(file: File) -> bool:
    return bool(RASTER_NAME.search(file.name))


def is_sidecar(file: File) -> bool:
    return not file.is_store and bool(_SIDECAR.search(file.name))


def is_stac(file: File) -> bool:
    """Whether it may be a STAC document. Those in a Landsat download tell of other files."""
    name = file.name.lower()
    if re.match(r"https?://.*/collections/[^/]+(/items(/[^/]+)?)?$", file.address):  # of an API
        return not has_raster_name(file)
    return name.endswith((".json", ".geojson")) and not re.search(r"_(mtl|s[rt]_stac)\.", name)


def without_previews(files: Sequence[File]) -> list[File]:
    """Leave out renderings of other files, unless there is nothing else."""
    stems = {
        _layer(file, 0, ()).scene
        for file in files
        if not re.search(rf"\.({_PICTURE})$", file.name, re.IGNORECASE)
    }

    def is_preview(file: File) -> bool:
        stem, _, extension = file.address.rpartition(".")
        return not file.is_named and bool(
            _PREVIEW.search(file.name)
            or _PRODUCT_EXTRAS.search(file.address)
            or (stem in stems and re.fullmatch(_PICTURE, extension, re.IGNORECASE))
        )

    return [file for file in files if not is_preview(file)] or list(files)


def group_layers(files: Iterable[tuple[int, File]], job: Job) -> list[list[Layer]]:
    """Gather the files whose names differ only in a band. Each comes with its input's number."""
    asked = [*(job.bands or ()), *([job.mask.band] if job.mask and job.mask != "none" else [])]
    words = tuple(word for word in asked if not word.isdigit())
    scenes = defaultdict(list)
    for input, file in files:
        layer = _layer(file, input, words)
        # The bands of a scene may be inputs of their own, as after a shell's glob.
        scenes[layer.scene, None if file.is_named and layer.band else input].append(layer)

    groups = []
    for layers in scenes.values():
        bands: dict[str, Layer] = {}
        for layer in sorted(layers, key=_band_order):
            first = bands.setdefault(band_key(layer.band), layer)
            if first is not layer and (first.file.address == layer.file.address or not layer.band):
                groups.append([layer])  # otherwise it is a coarser copy of the band
        groups.append(list(bands.values()))
    return groups


def _layer(file: File, input: int, words: tuple[str, ...]) -> Layer:
    folder, _, name = file.address.rpartition("/")
    stem = RASTER_NAME.sub("", name)
    finder = _band_finder(words)
    if matches := list(finder.finditer(stem)):
        band = matches[-1]
        rest = (stem[: band.start()] + stem[band.end() :]).strip("-_. ")
        folder = re.sub(r"/R\d0m$", "", folder)
        return Layer(file, input, f"{folder}/{rest}".rstrip("/"), band[1])
    above, _, parent = folder.rpartition("/")
    if not file.is_store and finder.fullmatch(parent):  # one folder for each band
        return Layer(file, input, f"{above}/{stem}", parent)
    return Layer(file, input, f"{folder}/{stem}", "")


@cache
def _band_finder(words: tuple[str, ...]) -> re.Pattern[str]:
    names = "|".join([BAND_WORDS, _STACKS, *map(re.escape, words)])
    return re.compile(rf"(?:^|[-_. ])({names})(?:_\d0m)?(?=$|[-_. ])", re.IGNORECASE)


def _band_order(layer: Layer) -> tuple[object, ...]:
    """Stacks come before single bands. Of one band, 10 m comes before 20 m."""
    is_stack = re.fullmatch(f"|{_STACKS}", band_key(layer.band))
    return not is_stack, band_order(layer.band), layer.file.address
