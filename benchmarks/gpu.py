"""Steady rates of whole jobs on a GPU host: python -m benchmarks.gpu ARCHIVE_DIRECTORY [ROW...]

Run it in the bundle of `../shared/tools/gpu`, which has the archives, the model and the peer. Each
row runs on a short and a long stack. The steady rate is from their difference, and the start-up is
what that leaves of the short run. Weights are random, so the figures are timings only.
"""

from __future__ import annotations

import argparse
import datetime as dt
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pynvml
import rasterio

from benchmarks.measure import measure

SIAMESE = "--detector model:Siamese --window 512 --overlap 64"


@dataclass(frozen=True)
class Row:
    archive: str
    options: str | None  # None for the peer
    date_counts: tuple[int, int] = (8, 88)


ROWS = {
    "peer": Row("aerial", None, (4, 28)),
    "siamese": Row("aerial", f"{SIAMESE} --align none"),
    "siamese-compiled": Row("aerial", f"{SIAMESE} --align none --compile true"),
    "siamese-aligned": Row("aerial", SIAMESE),
    "siamese-aligned-compiled": Row("aerial", f"{SIAMESE} --compile true"),
    "defaults": Row("sentinel", ""),
    "defaults-compiled": Row("sentinel", "--compile true"),
    "defaults-cpu": Row("sentinel", "--device cpu", (4, 10)),
}


def link_stack(archive: Path, date_count: int) -> list[Path]:
    """Return a stack whose dates after the first cycle through the archive's later files."""
    first, *others = sorted(archive.glob("*.tif"))
    directory, paths = archive.with_name(f"{archive.name}-linked"), []
    directory.mkdir(exist_ok=True)
    for index in range(date_count):
        paths.append(directory / f"{dt.date(2021, 1, 1) + dt.timedelta(5 * index)}.tif")
        if not paths[-1].exists():
            paths[-1].hardlink_to(others[(index - 1) % len(others)] if index else first)
    return paths


def run_row(root: Path, row: Row, date_count: int) -> tuple[float, float]:
    """Return the seconds of the whole process, and those for which the GPU was busy."""
    paths, output = link_stack(root / row.archive, date_count), root / "output.zarr"
    command = ["peer_dataloader", output, *paths]
    if row.options is not None:
        command = ["raycd", "run", *paths, "-o", output, "--engine", "ray", *row.options.split()]
    shutil.rmtree(output, ignore_errors=True)
    device, samples, finished = pynvml.nvmlDeviceGetHandleByIndex(0), [], threading.Event()

    def sample_utilisation() -> None:
        while not finished.wait(0.1):
            samples.append(pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100)

    threading.Thread(target=sample_utilisation, daemon=True).start()
    try:
        seconds = measure([sys.executable, "-m", *command], tracks_memory=False).seconds
    finally:
        finished.set()
    return seconds, seconds * sum(samples) / len(samples)


def format_row(root: Path, name: str) -> str:
    row = ROWS[name]
    short, long = row.date_counts
    cold = run_row(root, row, short)[0] if "compiled" in name else None
    (short_seconds, short_busy), (long_seconds, long_busy) = (
        run_row(root, row, date_count) for date_count in row.date_counts
    )
    with rasterio.open(next((root / row.archive).glob("*.tif"))) as file:
        megapixels = file.height * file.width / 1e6
    date_seconds = (long_seconds - short_seconds) / (long - short)
    busy = (long_busy - short_busy) / (long_seconds - short_seconds)
    start_up = short_seconds - date_seconds * (short - 1)
    compilation = f"{cold - short_seconds:.0f}" if cold else "-"
    rate = megapixels / date_seconds
    return f"| {name} | {rate:.0f} | {busy:.0%} | {start_up:.1f} | {compilation} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", type=Path)
    parser.add_argument("rows", nargs="*", default=["floors", *ROWS])
    options = parser.parse_args()
    pynvml.nvmlInit()
    print(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)), time.strftime("%F"))
    if "floors" in options.rows:
        subprocess.run([sys.executable, "-m", "floors", options.archives], check=True)
    print("| Row | Mpx-pairs/s | GPU busy | Start-up, s | First compilation, s |")
    print("|---" * 5 + "|")
    for row_name in options.rows:
        if row_name != "floors":
            print(format_row(options.archives, row_name), flush=True)
