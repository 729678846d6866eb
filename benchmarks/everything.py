"""Each source, aligner, detector and export, in a table: python -m benchmarks.everything [TEXT...]

With TEXT, only the rows that hold one of them are run. Times are of whole processes, and a floor is
without start-up: decoding alone, or the model alone. The S3 rows need SeaweedFS's `weed`.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from benchmarks.archives import ARCHIVES
from benchmarks.measure import Measured, measure
from benchmarks.sides import opened

PYTHON = sys.executable, "-m"
WINDOWS = {  # the peer's chunk and depth
    "difference": (2048, 0),
    "siamese": (448, 32),
    "fm_changenet": (224, 16),
    "changeflow": (224, 16),
}
TRAINED = ("fm_changenet", "changeflow")


@dataclass(frozen=True)
class Row:
    archive: str
    detector: str = "difference"
    align: str = "none"
    source: str = "COG"
    through: str = "command"
    more: dict[str, Any] = field(default_factory=dict)
    export: str = ""

    def __str__(self) -> str:
        work = [
            self.detector,
            *self.more.values(),
            *[f"align {self.align}"] * (self.align != "none"),
        ]
        what = f"export {self.export}" if self.export else ", ".join(work)
        return " | ".join(
            [self.archive, "cube" if self.export else self.source, what, self.through]
        )


def rows() -> Iterator[Row]:
    plain = [name for name in ARCHIVES if name not in ("aerial", "photos")]
    yield from (Row(name) for name in plain)
    yield from (Row("coast", source=source) for source in ("Zarr", "S3"))
    for through in "run", "detect":
        yield from (Row("coast", source=source, through=through) for source in ("COG", "xarray"))
    yield from (Row(name, "spectral", "auto") for name in plain)
    yield from (Row("photos", align=align) for align in ("auto", "match", "refiner"))
    yield Row("pair", "siamese")
    yield from (Row("aerial", "siamese", through=through) for through in ("command", "detect"))
    yield from (Row("aerial", "siamese", more={"precision": bits}) for bits in ("bf16", "int8"))
    yield from (Row("photos", name) for name in ("spectral", "features", *TRAINED))
    yield from (Row("coast", export=end) for end in (".gpkg", ".tif", ".csv", ".json", ".html"))


class Bench:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self.stack = folder, stack
        self.env = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
        self.once = cache(self.measured)  # rows share their peers and floors

    def line(self, row: Row) -> str:
        ours, peer, floor = self.export(row) if row.export else self.job(row)
        cells = [
            f"{ours.seconds:.1f}",
            f"{ARCHIVES[row.archive].megapixels / ours.seconds:.3g}",
            f"{ours.gigabytes:.2f}" if ours.seconds > 1 else "-",  # it is only sampled
            f"{peer.seconds / ours.seconds:.2f}x ({peer.gigabytes:.1f} GB)" if peer else "-",
            f"{ours.seconds / floor:.1f}x" if floor > 0.1 else "-",
        ]
        return f"| {row} | {' | '.join(cells)} |"

    def job(self, row: Row) -> tuple[Measured, Measured | None, float]:
        archive, out = ARCHIVES[row.archive], str(self.folder / "out/cube.zarr")
        files, inputs = list(map(str, archive.files(self.folder))), self.inputs(row)
        masks = {"mask": {"band": 5, "values": [1]}} if row.archive == "cloudy" else {}
        align = {"refiner": self.model("refiner")} if row.align == "refiner" else row.align
        settings = {"detector": self.detector(row.detector), "align": align, **masks, **row.more}
        floor = ["decode", *files]
        if row.detector not in ("difference", "spectral"):  # this also exports the model, once
            floor = [
                "model",
                archive.dates,
                archive.width,
                settings["detector"],
                *row.more.values(),
            ]
        least = float(self.once("benchmarks.floor", *floor).stdout)

        if row.through == "command":
            flags = (
                f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in settings.items()
            )
            ours = self.measured("raycd", "run", *inputs, "-o", out, *flags)
        else:
            settings["xarray"] = row.source == "xarray"
            ours = self.measured(
                "benchmarks.sides", json.dumps([row.through, inputs, out, settings])
            )
        side = None
        if row.detector in WINDOWS and row.align == "none":
            side = [
                "peer",
                inputs,
                out,
                masks | {"model": row.detector, "windows": WINDOWS[row.detector]},
            ]
        elif (row.archive, row.detector) == ("pair", "spectral"):
            side = ["ir-mad", inputs, out, {}]
        return ours, side and self.once("benchmarks.sides", json.dumps(side)), least

    def export(self, row: Row) -> tuple[Measured, Measured | None, float]:
        cube, target = str(self.folder / "exported.zarr"), str(self.folder / f"out/a{row.export}")
        files = ARCHIVES[row.archive].files(self.folder)
        self.once("raycd", "run", *files, "-o", cube, "--align=none", "--overwrite")
        ours, peer = self.measured("raycd", "export", cube, target), None
        if row.export in (".gpkg", ".tif", ".csv"):
            peer = self.measured(
                "benchmarks.sides", json.dumps(["export-peer", [cube], target, {}])
            )
        return ours, peer, float(self.once("benchmarks.floor", "chunks", cube).stdout)

    def measured(self, *command: object) -> Measured:
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        (self.folder / "out").mkdir()
        return measure([*PYTHON, *command], self.env)

    def inputs(self, row: Row) -> list[str]:
        files = ARCHIVES[row.archive].files(self.folder)
        if row.source == "Zarr":
            if not (store := self.folder / f"{row.archive}.zarr").exists():
                stack = opened(list(map(str, files))).chunk(y=1024, x=1024).to_dataset(name="image")
                stack.to_zarr(store.with_suffix(".partial"), mode="w", consolidated=False)
                store.with_suffix(".partial").rename(store)
            return [str(store)]
        if row.source == "S3":
            bucket = self.s3.bucket()
            for path in files:
                self.s3.fs.put_file(path, f"{bucket}/{path.name}")
            return [f"{bucket}/{path.name}" for path in files]
        return list(map(str, files))

    @cached_property
    def s3(self) -> Any:
        from tests.servers import KEY, SECRET, s3_server

        server = self.stack.enter_context(s3_server())
        self.env |= {
            "AWS_ENDPOINT_URL": server.endpoint, "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_HTTPS": "NO", "AWS_VIRTUAL_HOSTING": "FALSE",
            "AWS_S3_ENDPOINT": server.endpoint.removeprefix("http://"),
            "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
        }  # fmt: skip
        return server

    def detector(self, name: str) -> str:
        if name in TRAINED:
            return self.model(name.replace("_", "-"))
        return f"benchmarks.models:{name}" if name in WINDOWS else name

    def model(self, name: str) -> str:
        """A folder with random weights, which take as long as trained ones."""
        if not (self.folder / name / "config.json").exists():
            self.measured("benchmarks.models", name, self.folder / name)
        return str(self.folder / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=[""])
    parser.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir(), "raycd-benchmarks")
    )
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    print("| Input | From | Work | Through | Seconds | Mpx-pairs/s | GB | Peer | Floor |")
    print("|---" * 9 + "|")
    with ExitStack() as stack:
        bench = Bench(options.folder, stack)
        for row in rows():
            if any(text in str(row) for text in options.texts):
                print(bench.line(row), flush=True)
        seconds = bench.measured("raycd", "--help").seconds
    print(f"\n`raycd --help` takes {seconds:.2f} s.")
