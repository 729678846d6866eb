"""Train on nine LEVIR-CD pairs, and score on others: python -m benchmarks.training --help"""

import argparse
import logging
from pathlib import Path
from statistics import fmean

import raycd
from benchmarks.moved import DATA
from raycd.jobfile import parse

KEPT_OUT = "test_2,test_4,test_7"  # the crops come from two of these, and from seven other scenes


def scores(folder, data=DATA, **args):
    """F1 and the error of confidences above 0.1, on the pairs kept out and on the crops."""
    detector = {"name": str(folder), "args": args}
    for name, scenes in ("levir-cd", KEPT_OUT), ("levir-cd-256", None):
        found = raycd.evaluate(data / name, scenes=scenes, detector=detector)
        rows = [row for row in found.reliability if row.low >= 0.1]
        errors = [abs(row.confidence - row.changed) for row in rows]
        mean = fmean(errors, [row.pixels for row in rows])
        yield f"{name}: F1 {100 * found.f1:.1f}, off by {mean:.2f} (at worst {max(errors):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="As in a config, such as '{name: fm-changenet, flow: 0}'.")
    parser.add_argument("minutes", type=float)
    parser.add_argument("output", type=Path, help="A model that is there is only scored.")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--settings", default="{}", help="More of the config, in YAML.")
    parser.add_argument("--args", default="{}", help="For scoring, such as '{steps: 10}'.")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("raycd").setLevel(logging.INFO)
    if not (options.output / "config.json").exists():
        run = raycd.train(
            parse(options.settings, "--settings"),
            model=parse(options.model, "model"),
            data=options.data / "levir-cd",
            exclude=KEPT_OUT,
            output=options.output,
            max_minutes=options.minutes,
        )
        print(f"{run.steps} steps; F1 {100 * run.validation.f1:.1f} on {run.validation_scenes}")
    logging.getLogger("raycd").setLevel(logging.ERROR)
    print(*scores(options.output, options.data, **parse(options.args, "--args")), sep="\n")


if __name__ == "__main__":
    main()
