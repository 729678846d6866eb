"""Aligning plus detecting, against AROSICS followed by the dask peer, as whole processes.

python -m benchmarks.aligned_job AROSICS_PYTHON [DATA]
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import moved
from benchmarks.imagery import write_cog
from benchmarks.measure import measure

DATES = 6
AROSICS = """
import sys
from arosics import COREG_LOCAL
reference, *files = sys.argv[1:]
for file in files:
    COREG_LOCAL(
        reference, file, 100, window_size=(256, 256), max_shift=32, min_reliability=20, q=True,
        progress=False, path_out=file + ".aligned.tif", fmt_out="GTIFF", match_gsd=True,
        out_crea_options=["TILED=YES"],
    ).correct_shifts()
"""


def archive(folder: Path, data: Path) -> list[Path]:
    """Mosaics of 3 x 3 LEVIR pairs, before and after in turn, each moved by a field of its own."""
    pairs, files = list(moved.levir(data))[:9], []
    for date in range(DATES):
        tiles = [pair.after if date % 2 else pair.before for pair in pairs]
        image = torch.cat([torch.cat(tiles[row : row + 3], 2) for row in (0, 3, 6)], 1)
        if date:
            image, _ = moved.move(image, moved.wave(image.shape, 8, 1.5, date))
        files.append(folder / f"{2010 + date}-06-01.tif")
        write_cog(files[-1], image.round().clamp(0, 255).byte().numpy())
    return files


if __name__ == "__main__":
    arosics, *data = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        files, python = archive(Path(folder), Path(*data or [moved.DATA])), [sys.executable, "-m"]
        env = os.environ | {"PROJ_DATA": str(Path(arosics).parents[1] / "share" / "proj")}
        aligning = measure([arosics, "-W", "ignore", "-c", AROSICS, *files], env).seconds
        aligned = [files[0], *(f"{file}.aligned.tif" for file in files[1:])]
        peer = ["benchmarks.peer", "siamese", 448, 32, f"{folder}/peer.zarr", *aligned]
        detecting = measure([*python, *peer]).seconds
        run = ["raycd", "run", *files, "-o", f"{folder}/out.zarr", "--json"]
        ours = measure([*python, *run, "--detector", "benchmarks.models:siamese"])
    print(f"AROSICS {aligning:.1f} s, then the dask peer {detecting:.1f} s")
    print(
        f"raycd {ours.seconds:.1f} s: {(aligning + detecting) / ours.seconds:.1f}x\n{ours.stdout}"
    )
