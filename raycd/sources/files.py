"""Scenes from raster files and Zarr stores: dated by their names first, and then opened."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from raycd.core.errors import JobError, some
from raycd.job import Job
from raycd.sources.dating import NamedDate, dates_by_pattern, dates_in_paths
from raycd.sources.dependencies import get_dependency_versions
from raycd.sources.exclusion import Exclusion, short_ids
from raycd.sources.exports import TABLE_SUFFIXES, ExportsFoundError, is_exported_cog
from raycd.sources.gdal import Header, NotARaster, describe
from raycd.sources.headers import bands_of
from raycd.sources.joining import join_loose_layers
from raycd.sources.layers import Layer, group_layers, has_raster_name
from raycd.sources.listing import File, common_folder, in_parallel, read_text
from raycd.sources.netcdf import check_not_a_stack, is_stack
from raycd.sources.periods import check_unambiguous, join_year_mosaics
from raycd.sources.product import Product, hash_version_text
from raycd.sources.provenance import from_files
from raycd.sources.scene import Scene
from raycd.sources.sensors import recognise
from raycd.sources.stores import array_products
from raycd.storage import Access


@dataclass(frozen=True)
class _Candidate:
    """The files of one scene, before any is opened."""

    path: str
    layers: tuple[Layer, ...]
    date: NamedDate | None = None

    @property
    def input(self) -> int:
        return min(layer.input for layer in self.layers)


def file_products(
    files: Sequence[tuple[int, File]],
    given: Mapping[int, dt.date],
    job: Job,
    access: Access,
    notes: list[str],
) -> list[Product]:
    """The scenes in `files`. Each comes with its input's number, and `given` dates some inputs.

    Raises ExportsFoundError if raycd exported any of the files that it opens.
    """
    candidates = [
        _Candidate(part[0].scene if len(part) > 1 else part[0].file.address, part)
        for layers in group_layers(files, job)
        for day in dict.fromkeys(given.get(layer.input) for layer in layers)
        if (part := tuple(layer for layer in layers if given.get(layer.input) == day))
    ]
    addresses = {file.address for _, file in files}
    ids = short_ids(addresses | {candidate.path for candidate in candidates})
    exclusion = Exclusion.of(job)
    dropped = exclusion.dropped_paths(ids, common_folder(addresses))
    candidates = [
        replace(candidate, layers=layers)
        for candidate in candidates
        if candidate.path not in dropped
        and (layers := tuple(one for one in candidate.layers if one.file.address not in dropped))
    ]
    candidates = _dated(_only_rasters(candidates, job, access, notes), given, job, access)
    exports: set[File] = set()

    def examine(candidate: _Candidate) -> list[Product]:
        date = candidate.date
        if all(layer.file.is_store or is_stack(layer.file.url) for layer in candidate.layers):
            return [one for layer in candidate.layers for one in _stored(layer, date, job)]
        try:
            return _open(candidate, ids, candidate.input in given, exclusion, job, access)
        except ExportsFoundError as error:  # collect them all, so that discovery restarts once
            exports.update(error.files)
            return []
        except JobError as error:
            if date and exclusion.drops_day(date.day):  # it was opened only for its footprint
                return []
            if len(candidate.layers) > 1:  # excluding one file would leave the scene incomplete
                raise JobError(f"{error} The scene's id is {ids[candidate.path]}.") from None
            raise

    products = list(chain.from_iterable(in_parallel(examine, candidates)))
    if exports:
        raise ExportsFoundError(exports)
    products = join_year_mosaics(products, notes)
    check_unambiguous(products)
    wanted = [one for one in products if not (one.named and exclusion.drops_day(one.named.day))]
    return join_loose_layers(wanted, job)


def _stored(layer: Layer, date: NamedDate | None, job: Job) -> list[Product]:
    products = array_products(layer.file.url, layer.input, job)
    if date and len(products) == 1 and isinstance(products[0].scene.day, int):
        return [products[0].dated(date)]
    return products


def _is_left_out(date: NamedDate, exclusion: Exclusion) -> bool:
    """Whether the name alone shows that the job does not want this date."""
    if date.year_folder or date.is_ambiguous:  # only its year is certain yet
        return exclusion.drops_year(date.day.year)
    one_day = dt.timedelta(days=1)  # the most by which metadata moves a name's date
    return all(exclusion.drops_day(date.day + n * one_day) for n in (-1, 0, 1))


def _only_rasters(
    candidates: list[_Candidate], job: Job, access: Access, notes: list[str]
) -> list[_Candidate]:
    """Let GDAL judge the files whose names do not tell. A broken raster stays, to be reported."""

    def is_raster(file: File) -> bool:
        try:
            describe(file.url, access)
        except NotARaster:
            stem = re.sub(r"\.[^./]*$", "", file.url)
            headers = {f"{base}.{end}" for base in (stem, file.url) for end in ("hdr", "HDR")}
            return any(read_text(header, access) is not None for header in headers)
        except JobError:
            pass
        return True

    files = (candidate.layers[0].file for candidate in candidates)
    unsure = [
        file
        for file in files
        if _may_be_table(file, job) or not (file.is_named or file.is_store or has_raster_name(file))
    ]
    verdicts = zip(unsure, in_parallel(is_raster, unsure), strict=True)
    others = {file: file.name for file, verdict in verdicts if not verdict}
    if tables := [file for file in others if _may_be_table(file, job)]:
        raise ExportsFoundError(tables)
    if others:
        notes.append(f"Ignored, as not imagery: {some(others.values())}.")
    return [candidate for candidate in candidates if candidate.layers[0].file not in others]


def _may_be_table(file: File, job: Job) -> bool:
    """A shell's glob names exports too, but a file that is named alone must be a raster."""
    is_named_alone = file.is_named and len(job.inputs) <= 2
    return file.name.lower().endswith(TABLE_SUFFIXES) and not is_named_alone


