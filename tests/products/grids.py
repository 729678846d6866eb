"""Small cubes on grids of any kind, and one that is not complete."""

import numpy as np

from tests.archives import days, write_series, write_tiff
from tests.engine.test_faults import corrupt
from tests.products.cubes import run_on


def cube_on(folder, changed, dated=True, settings=None, **profile):
    """`changed` is (step, y, x). The profile, such as `crs` and `transform`, is the inputs'."""
    planes = np.concatenate([np.zeros_like(changed[:1]), changed]).astype(np.float32)
    names = days(len(planes)).strftime("%Y-%m-%d") if dated else ("before", "after")
    files = [
        write_tiff(folder / "in" / f"{name}.tif", plane[None], **profile)
        for name, plane in zip(names, planes, strict=True)
    ]
    return run_on(files, folder / "cube.zarr", **{"block": 32} | (settings or {}))


def incomplete_cube(folder):
    """Three steps of 96 px with no change. The middle chunk of the last two is not computed."""
    files = write_series(folder / "in")
    corrupt(files[2], (1, 1))
    return run_on(files, folder / "cube.zarr", block=32, window=32, scale=1e-5)
