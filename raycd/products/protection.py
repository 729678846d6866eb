"""The input files that no export may replace, even with `overwrite`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.job import Job, PathInput, StacSearch
from raycd.products.request import Export
from raycd.sources.dependencies import find_dependencies
from raycd.sources.exports import is_exported_cog
from raycd.sources.find import find_scenes
from raycd.sources.gdal import describe, list_dataset_files
from raycd.sources.listing import get_file_version, read_text
from raycd.sources.mosaic import all_bands
from raycd.storage import Access

_ALIGN_FILES = ("reference", "weights", "model", "refiner")


@dataclass(frozen=True)
class ProtectedFiles:
    job: Job  # whose scenes are protected
    settings_by_path: Mapping[str, str]  # the setting that names each file, directory or glob

    @classmethod
    def from_job(
        cls, job: Job, exports: Iterable[Export], other_paths: Iterable[tuple[str, Any]] = ()
    ) -> ProtectedFiles:
        """`other_paths` are further (setting, path) pairs. Values that are not text are skipped."""
        named = [*other_paths, *_list_job_paths(job)]
        for export in exports:
            named += [("an export's aoi", export.aoi), ("an export's zones", export.zones)]
        paths = {_normalise_path(path): name for name, path in named if isinstance(path, str)}
        return cls(job, paths)

    def check_named(self, target: str) -> None:
        """Raise JobError if a setting names `target` itself."""
        if setting := self.settings_by_path.get(_normalise_path(target)):
            raise _make_error(target, setting)

    def check_indirect(self, target: str, access: Access) -> None:
        """Raise JobError if `target` is read through a directory, a glob, a catalogue or a VRT."""
        if not _may_be_input(target, access):
            return
        path = _normalise_path(target)
        for pattern, setting in self.settings_by_path.items():
            if path.startswith(f"{pattern}/") or _matches_glob(path, pattern):
                raise _make_error(target, setting)
        if path in self._scene_files:
            raise _make_error(target, "inputs")

    @cached_property
    def _scene_files(self) -> set[str]:
        paths, access = set(self.settings_by_path), Access.to_inputs(self.job)
        with suppress(JobError):  # a cube can be exported after its scenes are gone
            for scene in find_scenes(self.job).scenes:
                bands = (*all_bands(scene), *scene.witnesses)
                paths |= {band.raster.address for band in bands}
                paths.add(scene.item.replace("{id}", scene.id))
        for vrt in [path for path in paths if redact_urls(path).lower().endswith(".vrt")]:
            with suppress(JobError):
                paths.update(find_dependencies(vrt, list_dataset_files(vrt, access), access))
        return set(map(_normalise_path, paths))


def _list_job_paths(job: Job) -> Iterator[tuple[str, Any]]:
    for source in job.inputs:
        if isinstance(source, PathInput | StacSearch):
            yield "inputs", source.path if isinstance(source, PathInput) else source.stac
    yield "aoi", job.aoi
    yield from ((f"align.{name}", getattr(job.align, name)) for name in _ALIGN_FILES)
    yield "detector", job.detector.name
    yield from ((f"detector.args.{name}", value) for name, value in job.detector.args.items())


def _normalise_path(path: str) -> str:
    """Return one spelling for each file, so that a symlink equals its target."""
    path = redact_urls(path.removeprefix("file://"))
    if "://" in path:
        return path.replace("s3a://", "s3://", 1).replace("/./", "/").rstrip("/")
    return os.path.realpath(path)


def _matches_glob(path: str, pattern: str) -> bool:
    with suppress(ValueError):  # not a valid glob
        return any(re.match(glob_translate(pattern + suffix), path) for suffix in ("", "/**"))
    return False


def _may_be_input(target: str, access: Access) -> bool:
    """Return whether `target` exists, and is a raster or metadata that raycd did not export."""
    suffix = PurePosixPath(target).suffix.lower()
    if suffix not in (".tif", ".tiff", ".gpkg", ".json", ".geojson"):
        return False
    try:
        if get_file_version(target, access) is None:
            return False
    except JobError:  # in a write-only bucket, which cannot hold an input
        return False
    if suffix.endswith("json"):
        text = read_text(target, access) or ""
        is_export = '"raycd:complete"' in text
        return not is_export and (suffix == ".json" or '"stac_version"' in text)
    try:
        return not is_exported_cog(describe(target, access))
    except JobError:
        return suffix != ".gpkg"  # a corrupt scene is still an input, and vector data is no raster


def _make_error(target: str, setting: str) -> JobError:
    return JobError(
        f"The export target {target} is an input, given by {setting}. "
        "Choose another path for the export."
    )
