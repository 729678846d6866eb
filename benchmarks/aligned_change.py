"""What alignment is worth to the default detector: python -m benchmarks.aligned_change [DATA]"""

from __future__ import annotations

import sys
from pathlib import Path

import raycd
from benchmarks.detectors import EXCLUDED, FOLDERS
from benchmarks.moved import DATA

CASES = [(moving, align) for moving in (False, True) for align in ("none", "auto")]
SETS = {"OSCD": ("oscd", 8), "SZTAKI": ("szada", 24), "LEVIR": ("levir", 24)}  # and the move


def scores(name: str, data: Path, detector: str = "auto") -> dict[tuple[bool, str], float]:
    """Pooled F1 on red, green and blue, by whether the pairs were moved, and by aligner."""
    dataset, move = SETS[name]
    settings = {"detector": detector, "bands": "red,green,blue", "exclude": EXCLUDED.get(dataset)}

    def f1(moving: bool, align: str) -> float:
        folder = data / FOLDERS[dataset]
        return raycd.evaluate(folder, align=align, move=move if moving else None, **settings).f1

    return {case: 100 * f1(*case) for case in CASES}


if __name__ == "__main__":
    print("| F1 | As published | Aligned | Moved | Moved and aligned | Won back |")
    print("|---|---|---|---|---|---|")
    for name in SETS:
        published, _, lost, won = f1 = list(scores(name, Path(*sys.argv[1:] or [DATA])).values())
        figures = " | ".join(f"{score:.1f}" for score in f1)
        print(f"| {name} | {figures} | {(won - lost) / (published - lost):.0%} |", flush=True)
