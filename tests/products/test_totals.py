import csv
import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pyproj
import pytest
import shapely
from affine import Affine
from shapely.affinity import affine_transform

import raycd
from tests.archives import CRS, TRANSFORM
from tests.products.cubes import make_cube
from tests.products.grids import cube_on, incomplete_cube

SEEN = ["changed_m2", "unchanged_m2", "unseen_m2"]
GEOD = pyproj.Geod(ellps="WGS84")


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    """Wider than one piece."""
    rng = np.random.default_rng(0)
    confidence = rng.random((2, 60, 1100)) ** 3
    confidence[1, :, 900:] = np.nan
    cloud = rng.random(confidence.shape) < 0.1
    return make_cube(tmp_path_factory.mktemp("totals") / "cube.zarr", confidence, cloud, block=256)


def placed(shapes, transform=TRANSFORM, crs=CRS, **fields):
    """Zones from shapes in pixels."""
    shapes = [shape and affine_transform(shape, transform.to_shapely()) for shape in shapes]
    return gpd.GeoDataFrame(fields, geometry=shapes, crs=crs)


def totals(cube, folder, zones=None, name="zones.gpkg", **options):
    if zones is not None:
        (zones.to_parquet if name.endswith("parquet") else zones.to_file)(folder / name)
        options["zones"] = folder / name
    raycd.export(cube, folder / "out.csv", overwrite=True, **options)
    return pd.read_csv(folder / "out.csv")


def counted(cube, shapes):
    """(step * shape, state) in square metres, by testing each pixel's centre."""
    change = raycd.open_cube(cube).change.fillna(2).values.astype(int)
    y, x = np.indices(change.shape[1:]) + 0.5
    masks = [shapely.contains_xy(shape, x, y) for shape in shapes]
    return [
        100 * np.bincount(step[mask], minlength=3)[[1, 0, 2]] for step in change for mask in masks
    ]


def ground(shape, degrees=0.01):
    return abs(GEOD.geometry_area_perimeter(shapely.segmentize(shape, degrees))[0])


def test_without_zones_the_whole_cube_is_summed(cube, tmp_path):
    table = totals(cube, tmp_path)
    assert list(table) == ["date", *SEEN, "uncomputed_m2"]
    assert list(table.date) == ["2020-01-11", "2020-01-21"]
    np.testing.assert_array_equal(table[SEEN], counted(cube, [shapely.box(0, 0, 1100, 60)]))


@pytest.mark.parametrize(
    ("crs", "name"),
    [(CRS, "z.shp"), (4326, "z.geojson"), (3857, "z.gpkg"), (32634, "z.parquet"), (3035, "z.fgb")],
)
def test_overlapping_zones_in_any_crs_equal_a_count_of_pixels(cube, tmp_path, crs, name):
    rng = np.random.default_rng(1)
    rings = [
        shapely.Point(x, y).buffer(radius) - shapely.Point(x, y).buffer(radius / 3)
        for x, y, radius in rng.uniform((960, 0, 3), (1100, 60, 50), (8, 3))
    ]
    shapes = [*rings, rings[0] | shapely.box(-20, 10, 30, 20), shapely.box(5000, 0, 5100, 50)]
    zones = placed(shapes, key=range(len(shapes))).to_crs(crs)
    table = totals(cube, tmp_path, zones, name).sort_values(["date", "key"])

    np.testing.assert_array_equal(table[SEEN], counted(cube, shapes))
    outside = 100 * shapely.area(shapely.difference(shapes, shapely.box(0, 0, 1100, 60)))
    np.testing.assert_allclose(table.outside_m2, np.tile(outside, 2), rtol=0.005)


def test_zones_that_meet_on_pixel_centres_add_up_to_the_whole(cube, tmp_path):
    xs, ys = [0, 20.5, 1024.5, 1100], [0, 10.5, 31.5, 60]
    boxes = [shapely.box(xs[i], ys[j], xs[i + 1], ys[j + 1]) for i, j in np.ndindex(3, 3)]
    triangles = shapely.get_parts(shapely.delaunay_triangles(boxes))
    table = totals(cube, tmp_path, placed(triangles))
    np.testing.assert_array_equal(table.groupby("date")[SEEN].sum(), totals(cube, tmp_path)[SEEN])
    assert not table.outside_m2.any()


