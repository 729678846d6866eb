"""What a careful user writes today: rioxarray, dask's map_overlap, eager torch and to_zarr.

python -m benchmarks.peer MODEL CHUNK DEPTH OUTPUT FILE...
"""

from __future__ import annotations

import sys

import dask.array as da
import numpy as np
import rioxarray
import torch
import xarray as xr

from benchmarks import models


def detect(
    stack: xr.DataArray,
    name: str,
    chunk: int,
    depth: int,
    output: str,
    clear: da.Array | None = None,
) -> None:
    torch.set_num_threads(1)  # dask has a thread for each core already
    model = getattr(models, name)().eval()
    layout = torch.channels_last if name != "difference" else torch.contiguous_format
    model.to(memory_format=layout)
    scale = 1 / 255 if stack.dtype == np.uint8 else 1

    def predict(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            pair = (
                torch.from_numpy(x).to(torch.float32, memory_format=layout) for x in (before, after)
            )
            logits = model(*(x * scale if scale != 1 else x for x in pair))
            return logits.sigmoid().mul(250).round().to(torch.uint8).numpy()

    # Windows must all have one size, and a model that needs no margin takes chunks as they come.
    data, (height, width) = stack.data.rechunk({0: 1, 1: -1}), stack.shape[2:]
    if depth:
        data = da.pad(data, [(0, 0), (0, 0), (0, -height % chunk), (0, -width % chunk)], "reflect")
        data = data.rechunk((1, -1, chunk, chunk))
    padded = tuple(tuple(size + 2 * depth for size in sizes) for sizes in data.chunks[2:])
    confidence = da.map_overlap(
        predict, data[:-1], data[1:], depth={2: depth, 3: depth}, boundary="reflect",
        chunks=((1,) * (len(data) - 1), (1,), *padded), meta=np.empty((0,) * 4, np.uint8),
    )[:, 0, :height, :width]  # fmt: skip
    dimensions = ("time", "y", "x")
    layers = {"confidence": confidence, "change": (confidence >= 125).astype(np.uint8)}
    if clear is not None:
        layers = {
            name: da.where(clear[1:] & clear[:-1], layer, 255) for name, layer in layers.items()
        }
    cube = xr.Dataset(
        {name: (dimensions, layer) for name, layer in layers.items()}, {"y": stack.y, "x": stack.x}
    )
    cube.to_zarr(output, mode="w", consolidated=False)


if __name__ == "__main__":
    name, chunk, depth, output, *files = sys.argv[1:]
    chunks = {"band": -1, "y": 2048, "x": 2048}
    dates = [rioxarray.open_rasterio(file, chunks=chunks, lock=False) for file in files]
    detect(xr.concat(dates, "time", join="override"), name, int(chunk), int(depth), output)
