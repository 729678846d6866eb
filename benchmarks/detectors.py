"""F1 without labels, against the classic methods: python -m benchmarks.detectors --help"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
from PIL import Image

import raycd
from benchmarks import baselines
from benchmarks.moved import DATA
from raycd import display
from raycd.jobfile import make_job
from raycd.settings import Storage
from raycd.storage import Access
from raycd.training.datasets import LabelledPair, find_pairs
from raycd.training.labels import pair_labels
from raycd.training.metrics import Counts, Evaluation, stored
from raycd.training.pairs import score_pairs

LOCAL = Access(Storage())
FOLDERS = {
    "oscd": "oscd",
    "levir": "levir-cd",
    "levir-256": "levir-cd-256",
    "szada": "sztaki/Szada",
    "taizhou": "landsat-pairs/Taizhou",
}
EXCLUDED = {"oscd": ("abudhabi", "hongkong", "saclay_e")}  # their two dates differ in grid
BANDS = {"oscd": ("blue", "green", "red", "nir")}
BASELINES = {"cva": baselines.cva, "ir-mad": baselines.ir_mad}
METHODS = (*BASELINES, "spectral", "features", "auto")


def pairs_of(dataset: str, data: Path, scratch: Path) -> list[LabelledPair]:
    folder = (data / FOLDERS[dataset]).resolve()
    if dataset != "taizhou":
        return find_pairs(str(folder), LOCAL, exclude=EXCLUDED.get(dataset, ()))
    changed, unchanged = (
        np.array(Image.open(folder / name).convert("L")) > 0
        for name in ("change.bmp", "unchanged.bmp")
    )
    truth = np.select([changed, unchanged], [1, 0], 255).astype(np.uint8)
    Image.fromarray(truth).save(label := scratch / "taizhou.png")
    return [LabelledPair("taizhou", str(folder / "2000TM"), str(folder / "2003TM"), str(label))]


def score_baseline(
    distance: Callable[..., np.ndarray], pairs: Sequence[LabelledPair], bands: Sequence[str] | None
) -> Evaluation:
    """Each pair is taken as published, and cut by Otsu. That cut stands for a confidence of 0.5."""
    counts = {}
    for pair, label in zip(pairs, pair_labels(pairs, LOCAL), strict=True):
        found = distance(*raycd.open_stack([pair.before, pair.after], bands=bands).values)
        cut = baselines.otsu(found)
        counts[pair.name] = Counts.of(label.read(), stored(found / (found + cut)), found > cut)
    return Evaluation.of(counts, {})


def score(method: str, pairs: Sequence[LabelledPair], dataset: str, align: str) -> Evaluation:
    bands = BANDS.get(dataset)
    if method in BASELINES:
        return score_baseline(BASELINES[method], pairs, bands)
    settings = {"detector": method, "bands": bands, "align": align}
    return score_pairs(pairs, make_job(pairs[0].before, settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=DATA)
    parser.add_argument("--datasets", nargs="+", choices=FOLDERS, default=list(FOLDERS))
    parser.add_argument("--methods", nargs="+", default=METHODS, help="Baselines or detectors.")
    parser.add_argument("--scenes", nargs="+", default=["*"], help="Globs for the pairs' names.")
    parser.add_argument("--align", default="auto", help="For the detectors.")
    parser.add_argument("--per-scene", action="store_true", help="Print every score of each pair.")
    options = parser.parse_args()

    print(
        "| F1 | " + " | ".join(options.methods) + " |\n|---" + "|---" * len(options.methods) + "|"
    )
    details = []
    for dataset in options.datasets:
        with tempfile.TemporaryDirectory() as scratch:
            pairs = [
                pair
                for pair in pairs_of(dataset, options.data, Path(scratch))
                if any(fnmatch(pair.name, glob) for glob in options.scenes)
            ]
            if not pairs:
                continue
            row = {name: score(name, pairs, dataset, options.align) for name in options.methods}
        figures = " | ".join(f"{100 * scores.f1:.1f}" for scores in row.values())
        print(f"| {dataset} | {figures} |", flush=True)
        for method, scores in row.items():
            if options.per_scene:
                details.append(f"{dataset}, {method}\n{display.evaluation(scores)}")
            elif method not in BASELINES:
                details.append(f"{dataset}, {method}\n{display.reliability(scores.reliability)}")
    print("", *details, sep="\n\n")


if __name__ == "__main__":
    main()
