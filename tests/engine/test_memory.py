"""Promise 6: memory follows the block, not the archive."""

import tracemalloc

import numpy as np
import pytest

import raycd
from tests.archives import days, ground, write_tiff
from tests.engine.models import Blurred


def peak(folder, dates, side, detector):
    """The most memory that Python and numpy held at once, in bytes."""
    land = np.tile(ground(0, 256, 256), (1, side // 256, side // 256))
    for day in days(dates):
        write_tiff(folder / f"in/{day:%F}.tif", land, blockxsize=256, blockysize=256, compress=None)
    del land
    tracemalloc.start()
    try:
        job = {
            "block": 512,
            "window": 256,
            "overlap": 16,
            "engine": "local",
            "workers": 1,
            "align": "none",
        }
        assert raycd.run(folder / "in", folder / "out", detector=detector, **job).complete
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("detector", "few"), [(Blurred(), 4), ("spectral", 8)])
def test_memory_grows_with_neither_area_nor_dates(tmp_path, detector, few):
    peak(tmp_path / "imports", 2, 256, detector)
    # With few dates, spectral's history of six observations must be full already.
    small = peak(tmp_path / "small", few, 1536, detector)
    assert peak(tmp_path / "wide", few, 3072, detector) < 1.25 * small
    assert peak(tmp_path / "long", 16, 1536, detector) < 1.25 * small
