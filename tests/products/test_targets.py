"""A job's exports replace only what exports of its cube wrote, and are never read as scenes."""

import json
import shutil
from pathlib import Path

import geopandas
import pytest
import rasterio.shutil
import shapely
import yaml

import raycd
from raycd.cube.store import Store
from tests.aligners.refiners import untrained
from tests.archives import CRS, snapshot, write_series
from tests.products.cubes import Told
from tests.sources.test_dependencies import make_item

JOB = {"detector": Told(), "model_output": "probabilities", "scale": 1e-4, "align": "none"}
NAMES = ["a.gpkg", "a.parquet", "a.geojson", "a.tif", "a.json", "a.csv", "a.html"]


@pytest.fixture(autouse=True)
def scenes(tmp_path, monkeypatch):
    """Three scenes in `in`, a later one in `later`, and a GeoPackage with two layers."""
    monkeypatch.chdir(tmp_path)
    *paths, later = write_series(tmp_path / "in", height=32, width=32)
    later.rename(tmp_path / "later")
    parcel = geopandas.GeoSeries([shapely.box(500_000, 3_999_700, 500_300, 4_000_000)], crs=CRS)
    for layer in ("parcels", "roads"):
        parcel.to_file("project.gpkg", layer=layer)
    return paths


def run_job(exports, inputs="in", output="cube", **settings):
    return raycd.run(inputs, output, exports=exports, engine="local", **JOB | settings)


def add_date():
    Path("later").rename("in/2020-01-31.tif")


def assert_refused(message, exports, **settings):
    """Assert that the job is refused, and that it has written nothing."""
    files = snapshot(".")
    with pytest.raises(raycd.JobError, match=message):
        run_job(exports, **settings)
    assert snapshot(".") == files


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("export", "settings"),
    [
        ({"path": "project.gpkg"}, {"aoi": "project.gpkg"}),
        ({"path": "link/project.gpkg"}, {"aoi": "project.gpkg"}),
        ({"path": "project.gpkg", "aoi": "project.gpkg"}, {}),
        ({"path": "zones.parquet", "zones": "zones.parquet"}, {}),
        ({"path": "in/{date}.tif"}, {}),
        ({"path": "in/{date}.tif"}, {"inputs": "in/*.tif"}),
        ({"path": "in/2020-01-01.tif", "layer": "count"}, {"start": "2020-01-02"}),
        ({"path": "reference.tif", "layer": "count"}, {"align": {"reference": "reference.tif"}}),
        ({"path": "model/config.json"}, {"align": {"refiner": "./model"}}),
    ],
)
def test_input_is_refused_as_a_target(scenes, export, settings, overwrite):

    Path("link").symlink_to(".")
    shutil.copy(scenes[0], "reference.tif")
    if "model" in export["path"]:
        untrained("model")
    assert_refused("is an input", [export | {"overwrite": overwrite}], **settings)


@pytest.mark.parametrize("kind", ["vrt", "stac"])
def test_file_behind_a_vrt_or_an_item_is_refused_as_a_target(scenes, kind):
    Path("index").mkdir()
    for path in scenes:
        if kind == "vrt":
            rasterio.shutil.copy(path, f"index/{path.stem}.vrt", driver="VRT")
        else:
            item = make_item(str(path)) | {"id": path.stem}
            item["properties"]["datetime"] = f"{path.stem}T00:00:00Z"
            Path(f"index/{path.stem}.json").write_text(json.dumps(item))
    assert_refused("is an input", [{"path": "in/{date}.tif", "overwrite": True}], inputs="index")


def test_job_file_is_refused_as_a_target():
    job = {"inputs": "in", "output": "cube", "exports": [{"path": "job.csv", "overwrite": True}]}
    Path("job.csv").write_text(yaml.safe_dump(job))
    Path("job.yaml").symlink_to("job.csv")
    with pytest.raises(raycd.JobError, match="the job file"):
        raycd.run("job.yaml")


@pytest.mark.parametrize("path", ["project.gpkg", "in/{date}.tif", "cube/zarr.json"])
def test_direct_export_does_not_overwrite_an_input(path):
    run_job([], aoi="project.gpkg")
    files = snapshot(".")
    with pytest.raises(raycd.JobError, match="is an input"):
        raycd.export("cube", path, overwrite=True)
    assert snapshot(".") == files