def test_invalid_and_missing_geometry_keeps_its_row(cube, tmp_path, caplog):
    bow = shapely.Polygon([(0, 0), (41, 20), (41, 0), (0, 20)])
    twice = [shapely.box(0, 0, 20, 20), shapely.box(10, 10, 30, 30)]
    shapes = [
        *(bow, None, shapely.Point(5, 5), shapely.Polygon()),
        *(shapely.MultiPolygon(twice), shapely.GeometryCollection([*twice, shapely.Point(1, 1)])),
    ]
    table = totals(cube, tmp_path, placed(shapes), dates="2020-01-11")
    nothing, union = shapely.Polygon(), shapely.union_all(twice)
    expected = counted(cube, [shapely.make_valid(bow), *[nothing] * 3, union, union])
    assert list(table.zone_number) == [1, 2, 3, 4, 5, 6]
    np.testing.assert_array_equal(table[SEEN], expected[:6])
    assert "3 of the zones" in caplog.text


def test_a_zone_with_curved_edges_is_counted(cube, tmp_path):
    circle = "CURVEPOLYGON(CIRCULARSTRING(500100 3999700,500500 3999700,500100 3999700))"
    (tmp_path / "zones.csv").write_text(f'WKT,name\n"{circle}",round\n')
    (tmp_path / "zones.prj").write_text(pyproj.CRS(CRS).to_wkt("WKT1_GDAL"))
    raycd.export(cube, tmp_path / "out.csv", zones=tmp_path / "zones.csv")
    areas = pd.read_csv(tmp_path / "out.csv")[SEEN].sum(axis=1)
    np.testing.assert_allclose(areas, np.pi * 200**2, rtol=0.01)


def test_the_world_and_its_far_side_are_placed_rightly(cube, tmp_path):
    shapes = [shapely.box(-180, -90, 180, 90), shapely.box(-170, -40, -160, 40)]
    table = totals(cube, tmp_path, gpd.GeoDataFrame(geometry=shapes, crs=4326), dates="2020-01-11")
    assert list(table[SEEN].sum(axis=1)) == [60 * 1100 * 100, 0]
    np.testing.assert_allclose(table.outside_m2, [5.100656e14, ground(shapes[1])], rtol=1e-5)


def test_areas_are_true_on_a_lon_lat_grid_across_the_antimeridian(tmp_path):
    changed = np.zeros((1, 40, 40), bool)
    changed[0, :10] = True
    cube = cube_on(tmp_path, changed, crs="EPSG:4326", transform=Affine(0.1, 0, 178, 0, -0.1, 70))
    halves = shapely.box(179, 67, 180, 71) | shapely.box(-180, 67, -179, 71)
    zones = gpd.GeoDataFrame(geometry=[halves], crs=4326)
    true = [
        ground(shapely.box(0, south, 2, north)) for south, north in ((69, 70), (67, 69), (70, 71))
    ]
    for given in (zones, zones.segmentize(0.01).to_crs(32660)):
        table = totals(cube, tmp_path, given)
        np.testing.assert_allclose(table[[*SEEN[:2], "outside_m2"]].iloc[0], true, rtol=1e-4)


def test_a_zone_around_the_pole_is_counted_also_with_the_pole_in_its_hole(tmp_path):
    transform = Affine(1000, 0, -20_000, 0, -1000, 20_000)
    cube = cube_on(tmp_path, np.ones((1, 40, 40), bool), crs="EPSG:3031", transform=transform)
    disc = placed([shapely.Point(20, 20).buffer(10, 64)], transform, 3031)
    cap = gpd.GeoDataFrame(geometry=[shapely.box(-180, -90, 180, -89.908)], crs=4326)
    for zones in (disc, cap):
        table = totals(cube, tmp_path, zones)
        assert table.changed_m2[0] == pytest.approx(np.pi * 10_276**2, rel=0.01)
        assert table.outside_m2[0] < 1000
    ring = placed([shapely.box(11, 11, 29, 29) - shapely.box(19, 19, 21, 21)], transform, 3031)
    pixel = totals(cube, tmp_path).changed_m2[0] / 40**2
    table = totals(cube, tmp_path, ring)
    assert table.changed_m2[0] == pytest.approx(320 * pixel, rel=1e-4)
    assert table.outside_m2[0] < 1000


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_a_pair_with_no_dates_and_no_crs_is_counted_in_pixels(tmp_path):
    cube = cube_on(tmp_path, np.tri(40, dtype=bool)[None], dated=False, crs=None, transform=None)
    zones = placed([shapely.box(-5, 0, 10, 10)], Affine.identity(), None)
    assert totals(cube, tmp_path, zones).to_dict("records") == [
        {"step": 1, "zone_number": 1, "changed_px": 55, "unchanged_px": 45}
        | {"unseen_px": 0, "uncomputed_px": 0, "outside_px": 50}
    ]
    with pytest.raises(raycd.JobError, match="the cube has none"):
        totals(cube, tmp_path, zones.set_crs(CRS))


