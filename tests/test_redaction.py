"""No password or signature in a URL is stored or shown."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import geopandas
import pytest
import shapely
from typer.testing import CliRunner

import raycd
from raycd.cli import app
from raycd.core.urls import redact_urls
from tests.archives import CRS, snapshot, write_series

REDACTED_URLS = {
    "https://me@example.org:SECRET@host/a.tif": "https://host/a.tif",
    "https://me:SEC@RET@host:8443/a@2x.tif": "https://host:8443/a@2x.tif",
    "https://me:SEC'RE[T@host/a.tif": "https://host/a.tif",
    'https://me:SEC"RET@host/a.tif': "https://host/a.tif",
    "https://me@example.org:SEC/R?E#T@host/a.tif": "https://host/a.tif",
    "https://me:SEC RET@host/a.tif": "https://host/a.tif",
    "https://SECRET@[::1]:80/a.tif": "https://[::1]:80/a.tif",
    "https://host?email=me@example.org&sig=SECRET": "https://host",
    "https://host/o'brien/my scene.tif?sig=SEC'RET": "https://host/o'brien/my scene.tif",
    "zip://a.tif::https://me:SECRET@host/a.zip": "zip://a.tif::https://host/a.zip",
    "/vsicurl/https://me:SECRET@host/a%20b.tif?SECRET": "/vsicurl/https://host/a%20b.tif",
    "s3://bucket/a#1/é@2020.tif": "s3://bucket/a#1/é@2020.tif",
    "http://[::1]:9000/a@b": "http://[::1]:9000/a@b",
    "/data/me@host/a?b.tif": "/data/me@host/a?b.tif",
}


@pytest.mark.parametrize(("url", "expected"), REDACTED_URLS.items())
def test_url_is_redacted_alone_in_an_error_and_in_json(url, expected):
    assert redact_urls(url) == expected
    message = "Cannot read '{0}' or {0} from http://host:80, so ask me@example.org."
    error = raycd.JobError(message.format(url))
    assert str(error) == message.format(expected)
    assert "SEC" not in repr(error)
    document = json.dumps({"endpoint": "http://host:9000", "path": url, "owner": "me@example.org"})
    assert json.loads(redact_urls(document)) == json.loads(document) | {"path": expected}


@pytest.fixture
def server_url(tmp_path):
    class QuietHandler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    handler = partial(QuietHandler, directory=tmp_path / "in")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://me@example.org:SECRET@127.0.0.1:{server.server_port}"
        server.shutdown()


def test_password_reaches_no_file_log_or_output(tmp_path, server_url, caplog):
    scenes = write_series(tmp_path / "in", count=2, height=32, width=32)
    parcel = geopandas.GeoSeries([shapely.box(500_000, 3_999_700, 500_300, 4_000_000)], crs=CRS)
    for layer in ("parcels", "roads"):  # a second layer causes a warning with the URL
        parcel.to_file(tmp_path / "in/aoi.gpkg", layer=layer)
    arguments = [f"{server_url}/{path.name}" for path in scenes]
    arguments += ["-o", f"{tmp_path}/out/cube", "--aoi", f"{server_url}/aoi.gpkg"]
    arguments += ["--exports", f"{tmp_path}/out/a.html,{tmp_path}/out/a.json", "--engine", "local"]
    caplog.set_level("INFO", "raycd")
    for command in ("plan", "run"):
        result = CliRunner().invoke(app, [command, *arguments, "--json"], catch_exceptions=False)
        assert result.exit_code == 0
        assert "SECRET" not in result.output
    assert "aoi.gpkg" in caplog.text
    assert "SECRET" not in caplog.text
    assert not [path for path, content in snapshot(tmp_path).items() if b"SECRET" in content]
