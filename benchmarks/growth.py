"""Ten times the area, and ten times the dates: python -m benchmarks.growth FOLDER [DETECTOR...]

Each figure is a whole run of the command. The aim is 10.5 times the time and 1.25 times the memory.
"""

from __future__ import annotations

import math
import sys
import tempfile
from pathlib import Path

from benchmarks.imagery import archive
from benchmarks.measure import Measured, measure

DETECTORS = {"default": [], "model": ["--detector", "benchmarks.models:difference"]}
CASES = {  # the base and ten times as much, as (dates, side)
    "area": ((2, 4608), (2, round(4608 * math.sqrt(10)))),
    "dates": ((30, 512), (300, 512)),
}


def run(folder: Path, dates: int, side: int, options: list[str]) -> Measured:
    paths = archive(folder, dates, side, 4, "uint16")
    with tempfile.TemporaryDirectory(dir=folder) as output:
        return measure([sys.executable, "-m", "raycd", "run", *paths, "-o", output, *options])


if __name__ == "__main__":
    for detector in sys.argv[2:] or DETECTORS:
        for case, sizes in CASES.items():
            options = DETECTORS[detector]
            base, large = (run(Path(sys.argv[1]), *size, options) for size in sizes)
            figures = (
                f"{name} {getattr(base, name):.2f} to {getattr(large, name):.2f} "
                f"(x {getattr(large, name) / getattr(base, name):.2f})"
                for name in ("seconds", "cpu_seconds", "gigabytes")
            )
            print(f"{detector}, {case}: {', '.join(figures)}", flush=True)