def test_what_is_not_computed_is_neither_unchanged_nor_unseen(tmp_path):
    table = totals(incomplete_cube(tmp_path), tmp_path, allow_incomplete=True)
    assert list(table.uncomputed_m2) == [0, 102_400, 102_400]
    assert list(table.unchanged_m2 + table.uncomputed_m2) == [921_600] * 3
    assert not table.unseen_m2.any()


def test_formulas_and_markup_stay_text_and_numbers_stay_numbers(cube, tmp_path):
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", " =2", "\tx", '<b>"a",\nb</b>', "a=b é"]
    fields = {"=name": texts, "height": np.arange(8) - 1.5, "date": texts, "other": texts}
    zones = placed([shapely.box(0, 0, 5, 5)] * 8, **fields)
    chosen = {"zone_fields": ["=name", "height", "date"], "dates": "2020-01-11"}
    totals(cube, tmp_path, zones, **chosen)

    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header[:6] == ["date", "zone_number", "'=name", "height", "zone_date", "changed_m2"]
    assert [row[2] for row in rows] == [f"'{text}" for text in texts[:6]] + texts[6:]
    assert rows[0][3] == "-1.5"

    raycd.export(cube, tmp_path / "out.parquet", zones=tmp_path / "zones.gpkg", **chosen)
    table = pd.read_parquet(tmp_path / "out.parquet")
    assert list(table["=name"]) == texts
    assert list(table[SEEN].sum(axis=1)) == [2500] * 8


def test_lists_and_gaps_among_the_fields_reach_the_csv(cube, tmp_path):
    fields = {
        "tags": [["=a", "b"], None],
        "n": pd.array([None, -3], "Int64"),
        "raw": [b"\x01", None],
    }
    table = totals(cube, tmp_path, placed([shapely.box(0, 0, 5, 5)] * 2, **fields), "z.parquet")
    assert (table.tags[0], table.n[1], table.raw[0]) == ('["=a", "b"]', -3, 1)


@pytest.mark.parametrize("name", ["old/z.shp", "folder.zip", "layers.gpkg", "boxes.parquet"])
def test_zones_are_read_as_people_save_them(cube, tmp_path, name):
    zones, home = placed([shapely.box(0, 0, 5, 5)], name=["Orléans"]), tmp_path / "zones"
    (home / "old").mkdir(parents=True)
    zones.to_file(home / "old/z.shp", encoding="cp1252")
    (home / "old/z.cpg").unlink()
    shutil.make_archive(home / "folder", "zip", home, "old")
    zones.set_geometry(zones.centroid).to_file(home / "layers.gpkg", layer="centres")
    zones.to_file(home / "layers.gpkg", layer="towns")
    zones.to_parquet(home / "boxes.parquet", write_covering_bbox=True)

    raycd.export(cube, tmp_path / "out.csv", zones=home.rename(tmp_path / "!my [zones]") / name)
    table = pd.read_csv(tmp_path / "out.csv")
    assert list(table)[2:4] == ["name", "changed_m2"]
    assert (table.name[0], table[SEEN].iloc[0].sum()) == ("Orléans", 2500)


def test_zones_are_read_from_a_bucket(cube, s3, tmp_path):
    placed([shapely.box(0, 0, 5, 5)]).to_file(tmp_path / "z.shp.zip", driver="ESRI Shapefile")
    s3.fs.put_file(tmp_path / "z.shp.zip", address := f"{s3.bucket()}/z.shp.zip")
    raycd.export(cube, tmp_path / "out.csv", zones=address, input_storage={"endpoint": s3.endpoint})
    assert pd.read_csv(tmp_path / "out.csv")[SEEN].iloc[0].sum() == 2500


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("shape", "crs", "options", "message"),
    [
        (shapely.box(0, 0, 5, 5), None, {}, "has no CRS"),
        (shapely.box(0, 0, 5, 5), 4326, {}, "said to be in degrees"),
        (shapely.Point(0, 0), CRS, {}, "holds no polygon"),
        (shapely.box(0, 0, 5, 5), CRS, {"zone_fields": "name"}, "has no field name"),
    ],
)
def test_wrong_zones_are_refused(cube, tmp_path, shape, crs, options, message):
    with pytest.raises(raycd.JobError, match=message):
        totals(cube, tmp_path, placed([shape], crs=crs), **options)
    assert [file.name for file in tmp_path.iterdir()] == ["zones.gpkg"]


@pytest.mark.parametrize("name", ["missing.gpkg", "text.geojson", "text.parquet", "text.csv"])
def test_a_file_that_holds_no_zones_is_refused(cube, tmp_path, name):
    if name.startswith("text"):
        (tmp_path / name).write_text("a,b\n1,2\n")
    with pytest.raises(raycd.JobError, match="cannot be read"):
        raycd.export(cube, tmp_path / "out.csv", zones=tmp_path / name)
