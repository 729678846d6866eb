"""A storage operation that fails in part is a failure."""

import os

import pytest

import raycd
from tests.cube.lifecycle import Archive, read_change
from tests.servers import Fault


@pytest.fixture
def archive(tmp_path):
    return Archive(tmp_path / "in")


def make_delete_fault(code):
    error = f"<Error><Key>some/key</Key><Code>{code}</Code><Message>{code}</Message></Error>"
    return Fault(body=f"<DeleteResult>{error}</DeleteResult>".encode())


def is_chunk_deletion(request):
    return request.method == "POST" and "delete" in request.path and b"change/c/" in request.body


@pytest.mark.parametrize("scope", ["all", "chunks"])
def test_refused_delete_never_leaves_stale_pixels(archive, s3, proxy, scope):
    output, storage = f"{s3.bucket()}/out", {"output_storage": {"endpoint": proxy.endpoint}}
    archive.run_job(output, **storage)
    old, opened = archive.get_expected_change(), raycd.open_cube(output, **storage)
    assert read_change(opened) == old
    archive.write_scene(20, width=16)
    new = archive.get_expected_change()

    is_refused = is_chunk_deletion if scope == "chunks" else lambda r: r.method == "POST"
    proxy.rule = lambda request: make_delete_fault("AccessDenied") if is_refused(request) else None
    with pytest.raises(raycd.StoreError, match=r"s3:DeleteObject failed .*AccessDenied"):
        archive.run_job(output, **storage)
    assert read_change(raycd.open_cube(output, **storage)) == (new if scope == "chunks" else old)

    proxy.rule = lambda request: None
    assert archive.run_job(output, **storage).complete
    assert read_change(raycd.open_cube(output, **storage)) == new
    assert raycd.status(output, verify=True, **storage).complete
    with pytest.raises(raycd.RaycdError, match="after it was opened"):
        read_change(opened)


def test_throttled_delete_is_retried(archive, s3, proxy):
    output, storage = f"{s3.bucket()}/out", {"output_storage": {"endpoint": proxy.endpoint}}
    archive.run_job(output, **storage)
    faults = [make_delete_fault("SlowDown"), make_delete_fault("InternalError")]
    proxy.rule = lambda request: faults.pop() if faults and is_chunk_deletion(request) else None
    assert archive.run_job(output, cut=1.5, block=32, overwrite=True, **storage).complete
    assert not faults
    assert not s3.fs.isfile(f"{output}/change/c/0/0/1")
    assert read_change(raycd.open_cube(output, **storage)) == archive.get_expected_change(1.5)


def test_unreadable_directory_is_not_listed_as_empty(archive, tmp_path, monkeypatch):
    archive.run_job(output := tmp_path / "out")
    old, scandir = archive.get_expected_change(), os.scandir

    def refuse_chunks(path):
        if str(path).endswith("out/change/c/1/0"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    archive.write_scene(20, width=16)
    with monkeypatch.context() as patch, pytest.raises(raycd.StoreError, match="Could not list"):
        patch.setattr(os, "scandir", refuse_chunks)
        archive.run_job(output)
    assert read_change(raycd.open_cube(output)) == old
