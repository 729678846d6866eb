"""Measures `align: match` on LEVIR tiles: `python -m benchmarks.rotation [DATA] [--draws N]`.

The second image of each pair is turned within 20 degrees, scaled by 0.90 to 1.15 and moved within
16 px, and its empty corners are left black and unmasked. The error is the mean end-point error in
pixels, with a refusal counted as no correction. It is plain: it includes the offset that each pair
has as published, which is 2 to 3 px.
"""

import argparse
import statistics
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch

from benchmarks import moved
from benchmarks.alignment import ours
from benchmarks.moved import Pair

TILE = 256


def tiles(scenes: list[Pair]) -> Iterator[Pair]:
    for scene in scenes:
        for y, x in product(*(range(0, n - TILE + 1, TILE) for n in scene.before.shape[1:])):
            window = ..., slice(y, y + TILE), slice(x, x + TILE)
            yield Pair(f"{scene.name}_{y}_{x}", scene.before[window], scene.after[window])


def report(title: str, pairs: list[Pair]) -> None:
    errors, refusals, seconds = [], 0, 0.0
    for seed, pair in enumerate(pairs):
        truth = moved.similarity(pair.after.shape, seed)
        after, clear = moved.move(pair.after, truth)
        field, taken = ours(pair.before, after, torch.ones_like(clear), "match")
        refusals, seconds = refusals + (not field.any()), seconds + taken
        errors.append([moved.error(0 * truth, truth), moved.error(field, truth)])
    cells = (
        f"{statistics.mean(column):.1f} ({statistics.median(column):.1f})"
        for column in zip(*errors, strict=True)
    )
    count = len(pairs)
    print(title, count, *cells, f"{refusals / count:.0%}", f"{seconds / count:.2f}", sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=moved.DATA)
    parser.add_argument("--draws", type=int, default=5, help="movements of each labelled tile")
    options = parser.parse_args()
    scenes = list(moved.levir(options.data))
    print("Mean (median) px | Pairs | None | match | Refused | CPU s a pair")
    report("Labelled tiles", list(moved.levir(options.data, "levir-cd-256")) * options.draws)
    report("Tiles of the scenes tuned on", list(tiles(scenes[::2])))
    report("Tiles of the other scenes", list(tiles(scenes[1::2])))


if __name__ == "__main__":
    main()
