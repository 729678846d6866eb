"""The files that GDAL reads along with a raster: its sidecars, and the sources of a VRT."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.sources import gdal, vsi
from raycd.sources.listing import get_file_version, in_parallel, read_text
from raycd.sources.product import hash_version_text
from raycd.storage import Access

# GDAL lists vendor metadata and RPC files too, but they do not affect the pixels that raycd reads.
_VENDOR_METADATA = re.compile(r"(\.(imd|rpb|rpc|pvl|pass|txt)|(?<!\.aux)\.xml)$", re.IGNORECASE)
_PAM_SUFFIX = ".aux.xml"


def get_dependency_versions(
    address: str, listed_files: Sequence[str], access: Access
) -> list[tuple[str, str]]:
    """Return the sorted (file name, version) of every other file that reading `address` reads.

    `listed_files` is the raster's `Header.files`.
    """
    dependencies = find_dependencies(address, listed_files, access)
    if not dependencies:
        return []

    def get_version(path: str) -> str | None:
        if path.endswith(_PAM_SUFFIX) and not vsi.is_network_path(path):
            return _hash_pam_file(path, access)
        version = (
            vsi.get_version(path) if vsi.is_network_path(path) else get_file_version(path, access)
        )
        if version is None:
            # A new version would invalidate stored results that cannot be recomputed.
            raise JobError(
                f"{address} reads {path}, which is missing or inaccessible. "
                "Restore that file, or exclude the scene."
            )
        return version

    versions = zip(dependencies, in_parallel(get_version, dependencies), strict=True)
    return sorted((_get_name(path), version) for path, version in versions if version)


def find_dependencies(address: str, listed_files: Sequence[str], access: Access) -> list[str]:
    """Return the files that `address` depends on, directly or through nested VRTs."""
    visited, dependencies = {address}, dict[str, None]()
    pending: list[tuple[str, Sequence[str]]] = [(address, listed_files)]
    while pending:
        sources = []
        for parent, names in pending:
            for name in names:
                if name in visited or (_is_vendor_metadata(name) and not _is_vrt(parent)):
                    continue
                visited.add(name)
                if path := vsi.get_container_path(name):
                    dependencies[path] = None
                    sources += [path] if _is_vrt(parent) or _is_vrt(path) else []
        listings = in_parallel(lambda path: _list_source_files(path, access), sources)
        pending = list(zip(sources, listings, strict=True))
    return [path for path in dependencies if path != address]


def may_have_dependencies(address: str, listed_addresses: Container[str]) -> bool:
    """Return whether names alone suggest a dependency, without opening the raster.

    A remote sidecar counts only if it is in `listed_addresses`, so this makes no request.
    """
    if _is_vrt(address):
        return True
    if gdal.is_remote(address):
        return bool(listed_addresses) and any(
            name in listed_addresses for name in _list_sidecar_names(redact_urls(address))
        )
    return Path(address).is_file() and any(map(os.path.exists, _list_sidecar_names(address)))


def _list_sidecar_names(address: str) -> Iterator[str]:
    stem, _, extension = address.rpartition(".")
    world_files = f"{extension[:1]}{extension[-1:]}w", f"{extension}w", "wld"
    for suffix in ("msk", "aux.xml", "ovr", "aux", "hdr"):
        yield from (f"{address}.{suffix}", f"{address}.{suffix.upper()}")
    for suffix in (*world_files, "aux", "hdr", "prj", "tab"):
        yield from (f"{stem}.{suffix.lower()}", f"{stem}.{suffix.upper()}")


def _list_source_files(path: str, access: Access) -> Sequence[str]:
    if vsi.is_network_path(path):
        return vsi.list_dataset_files(path)
    try:
        return gdal.list_dataset_files(path, access)
    except JobError as error:
        # A source may be raw binary or an archive. A failed request must not change the version.
        if gdal.is_remote(path) and not isinstance(error, gdal.NotARaster):
            raise
        return ()


def _hash_pam_file(path: str, access: Access) -> str | None:
    """Hash an .aux.xml without the statistics that viewers cache there. None if that is all."""
    text = read_text(path, access) or ""
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError:
        return hash_version_text(text)
    _remove_statistics(root)
    if not len(root):
        return None
    xml = ElementTree.tostring(root, "unicode")
    return hash_version_text(ElementTree.canonicalize(xml, strip_text=True))


def _remove_statistics(parent: ElementTree.Element) -> None:
    for child in list(parent):
        _remove_statistics(child)
        if (
            child.tag == "Histograms"
            or child.get("key", "").startswith("STATISTICS_")
            or (child.tag in ("Metadata", "PAMRasterBand") and not len(child))
        ):
            parent.remove(child)


def _get_name(path: str) -> str:
    return redact_urls(path).rpartition("/")[2]


def _is_vrt(path: str) -> bool:
    return _get_name(path).lower().endswith(".vrt")


def _is_vendor_metadata(path: str) -> bool:
    return bool(_VENDOR_METADATA.search(path))
