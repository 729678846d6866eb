"""Where stages keep their results between runs: in the cube, or in memory for a lazy cube."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol


class RecordStore(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None: ...

    def keys(self, directory: str, /) -> list[str]: ...

    def delete(self, keys: Sequence[str]) -> None: ...


@dataclass(frozen=True)
class MemoryRecords:
    """A `RecordStore`."""

    records: dict[str, bytes] = field(default_factory=dict)

    def get(self, key: str) -> bytes | None:
        return self.records.get(key)

    def put(self, key: str, data: bytes) -> None:
        self.records[key] = data

    def keys(self, directory: str, /) -> list[str]:
        return [key for key in list(self.records) if key.startswith(f"{directory}/")]

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.records.pop(key, None)
