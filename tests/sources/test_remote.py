import logging
import pickle
import random
import sys

import fsspec
import numpy as np
import pytest
import rasterio
import xarray as xr

from raycd.core.box import Box
from raycd.core.errors import JobError, ReadError
from raycd.sources import downloads
from tests.servers import SECRET, Fault
from tests.sources.rasters import assert_same, noise, read_patches, stack_of, whole, write

PIXELS = noise(3, 768, 768, dtype="uint8")
VALID = noise(768, 768) > 3
FORMATS = {
    "cog.tif": {"driver": "COG", "blocksize": 128, "mask": VALID, "interleave": "pixel"},
    "planes.tif": {"tiled": True, "interleave": "band", "compress": "deflate", "mask": VALID},
    "sidecar.tif": {"mask": VALID},
    "picture.png": {},
    "raw.img": {"driver": "ENVI"},
    "wavelets.jp2": {"blockxsize": 256, "blockysize": 256, "quality": 2},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, profile in FORMATS.items():
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=name != "sidecar.tif"):
            write(folder / name, PIXELS, **profile)
    return folder


@pytest.fixture(scope="module")
def bucket(s3, files):
    url = s3.bucket(public=True)
    for path in files.iterdir():  # in turn: a server that has just started stalls on a burst
        s3.fs.pipe(f"{url}/{path.name}", path.read_bytes())
    return url


def through(proxy, url, **settings):
    storage = {"endpoint": proxy.endpoint, **settings.pop("storage", {})}
    return stack_of(url, url, input_storage=storage, **settings)


def over_http(proxy, url):
    return url.replace("s3:/", proxy.endpoint)


def flaky(share=0.1):
    faults, dice = [Fault(500), Fault(503), Fault(cut=True)], random.Random(0)
    return lambda request: dice.choice(faults) if dice.random() < share else None


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("web", [False, True])
def test_a_flaky_store_gives_the_same_pixels_as_a_disk(files, bucket, proxy, name, web):
    local = stack_of(files / name, files / name)
    proxy.rule = flaky(0.2)
    stack = through(proxy, over_http(proxy, f"{bucket}/{name}") if web else f"{bucket}/{name}")
    assert stack.grid == local.grid
    expected, reader = whole(local), pickle.loads(pickle.dumps(stack)).reader(2)
    boxes = [Box(n, 700 - n, n + 20, 720 - n) for n in range(0, 700, 170)]
    for box, patch in zip(boxes, read_patches(reader, 0, boxes), strict=True):
        assert_same(patch, expected.crop(box))
    assert_same(reader.read(0, expected.box), expected)
    reader.close()


@pytest.mark.parametrize("name", ["cog.tif", "planes.tif", "sidecar.tif"])
def test_no_byte_is_fetched_twice(files, bucket, proxy, name):
    reader = through(proxy, f"{bucket}/{name}").reader(1)
    proxy.log.clear()
    for top, left in np.ndindex(2, 2):
        reader.read(0, Box(top, left, top + 1, left + 1).scaled(384))
    fetched = [request for request in proxy.log if request.range]
    size = sum(path.stat().st_size for path in files.glob(f"{name}*"))
    assert sum(request.bytes for request in fetched) <= size
    assert len(proxy.log) < 40


def test_a_block_is_asked_for_all_at_once(bucket, proxy):
    reader = through(proxy, f"{bucket}/cog.tif").reader(1)
    reader.read(0, Box(0, 0, 1, 1))
    proxy.log.clear()
    answered = []

    def rule(request):
        answered.append(sum(earlier.status > 0 for earlier in proxy.log))
        return Fault(delay=0.5)

    proxy.rule = rule
    reader.read(0, Box(200, 200, 700, 500))
    assert len(answered) > 3 and not any(answered)


@pytest.mark.parametrize(("status", "cause"), [(403, "denied"), (404, "does not exist")])
def test_a_refusal_is_not_retried_and_names_its_cause(bucket, proxy, status, cause):
    stack = through(proxy, f"{bucket}/cog.tif")
    reader, box = stack.reader(1), Box(600, 600, 610, 610)
    reader.read(0, Box(0, 0, 1, 1))
    proxy.log.clear()
    proxy.rule = lambda request: Fault(status)
    with pytest.raises(ReadError, match=f"cog.tif cannot be read: .*{cause}"):
        reader.read(0, box)
    assert len(proxy.log) == 1
    proxy.rule = lambda request: None
    assert_same(reader.read(0, box), whole(stack).crop(box))


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize("name", ["sidecar.tif", "planes.tif"])
def test_a_mask_that_cannot_be_had_is_a_failure(bucket, proxy, name, status):
    stack = through(proxy, f"{bucket}/{name}", retries=0)

    def rule(request):
        at_the_end = request.range and int(request.range[6:].split("-")[0]) > 1_700_000
        return Fault(status) if ".msk" in request.path or at_the_end else None

    proxy.rule = rule
    with pytest.raises(ReadError, match=name):
        stack.reader(1).read(0, Box(0, 0, 10, 10))