def _find_undated_exports(candidates: list[_Candidate], pattern: str, access: Access) -> list[File]:
    """Return the exports that do not match the dates `pattern`. Raise for any other such file."""

    def is_export(file: File) -> bool:
        with suppress(JobError):
            return is_exported_cog(describe(file.url, access))
        return False

    exports = []
    for candidate in candidates:
        try:
            dates_by_pattern([candidate.path], pattern)
        except JobError:
            if not (found := [layer.file for layer in candidate.layers if is_export(layer.file)]):
                raise
            exports += found
    return exports


def _dated(
    candidates: list[_Candidate], given: Mapping[int, dt.date], job: Job, access: Access
) -> list[_Candidate]:
    paths = {candidate.path for candidate in candidates if candidate.input not in given}
    if isinstance(job.dates, str):
        try:
            named = dates_by_pattern(paths, job.dates)
        except JobError:
            undated = [one for one in candidates if one.path in paths]
            if exports := _find_undated_exports(undated, job.dates, access):
                raise ExportsFoundError(exports) from None
            raise
    elif job.dates:  # the list overrules the names
        named = {}
    else:
        named = dates_in_paths(paths, len({candidate.input for candidate in candidates}) == 1)
    return [
        replace(
            one, date=NamedDate(given[one.input]) if one.input in given else named.get(one.path)
        )
        for one in candidates
    ]


def _open(
    candidate: _Candidate,
    ids: Mapping[str, str],
    is_given: bool,
    exclusion: Exclusion,
    job: Job,
    access: Access,
) -> list[Product]:
    date = candidate.date
    if date and _is_left_out(date, exclusion):
        return []
    layers = candidate.layers
    numbered = next((layer for layer in layers if re.search(r"\d", layer.band)), layers[0])
    provenance = from_files(numbered.file.address, access)
    if provenance.day and not (is_given or job.dates):
        date = NamedDate(provenance.day, year_folder=date.year_folder if date else None)

    opened = [(layer, describe(layer.file.url, access)) for layer in layers]
    if exports := [layer.file for layer, header in opened if is_exported_cog(header)]:
        raise ExportsFoundError(exports)
    for _, header in opened:
        check_not_a_stack(header)
    parts = {candidate.path: opened}
    if not _is_one_scene([header for _, header in opened]):  # tiles B1 and B2, say
        parts = {layer.file.address: [(replace(layer, band=""), one)] for layer, one in opened}
    products = []
    for path, part in parts.items():
        names = f"{part[0][0].file.address} {' '.join(layer.band for layer, _ in part)}"
        sensor = recognise(names, set(), job.sensor)
        bands = [band for layer, header in part for band in bands_of(header, layer.band, sensor)]
        file_versions = [(layer.file.name, layer.file.version) for layer, _ in part]
        for layer, header in part:
            file_versions += get_dependency_versions(layer.file.url, header.files, access)
        version = hash_version_text(f"({file_versions}, {provenance.format_record()})")
        scene = Scene(ids[path], path, version, 0, tuple(bands))
        product = Product.of(scene, min(layer.input for layer, _ in part), names, provenance, job)
        products.append(product.dated(date))
    return products


def _is_one_scene(headers: Sequence[Header]) -> bool:
    first, *others = (header.raster.grid for header in headers)
    return sum(header.count > 2 for header in headers) <= 1 and all(
        first.extent.contains(grid.extent.centroid)
        for grid in others
        if first and grid and first.crs and first.crs == grid.crs
    )
