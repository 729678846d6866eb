"""CPU time of COG decoders: python -m benchmarks.decoders [ARCHIVE...]

It needs `pip install imagecodecs async-tiff`. Each fills the same (band, y, x) array.
"""

from __future__ import annotations

import asyncio
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import rasterio
from async_tiff import TIFF
from async_tiff.store import LocalStore

from benchmarks.archives import ARCHIVES

TILE_SIDE = 512


def paste_tile(output: np.ndarray, row: int, column: int, tile: np.ndarray) -> None:
    target = output[:, row * TILE_SIDE :, column * TILE_SIDE :][:, :TILE_SIDE, :TILE_SIDE]
    target[:] = tile.transpose(2, 0, 1)[:, : target.shape[1], : target.shape[2]]


def decode_with_gdal(driver: str, path: Path, output: np.ndarray) -> None:
    with rasterio.Env(GDAL_CACHEMAX=192 * 2**20), rasterio.open(path, driver=driver) as file:
        for top in range(0, file.height, TILE_SIDE):
            rows = output[:, top : top + TILE_SIDE]
            file.read(window=((top, top + rows.shape[1]), (0, file.width)), out=rows)


def decode_with_libdeflate(path: Path, output: np.ndarray) -> None:
    tile = np.empty((TILE_SIDE, TILE_SIDE, len(output)), output.dtype)
    with rasterio.open(path) as file, path.open("rb") as stream:
        for (row, column), _ in file.block_windows():
            offset, size = (
                int(file.get_tag_item(f"BLOCK_{name}_{column}_{row}", "TIFF", 1))
                for name in ("OFFSET", "SIZE")
            )
            stream.seek(offset)
            imagecodecs.deflate_decode(stream.read(size), out=tile.view(np.uint8).reshape(-1))
            paste_tile(output, row, column, imagecodecs.delta_decode(tile, axis=1, out=tile))


async def decode_with_async_tiff(path: Path, output: np.ndarray) -> None:
    file = await TIFF.open(str(path), store=LocalStore())
    for row, column in np.ndindex(*(-(-length // TILE_SIDE) for length in output.shape[1:])):
        tile = await file.fetch_tile(column, row, 0)
        paste_tile(output, row, column, np.asarray(await tile.decode()))


DECODERS = {
    "GDAL GTiff": partial(decode_with_gdal, "GTiff"),
    "GDAL LiberTIFF": partial(decode_with_gdal, "LIBERTIFF"),
    "libdeflate": decode_with_libdeflate,
    "async-tiff": lambda *arguments: asyncio.run(decode_with_async_tiff(*arguments)),
}


def measure_decoder(name: str, path: Path, expected: np.ndarray) -> float:
    """Return the least nanoseconds for each pixel of three runs."""
    output, seconds = np.ones_like(expected), []
    for _ in range(3):
        start_time = time.process_time()
        DECODERS[name](path, output)
        seconds.append(time.process_time() - start_time)
    np.testing.assert_array_equal(output, expected)
    return min(seconds) / expected[0].size * 1e9


if __name__ == "__main__":
    print("| ns a pixel |", " | ".join(DECODERS), "|")
    print("|---" * (len(DECODERS) + 1) + "|")
    for archive in sys.argv[1:] or ("shifted", "aerial"):
        second_date = ARCHIVES[archive].files(Path(tempfile.gettempdir(), "raycd-benchmarks"))[1]
        with rasterio.open(second_date) as dataset:
            pixels = dataset.read()
        cells = (f"{measure_decoder(name, second_date, pixels):.1f}" for name in DECODERS)
        print(f"| {archive} |", " | ".join(cells), "|")
