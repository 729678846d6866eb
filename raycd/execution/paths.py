"""The local paths that every node of a job must see."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from raycd.core.errors import JobError


@dataclass(frozen=True)
class LocalPaths:
    descriptions: dict[str, str]  # a path that must exist, and what to call it

    def check_visible(self, node: str) -> None:
        self.refuse_missing([path for path in self.descriptions if not Path(path).exists()], node)

    def refuse_missing(self, missing: list[str], node: str) -> None:
        if missing:
            raise JobError(
                f"{self.descriptions[missing[0]]} is a local path that the node {node} cannot see. "
                "Put it in a bucket, or on a disk that every node mounts at the same place."
            )
