"""Files are made aside, and reach their place only when the whole export is done."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from raycd.core.errors import JobError, RaycdError, StoreError
from raycd.cube.store import Store
from raycd.products.request import written_twice
from raycd.storage import Access


@dataclass(frozen=True)
class Staging:
    scratch: Path  # a folder for anything, which is removed afterwards
    access: Access
    overwrite: bool
    taken: Collection[str]  # by the job's other exports
    check_target: Callable[[str], None]  # raises for a file that must not be replaced
    files: dict[str, Path] = field(default_factory=dict)

    def file(self, target: str) -> Path:
        """Where to write what will become `target`. Ask before the work, as it may be refused."""
        if target in self.taken:
            raise written_twice(target)
        store, name = place(target, self.access)
        if store.is_local and Path(target).is_dir():
            raise JobError(f"{target} is a folder. Name a file.")
        self.check_target(target)
        if not self.overwrite and store.exists(name):
            raise JobError(f"{target} exists. Choose another name, or replace it with --overwrite.")
        (folder := self.scratch / f"file-{len(self.files)}").mkdir()
        return self.files.setdefault(target, folder / name)

    def publish(self) -> None:
        """The first file goes last, since it may point to the others."""
        for target, path in reversed(self.files.items()):
            store, name = place(target, self.access)
            store.move_in(name, path)


def place(target: str, access: Access) -> tuple[Store, str]:
    """A file's folder, and its name there."""
    name = PurePosixPath(target).name
    return Store.at(target.removesuffix(name), access), name


@contextmanager
def staging(
    target: str,
    access: Access,
    overwrite: bool,
    taken: Collection[str],
    check_target: Callable[[str], None],
) -> Iterator[Staging]:
    # On the target's own disk, so that a file can be moved into place in one step.
    near = None if "://" in target else next(p for p in Path(target).parents if p.is_dir())
    try:
        with tempfile.TemporaryDirectory(prefix=".raycd-", dir=near) as scratch:
            yield Staging(Path(scratch), access, overwrite, taken, check_target)
    except OSError as error:
        if isinstance(error, RaycdError):
            raise
        raise StoreError(
            f"Could not write {target}: {error.strerror or error}. Check the path and the space."
        ) from error
