"""Finding the labelled pairs in a folder, by the names of its files."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import PurePosixPath

from raycd.core.errors import JobError, some
from raycd.sources.labels import counting_order
from raycd.sources.layers import RASTER_NAME, has_raster_name, is_sidecar
from raycd.sources.listing import File, list_files, read_text
from raycd.storage import Access

log = logging.getLogger("raycd")

_IMAGE = r"(t|time|date|im|imgs?|images?)0?"
_ROLES = {
    "earlier image": re.compile(rf"a|before|pre|{_IMAGE}[1a]"),
    "later image": re.compile(rf"b|after|post|{_IMAGE}[2b]"),
    "label": re.compile(r"labels?|gt|groundtruth|masks?|cm|change|out"),
}
BEFORE, AFTER, LABEL = _ROLES
# OSCD's folders each hold one image. The originals come first, as they are georeferenced.
_CITY_FOLDERS = {
    "imgs_1": BEFORE, "imgs_2": AFTER, "imgs_1_rect": BEFORE, "imgs_2_rect": AFTER, "cm": LABEL,
}  # fmt: skip
_SPLITS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}

type _Found = dict[str, dict[str, list[PurePosixPath]]]  # by the pair's name, and then by role


@dataclass(frozen=True)
class LabelledPair:
    name: str
    before: str  # a file, or a folder of bands
    after: str
    label: str


def find_pairs(
    folder: str,
    access: Access,
    split: str | None = None,
    scenes: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> list[LabelledPair]:
    """The pairs below `folder`, of one split. `scenes` and `exclude` are globs for their names."""
    found = _found(folder, access)
    if not any(LABEL in roles for roles in found.values()):
        raise JobError(
            f"{folder} holds no labelled pairs. Give one folder that holds A, B and label, "
            "OSCD's cities with their labels, or folders of im1, im2 and gt."
        )
    if split:
        found = _of_split(found, split, folder, access)
        if not found:
            raise JobError(f"{folder} has no split {split!r}. Check the name, or use --scenes.")
    names = (matching(found, scenes) if scenes else set(found)) - matching(found, exclude)
    if not names:
        raise JobError(f"exclude leaves no pair of {folder}. Exclude fewer.")

    pairs, unlabelled = [], []
    for name in sorted(names, key=counting_order):
        places = [f"{folder}/{path}" for path in _one_each(name, found[name], folder)]
        if LABEL in found[name]:
            pairs.append(LabelledPair(name, *places))
        else:
            unlabelled.append(name)
    if not pairs:
        raise JobError(f"There is no label for {some(unlabelled)}. Choose other scenes.")
    if unlabelled:
        log.warning("Left out, with no label: %s.", some(unlabelled))
    return pairs


def image_pairs(folder: str, access: Access, exclude: Sequence[str] = ()) -> dict[str, list[str]]:
    """The two images of each pair below `folder`, with a label or not. Empty if there are none."""
    found = _found(folder, access)
    if not any({BEFORE, AFTER} <= set(roles) for roles in found.values()):
        return {}
    names = set(found) - matching(found, exclude)
    if not names:
        raise JobError(f"exclude leaves no pair of {folder}. Exclude fewer.")
    return {
        name: [f"{folder}/{path}" for path in _one_each(name, found[name], folder)[:2]]
        for name in sorted(names, key=counting_order)
    }


def own_split(folder: str, access: Access, names: Collection[str]) -> tuple[set[str], set[str]]:
    """Of `names`, those that a dataset does not keep for testing, and those that it calls val."""
    found, usable = _found(folder, access), set(names)
    val, test = (usable & set(_of_split(found, n, folder, access, False)) for n in ("val", "test"))
    if test and test != usable:
        log.info("Left out, as they are for testing: %s.", some(sorted(test)))
        usable -= test
    return usable, val & usable


def rasters(path: str, access: Access) -> list[File]:
    """The images at `path`. An ENVI file may have any suffix or none, so its header tells."""
    files = list_files(path, access)
    headed = {file.url[:-4] for file in files if file.name.lower().endswith(".hdr")}

    def is_envi(file: File) -> bool:
        bare = file.url.removesuffix(PurePosixPath(file.name).suffix)
        return bool(headed & {file.url, bare}) and not is_sidecar(file)

    return [file for file in files if file.is_named or has_raster_name(file) or is_envi(file)]


def _found(folder: str, access: Access) -> _Found:
    root = PurePosixPath(access.filesystem(folder)[1])
    paths = (PurePosixPath(access.filesystem(file.url)[1]) for file in rasters(folder, access))
    return _sort_out([path.relative_to(root) for path in paths if root in path.parents], root.name)


def _role(name: str) -> str | None:
    word = re.sub(r"[-_ ]", "", RASTER_NAME.sub("", name).lower())
    return next((role for role, words in _ROLES.items() if words.fullmatch(word)), None)


def _sort_out(files: Sequence[PurePosixPath], root: str) -> _Found:
    """Give each file a pair and a role, by its folder's name or by its own."""
    found = _cities(files, root)
    cities = set(found)
    named = defaultdict(set)
    for file in files:
        named[file.parent].add(_role(file.name))
    for file in files:
        if cities & {root, *file.parts[:-1]}:
            continue
        *folders, _ = file.parts
        telling = [n for n, folder in enumerate(folders) if _role(folder)]
        if telling and not named[file.parent] >= set(_ROLES):
            role = _role(folders.pop(telling[-1]))
            name = "/".join([*folders, file.stem])
        else:
            role, name = _role(file.name), "/".join(folders) or root
        if role:
            found.setdefault(name, {}).setdefault(role, []).append(file)
    return found


