import numpy as np
import pytest
import xarray as xr
from PIL import Image

from raycd.demo.sheet import save_sheet
from raycd.picture import LEGEND


def series(dates=2, bands=("blue", "green", "red"), shape=(60, 80), dated=True):
    time = np.arange(dates).astype("datetime64[D]" if dated else int)
    place = ("time", "y", "x")
    stack = xr.DataArray(
        np.zeros((dates, len(bands), *shape), np.float32),
        dims=("time", "band", "y", "x"),
        coords={
            "time": time,
            "band": list(bands),
            "cloud": (place, np.zeros((dates, *shape), bool)),
        },
    )
    zeros = np.zeros((dates - 1, *shape), np.uint8)
    layers = {"change": (place, zeros.astype(np.float32)), "quality": (place, zeros)}
    return stack, xr.Dataset(layers, {"time": time[1:]})


def area(path, colour):
    with Image.open(path) as picture:
        return (np.array(picture) == colour).all(axis=-1).sum()


def test_each_kind_of_answer_covers_its_share_in_its_colour(tmp_path):
    stack, cube = series()
    stack.loc[{"band": "green"}] = 1
    cube.change[0, :5] = 1
    cube.quality[0, 5:15], cube.quality[0, 15:30], cube.quality[0, 30:50] = 1, 2, 4
    cube.quality[0, 50:] = 255
    save_sheet(stack, cube, tmp_path / "sheet.png")
    row = area(tmp_path / "sheet.png", (0, 255, 0)) / (2 * 60)
    rows = {name: round(area(tmp_path / "sheet.png", rgb) / row) for name, rgb in LEGEND.items()}
    assert rows == {
        "change": 5,
        "no data": 10,
        "cloud, shadow or snow": 15,
        "no earlier observation": 20,
        "not computed": 10,
    }


def test_named_bands_are_shown_in_true_colour(tmp_path):
    stack, cube = series()
    stack.loc[{"band": "red"}] = 1
    save_sheet(stack, cube, tmp_path / "sheet.png")
    assert area(tmp_path / "sheet.png", (255, 0, 0)) > 100_000


@pytest.mark.parametrize("shape", [(1, 1), (3, 5000)])
@pytest.mark.parametrize("value", [0, np.nan])
def test_a_long_odd_series_of_values_fits_on_one_sheet(tmp_path, shape, value):
    stack, cube = series(100, bands=(1,), shape=shape, dated=False)
    save_sheet(stack + value, cube.drop_vars("change"), tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as picture:
        assert max(picture.size) < 3000
