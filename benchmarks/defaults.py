"""The default job beside another checkout's: python -m benchmarks.defaults CHECKOUT [ARCHIVE...]

CHECKOUT is a directory with an older `raycd` package, as `git worktree add` makes it. Times are of
whole processes. Bytes are those that the process reads while it runs the job, over the archive's.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.archives import ARCHIVES
from benchmarks.measure import Measured, measure

LARGE_ARCHIVES = ("shifted", "scene", "thin", "coast", "cloudy", "striped", "warped")
# Runs the command line, and then prints how many bytes the process has read.
COUNTING_SCRIPT = """
import atexit, psutil, runpy
atexit.register(lambda: print(psutil.Process().io_counters().read_chars))
runpy.run_module("raycd", run_name="__main__")
"""


def run_defaults(checkout: Path, archive: str, paths: list[Path]) -> Measured:
    flags = [f"--mask={json.dumps({'band': 5, 'values': [1]})}"] if archive == "cloudy" else []
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-P", "-c", COUNTING_SCRIPT, "run", *paths, *flags]
        return measure(
            [*command, "-o", f"{directory}/cube.zarr"], os.environ | {"PYTHONPATH": str(checkout)}
        )


def format_row(archive: str, checkout: Path, directory: Path) -> str:
    paths = ARCHIVES[archive].files(directory)
    floor = float(measure([sys.executable, "-m", "benchmarks.floor", "decode", *paths]).stdout)
    old, new = (
        run_defaults(root, archive, paths) for root in (checkout, Path(__file__).parents[1])
    )
    size = sum(path.stat().st_size for path in paths)
    old_read, new_read = (int(run.stdout.split()[-1]) / size for run in (old, new))
    cells = [
        archive,
        f"{new.seconds:.1f} ({old.seconds:.1f})",
        f"{old.seconds / new.seconds:.1f}x",
        f"{new.seconds / floor:.1f}x",
        f"{new.gigabytes:.1f} ({old.gigabytes:.1f})",
        f"{new_read:.2f} ({old_read:.2f})",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("archives", nargs="*", default=LARGE_ARCHIVES)
    parser.add_argument(
        "--directory", type=Path, default=Path(tempfile.gettempdir(), "raycd-benchmarks")
    )
    options = parser.parse_args()
    print("| Input | Seconds (old) | Speed-up | Over decoding | GB (old) | Bytes read (old) |")
    print("|---" * 6 + "|")
    for name in options.archives:
        print(format_row(name, options.checkout.resolve(), options.directory), flush=True)
