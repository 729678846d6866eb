"""What the page says, read without a browser."""

import base64
import html
import io
import json
import re
import shutil
import zlib

import numpy as np
import pytest
import zarr
from affine import Affine
from PIL import Image
from pyproj import Geod
from scipy import ndimage
from torch import nn

import raycd
from raycd.products.report import budget, states
from tests.archives import TRANSFORM, as_stack, cli, days, ground, write_series, write_tiff
from tests.engine.test_faults import JOB, MODEL, corrupt
from tests.products.cubes import make_cube, run_on


class Page:
    def __init__(self, cube, **settings):
        self.path = cube.parent / "report.html"
        raycd.report(cube, self.path, **settings)
        self.source = self.path.read_text()
        self.data = json.loads(re.search(r'id="data">(.*?)</script>', self.source, re.S)[1])
        body = re.search("<body>(.*)</main>", self.source, re.S)[1]
        self.text = " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())

    def map(self, frame=None):
        own = self.data["whole"]["map"] if frame is None else self.data["maps"][frame]
        codes = np.frombuffer(zlib.decompress(base64.b64decode(own["states"])), np.uint8)
        return codes.reshape(own["shape"]), own["cell"]

    def column(self, name):
        return [frame[name] for frame in self.data["frames"]]

    def picture(self, alt):
        """The first one whose description starts so."""
        data = re.search(rf'base64,([^"]*)" alt="{alt}', self.source)[1]
        return np.array(Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB"), float)


def write_dates(folder, pixels, transform=TRANSFORM, **profile):
    return [
        write_tiff(folder / f"{day:%Y-%m-%d}.tif", date[None], transform, **profile)
        for day, date in zip(days(len(pixels)), np.float32(pixels), strict=True)
    ]


@pytest.mark.parametrize(("seed", "block"), [(0, 32), (1, 256)])
def test_totals_maps_and_largest_changes_equal_those_of_the_whole_array(tmp_path, seed, block):
    rng = np.random.default_rng(seed)
    noise = ndimage.gaussian_filter(rng.normal(size=(3, 3, 100, 130)), (0, 0, 2, 2))
    confidence = np.where(noise[1] > 0.25, np.nan, noise[0] > 0.02)
    path = make_cube(tmp_path / "cube", confidence, noise[2] > 0.25, block)
    cube, page = raycd.open_cube(path).compute(), Page(path)

    changed, quality, found = cube.change.values == 1, cube.quality.values, []
    assert page.column("changed") == (100 * changed.sum(axis=(1, 2))).tolist()
    np.testing.assert_allclose(page.column("unseen"), (quality > 0).mean(axis=(1, 2)), rtol=1e-3)
    for step in range(3):
        np.testing.assert_array_equal(page.map(step)[0] >= states.CHANGED, changed[step])
        np.testing.assert_array_equal(page.map(step)[0] == states.CLOUD, quality[step] == 2)
        labels, _ = ndimage.label(changed[step])
        for label, (y, x) in enumerate(ndimage.find_objects(labels), 1):
            box = [y.start, x.start, y.stop, x.stop]
            found.append((-(labels == label).sum(), step, label, {"frame": step, "box": box}))
    assert page.data["changes"] == [change[-1] for change in sorted(found)[:12]]
    np.testing.assert_array_equal(page.map()[0] >= states.CHANGED, changed.any(axis=0))


def test_the_before_picture_is_the_last_clear_date(tmp_path):
    pixels = np.full((3, 64, 64), 0.1)
    pixels[:, :4], pixels[1, 20:44, 20:44], pixels[2, 24:40, 24:40] = 0.4, np.nan, 0.9
    page = Page(run_on(write_dates(tmp_path, pixels), tmp_path / "cube"))
    before, after = page.picture("Before: 2020-01-01"), page.picture("After: 2020-01-21")
    assert before[256, 256].max() < 5 and after[256, 256].min() > 250
    assert "2.56 ha 2020-01-21" in page.text


def test_a_moved_date_is_mapped_and_shown_where_it_was_moved_to(tmp_path):
    land = ground(0, 200, 200)
    later = land.copy()
    later[:, 90:110, 90:110] += 3000
    write_tiff(tmp_path / "in/2020-01-01.tif", land[:, 4:196, 4:196])
    write_tiff(tmp_path / "in/2020-02-01.tif", later[:, :192, 7:199])
    raycd.run(tmp_path / "in", tmp_path / "cube", detector=MODEL, threshold=0.6, engine="local")
    page = Page(tmp_path / "cube")

    arrows = page.data["moves"][0]["arrows"]
    assert arrows[::6] == [None] * 6  # the move leaves the first columns without data
    np.testing.assert_allclose(list(filter(None, arrows)), [[-3, 4]] * 30, atol=0.2)
    assert page.data["changes"][0]["box"] == [86, 86, 106, 106]
    assert np.median(abs(page.picture("After") - page.picture("Before"))) < 2


def test_the_median_shift_is_of_the_ground_that_has_data(tmp_path):
    confidence = np.zeros((2, 64, 160))
    confidence[0, :, 50:] = confidence[1] = np.nan
    cube = make_cube(tmp_path / "cube", confidence, block=256, align="auto")
    shift = zarr.open_array(cube / "shift", mode="r+")
    shift[0, 0, :, :2], shift[0, 1, :, :2], shift[0, 0, :, 4] = 3, 4, 9
    partly, blank = Page(cube).data["moves"]
    assert partly["arrows"] == [[3, 4], [3, 4], None, None, None] * 2
    assert (partly["median"], partly["largest"], blank["median"]) == (5, 5, None)


def test_on_a_lon_lat_grid_over_the_antimeridian_areas_and_places_are_true(tmp_path):
    pixels = np.zeros((2, 64, 64))
    pixels[1, 10:20, 40:60] = 1
    files = write_dates(tmp_path, pixels, Affine(0.01, 0, 179.7, 0, -0.01, 60.15), crs="EPSG:4326")
    page = Page(run_on(files, tmp_path / "cube", block=32))
    corners = [180.1, 180.3, 180.3, 180.1], [59.95, 59.95, 60.05, 60.05]
    area, _ = Geod(ellps="WGS84").polygon_area_perimeter(*corners)
    assert page.column("changed") == [pytest.approx(area, rel=1e-3)]
    assert "60.00000° N, 179.80000° W" in page.text
    assert page.data["pixel"] == pytest.approx([1114, 561], rel=0.01)


def test_an_undated_pair_without_a_crs_is_measured_in_pixels(tmp_path):
    pixels = np.zeros((2, 40, 50), np.uint8)
    pixels[1, 10:20, 10:30] = 255
    for name, image in zip("ab", pixels, strict=True):
        Image.fromarray(image).save(tmp_path / f"{name}.png")
    page = Page(run_on([tmp_path / "a.png", tmp_path / "b.png"], tmp_path / "cube", nodata=7))
    assert "Image 1 to Image 2" in page.text
    assert "200 px" in page.text and "row 15, column 20" in page.text
    assert page.picture("After: Image 2").max() == 255


def test_against_a_baseline_a_change_counts_once(tmp_path):
    confidence = np.zeros((3, 40, 40))
    confidence[:, :10, :10] = confidence[2, 30:35, 30:35] = 1
    page = Page(make_cube(tmp_path / "cube", confidence, pairing="baseline"))
    assert [change["frame"] for change in page.data["changes"]] == [0, 2]
    assert "Changed area 1.25 ha" in page.text


def test_only_the_dates_that_were_asked_for_are_shown(tmp_path):
    page = Page(make_cube(tmp_path / "cube", np.ones((3, 32, 32))), start="2020-01-15")
    assert page.column("label") == ["2020-01-21", "2020-01-31"]
    assert page.column("suspect") == [True, True]
    assert "2020-01-21 100% 2020-01-31 100%" in page.text and "2020-01-11 100%" not in page.text


def test_a_model_of_classes_names_the_class_of_a_change(tmp_path):
    class Second(nn.Module):
        def forward(self, before, after):
            return (after - 0.5) * after.new_tensor([-9, 0, 9])[:, None, None]

    confidence = np.pad(np.ones((1, 8, 8)), ((0, 0), (4, 20), (4, 20)))
    cube = make_cube(tmp_path / "cube", confidence, detector=Second(), model_output="classes")
    assert "class 2" in Page(cube).text


def test_without_its_imagery_the_page_is_written_and_says_why(tmp_path):
    pixels = np.zeros((2, 1, 32, 32), np.float32)
    pixels[1, 0, :8, :8] = 1
    page = Page(run_on(as_stack(pixels), tmp_path / "memory"))
    assert "was made from data in memory" in page.text and "6,400 m²" in page.text
    assert "Before: 2020-01-01" in Page(tmp_path / "memory", inputs=as_stack(pixels)).source

    cube = run_on(write_dates(tmp_path / "in", pixels[:, 0]), tmp_path / "cube")
    shutil.move(tmp_path / "in", tmp_path / "moved")
    assert re.search("imagery are missing.*in/2020-01-01.tif", Page(cube).text)
    assert "Before: 2020-01-01" in Page(cube, inputs=tmp_path / "moved").source


def test_a_failed_run_is_reported_only_when_asked_and_shows_what_failed(tmp_path):
    files, cube = write_series(tmp_path / "in"), tmp_path / "cube"
    corrupt(files[2], (1, 1))
    raycd.run(files, cube, detector=MODEL, workers=1, retries=0, **JOB)
    refused = cli("report", cube, cwd=tmp_path)
    assert refused.returncode == 1 and "--allow-incomplete" in refused.stderr
    assert not (tmp_path / "report.html").exists()

    page = Page(cube, allow_incomplete=True)
    assert "This cube is not complete. Of its 27 blocks, 2 are not computed" in page.text
    assert re.search(f"Failed blocks 2 blocks .*{files[2].name}.* exclude: ", page.text)
    assert "Some pictures of the imagery are missing" in page.text
    assert [shares["uncomputed"] for shares in page.column("shares")] == [0, 0.1111, 0.1111]
    assert page.column("unseen") == [0, 0, 0]
    assert (page.map(1)[0][32:64, 32:64] == states.UNCOMPUTED).all()
    assert re.search(r"computed 25 blocks in .* Reading \d", page.text)


def test_it_replaces_its_own_page_and_no_other(tmp_path):
    cube = make_cube(tmp_path / "cube", np.ones((2, 32, 32)))
    first = Page(cube)
    assert Page(cube, dates="2020-01-11").source != first.source
    for mine in ("", "<html>mine</html>", first.source.replace("Overview", "My notes")):
        first.path.write_text(mine)
        with pytest.raises(raycd.JobError, match="--overwrite"):
            Page(cube)
        assert first.path.read_text() == mine
    assert Page(cube, overwrite=True).source == first.source


def test_on_a_continental_grid_one_changed_pixel_shows(tmp_path):
    pixels = np.zeros((2, 32, 32))
    pixels[1, 5, 7] = 1
    for name, at in (("near", 0), ("far", 100_000)):
        write_dates(tmp_path / name, pixels, TRANSFORM @ Affine.translation(at, at), crs=3857)
    page = Page(run_on(sorted(tmp_path.glob("*/*.tif")), tmp_path / "cube", block=512))
    codes, cell = page.map(0)
    assert page.data["shape"] == [100_032, 100_032]
    found = np.argwhere(codes >= states.CHANGED).tolist()
    assert found == [[0, 0], [100_005 // cell, 100_007 // cell]]
    assert page.path.stat().st_size < 500_000


def test_many_noisy_dates_keep_to_the_budget_and_lose_no_change(tmp_path, monkeypatch):
    pictures = budget.MAPS + budget.WHOLE_MAP + budget.BACKDROPS + 12 * budget.CLOSEUP
    assert pictures * 4 / 3 + 3_000_000 < 20_000_000
    small = {"MAPS": 4000, "WHOLE_MAP": 200, "BACKDROPS": 1500, "CLOSEUP": 4000, "MOST_FRAMES": 10}
    for name, value in small.items():
        monkeypatch.setattr(budget, name, value)
    pixels = np.random.default_rng(0).random((46, 96, 96)) * 0.6
    pixels[:, 48:, 48:], pixels[23, 90, 90] = 0, 1
    page = Page(run_on(write_dates(tmp_path, pixels), tmp_path / "cube"))

    def weight(texts):
        return sum(len(base64.b64decode(text.rpartition(",")[2])) for text in texts)

    assert weight(one["states"] for one in page.data["maps"]) <= 4000
    assert weight([page.data["whole"]["map"]["states"]]) <= 200
    assert 0 < weight(page.data["backdrops"].values()) <= 1500
    assert 0 < weight(re.findall(r'src="(data:[^"]*)', page.source)) <= 12 * 4000
    assert sum(page.column("dates")) == 45 and len(page.data["maps"]) == 9
    assert page.column("label")[0] == "2020-01-11 to 2020-02-20"
    for codes, cell in (page.map(4), page.map()):
        assert cell > 1 and codes[90 // cell, 90 // cell] >= states.CHANGED
        assert codes[70 // cell, 70 // cell] == states.UNCHANGED


def test_a_job_keeps_its_report_in_a_bucket(s3, tmp_path):
    bucket, storage = s3.bucket(), {"endpoint": s3.endpoint}
    files = write_dates(tmp_path, np.stack([np.zeros((32, 32)), np.eye(32)]))
    run_on(files, f"{bucket}/cube", output_storage=storage, exports=f"{bucket}/report.html")
    listed = s3.fs.cat_file(f"{bucket}/report.html")
    assert b"Before: 2020-01-01" in listed
    raycd.report(f"{bucket}/cube", f"{bucket}/report.html", output_storage=storage)
    assert s3.fs.cat_file(f"{bucket}/report.html") == listed
