"""Trains a refiner and scores it: `python -m benchmarks.refiner FOLDER [--minutes N]`.

It learns from five LEVIR-CD pairs, with no labels. The tiles that it is scored on are moved as in
`benchmarks.rotation`, and none is cut from those five. The error is the mean end-point error in
pixels, whatever the certainty. It is plain: it includes the offset of each pair as published.
"""

import argparse
import logging
import statistics
import time
from pathlib import Path

import torch

import raycd
from benchmarks import moved
from benchmarks.moved import Pair
from benchmarks.rotation import tiles
from raycd.jobfile import parse

VALIDATION = "test_2"  # two of the labelled tiles are cut from it, so it is not trained on

ALIGNERS = ("match", "auto", "none")


def report(folder: Path, pairs: list[Pair], aligner: str) -> str:
    """Through `raycd.align`, without the refiner and with it."""
    errors, seconds = [], 0.0
    for seed, pair in enumerate(pairs):
        truth = moved.similarity(pair.after.shape, seed)
        images = pair.before.numpy(), moved.move(pair.after, truth)[0].numpy()
        given = 0 * truth if aligner == "none" else found(images, {"name": aligner})
        began = time.process_time()
        refined = found(images, {"name": aligner, "refiner": str(folder)})
        seconds += time.process_time() - began
        errors.append([moved.error(flow, truth) for flow in (given, refined)])
    columns = list(zip(*errors, strict=True))
    cells = [f"{statistics.mean(c):.2f} ({statistics.median(c):.2f})" for c in columns]
    cells.append(f"{1 - sum(columns[1]) / sum(columns[0]):.0%}")
    return " | ".join([*cells, f"{seconds / len(pairs):.2f}"])


def found(images: tuple, align: dict[str, str]) -> torch.Tensor:
    shift = raycd.align(*images, align=align)["shift"]
    return torch.tensor(shift.compute(scheduler="synchronous").values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="A refiner that is there is only scored.")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--model", default="refiner", help="As in a config.")
    parser.add_argument("--window", type=int, help="As in a config.")
    parser.add_argument("--input", choices=ALIGNERS, action="append", help="default: all")
    parser.add_argument("--data", type=Path, default=moved.DATA)
    options = parser.parse_args()
    scenes = list(moved.levir(options.data))
    logging.basicConfig(format="%(message)s")
    if not (options.output / "config.json").exists():
        logging.getLogger("raycd").setLevel(logging.INFO)
        run = raycd.train(
            model=parse(options.model, "--model"),
            data=options.data / "levir-cd",
            exclude=[scene.name for scene in scenes[1::2]],
            validation=VALIDATION,
            output=options.output,
            max_minutes=options.minutes,
            window=options.window,
        )
        print(f"{run.steps} steps on {', '.join(run.training_scenes)}: {run.validation}")
    logging.getLogger("raycd").setLevel(logging.ERROR)
    sets = {
        "Other LEVIR scenes": list(tiles(scenes[1::2])),
        "Labelled LEVIR tiles": list(moved.levir(options.data, "levir-cd-256")) * 5,
        "SZTAKI": list(tiles(list(moved.sztaki(options.data))))[1::2],
        "OSCD": list(tiles(list(moved.oscd(options.data))))[1::2],
    }
    print("Tiles | Pairs | Input | Mean (median) px | Refined | Lower by | CPU s a pair")
    for title, pairs in sets.items():
        for name in options.input or ALIGNERS:
            print(
                title, len(pairs), name, report(options.output, pairs, name), sep=" | ", flush=True
            )


if __name__ == "__main__":
    main()
