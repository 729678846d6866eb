"""A job's exports, when its cubes or its list of exports change."""

import json

import numpy as np
import pandas as pd
import pytest
import rasterio

import raycd
from tests.archives import days, write_tiff
from tests.products.cubes import run_on


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A job in which the threshold says how many of 100 pixels change."""
    monkeypatch.chdir(tmp_path)
    ramp = np.linspace(0.005, 0.995, 100, dtype=np.float32).reshape(1, 10, 10)
    files = [write_tiff(f"{day:%Y-%m-%d}.tif", ramp) for day in days(2)]
    return lambda exports, **settings: run_on(
        files, "cubes/{fingerprint}.zarr", exports=exports, **settings
    )


def test_exports_follow_the_latest_cube_also_back_to_an_earlier_one(run, tmp_path):
    for threshold, changed in (0.5, 50), (0.8, 20), (0.5, 50):
        run(["totals.csv", "{fingerprint}/totals.csv"], threshold=threshold)
        fingerprint = json.loads((tmp_path / "cubes/latest.zarr").read_text())["cube"][:-5]
        for folder in ".", fingerprint:
            assert pd.read_csv(f"{folder}/totals.csv").changed_m2[0] == 100 * changed
    assert len(list(tmp_path.glob("*/totals.csv"))) == 2


def test_stac_is_made_again_when_an_asset_is(run, tmp_path):
    for layer in "change", "confidence":
        run(["c.json", {"path": "one.tif", "layer": layer}])
        item = json.loads((tmp_path / "c_items/2020-01-11.json").read_text())
        assert set(item["assets"]) == {"cube", layer}


@pytest.mark.parametrize(
    "exports",
    [
        ["a.gpkg", {"path": "./a.gpkg", "min_area": 500, "end": "2030"}],
        ["a.tif", {"path": "a.tif", "layer": "confidence"}],
        ["{layer}.tif", {"path": "change.tif", "layer": "gap"}],
        [{"path": "a.tif", "layer": layer} for layer in ("count", "last-change")],
    ],
)
def test_two_exports_to_one_file_are_refused_before_any_work(run, tmp_path, exports):
    with pytest.raises(raycd.JobError, match=r"^Two of the exports write"):
        run(exports)
    assert not (tmp_path / "cubes").exists()


def test_cogs_may_share_a_path_if_their_files_differ(run, tmp_path):
    run(["{layer}.tif", {"path": "{layer}.tif", "layer": "confidence"}])
    run(["a.tif", {"path": "a.tif", "layer": "summary"}])
    for name in "change", "confidence", "a", "a_count":
        assert (tmp_path / f"{name}.tif").exists()


def test_a_clash_that_depends_on_the_dates_leaves_the_first_file(run):
    """With more than one step, the date would be added to the first name."""
    count = {"path": "a.tif", "layer": "count"}
    for earlier in [], [count]:
        run(earlier)
        with pytest.raises(raycd.JobError, match="Two of the exports write"):
            run([{"path": "a.tif", "layer": "gap"}, count])
        with rasterio.open("a.tif") as file:
            assert file.tags()["LAYER"] == "gap"


def test_a_date_in_the_name_of_polygons_is_refused(run):
    with pytest.raises(raycd.JobError, match="only for COGs"):
        run(["{date}.gpkg"])
