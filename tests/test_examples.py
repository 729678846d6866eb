"""The examples in jobs/, on synthetic imagery in which one square has changed."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import yaml
from rasterio.warp import transform_bounds

import raycd
from raycd.jobfile import make_job
from raycd.training.config import make_config
from tests.archives import CRS, ROOT, TRANSFORM, as_stack, ground, write_tiff

SIDE, SQUARE = 192, np.s_[..., 48:96, 48:96]
BOX = transform_bounds(CRS, "EPSG:4326", *(TRANSFORM @ (0, SIDE)), *(TRANSFORM @ (SIDE, 0)))


@pytest.fixture
def jobs(tmp_path):
    return shutil.copytree(ROOT / "jobs", tmp_path / "jobs")


@pytest.fixture
def api():
    """A STAC API on loopback, which answers any search with its `items`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            page = json.dumps({"type": "FeatureCollection", "features": server.items}).encode()
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.items = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def before_and_after(bands=3):
    pair = ground(0, SIDE, SIDE, bands) + np.random.default_rng(0).integers(
        0, 20, (2, bands, SIDE, SIDE), np.uint16
    )
    pair[1][SQUARE] += 4000
    return pair


def edited(file, replacements):
    text = file.read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, str(new))
    file.write_text(text)
    return file


def stac_item(id, collection, day, assets, **properties):
    time = f"{day[:4]}-{day[4:6]}-{day[6:]}T10:00:00Z"
    west, south, east, north = BOX
    ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
    grid = {"proj:code": CRS, "proj:shape": [SIDE, SIDE], "proj:transform": TRANSFORM[:6]}
    return {
        "type": "Feature", "stac_version": "1.1.0", "id": id, "collection": collection,
        "bbox": BOX, "geometry": {"type": "Polygon", "coordinates": [ring]}, "links": [],
        "properties": {"datetime": time, **grid, **properties}, "assets": assets,
    }  # fmt: skip


def assert_finds_the_square(summary):
    assert summary.complete
    change = raycd.open_cube(summary.output).change[-1]
    assert float(change.mean()) == pytest.approx(1 / 16, rel=0.25)
    return change


@pytest.mark.parametrize("file", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda file: file.stem)
def test_an_example_is_a_valid_job_that_any_yaml_reader_takes(file):
    assert (make_config if file.stem.startswith("train-") else make_job)(file, {}).output
    assert yaml.safe_load(file.read_text())


def test_pair(jobs):
    for name, pixels in zip(("before", "after"), before_and_after(), strict=True):
        write_tiff(jobs / f"{name}.tif", pixels)
    change = assert_finds_the_square(raycd.run(jobs / "pair.yaml"))
    assert change[SQUARE].mean() > 0.95


def test_custom_model(jobs, tmp_path):
    stack = as_stack(before_and_after() / np.float32(1e4))
    stack = stack.assign_coords(band=["blue", "green", "red"]).to_dataset("band")
    stack.to_zarr(tmp_path / "stack.zarr", consolidated=False)
    job = edited(jobs / "custom-model.yaml", {"s3://my-bucket": tmp_path})
    assert assert_finds_the_square(raycd.run(job))[SQUARE].mean() > 0.95


def test_nightly_computes_only_the_new_date(jobs, tmp_path):
    job = edited(jobs / "nightly.yaml", {"s3://my-bucket": tmp_path})
    before, after = before_and_after()
    write_tiff(tmp_path / "scenes/2024-05-01.tif", before)
    write_tiff(tmp_path / "scenes/2024-05-02.tif", before + 5)
    assert raycd.run(job).blocks_computed == 1

    write_tiff(tmp_path / "scenes/2024-05-03.tif", after)
    summary = raycd.run(job)
    assert (summary.blocks_computed, summary.blocks_skipped) == (1, 1)
    assert "{fingerprint}" not in summary.output
    assert_finds_the_square(summary)


def test_sentinel2_region(jobs, api, tmp_path):
    names = ("red", "nir", "swir16", "swir22", "scl")
    for day, bands in zip(("20240610", "20240820"), before_and_after(4), strict=True):
        layers = zip(names, (*bands, np.full((SIDE, SIDE), 5, np.uint8)), strict=True)
        assets = {
            name: {"href": write_tiff(tmp_path / day / f"{name}.tif", pixels[None]).as_uri()}
            for name, pixels in layers
        }
        id, baseline = f"S2B_T33SWV_{day}T100000_L2A", {"s2:processing_baseline": "05.10"}
        api.items.append(stac_item(id, "sentinel-2-c1-l2a", day, assets, **baseline))
    job = edited(
        jobs / "sentinel2-region.yaml", {"https://earth-search.aws.element84.com/v1": api.url}
    )
    assert assert_finds_the_square(raycd.run(job, aoi=BOX)).rio.resolution() == (20, -20)


def test_landsat_europe_pays_for_its_reads(jobs, api, s3, proxy, tmp_path):
    bucket, names = s3.bucket(), ("red", "nir08", "swir16", "qa_pixel")
    clear = np.full((SIDE, SIDE), 21824, np.uint16)
    for day, bands in zip(("20240610", "20240813"), before_and_after() + 8000, strict=True):
        assets = {}
        for name, pixels in zip(names, (*bands, clear), strict=True):
            url = f"{bucket}/{day}/{name}.tif"
            s3.fs.put_file(write_tiff(tmp_path / "band.tif", pixels[None]), url)
            assets[name] = {"href": f"{api.url}/{name}.tif", "alternate": {"s3": {"href": url}}}
        id = f"LC08_L2SP_188035_{day}_{day}_02_T1_SR"
        api.items.append(stac_item(id, "landsat-c2l2-sr", day, assets))
    job = edited(
        jobs / "landsat-europe.yaml",
        {
            "https://landsatlook.usgs.gov/stac-server": api.url,
            "{requester_pays": f'{{endpoint: "{proxy.endpoint}", requester_pays',
        },
    )
    small = {"aoi": BOX, "detector": "spectral", "device": "cpu", "engine": "local", "workers": 1}
    change = assert_finds_the_square(raycd.run(job, tmp_path / "out.zarr", **small))

    assert change.rio.crs == "EPSG:3035"
    assert {request.headers.get("x-amz-request-payer") for request in proxy.log} == {"requester"}
