"""raycd against the dask peer and the floor, as whole processes, start-up included.

python -m benchmarks.main_job [--folder DIR] [--repeat N] [JOB...]
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.imagery import archive
from benchmarks.measure import Measured, measure


@dataclass(frozen=True)
class Case:
    model: str
    dates: int
    side: int
    bands: int
    dtype: str
    peer_chunk: int
    peer_depth: int


CASES = {
    "network": Case("siamese", 12, 3584, 3, "uint8", 448, 32),  # windows of 512, overlap 64
    "difference": Case("difference", 4, 8192, 4, "uint16", 2048, 32),
    "difference-long": Case("difference", 32, 8192, 4, "uint16", 2048, 32),
}


def compare(case: Case, folder: Path, repeat: int) -> None:
    files = archive(folder, case.dates, case.side, case.bands, case.dtype)
    python, output = [sys.executable, "-m"], folder / "out.zarr"
    ours = [*python, "raycd", "run", *files, "-o", output, "--json"]
    ours += ["--detector", f"benchmarks.models:{case.model}", "--align", "none"]
    peer = [*python, "benchmarks.peer", case.model, case.peer_chunk]
    commands = {"dask peer": [*peer, case.peer_depth, output, *files]}
    if case.model == "siamese":
        commands["raycd, nothing cached"] = ours
        floor = ["model", case.dates, case.side]
    else:
        commands["dask peer, no overlap"] = [*peer, 0, output, *files]
        floor = ["decode", *files]
    commands |= {"raycd": ours, "raycd --engine ray": [*ours, "--engine", "ray"]}

    runs: dict[str, list[Measured]] = {name: [] for name in commands}
    floors = []
    for _ in range(repeat):
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {"RAYCD_CACHE": cache}
            for name, command in commands.items():
                shutil.rmtree(output, ignore_errors=True)
                runs[name].append(measure(command, env))
            floors.append(float(measure([*python, "benchmarks.floor", *floor], env).stdout))

    pairs = (case.dates - 1) * case.side**2 / 1e6
    seconds = {name: statistics.median(run.seconds for run in runs[name]) for name in runs}
    print("| | Seconds | Mpx-pairs/s | Against the peer | Peak GB |\n|---|---|---|---|---|")
    for name, took in [*seconds.items(), (f"{floor[0]} alone", statistics.median(floors))]:
        memory = f"{max(run.gigabytes for run in runs[name]):.2f}" if name in runs else ""
        ratio = seconds["dask peer"] / took
        print(f"| {name} | {took:.1f} | {pairs / took:.3g} | {ratio:.2f}x | {memory} |")
    for name in ("raycd", "raycd --engine ray"):
        summary = json.loads(runs[name][-1].stdout)
        print(f"\n{name}: {summary['workers']} workers ({summary['engine']}), {summary['seconds']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=", ".join(CASES))
    parser.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir(), "raycd-benchmarks")
    )
    parser.add_argument("--repeat", type=int, default=1)
    arguments = parser.parse_args()
    for job in arguments.jobs or CASES:
        print(f"\n## {job}: {CASES[job]}\n", flush=True)
        compare(CASES[job], arguments.folder, arguments.repeat)
