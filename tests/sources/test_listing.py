import functools
import itertools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from raycd.core.errors import JobError
from raycd.settings import Storage
from raycd.sources.listing import list_files
from raycd.storage import Access
from tests.servers import Fault
from tests.sources.archives import days, find, item, save, write, write_all

ACCESS = Access(Storage(), retries=2)


@pytest.fixture
def web(tmp_path):
    """Serves `tmp_path` on loopback, after answering with each of `statuses`."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            return (
                self.send_error(server.statuses.pop()) if server.statuses else super().send_head()
            )

        def log_message(self, *args):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.statuses = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("", ["a.tif", "x/b.tif", "x/y/c.tif", "z[1]/d.png"]),
        ("*.tif", ["a.tif"]),
        ("**/*.tif", ["a.tif", "x/b.tif", "x/y/c.tif"]),
        ("?/*", ["x/b.tif", "x/y/c.tif"]),
        ("z[1]", ["z[1]/d.png"]),
    ],
)
def test_globs_match_files_and_whole_folders(tmp_path, pattern, names):
    write_all(tmp_path, "a.tif", "x/b.tif", "x/y/c.tif", "z[1]/d.png", ".hidden/e.tif")
    files = list_files(str(tmp_path / pattern), ACCESS)
    assert [file.url for file in files] == [str(tmp_path / name) for name in names]


def test_a_folder_that_fails_to_list_is_retried_and_never_skipped(monkeypatch, tmp_path):
    root = f"memory:///{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{root}/2019/a.tif": b"a", f"{root}/2020/a.tif": b"a"})
    ls, failures = MemoryFileSystem.ls, [OSError("Slow down")] * 5

    def flaky(self, path, *args, **kwargs):
        if path.endswith("2020") and failures:
            raise failures.pop()
        return ls(self, path, *args, **kwargs)

    monkeypatch.setattr(MemoryFileSystem, "ls", flaky)
    with pytest.raises(JobError, match="could not be listed: Slow down"):
        list_files(root, ACCESS)
    assert len(list_files(root, ACCESS)) == 2


def test_a_signed_link_is_retried_and_known_without_its_signature(web, tmp_path):
    write(tmp_path / "2019.tif")
    web.statuses = [503] * 3
    [file] = list_files(f"{web.url}/2019.tif?signature=SECRET", ACCESS)
    assert (file.name, file.address) == ("2019.tif", f"{web.url}/2019.tif")
    with pytest.raises(JobError, match=r"gone\.tif") as error:
        find(f"{web.url}/gone.tif?signature=SECRET")
    assert "SECRET" not in str(error.value)


def test_one_remote_asset_tells_the_units_that_the_items_do_not(web, tmp_path):
    write(tmp_path / "2020.tif", 51, dtype="uint8")  # that of 2021 is never asked for
    items = [item(f"a{y}", f"{y}-06-01T10:00:00Z", {"red": f"{y}.tif"}) for y in (2020, 2021)]
    save(tmp_path / "items.json", items)
    assert [scene.bands[0].scale for scene in find(f"{web.url}/items.json").scenes] == [1 / 255] * 2


def test_a_catalogue_on_the_web_resolves_its_links(web, tmp_path):
    write(tmp_path / "red.tif")
    save(tmp_path / "a/item.json", item("a", "2020-06-01T10:00:00Z", {"red": "../red.tif"}))
    save(tmp_path / "catalog.json", {"links": [{"rel": "item", "href": "a/item.json"}]})
    found = find(f"{web.url}/catalog.json")
    assert days(found) == ["2020-06-01"]
    assert found.scenes[0].bands[0].raster.address == f"{web.url}/red.tif"


def test_a_bucket_is_listed_whole_through_faults_or_not_at_all(s3, proxy):
    bucket = s3.bucket()
    names = [f"{bucket}/scenes/{year}/{tile}.tif" for year in (2019, 2020) for tile in "ab"]
    s3.fs.pipe(dict.fromkeys(names, b"one"))
    access = Access(Storage(endpoint=proxy.endpoint), retries=3)
    faults = itertools.cycle([Fault(503), None, None, Fault(cut=True), None, None, None])
    proxy.rule = lambda request: next(faults)
    for path in (bucket, f"{bucket}/scenes/", f"{bucket}/sc*/20??/*.tif"):
        files = list_files(path, access)
        assert [file.url for file in files] == names
    s3.fs.pipe(names[0], b"two")
    assert list_files(names[0], access)[0].version != files[0].version
    assert list_files(names[1], access)[0].version == files[1].version

    for status in (403, 500):
        proxy.rule = lambda request, status=status: "2020" in request.path and Fault(status)
        with pytest.raises(JobError, match="could not be listed"):
            list_files(bucket, Access(access.storage, retries=0))


def test_a_bucket_gives_the_scenes_that_a_folder_does(s3, tmp_path):
    write_all(tmp_path, *(f"{year}/{band}.tif" for year in (2019, 2020) for band in ("red", "nir")))
    bucket = s3.bucket()
    s3.fs.put(f"{tmp_path}/", f"{bucket}/", recursive=True)
    found = find(bucket, input_storage={"endpoint": s3.endpoint})
    assert (found.bands, days(found)) == (("red", "nir"), days(find(tmp_path)))
    assert found.scenes[0].bands[0].raster.address == f"{bucket}/2019/red.tif"


def test_linked_folders_are_followed_but_not_round_in_circles(tmp_path):
    for name in "elsewhere/2021/b.tif", "scenes/2020/a.tif":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    scenes = tmp_path / "scenes"
    (scenes / "2021").symlink_to(tmp_path / "elsewhere/2021")
    (scenes / "latest").symlink_to("2020")
    (scenes / "2021/back").symlink_to(scenes)
    found = list_files(str(scenes), Access(Storage()))
    assert [file.url for file in found] == [f"{scenes}/2020/a.tif", f"{scenes}/2021/b.tif"]


def test_a_glob_works_below_a_folder_with_brackets(tmp_path):
    for name in "copy [2]/a.tif", "copy [2]/b.txt", "copy 2/c.tif":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [file.name for file in list_files(f"{tmp_path}/copy [2]/*.tif", ACCESS)] == ["a.tif"]
    assert [file.name for file in list_files(f"{tmp_path}/copy [23]/*.tif", ACCESS)] == ["c.tif"]
