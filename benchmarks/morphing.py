"""The morphing paper's table: `python -m benchmarks.morphing [DATA] [--refiner DIR] [...]`.

LEVIR tiles are moved as in `benchmarks.rotation`, aligned by `raycd.align`, and compared by the
default detector. Bridges and matchers run as in the paper, on every pair and with no first try,
except in the rows that say otherwise. Rows whose weights are not given are not measured.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from PIL import Image
from scipy.ndimage import map_coordinates

import raycd
from benchmarks import moved
from benchmarks.rotation import tiles

TILES = "levir-cd-256"
TURN = np.pi / 2


def rows(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any] | None]]:
    paper = {"everywhere": True}
    roma = options.roma and {"matcher": "roma", "weights": options.roma}
    morph = options.diffusion and {"bridge": "morph", "model": options.diffusion}
    for name in ("none", "auto", "match"):
        yield f"`{name}`", {"name": name}
    yield "`match`, then SIFT as a second try", {"name": "match", "matcher": "sift"}
    yield "No bridge, SIFT", paper | {"matcher": "sift"}
    yield "No bridge, RoMa", roma and paper | roma
    yield "Cross-fade, tie points", paper | {"bridge": "fade"}
    yield "Cross-fade, RoMa", roma and paper | roma | {"bridge": "fade"}
    yield "Morph, tie points", morph and paper | morph
    yield "Morph, RoMa", morph and roma and paper | morph | roma


def measure(pairs: list[moved.Pair], labels: dict[str, np.ndarray], align: dict[str, Any]) -> str:
    errors, seconds, counts = [], [], np.zeros(2)
    for seed, pair in enumerate(pairs):
        truth = moved.similarity(pair.after.shape, seed)
        before, after = pair.before.numpy(), moved.move(pair.after, truth)[0].numpy()
        shift, start = np.zeros_like(truth), time.perf_counter()
        if align != {"name": "none"}:
            fit = raycd.align(before, after, align=align).compute(scheduler="synchronous")
            shift, after = fit["shift"].values, fit.aligned.values
        seconds.append(time.perf_counter() - start)
        errors.append(moved.error(torch.from_numpy(shift), truth))
        if seed < len(labels):
            counts += overlap(before, after, labels[pair.name])
    f1 = f"{200 * counts[0] / counts[1]:.1f}" if labels else "-"
    error = f"{statistics.mean(errors):.1f} ({statistics.median(errors):.1f})"
    return f"{error} | {f1} | {statistics.mean(seconds):.2f}"


def overlap(before: np.ndarray, after: np.ndarray, label: np.ndarray) -> tuple[int, int]:
    """The hits, and the changed pixels of both masks. What left the frame counts as missed."""
    after = np.where((after == 0).all(axis=0), np.nan, after)
    stack = xr.DataArray(
        np.stack([before, after]) / 255, {"band": list(moved.BANDS)}, ("time", "band", "y", "x")
    )
    change = raycd.detect(stack, align="none").change.values[0] == 1
    return (change & label).sum(), change.sum() + label.sum()


def series(data: Path) -> None:
    """Pairs have no dates in between, so that bridge gets a real series which turns steadily."""
    folder = data / "s2-slovenia-series/TestEOPatch"
    clear = ~np.load(folder / "mask/CLM.npy").any((1, 2, 3))
    ndvi = np.load(folder / "data/NDVI.npy")[clear, ..., 0][::4]
    place = torch.complex(*moved.positions(ndvi.shape))
    dates, truths = [], []
    for image, turn in zip(ndvi, np.exp(1j * np.linspace(0, TURN, len(ndvi))), strict=True):
        there, back = ((place - place.mean()) * complex(t) + place.mean() for t in (turn, 1 / turn))
        dates.append([map_coordinates(image, [back.imag, back.real], order=1, cval=np.nan)])
        truths.append(torch.stack([(there - place).real, (there - place).imag]))
    stack = xr.DataArray(np.array(dates), dims=("time", "band", "y", "x"))
    print(f"\n| {len(dates)} dates that turn by 90 degrees in all | Mean error |\n|---|---|")
    for bridge in (None, "fade", "dates"):
        align = {"name": "match", "bridge": bridge}
        cube = raycd.detect(stack, dates=range(2001, 2001 + len(dates)), align=align)
        shifts = (moved.dense(torch.from_numpy(s), ndvi.shape) for s in cube["shift"].values)
        error = statistics.mean(map(moved.error, shifts, truths[1:]))
        print(f"| `match`, bridge: {bridge} | {error:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=moved.DATA)
    parser.add_argument("--refiner", help="a folder from benchmarks.refiner or raycd train")
    parser.add_argument("--diffusion", help="a Stable Diffusion folder or id")
    parser.add_argument("--roma", help="RoMa's weights")
    parser.add_argument("--draws", type=int, default=5, help="movements of each labelled tile")
    parser.add_argument("--others", action="store_true", help="use tiles of the scenes kept out")
    options = parser.parse_args()
    if options.others:
        pairs, labels = list(tiles(list(moved.levir(options.data))[1::2])), {}
    else:
        pairs = list(moved.levir(options.data, TILES)) * options.draws
        paths = options.data.glob(f"{TILES}/label/*.png")
        labels = {path.stem: np.array(Image.open(path).convert("L")) > 0 for path in paths}

    print("| | Error: mean (median) | F1 | Seconds | With the refiner: error | F1 | Seconds |")
    print("|---" * 7 + "|")
    for title, align in rows(options):
        refined = align and options.refiner and align | {"refiner": options.refiner}
        cells = (measure(pairs, labels, a) if a else "not measured | | " for a in (align, refined))
        print("|", " | ".join([title, *cells]), "|", flush=True)
    series(options.data)


if __name__ == "__main__":
    main()
