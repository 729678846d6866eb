"""Whole jobs from one bucket to another, on a real S3 server."""

import json
import os
import random

import pytest

import raycd
from tests.archives import assert_same_cube, cli, write_series
from tests.servers import KEY, SECRET, Fault

JOB = {"block": 48, "window": 32}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_series(tmp_path_factory.mktemp("buckets"))


@pytest.fixture(scope="module")
def local(files):
    return raycd.detect(files, **JOB).compute()


@pytest.fixture
def bucket(s3, files):
    bucket = s3.bucket()
    for path in files:
        s3.fs.put_file(path, f"{bucket}/in/{path.name}")
    return bucket


def run(bucket, server, **settings):
    storage = {"endpoint": server.endpoint}
    job = JOB | {"input_storage": storage, "output_storage": storage} | settings
    return raycd.run(job.pop("inputs", f"{bucket}/in/*.tif"), f"{bucket}/out.zarr", **job)


def stored(bucket, s3, **options):
    storage = {"endpoint": s3.endpoint}
    return raycd.open_cube(f"{bucket}/out.zarr", output_storage=storage, **options)


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_a_run_from_bucket_to_bucket_equals_the_local_one(s3, proxy, bucket, local, engine):
    assert run(bucket, proxy, engine=engine).blocks_computed == 12
    assert_same_cube(stored(bucket, s3), local)

    proxy.log.clear()
    assert run(bucket, proxy, engine=engine).blocks_skipped == 12
    # The root, the record of any unpublished update, and the inventory.
    assert len([request for request in proxy.log if "out.zarr" in request.path]) == 3


def test_a_tenth_of_requests_failing_changes_nothing(s3, proxy, bucket, local):
    rng, faults = random.Random(0), [Fault(500), Fault(503), Fault(429), Fault(cut=True)]
    proxy.rule = lambda request: rng.choice(faults) if rng.random() < 0.1 else None
    assert run(bucket, proxy).complete
    storage = {"endpoint": proxy.endpoint}
    assert raycd.status(f"{bucket}/out.zarr", verify=True, output_storage=storage).complete
    assert_same_cube(stored(bucket, s3), local)

    assert run(bucket, proxy, exclude="2020-01-11").complete  # this one lists and deletes too
    assert stored(bucket, s3).sizes["time"] == 2
    assert not s3.fs.isfile(f"{bucket}/out.zarr/change/c/2/0/0")


def test_requests_that_hang_are_timed_out_and_tried_again(s3, proxy, bucket, local):
    waiting = {("GET", "2020-01-21.tif"), ("PUT", "change/c/1/0/0")}

    def rule(request):
        for method, key in list(waiting):
            if request.method == method and request.path.endswith(key):
                waiting.remove((method, key))
                return Fault(hang=True)

    proxy.rule = rule
    assert run(bucket, proxy, timeout=2).complete
    assert not waiting
    assert_same_cube(stored(bucket, s3), local)


@pytest.mark.parametrize("refusal", [403, 404])
def test_a_refused_scene_is_not_computed_until_it_is_mended(s3, proxy, bucket, local, refusal):
    def rule(request):  # from the first write on, so that planning still sees the scene
        begun = any(earlier.method == "PUT" for earlier in proxy.log)
        return Fault(refusal) if begun and "2020-01-21.tif" in request.path else None

    proxy.rule = rule
    summary = run(bucket, proxy)
    assert (summary.blocks_computed, summary.blocks_failed) == (4, 8)
    assert "2020-01-21.tif" in summary.failures[0].cause
    assert (stored(bucket, s3, allow_incomplete=True).quality[1:] == 255).all()

    proxy.rule = lambda request: None
    assert run(bucket, proxy).blocks_computed == 8
    assert_same_cube(stored(bucket, s3), local)


@pytest.mark.parametrize("step", [0, 2])
def test_a_refused_write_fails_only_its_block(s3, proxy, bucket, local, step):
    refusal = Fault(403, delay=1)  # by when the later steps are on their way
    proxy.rule = lambda request: refusal if request.path.endswith(f"gap/c/{step}/1/1") else None
    summary = run(bucket, proxy)
    assert (summary.blocks_computed, summary.blocks_failed) == (11, 1)
    assert run(bucket, s3).blocks_computed == 1
    assert_same_cube(stored(bucket, s3), local)


@pytest.mark.parametrize("wrong", ["secret", "bucket"])
def test_an_output_that_cannot_be_written_stops_the_job_at_once(proxy, bucket, files, wrong):
    secret = {"AWS_SECRET_ACCESS_KEY": "not-the-secret"} if wrong == "secret" else {}
    output = f"{bucket}/out.zarr" if secret else "s3://no-such-bucket/out.zarr"
    proxy.rule = lambda request: Fault(404) if "no-such-bucket" in request.path else None
    storage = json.dumps({"endpoint": proxy.endpoint})
    result = cli("run", *files, "-o", output, "--output-storage", storage, env=os.environ | secret)

    assert result.returncode == 2
    assert output in result.stderr
    assert "Traceback" not in result.stderr
    assert "not-the-secret" not in result.stderr
    assert len(proxy.log) < 10


def test_no_secret_or_signed_url_is_stored_or_shown(s3, proxy, bucket, files, tmp_path):
    import s3fs

    signer = s3fs.S3FileSystem(
        key=KEY,
        secret=SECRET,
        endpoint_url=proxy.endpoint,
        config_kwargs={"signature_version": "s3v4"},
    )
    urls = [signer.url(f"{bucket}/in/{path.name}") for path in files]
    assert "Signature=" in urls[0]
    output, shown = tmp_path / "out", []

    def rule(request):
        begun = (output / "zarr.json").exists()
        return Fault(403) if begun and "2020-01-31" in request.path else None

    proxy.rule = rule
    shown += [cli("plan", *urls, "--json"), cli("run", *urls, "-o", output), cli("status", output)]
    assert [result.returncode for result in shown] == [0, 1, 1]
    assert "2020-01-31.tif" in shown[2].stdout
    texts = [result.stdout + result.stderr for result in shown]
    texts += [path.read_text("latin-1") for path in output.rglob("*") if path.is_file()]
    assert not [text for text in texts if any(word in text for word in ("Signature", KEY, SECRET))]
