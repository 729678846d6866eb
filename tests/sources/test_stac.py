import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pystac
import pytest

from raycd.core.errors import JobError
from tests.sources.archives import days, find, item, save, write

DAYS = [f"2020-06-0{n}" for n in range(1, 6)]


def red(href):
    """An asset that says enough of itself not to be opened."""
    return {"red": {"href": href, "data_type": "uint16"}}


def plain(day, **properties):
    return item(f"scene-{day}", f"{day}T10:00:00Z", red(f"{day}.tif"), **properties)


def sentinel(id, asset=(), **properties):
    assets = {"red": {"href": f"s3://bucket/{id}/B04.tif", **dict(asset)}}
    assets["scl"] = f"s3://bucket/{id}/SCL.tif"
    return item(id, "2020-06-01T10:20:00Z", assets, **properties)


@pytest.fixture
def api():
    """A STAC API on loopback, with two items a page. `statuses` scripts its next answers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.searches.append(body)
            start = body.get("token", 0)
            items = [plain(day, **{"eo:cloud_cover": 20 * n}) for n, day in enumerate(DAYS)]
            onward = {"rel": "next", "href": f"{server.url}/search", "method": "POST"}
            onward |= {"body": {"token": start + 2}, "merge": True}
            links = [onward] if start + 2 < len(items) else []
            page = {"type": "FeatureCollection", "features": items[start : start + 2]}
            text = json.dumps(page | {"links": links}).encode()
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.searches, server.statuses = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_search_follows_its_pages_through_passing_errors(api):
    api.statuses = [200, 503, 429]
    search = {"stac": api.url, "collections": ["c"], "max_cloud": 70}
    found = find(search, aoi=[9, 45, 10, 46], start="2020-06-02", end="2020-06")
    assert days(found) == DAYS[1:4]
    assert api.searches[0] == {
        "collections": ["c"],
        "bbox": [9, 45, 10, 46],
        "datetime": "2020-06-01T00:00:00Z/2020-07-01T23:59:59Z",
        "query": {"eo:cloud_cover": {"lte": 70}},
        "limit": 100,
    }


@pytest.mark.parametrize("statuses", [[200, 500, 500], [403]])
def test_a_failed_page_is_an_error_not_a_shorter_list(api, statuses):
    api.statuses = list(statuses)
    with pytest.raises(JobError, match=r"search of .* failed") as error:
        find({"stac": f"{api.url}?key=SECRET"}, retries=1)
    assert "SECRET" not in str(error.value)
    assert len(api.searches) == len(statuses)


def test_every_form_of_stac_gives_the_same_scenes(tmp_path):
    items = [plain(day) for day in DAYS]
    for one in items:
        one["assets"]["red"]["href"] = "../pixels/" + one["assets"]["red"]["href"]
    files = [save(tmp_path / f"items/{one['id']}.json", one) for one in items]
    header = {"type": "Catalog", "stac_version": "1.0.0", "id": "c", "description": "c"}
    links = [{"rel": "item", "href": f"../items/{file.name}"} for file in files]
    save(tmp_path / "child/catalog.json", header | {"links": links})
    links = [{"rel": "child", "href": "./child/catalog.json"}]
    root = save(tmp_path / "catalog.json", header | {"links": links})
    collection = {"type": "FeatureCollection", "features": items}
    objects = [pystac.Item.from_dict(one, href=str(f)) for one, f in zip(items, files, strict=True)]

    expected = find(*files).scenes
    assert expected[0].bands[0].raster.address == str(tmp_path / "pixels/2020-06-01.tif")
    assert expected[0].bands[0].raster.grid.resolution.x == 10
    for form in (
        root,
        {"stac": str(root)},
        tmp_path / "items",
        save(tmp_path / "other/list.JSON", items),
        save(tmp_path / "other/all.geojson", collection),
        pystac.ItemCollection(objects),
    ):
        assert find(form).scenes == expected
    assert find(*objects).scenes == expected


def test_items_beside_their_files_describe_them(tmp_path):
    write(tmp_path / "a/pixels.tif", count=2)
    save(tmp_path / "a/item.json", item("a", "2020-06-01T10:00:00Z", {"data": "pixels.tif"}))
    before = find(tmp_path)
    assert (days(before), before.bands) == (["2020-06-01"], ("band1", "band2"))
    write(tmp_path / "a/pixels.tif", count=2, compress="deflate")
    assert find(tmp_path).scenes[0].version != before.scenes[0].version


def test_a_local_asset_tells_the_units_that_its_item_does_not(tmp_path):
    red = write(tmp_path / "red.tif", 51, dtype="uint8")
    assert find(item("a", "2020-06-01T10:00:00Z", {"red": red})).scenes[0].bands[0].scale == 1 / 255


def test_a_search_covers_the_box_of_an_aoi_file(api, tmp_path):
    find({"stac": api.url}, aoi=write(tmp_path / "aoi.tif"))
    assert api.searches[0]["bbox"] == pytest.approx([9, 45.1528, 9.001, 45.1535], abs=1e-4)


def test_a_missing_or_malformed_item_is_named(tmp_path):
    root = save(tmp_path / "catalog.json", {"links": [{"rel": "item", "href": "gone.json"}]})
    with pytest.raises(JobError, match=r"gone\.json"):
        find(root)
    with pytest.raises(JobError, match=r"undated.*malformed"):
        find(item("undated", None, {"red": "a.tif"}))
    assert len(find(item("undated", None, {}), plain(DAYS[0]), exclude="undated").scenes) == 1


def test_a_signature_is_kept_for_reading_only():
    def signed(token, **properties):
        href = f"https://127.0.0.1/red.tif?sig={token}"
        return find(item("a", "2020-06-01T10:00:00Z", red(href), **properties)).scenes[0]

    scene = signed("one")
    assert scene.bands[0].raster.address.endswith("?sig=one")
    assert (scene.address, scene.version) == (signed("two").address, signed("two").version)
    assert scene.version != signed("one", updated="2021-01-01T00:00:00Z").version


@pytest.mark.parametrize(
    ("time", "longitude", "day"),
    [
        ("2020-06-01T23:50:00Z", 150, "2020-06-02"),
        ("2020-06-02T00:10:00Z", -160, "2020-06-01"),
        ("2020-06-01T00:00:00Z", -100, "2020-06-01"),
    ],
)
def test_days_are_solar(time, longitude, day):
    assert days(find(item("a", time, red("a.tif"), longitude))) == [day]


def test_a_footprint_that_jumps_the_antimeridian_is_cut_there():
    crossing = item("a", "2020-06-01T22:30:00Z", red("a.tif"))
    crossing["bbox"] = [179.5, -17, -179.5, -16]
    ring = [[179.5, -17], [-179.5, -17], [-179.5, -16], [179.5, -16], [179.5, -17]]
    crossing["geometry"]["coordinates"] = [ring]
    scene = find(crossing).scenes[0]
    assert (str(scene.day), scene.footprint.area) == ("2020-06-02", pytest.approx(1))


DECLARED = {"raster:bands": [{"scale": 1e-4, "offset": -0.1, "data_type": "uint16"}]}


@pytest.mark.parametrize(
    ("asset", "properties", "offset"),
    [
        ({}, {"s2:processing_baseline": "03.01"}, 0),
        ({}, {"s2:processing_baseline": "05.00"}, -0.1),
        ({}, {"sentinel:processing_baseline": "04.00", "sentinel:boa_offset_applied": True}, 0),
        (DECLARED, {"earthsearch:boa_offset_applied": False}, -0.1),
        (DECLARED, {"earthsearch:boa_offset_applied": True}, 0),
        ({"bands": [{"name": "B04"}], "raster:scale": 1e-4, "raster:offset": -0.1}, {}, -0.1),
    ],
)
def test_the_offset_goes_by_each_items_metadata(asset, properties, offset):
    band = find(sentinel("a", asset, **properties), bands="B04").scenes[0].bands[0]
    assert (band.common, band.scale, band.offset, band.fill) == ("red", 1e-4, offset, (0,))


def test_the_newest_processing_of_each_part_of_a_pass_is_kept():
    def product(id, baseline, strip):
        uri = f"S2A_MSIL2A_20200601T101559_N{baseline}_R065_T32TMR_20200601T120000.SAFE"
        datastrip = f"S2A_OPER_MSI_L2A_DS_EPAE_20200601T120000_S20200601T{strip}_N02.14"
        return sentinel(id, **{"s2:product_uri": uri, "s2:datastrip_id": datastrip})

    items = [product("old", "0214", 102000), product("rest", "0214", 102700)]
    items.append(product("new", "0500", 102001))
    for order in (items, items[::-1]):
        assert [scene.id for scene in find(*order).scenes] == ["new", "rest"]


@pytest.mark.parametrize(
    ("name", "scenes", "day", "scale", "offset"),
    [
        ("odc-stac/LC08*", 1, "2020-01-14", 2.75e-5, -0.2),
        ("odc-stac/S2A_28QCH*", 1, "2020-07-14", 1e-4, 0),
        ("odc-stac/S2B_MSIL2A*", 1, "2019-06-29", 1e-4, 0),
        ("odc-stac/site1*", 9, "2020-06-06", 1e-4, 0),
        ("odc-stac/site2*", 13, "2020-06-01", 1e-4, 0),
        ("odc-tools/S2A_17SPR*", 1, "2022-11-06", 1e-4, 0),
        ("odc-tools/S2A_28QCH*", 1, "2020-07-14", 1e-4, 0),
        ("odc-tools/S2B_31QGB*", 1, "2020-08-31", 1e-4, 0),
        ("odc-tools/S2B_42TUM*", 1, "2022-01-07", 1e-4, 0),
        ("odc-tools/S2B_T37MGP*", 1, "2024-07-10", 1e-4, -0.1),
        ("odc-tools/world*", 1, "2023-01-01", 1, 0),
        ("stac-geoparquet/landsat*", 4, "2024-04-18", 2.75e-5, -0.2),
        ("stac-geoparquet/naip*", 4, "2022-12-12", 1 / 255, 0),
        ("stac-geoparquet/sentinel*", 4, "2024-04-19", 1e-4, -0.1),
    ],
)
def test_real_items_are_read_without_their_assets(
    data, monkeypatch, name, scenes, day, scale, offset
):
    monkeypatch.setattr("rasterio.open", lambda *args, **kwargs: pytest.fail("An asset was opened"))
    found = find(data / "stac-items" / name)
    assert (len(found.scenes), days(found)[0]) == (scenes, day)
    for scene in found.scenes:
        assert {(band.scale, band.offset) for band in scene.bands} == {(scale, offset)}
        assert all(band.raster.grid for band in scene.bands)
        assert bool(scene.mask) == (scale in (1e-4, 2.75e-5))
