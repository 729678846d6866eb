"""Measures what history is worth on a real series: `python -m benchmarks.series [DATA]`.

Synthetic clearings are planted in the forest of eo-learn's Sentinel-2 NDVI series of Slovenia
(Sinergise, from Copernicus data), which keeps its own cloud mask. A cleared pixel is found if it is
reported on the first date that shows it. Every other report is an alarm, except on that date within
a pixel of the clearing. The series has no labels, so mowing and real felling are alarms too.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr

import raycd
from benchmarks.moved import DATA

FOREST = 2  # in the series' land cover
CLEARINGS, SIDE = 12, 7
LEFT = 0.35  # of the forest's NDVI once it is cleared


@dataclass(frozen=True)
class Planted:
    stack: xr.DataArray
    due: np.ndarray  # bool (step, y, x): where a clearing is first seen
    near: np.ndarray  # the same, and a pixel around


@dataclass(frozen=True)
class Score:
    found: float  # of the cleared pixels
    alarms: float  # of the other answers


def planted(data: Path, seed: int, left: float = LEFT) -> Planted:
    folder = data / "s2-slovenia-series/TestEOPatch"
    times = np.array(json.loads((folder / "timestamps.json").read_text()), "datetime64[D]")
    times, kept = np.unique(times, return_index=True)
    ndvi = np.load(folder / "data/NDVI.npy")[kept, ..., 0]
    cloud = np.load(folder / "mask/CLM.npy")[kept, ..., 0] > 0
    free = np.load(folder / "mask_timeless/LULC.npy")[..., 0] == FOREST
    due, near = np.zeros((2, *ndvi.shape), bool)

    random = np.random.default_rng(seed)
    for _ in range(CLEARINGS):
        fits = np.lib.stride_tricks.sliding_window_view(free, (SIDE + 2, SIDE + 2)).all((2, 3))
        top, start = random.choice(np.argwhere(fits))
        around = np.s_[top : top + SIDE + 2, start : start + SIDE + 2]
        own = np.s_[top + 1 : top + SIDE + 1, start + 1 : start + SIDE + 1]
        free[around] = False
        date = random.integers(8, len(times) - 8)
        clear = ~cloud[date:, *own]
        ndvi[date:, *own] *= np.where(clear, left, 1)
        due[date:, *own] = clear & (clear.cumsum(axis=0) == 1)
        near[:, *around] = due[:, *own].any(axis=(1, 2))[:, None, None]
    coordinates = {"time": times, "cloud": (("time", "y", "x"), cloud)}
    stack = xr.DataArray(ndvi[:, None], coordinates, ("time", "band", "y", "x"))
    return Planted(stack, due[1:], near[1:])


def score(series: Planted, **args: int) -> Score:
    detector = {"name": "spectral", "args": args}
    change = raycd.detect(series.stack, detector=detector, align="none").change.values
    return Score(float(np.mean(change[series.due] == 1)), float(np.nanmean(change[~series.near])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=DATA)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    print("| NDVI left | History | Found at the right date | Alarms elsewhere |\n|---|---|---|---|")
    for left in (0.2, LEFT, 0.5):
        plantings = [planted(options.data, seed, left) for seed in range(options.seeds)]
        for name, args in ("without", {"history": 1}), ("with", {}):
            scores = [score(series, **args) for series in plantings]
            found, alarms = np.mean([(each.found, each.alarms) for each in scores], axis=0)
            print(f"| {left:.0%} | {name} | {found:.1%} | {alarms:.2%} |")


if __name__ == "__main__":
    main()
