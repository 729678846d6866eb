"""Aligns one pair with AROSICS, in an environment of its own: `arosics_peer.py IN.npz OUT.npz`."""

import sys
import time

import numpy as np
from arosics import COREG_LOCAL
from geoarray import GeoArray
from pyproj import CRS
from scipy.interpolate import griddata

STEP, WINDOW = 100, 256  # px between tie points, and across each
PLACE = (4e5, 10, 0, 5e6, 0, -10), CRS.from_epsg(32633).to_wkt()


def main(source: str, target: str) -> None:
    pair = np.load(source)
    reference, moving = (
        GeoArray(np.where(clear, image + 1, 0).transpose(1, 2, 0), *PLACE, nodata=0)
        for image, clear in [(pair["before"], True), (pair["after"], pair["clear"])]
    )
    start = time.process_time()
    # With smaller windows and the default reliability of 60, the aerial pairs are not aligned.
    job = COREG_LOCAL(
        reference, moving, STEP, window_size=(WINDOW, WINDOW), max_shift=int(pair["max_shift"]),
        min_reliability=20, CPUs=1, q=True, progress=False,
    )  # fmt: skip
    job.correct_shifts()
    seconds = time.process_time() - start

    # AROSICS gives no field, so its accepted tie points are interpolated.
    table = job.CoRegPoints_table
    field = np.zeros((2, *pair["clear"].shape), np.float32)
    if "OUTLIER" in table and len(table := table[table.OUTLIER.eq(False)]) > 3:
        known = np.stack([5e6 - table.Y_MAP, table.X_MAP - 4e5], 1) / 10
        shifts = -table[["X_SHIFT_PX", "Y_SHIFT_PX"]].to_numpy(float)
        wanted = tuple(np.indices(pair["clear"].shape))
        linear, nearest = (griddata(known, shifts, wanted, way) for way in ("linear", "nearest"))
        field[:] = np.where(np.isnan(linear), nearest, linear).transpose(2, 0, 1)
    np.savez(target, field=field, seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
