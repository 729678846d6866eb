import itertools
import json
import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
import pyproj
import pystac
import pytest
import rasterio
import shapely
from affine import Affine
from jsonschema import Draft7Validator
from odc.geo.geobox import GeoBox
from pystac.validation.local_validator import get_local_schema_cache
from referencing import Registry, Resource

import raycd
from raycd.products.stac.places import footprint
from tests.archives import CRS, TRANSFORM, write_series, write_tiff
from tests.products.cubes import make_cube, run_on
from tests.products.grids import cube_on, incomplete_cube

DATES = ["2020-01-01", "2020-01-11", "2020-01-21"]
SCHEMAS = get_local_schema_cache()


def validate(document):
    """Against pystac's copies of the schemas. The registry cannot fetch any other."""
    kind = "item" if document["type"] == "Feature" else "collection"
    schemas = [SCHEMAS[f"https://schemas.stacspec.org/v1.1.0/{kind}-spec/json-schema/{kind}.json"]]
    for address in document["stac_extensions"]:
        name, version = address.split("/")[3:5]
        copy = files("pystac") / f"extensions/json-schema/{name}/{version}.json"
        schemas.append(json.loads(copy.read_text()))
    registry = Registry().with_resources((k, Resource.from_contents(v)) for k, v in SCHEMAS.items())
    for schema in schemas:
        Draft7Validator(schema, registry=registry).validate(document)
    return document


def exported(cube, path, **options):
    """The collection, and then the items."""
    written = raycd.export(cube, path, **options).files
    return [validate(json.loads(Path(file).read_text())) for file in written]


def sources(document):
    return [link["href"] for link in document["links"] if link["rel"] == "derived_from"]


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    changed = np.random.default_rng(0).random((2, 40, 50)) < 0.05
    return cube_on(tmp_path_factory.mktemp("stac"), changed)


def test_items_say_when_and_where_and_from_what(cube):
    collection, first, second = exported(cube, cube.parent / "when.json")

    assert collection["extent"]["temporal"]["interval"] == [
        [f"{DATES[0]}T00:00:00Z", f"{DATES[2]}T23:59:59Z"]
    ]
    assert (first["id"], second["id"]) == (f"cube_{DATES[1]}", f"cube_{DATES[2]}")
    properties = second["properties"]
    assert properties["datetime"][:10] == properties["end_datetime"][:10] == DATES[2]
    assert properties["start_datetime"][:10] == DATES[1]
    assert (properties["proj:code"], properties["proj:shape"]) == (CRS, [40, 50])
    assert Affine(*properties["proj:transform"]) == TRANSFORM
    assert properties["raycd:changed_pixels"] == raycd.open_cube(cube).change[1].sum()
    bounds = pyproj.Transformer.from_crs(CRS, 4326, always_xy=True).transform_bounds(
        500_000, 3_999_600, 500_500, 4_000_000
    )
    for bbox in (second["bbox"], collection["extent"]["spatial"]["bbox"][0]):
        np.testing.assert_allclose(bbox, bounds, rtol=0, atol=1e-7)
    outline = shapely.geometry.shape(second["geometry"])
    assert outline.exterior.is_ccw and outline.bounds == pytest.approx(bounds)
    assert sources(second) == [f"../in/{date}.tif" for date in DATES[1:]]


def test_exports_go_to_their_dates_and_the_folder_can_be_moved(cube, tmp_path):
    home = shutil.copytree(cube, tmp_path / "home" / "cube.zarr").parent
    raycd.export(home / "cube.zarr", home / "out" / "one.tif", dates=DATES[2], layer="confidence")
    raycd.export(home / "cube.zarr", home / "out" / "all.tif")
    raycd.export(home / "cube.zarr", home / "out" / "sum.tif", layer="count")
    raycd.export(home / "cube.zarr", home / "out" / "made 2024-05-05.csv")
    for _ in range(2):  # the second time, the glob also matches the collection
        exported(home / "cube.zarr", home / "out/c.json", assets=[home / "out/*"], overwrite=True)

    collection = pystac.Collection.from_file(home.rename(tmp_path / "moved") / "out/c.json")
    first, second = collection.get_items()
    assert set(collection.assets) == {"cube", "count", "made 2024-05-05.csv"}
    assert (set(first.assets), set(second.assets)) == (
        {"cube", "change"},
        {"cube", "change", "confidence"},
    )
    assert second.assets["change"].media_type == pystac.MediaType.COG
    with rasterio.open(second.assets["change"].get_absolute_href()) as file:
        found = raycd.open_cube(second.assets["cube"].get_absolute_href()).change
        np.testing.assert_array_equal(file.read(1), found[second.properties["raycd:time_index"]])


