"""What holds for every kind of export."""

import json
import shutil

import geopandas
import numpy as np
import pytest
import yaml

import raycd
from tests.archives import CRS, TRANSFORM, as_stack, ground, snapshot, write_series
from tests.engine.test_faults import corrupt
from tests.products.cubes import command, make_cube

NAMES = ["a.gpkg", "a.parquet", "a.geojson", "a.tif", "a.json", "a.csv", "a.html"]
JOB = {"block": 48, "window": 32, "align": "none", "engine": "local"}


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    confidence = np.zeros((1, 64, 64))
    confidence[0, 20:40, 20:40] = 0.9
    return make_cube(tmp_path_factory.mktemp("exports") / "cube.zarr", confidence)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.mark.parametrize("name", NAMES)
def test_a_file_is_replaced_only_when_asked(cube, out, name):
    (out / name).write_text("mine")
    with pytest.raises(raycd.JobError, match="--overwrite"):
        raycd.export(cube, out / name)
    assert snapshot(out) == {out / name: b"mine"}
    assert str(out / name) in raycd.export(cube, out / name, overwrite=True).files
    assert (out / name).read_bytes() != b"mine"


@pytest.mark.parametrize("name", [name for name in NAMES if name != "a.json"])
def test_an_export_that_fails_leaves_all_as_it_was(cube, out, name):
    cube = shutil.copytree(cube, out.parent / "cube.zarr")
    (out / name).write_text("mine")
    for layer in "change", "confidence", "quality":
        (cube / layer / "c/0/1/1").write_bytes(b"damaged")
    with pytest.raises(raycd.RaycdError, match="status --verify"):
        raycd.export(cube, out / name, overwrite=True)
    assert list(out.iterdir()) == [out / name]
    assert (out / name).read_text() == "mine"


@pytest.fixture(scope="module")
def incomplete(tmp_path_factory):
    folder = tmp_path_factory.mktemp("incomplete")
    corrupt(write_series(folder / "in")[-1], (0, 0))
    assert not raycd.run(folder / "in", folder / "cube", **JOB).complete
    return folder / "cube"


@pytest.mark.parametrize("name", NAMES)
def test_an_incomplete_cube_is_exported_only_when_asked(incomplete, out, name):
    with pytest.raises(raycd.IncompleteCubeError, match="--allow-incomplete"):
        raycd.export(incomplete, out / name)
    assert not list(out.iterdir())
    assert raycd.export(incomplete, out / name, allow_incomplete=True).files


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.gpk", {}, "Did you mean .gpkg"),
        ("a.tif", {"min_area": 5}, "no use in"),
        ("a.gpkg", {"min_aera": 5}, "Did you mean 'min_area'"),
        ("a.gpkg", {"dates": "2031"}, "no step in 2031"),
    ],
)
def test_a_wrong_request_names_the_remedy(cube, out, name, options, message):
    with pytest.raises(raycd.JobError, match=message):
        raycd.export(cube, out / name, **options)


def test_a_job_makes_its_exports_whenever_the_cube_has_changed(tmp_path):
    last = write_series(tmp_path / "in")[-1]
    last.rename(tmp_path / "later")
    exports = ["out/catalog.json", {"path": "out/changes.gpkg", "min_area": 2000}, "out/page.html"]
    job = JOB | {"inputs": "in", "output": "cube.zarr", "exports": exports}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))

    made = command("run", tmp_path / "job.yaml")["exports"]
    assert {str(tmp_path / "out" / name) for name in ("changes.gpkg", "page.html")} < set(made)
    assert "changes.gpkg" in (tmp_path / "out/catalog.json").read_text()
    first = geopandas.read_file(tmp_path / "out/changes.gpkg")
    assert raycd.run(tmp_path / "job.yaml").exports == ()

    (tmp_path / "later").rename(last)
    assert raycd.run(tmp_path / "job.yaml").exports
    grown = geopandas.read_file(tmp_path / "out/changes.gpkg")
    assert (len(first), len(grown)) == (2, 3)
    assert set(first["id"]) < set(grown["id"])


def test_exports_go_from_bucket_to_bucket_and_on_ray_as_they_do_locally(s3, tmp_path):
    bucket, storage = s3.bucket(), {"endpoint": s3.endpoint}
    for path in write_series(tmp_path / "in"):
        s3.fs.put_file(path, f"{bucket}/in/{path.name}")
    remote = {"input_storage": storage, "output_storage": storage}
    raycd.run(f"{bucket}/in/*.tif", f"{bucket}/cube", **JOB, **remote)
    raycd.run(tmp_path / "in", tmp_path / "cube", **JOB)

    on_ray = "--engine", "ray", "--workers", 1, "--output-storage", json.dumps(storage)
    command("export", f"{bucket}/cube", f"{bucket}/a.geojson", "--means", *on_ray)
    raycd.export(tmp_path / "cube", tmp_path / "a.geojson", means=True)
    assert s3.fs.cat_file(f"{bucket}/a.geojson") == (tmp_path / "a.geojson").read_bytes()
    corners = geopandas.read_file(tmp_path / "a.geojson").to_crs(CRS).bounds.values.T
    first, last = (np.floor_divide(~TRANSFORM @ at, JOB["block"]) for at in np.split(corners, 2))
    assert (first != last).any()  # so parts of a polygon came back from the actor to be joined

    for name, options in {"a.tif": {"layer": "count"}, "a.csv": {}}.items():
        raycd.export(f"{bucket}/cube", f"{bucket}/{name}", output_storage=storage, **options)
        raycd.export(tmp_path / "cube", tmp_path / name, **options)
        assert s3.fs.cat_file(f"{bucket}/{name}") == (tmp_path / name).read_bytes()
    for name in "a.json", "a.html":
        raycd.export(f"{bucket}/cube", f"{bucket}/{name}", output_storage=storage)
        assert b"2020-01-31" in s3.fs.cat_file(f"{bucket}/{name}")


@pytest.mark.parametrize("detector", ["spectral", "features"])
def test_a_cloud_that_the_mask_missed_is_transient_and_a_clearing_is_confirmed(tmp_path, detector):
    pixels = ground(0, 96, 96) + np.random.default_rng(0).integers(0, 20, (6, 3, 96, 96), "u2")
    pixels[2, :, 10:22, 10:22] += 3000
    pixels[2:, :, 60:72, 60:72] += 3000
    raycd.run(as_stack(pixels), tmp_path / "cube", detector=detector, align="none")
    raycd.export(tmp_path / "cube", tmp_path / "a.gpkg", min_area=5000)
    found = geopandas.read_file(tmp_path / "a.gpkg")
    assert found.status[found.centroid.x.argsort()].tolist() == ["transient", "confirmed"]