def _cities(files: Iterable[PurePosixPath], root: str) -> _Found:
    """OSCD's pairs. A city's images and its label may lie in different trees."""
    files = [file for file in files if file.parent.name.lower() in _CITY_FOLDERS]
    if all(_CITY_FOLDERS[file.parent.name.lower()] == LABEL for file in files):
        return {}
    found: _Found = {}
    for file in sorted(files, key=lambda file: (len(file.parent.name), len(file.name), file)):
        role, city = _CITY_FOLDERS[file.parent.name.lower()], file.parent.parent.name or root
        found.setdefault(city, {}).setdefault(role, [file if role == LABEL else file.parent])
    return found


def _one_each(name: str, roles: dict[str, list[PurePosixPath]], folder: str) -> list[PurePosixPath]:
    """The two images, and the label if there is one."""
    for role in (BEFORE, AFTER):
        if role not in roles:
            raise JobError(
                f"{folder}/{next(iter(roles.values()))[0]} has no {role} to go with it. "
                "Add one under the same name, or leave the pair out with --exclude."
            )
    for role, paths in roles.items():
        if len(paths) > 1:
            raise JobError(f"{name} has more than one {role}: {some(paths)}. Keep one of them.")
    return [roles[role][0] for role in _ROLES if role in roles]


def _of_split(
    found: _Found, split: str, folder: str, access: Access, by_name: bool = True
) -> _Found:
    """By a list of names, or else by a word in the folders' names, or else in the files'."""
    listed = read_text(f"{folder}/list/{split}.txt", access)
    if listed is not None:
        names = {RASTER_NAME.sub("", line.strip()) for line in listed.splitlines()}
        names.discard("")
        chosen = {n: roles for n, roles in found.items() if names & {n, n.rpartition("/")[2]}}
        if lacking := names - {*chosen, *(name.rpartition("/")[2] for name in chosen)}:
            raise JobError(
                f"{folder}/list/{split}.txt names {some(sorted(lacking))}, with no files. "
                "Add the files, or remove the names."
            )
    else:
        telling = {
            name: roles[max(roles, key=list(_ROLES).index)][0] for name, roles in found.items()
        }
        wanted = _words(split)
        chosen = {n: found[n] for n, path in telling.items() if wanted <= _words(str(path.parent))}
        if by_name and not chosen:
            chosen = {n: found[n] for n, path in telling.items() if wanted <= _words(path.stem)}
    return chosen


def _words(text: str) -> set[str]:
    return {_SPLITS.get(word, word) for word in re.findall(r"[^\W\d_]+|\d+", text.lower())}


def matching(found: Collection[str], globs: Sequence[str]) -> set[str]:
    chosen: set[str] = set()
    for glob in globs:
        names = [n for n in found if any(fnmatch(part, glob) for part in (n, *n.split("/")))]
        if not names:
            raise JobError(f"No scene matches {glob!r}. The names are {some(sorted(found))}.")
        chosen.update(names)
    return chosen