def test_a_request_that_hangs_is_made_again(files, bucket, proxy):
    stack = through(proxy, f"{bucket}/cog.tif", timeout=0.7)
    hangs = [Fault(hang=True)]
    proxy.rule = lambda request: hangs.pop() if hangs and request.range else None
    assert_same(whole(stack), whole(stack_of(files / "cog.tif", files / "cog.tif")))
    assert not hangs


@pytest.mark.parametrize("name", ["cog.tif", "picture.png"])
def test_a_truncated_object_is_refused(files, s3, bucket, proxy, name):
    s3.fs.pipe(f"{bucket}/short-{name}", (files / name).read_bytes()[:-9000])
    with pytest.raises(JobError, match="truncated"):
        through(proxy, f"{bucket}/short-{name}")


def test_storage_settings_reach_every_request(bucket, proxy):
    whole(through(proxy, f"{bucket}/cog.tif", storage={"anonymous": True}))
    assert not any("Authorization" in request.headers for request in proxy.log)
    proxy.log.clear()
    whole(through(proxy, f"{bucket}/cog.tif", storage={"requester_pays": True}))
    assert all(request.headers["x-amz-request-payer"] == "requester" for request in proxy.log)


def test_no_secret_reaches_an_error_or_gdals_log(bucket, proxy, caplog):
    caplog.set_level(logging.DEBUG, "rasterio")
    url = over_http(proxy, f"{bucket}/cog.tif") + "?token=hush"
    stack = through(proxy, url, retries=0)
    whole(stack)
    assert all("hush" in request.path for request in proxy.log)
    proxy.rule = lambda request: Fault(500)
    with pytest.raises(ReadError) as caught:
        whole(stack)
    assert not any(word in repr(caught.value) + caplog.text for word in ("hush", SECRET))


def test_planetary_computer_urls_are_signed_when_read(bucket, proxy, monkeypatch):
    planetary_computer = pytest.importorskip("planetary_computer")
    stack, token = through(proxy, over_http(proxy, f"{bucket}/cog.tif")), "first"
    expected, reader = whole(stack), stack.reader(1)
    monkeypatch.setattr(downloads, "_AZURE", "127.0.0.1")
    monkeypatch.setattr(planetary_computer, "sign_url", lambda url: f"{url}?token={token}")
    proxy.rule = lambda request: None if request.path.endswith(token) else Fault(409)
    reader.read(0, Box(0, 0, 9, 9))
    token = "second"
    assert_same(reader.read(0, expected.box), expected)

    monkeypatch.setitem(sys.modules, "planetary_computer", None)
    with pytest.raises(ReadError, match=r'pip install "\.\[planetary-computer\]"'):
        whole(stack)


def test_any_fsspec_store_is_read(files):
    fsspec.filesystem("memory").pipe("/imagery/a.tif", (files / "cog.tif").read_bytes())
    url, path = "memory://imagery/a.tif", files / "cog.tif"
    assert_same(whole(stack_of(url, url)), whole(stack_of(path, path)))


@pytest.mark.parametrize("shards", [None, (2, 128, 128)])
def test_a_zarr_store_is_read_through_faults(s3, proxy, tmp_path, shards):
    pixels, url = PIXELS[:, :200, :200], f"{s3.bucket()}/a.zarr"
    encoding = {"image": {"chunks": (2, 64, 64), "shards": shards}}
    data = xr.Dataset({"image": (("time", "y", "x"), pixels)})
    data.to_zarr(tmp_path / "a.zarr", encoding=encoding, consolidated=False)
    s3.fs.put(str(tmp_path / "a.zarr"), url, recursive=True)
    proxy.rule = flaky(0.2)
    stack = pickle.loads(pickle.dumps(stack_of(url, input_storage={"endpoint": proxy.endpoint})))
    np.testing.assert_array_equal(whole(stack, 1).pixels[0], pixels[1])
    proxy.rule = lambda request: Fault(403)
    with pytest.raises(ReadError):
        whole(stack, 1)
