"""What fewer bits do to the masks: python -m benchmarks.precision DETECTOR [DETECTOR...]

A detector is `features`, or a folder from `benchmarks.training`, which keeps these pairs out.
"""

import sys

import numpy as np
from PIL import Image

import raycd
from benchmarks.moved import DATA
from benchmarks.training import KEPT_OUT

NAMES = [f"{scene}.png" for scene in KEPT_OUT.split(",")]


def masks(detector: str, precision: str) -> np.ndarray:
    job = {"detector": detector, "precision": precision, "align": "none"}
    pairs = ([DATA / "levir-cd" / date / name for date in "AB"] for name in NAMES)
    return np.stack([raycd.detect(pair, **job).change.values[0] == 1 for pair in pairs])


if __name__ == "__main__":
    truth = (
        np.stack([Image.open(DATA / "levir-cd/label" / name).convert("L") for name in NAMES]) > 0
    )
    print("| Detector | Precision | F1 | Pixels that agree with fp32 |\n|---|---|---|---|")
    for detector in sys.argv[1:]:
        found = {precision: masks(detector, precision) for precision in ("fp32", "bf16", "int8")}
        for precision, mask in found.items():
            f1 = 200 * (mask & truth).sum() / (mask.sum() + truth.sum())
            print(f"| {detector} | {precision} | {f1:.2f} | {(mask == found['fp32']).mean():.2%} |")