def test_a_jobs_exports_are_listed(tmp_path):
    names = ["stac/collection.json", "cogs/{date}.tif", "totals.csv"]
    exports = [{"path": str(tmp_path / name)} for name in names]
    cube_on(
        tmp_path, np.ones((2, 8, 8), bool), settings={"exports": exports, "pairing": "baseline"}
    )
    item = validate(json.loads((tmp_path / f"stac/collection_items/{DATES[2]}.json").read_text()))
    assert item["assets"]["change"]["href"] == f"../../cogs/{DATES[2]}.tif"
    assert sources(item) == [f"../../in/{date}.tif" for date in DATES[::2]]
    assert "totals.csv" in pystac.Collection.from_file(tmp_path / names[0]).assets


def test_an_item_covers_only_what_its_date_saw(tmp_path):
    inputs = [
        write_tiff(tmp_path / f"{date}.tif", np.zeros((1, 32, width), np.float32))
        for date, width in zip(DATES, (128, 32, 128), strict=True)
    ]
    _, *items = exported(run_on(inputs, tmp_path / "cube.zarr", block=32), tmp_path / "c.json")
    narrow, wide = (shapely.geometry.shape(item["geometry"]).area for item in items)
    assert narrow == pytest.approx(wide / 4, rel=1e-3)


def test_a_footprint_keeps_the_holes_and_islands_of_its_chunks():
    covered = np.array([[1, 1, 1, 0], [1, 0, 1, 0], [1, 1, 1, 0], [0, 0, 0, 1]], bool)
    found = footprint(GeoBox((7, 7), Affine.scale(0.5), 4326), covered, 2)
    true = (shapely.box(0, 0, 3, 3) - shapely.box(1, 1, 2, 2)) | shapely.box(3, 3, 3.5, 3.5)
    assert shapely.geometry.shape(found["geometry"]).equals(true)
    assert found["bbox"] == [0, 0, 3.5, 3.5]


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", Affine(0.1, 0, 178, 0, -0.1, -15)),
        ("EPSG:32660", Affine(5000, 0, 700_000, 0, -5000, 2_000_000)),
    ],
)
def test_a_footprint_is_cut_at_the_antimeridian(tmp_path, crs, transform):
    cube = cube_on(tmp_path, np.zeros((1, 40, 40), bool), crs=crs, transform=transform)
    _, item = exported(cube, tmp_path / "c.json")
    west, _, east, _ = item["bbox"]
    assert 177 < west < 180 and -180 < east < -177
    outline = shapely.geometry.shape(item["geometry"])
    assert outline.is_valid and len(outline.geoms) == 2 and outline.area < 17


def test_a_footprint_around_the_pole_reaches_it(tmp_path):
    transform = Affine(1000, 0, -10_000, 0, -1000, 20_000)
    cube = cube_on(tmp_path, np.zeros((1, 40, 40), bool), crs="EPSG:3031", transform=transform)
    _, item = exported(cube, tmp_path / "c.json")
    assert item["bbox"] == pytest.approx([-180, -90, 180, -89.668], abs=1e-3)
    outline = shapely.geometry.shape(item["geometry"])
    assert shapely.contains_xy(outline, np.arange(-175, 180, 10), -89.95).all()


def test_a_cube_with_no_crs_on_the_earth_has_items_with_no_geometry(tmp_path):
    mars = cube_on(tmp_path / "mars", np.zeros((1, 8, 8), bool), crs="IAU_2015:49910")
    assert exported(mars, tmp_path / "mars.json")[1]["geometry"] is None
    cube = cube_on(tmp_path, np.zeros((1, 8, 8), bool), crs=None, transform=None)
    _, item = exported(cube, tmp_path / "c.json")
    assert (item["geometry"], item["properties"]["proj:code"]) == (None, None)