@pytest.mark.parametrize(
    ("path", "existing_path"),
    [
        ("a.csv", "a.csv"),
        ("a.tif", "a_2020-01-21.tif"),
        ("a.json", "a_items/2020-01-11.json"),
        ("copy [2]/{date}/{layer}.tif", "copy [2]/2020-01-11/change.tif"),
    ],
)
def test_foreign_file_is_replaced_only_with_the_exports_own_overwrite(path, existing_path):
    Path(existing_path).parent.mkdir(parents=True, exist_ok=True)
    Path(existing_path).write_text("user data")
    assert_refused("no export of this cube wrote it", [path], overwrite=True)
    run_job([{"path": path, "overwrite": True}])
    assert Path(existing_path).read_bytes() != b"user data"


def test_similar_name_that_is_not_a_target_is_no_conflict():
    for name in ("a.tif", "a_2019-01-01.tif"):
        Path(name).write_text("user data")
    assert len(run_job(["a.tif"]).exports) == 2
    assert Path("a.tif").read_text() == "user data"


@pytest.mark.parametrize("name", ["a.tif", "a.csv", "a.html"])
def test_export_of_another_cube_is_refused(name):
    run_job([name], output="other")
    assert_refused("no export of this cube wrote it", [name])


def test_edited_export_is_refused():
    run_job(["a.gpkg"])
    geopandas.read_file("project.gpkg", layer="roads").to_file("a.gpkg", layer="notes")
    add_date()
    assert_refused("no export of this cube wrote it", ["a.gpkg"])


def test_own_exports_are_replaced_after_a_move_a_direct_export_and_an_overwrite(tmp_path):
    run_job(["out/a.csv"], output="out/cube")
    raycd.export("out/cube", "out/b.csv")
    shutil.copytree("out", "moved", copy_function=shutil.copy)
    add_date()
    exports = ["moved/a.csv", "moved/b.csv"]
    assert len(run_job(exports, output="moved/cube").exports) == 2
    assert len(run_job(exports, output="moved/cube", threshold=0.3, overwrite=True).exports) == 2


def test_export_that_the_release_recorded_is_replaced():
    run_job(["a.csv"])
    shutil.rmtree("cube/records/exports/files")
    add_date()
    assert run_job(["a.csv"]).exports


def test_run_that_is_interrupted_while_publishing_finishes(monkeypatch):
    move_in = Store.move_in

    def move_in_and_interrupt(*arguments):
        move_in(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "move_in", move_in_and_interrupt)
        run_job(["a.tif"])
    assert len(list(Path().glob("a_*.tif"))) == 1
    assert len(run_job(["a.tif"]).exports) == 2


@pytest.mark.parametrize("settings", [{}, {"dates": "%Y-%m-%d"}], ids=["names", "pattern"])
def test_exports_in_an_input_directory_are_not_scenes(settings):
    exports = [*(f"in/{name}" for name in NAMES), {"path": "in/b.tif", "layer": "summary"}]
    run_job(exports, **settings)
    expected_stack = raycd.open_stack("in/????-??-??.tif")
    assert raycd.open_stack("in", **settings).equals(expected_stack)
    assert raycd.open_stack(sorted(Path("in").glob("*.*")), **settings).equals(expected_stack)
    assert run_job(exports, **settings).blocks_computed == 0
    add_date()
    assert run_job(exports, **settings).blocks_computed == 1


def test_targets_are_checked_in_a_bucket(s3, scenes):
    bucket, storage = s3.bucket(), {"endpoint": s3.endpoint}
    for path in scenes:
        s3.fs.pipe(f"{bucket}/in/{path.name}", path.read_bytes())
    job = {"inputs": f"{bucket}/in", "output": f"{bucket}/cube"}
    job |= {"input_storage": storage, "output_storage": storage}
    assert_refused("is an input", [f"{bucket}/in/{{date}}.tif"], **job)
    assert not s3.fs.exists(f"{bucket}/cube")

    exports = [f"{bucket}/in/a.tif", f"{bucket}/a.csv"]
    assert len(run_job(exports, **job).exports) == 3
    s3.fs.pipe(f"{bucket}/in/2020-01-31.tif", Path("later").read_bytes())
    assert len(run_job(exports, **job).exports) == 4
    s3.fs.pipe(f"{bucket}/a.csv", b"user data")
    assert_refused("no export of this cube wrote it", exports, **job)
