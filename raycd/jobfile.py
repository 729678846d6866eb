"""Job files, and the merging of a file with the settings that override it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml

from raycd.core.errors import JobError
from raycd.job import DETECTORS, AlignChoice, DetectorChoice, Job, PathInput
from raycd.products.request import Export

LARGEST = 64 * 2**20  # bytes
MAX_DEPTH = 64
# With its aliases expanded, a file may grow by this factor, plus this many characters.
MAX_EXPANSION, ALIAS_ALLOWANCE = 10, 100_000
# A path that starts with the placeholder, which YAML would take for a mapping.
_BARE_PATTERN = re.compile(rb"(\A|output: +)(\{fingerprint\}[^\s,]*)")


class _LimitError(yaml.MarkedYAMLError):
    """The YAML is valid, but too large or too deep once its aliases are expanded."""


class _Loader(yaml.SafeLoader):
    """Leaves text as typed. In YAML 1.1, the folder 2020_01 is a number and NO is false."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._max_size = ALIAS_ALLOWANCE + MAX_EXPANSION * len(stream)
        self._extents: dict[int, tuple[int, int]] = {}  # expanded size and depth, by node id
        self._open_node_count = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Measure each node as if its aliases were expanded, which validation would do."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._open_node_count += 1
        _check_depth(self._open_node_count, mark)
        node = super().compose_node(parent, index)
        self._open_node_count -= 1
        if is_alias:
            if id(node) not in self._extents:
                raise _LimitError(None, None, "an alias refers to a value that contains it", mark)
            return node
        size, depth = self._extents[id(node)] = self._measure_node(node)
        _check_depth(depth, mark)
        if size > self._max_size:
            problem = f"aliases expand to more than {self._max_size:,} characters"
            raise _LimitError(None, None, problem, mark)
        return node

    def _measure_node(self, node: Any) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1, 1
        is_mapping = isinstance(node, yaml.MappingNode)
        children = chain.from_iterable(node.value) if is_mapping else node.value
        sizes, depths = zip((1, 0), *(self._extents[id(child)] for child in children), strict=True)
        return sum(sizes), max(depths) + 1

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    problem = f"{key.value} is given twice"
                    raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
                keys.add(key.value)
        return super().construct_mapping(node, deep)


def _check_depth(depth: int, mark: Any) -> None:
    if depth > MAX_DEPTH:
        raise _LimitError(None, None, f"values are nested more than {MAX_DEPTH} deep", mark)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?((0|[1-9]\d{0,2})?\.\d+|\d+(\.\d*)?[eE][-+]?\d+|\d+\.0)|\.nan|\.NaN",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None
    )


def parse(text: str | bytes, source: str) -> Any:
    data = text.encode() if isinstance(text, str) else text
    try:
        return yaml.load(_BARE_PATTERN.sub(rb"\1'\2'", data), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = (
            "Correct the YAML; indent with spaces, and put text that starts with * or % in quotes."
        )
        if isinstance(error, _LimitError):
            remedy = "Use fewer levels of aliases and nesting."
        raise JobError(f"{source}{line}: {error.problem}. {remedy}") from None
    except (ValueError, KeyError, AttributeError) as error:  # from a scalar's constructor
        raise JobError(f"{source} has an invalid value: {error}. Correct it.") from None
    except yaml.YAMLError:
        raise JobError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None


def is_job_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and str(source).lower().endswith((".yaml", ".yml"))


def find_job_file(source: Any) -> Path | None:
    """Return the job file that `source` names, alone or as the only item of a list."""
    source = _unwrap_single(source)
    return Path(source).expanduser() if is_job_file(source) else None


def _unwrap_single(source: Any) -> Any:
    return source[0] if isinstance(source, list | tuple) and len(source) == 1 else source


def make_job(source: Any, overrides: Mapping[str, Any]) -> Job:
    """The job for a job file or for inputs, with `overrides` on top."""
    given = {name: value for name, value in overrides.items() if value is not None}
    if path := find_job_file(source):
        job = Job.of(read_settings(path) | given)
        return _located(job, lambda name: Path.cwd() if name in given else path.absolute().parent)
    return _located(Job.of({"inputs": _unwrap_single(source)} | given), lambda _: Path.cwd())


def read_settings(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST:
            raise JobError(f"{path} is larger than 64 MiB. List inputs with a glob or a catalogue.")
        settings = parse(path.read_bytes(), str(path))
    except OSError as error:
        raise JobError(f"Could not read {path}: {error.strerror}. Check the path.") from None
    if not isinstance(settings, dict):
        raise JobError(f"{path} holds no settings. Write them as lines such as `output: out.zarr`.")
    return {str(name).replace("-", "_"): value for name, value in settings.items()}


def locate(folder: Path, path: str) -> str:
    """Make a path absolute, so that it means the same on every worker."""
    if "://" in path or path.startswith("/vsi") or re.match(r"[A-Z0-9_]{2,}:", path):
        return path  # a URL, or one of GDAL's own names
    return os.path.normpath(folder / Path(path).expanduser())


def locate_model(folder: Path, choice: DetectorChoice) -> DetectorChoice:
    """A model's name may mean a file or a model folder in `folder`."""
    if not isinstance(name := choice.name, str) or "://" in name:
        return choice
    module, colon, attribute = name.rpartition(":")
    files = (module, f"{module}.py") if colon else (name,)
    for path in (Path(locate(folder, file)) for file in files):
        is_model = path.is_file() or (not colon and (path / "config.json").is_file())
        if is_model and name not in DETECTORS:
            return choice.model_copy(update={"name": f"{path}:{attribute}" if colon else str(path)})
    return choice


def locate_export(folder: Path, export: Export) -> Export:
    named = {name: getattr(export, name) for name in ("path", "aoi", "zones")}
    paths = {name: locate(folder, path) for name, path in named.items() if isinstance(path, str)}
    assets = tuple(locate(folder, asset) for asset in export.assets)
    return export.model_copy(update={**paths, "assets": assets})


def _located(job: Job, folder_of: Callable[[str], Path]) -> Job:
    inputs = tuple(
        item.model_copy(update={"path": locate(folder_of("inputs"), item.path)})
        if isinstance(item, PathInput)
        else item
        for item in job.inputs
    )
    located: dict[str, Any] = {"inputs": inputs}
    for setting in ("output", "aoi"):
        if isinstance(path := getattr(job, setting), str):
            located[setting] = locate(folder_of(setting), path)
    located["align"] = _located_align(folder_of("align"), job.align)
    located["exports"] = tuple(locate_export(folder_of("exports"), one) for one in job.exports)
    located["detector"] = locate_model(folder_of("detector"), job.detector)
    return job.model_copy(update=located)


def _located_align(folder: Path, choice: AlignChoice) -> AlignChoice:
    located = {}
    for option in ("reference", "weights", "model", "refiner"):
        if name := getattr(choice, option):
            path = locate(folder, name)
            may_be_id = option in ("model", "refiner") and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
            located[option] = name if may_be_id and not Path(path).exists() else path
    return choice.model_copy(update=located)