def test_an_undated_pair_is_a_collection_with_no_items(tmp_path):
    cube = cube_on(tmp_path, np.zeros((1, 8, 8), bool), dated=False)
    cogs = raycd.export(cube, tmp_path / "out.tif").files
    (collection,) = exported(cube, tmp_path / "c.json", assets=cogs)
    assert collection["assets"]["change"]["href"] == "./out.tif"
    assert sources(collection) == ["./in/before.tif", "./in/after.tif"]


def test_a_scene_of_several_files_links_to_their_folder(tmp_path):
    for date, band in itertools.product(DATES[:2], ("red", "nir")):
        write_tiff(tmp_path / date / f"scene_{date}_{band}.tif", np.zeros((1, 8, 8), np.float32))
    cube = run_on([tmp_path / date for date in DATES[:2]], tmp_path / "cube.zarr")
    _, item = exported(cube, tmp_path / "c.json")
    assert sources(item) == [f"../{date}" for date in DATES[:2]]


def test_a_scene_from_a_catalogue_links_to_its_item(tmp_path):
    def run(homes):
        for date, home in zip(DATES[:2], homes, strict=True):
            item = {
                "type": "Feature",
                "stac_version": "1.1.0",
                "id": f"scene-{date}",
                "properties": {"datetime": f"{date}T00:00:00Z"},
                "assets": {"image": {"href": f"{date}.tif"}},
                "links": [{"rel": "self", "href": home}] if home else [],
            }
            (tmp_path / f"in/{date}.json").write_text(json.dumps(item))
        return raycd.run(tmp_path / "in/*.json", tmp_path / "cube.zarr", align="none")

    write_series(tmp_path / "in", 2, 32, 32)
    home = f"https://stac.invalid/collections/c/items/scene-{DATES[0]}"
    run([f"{home}?token=secret", None])
    _, item = exported(tmp_path / "cube.zarr", tmp_path / "c.json")
    assert sources(item) == [home, f"../in/{DATES[1]}.json"]
    assert run([None, f"{home}-moved"]).blocks_computed == 0


def test_imagery_in_memory_gets_no_link(tmp_path):
    _, item = exported(make_cube(tmp_path / "cube.zarr", np.zeros((1, 8, 8))), tmp_path / "c.json")
    assert sources(item) == []


def test_steps_that_are_not_complete_say_so(tmp_path):
    _, *items = exported(incomplete_cube(tmp_path), tmp_path / "c.json", allow_incomplete=True)
    assert [item["properties"]["raycd:complete"] for item in items] == [True, False, False]


def test_an_asset_that_is_missing_is_refused(cube, tmp_path):
    with pytest.raises(raycd.JobError, match="no files at"):
        raycd.export(cube, tmp_path / "c.json", assets=[tmp_path / "*.tif"])
    assert not list(tmp_path.iterdir())


def test_in_a_bucket_links_are_relative_and_hold_no_signature(s3, tmp_path):
    bucket, storage = s3.bucket(), {"endpoint": s3.endpoint}
    signed = []
    for path in write_series(tmp_path, 2, 32, 32):
        s3.fs.pipe(f"{bucket}/in/{path.name}", path.read_bytes())
        signed.append(s3.fs.sign(f"{bucket}/in/{path.name}", 600))
    assert "Signature" in signed[0]
    exports = [{"path": f"{bucket}/out/{name}"} for name in ("c.json", "change.tif", "totals.csv")]
    run_on(signed, f"{bucket}/cube.zarr", output_storage=storage, exports=exports)

    item = validate(json.loads(s3.fs.cat(f"{bucket}/out/c_items/{DATES[1]}.json")))
    assert sources(item) == [url.partition("?")[0] for url in signed]
    assert [asset["href"] for asset in item["assets"].values()] == [
        "../../cube.zarr",
        "../change.tif",
    ]
