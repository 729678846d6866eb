"""The weights of matchers, in the files that their authors publish."""

from __future__ import annotations

import hashlib
import os
import warnings
import zipfile
from dataclasses import dataclass
from functools import cache
from http.client import HTTPException
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from raycd.core.errors import JobError


@dataclass(frozen=True)
class Published:
    """A checkpoint as its authors publish it, which is known by the shape of one of its tensors."""

    model: str
    url: str
    key: str
    shape: tuple[int, ...]
    setting: str  # the one that names a copy

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def cached(self) -> Path:
        """Where romatch and kornia keep it too."""
        return Path(torch.hub.get_dir(), "checkpoints", self.name)

    def error(self, fact: str) -> JobError:
        return JobError(f"{fact}. {self.setting}")

    def find(self, weights: str | Path | None) -> Checkpoint:
        """In a file or a folder, or else in the torch hub cache, to which it is downloaded."""
        path = self._fetch() if weights is None else Path(weights).expanduser().absolute()
        path = path / self.name if path.is_dir() else path
        self.read(path)
        return Checkpoint(self, path, sha256(path), weights is None)

    def read(self, path: Path) -> dict[str, Tensor]:
        """Mapped if its format allows, so that a look is cheap and actors share the memory."""
        if not path.is_file():
            raise self.error(f"{self.model}'s weights are not at {path}")
        try:
            with warnings.catch_warnings(action="ignore"):  # of what is odd in a damaged file
                state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:  # whatever the unpickler trips over
            raise self.error(f"{path} is damaged, or is no PyTorch file of weights") from error
        state = state.get("state_dict", state) if isinstance(state, dict) else {}
        state = {str(key).removeprefix("matcher."): value for key, value in state.items()}
        tensors = all(isinstance(value, Tensor) for value in state.values())
        if not tensors or self.key not in state or state[self.key].shape != self.shape:
            raise self.error(f"{path} does not hold {self.model}'s weights")
        return state

    def _fetch(self) -> Path:
        path = self.cached
        if path.is_file():
            return path
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            raise self.error(f"{path} is missing, and HF_HUB_OFFLINE forbids downloading it")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):  # the actors of a node all start at once
                if not path.is_file():
                    torch.hub.download_url_to_file(self.url, str(path), progress=False)
        except (OSError, HTTPException) as error:
            raise self.error(f"{self.name} could not be downloaded ({error})") from error
        return path


@dataclass(frozen=True)
class Checkpoint:
    """A copy that the driver found."""

    of: Published
    path: Path
    digest: str
    downloaded: bool  # so another node may download it too

    def state(self) -> dict[str, Tensor]:
        here = self.of.find(None if self.downloaded and not self.path.is_file() else self.path)
        if here.digest != self.digest:
            raise JobError(
                f"{here.path} is not the file that the job started with. "
                "Put the same weights on every node, and run the job again."
            )
        return self.of.read(here.path)


def sha256(path: Path) -> str:
    """A file of gigabytes is read once, until it changes."""
    stat = path.stat()
    return _sha256(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@cache
def _sha256(path: Path, *stamp: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
