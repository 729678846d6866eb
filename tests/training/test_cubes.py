import json

import numpy as np
import pytest
from affine import Affine
from rasterio.warp import transform_geom

import raycd
from raycd import JobError
from tests.archives import CRS, TRANSFORM, as_stack, write_tiff
from tests.models import Difference
from tests.training.pairs import CHANGED, F1, mask, write_pair

LATER = np.s_[40:56, 28:44]  # across chunks


def write_cube(output, **settings):
    """CHANGED changes on 11 January, and LATER on the 21st, when CHANGED is under cloud."""
    pixels = np.cumsum([0 * mask(), mask(CHANGED), mask(LATER)], 0, np.float32)[:, None]
    cloud = np.array([0 * mask(), 0 * mask(), mask(CHANGED)], bool)
    settings |= {"detector": Difference(), "align": "none", "block": 32, "engine": "local"}
    raycd.run(as_stack(pixels, cloud), output, **settings)
    return output


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    return write_cube(tmp_path_factory.mktemp("cube"))


def write_polygon(path, rows, columns):
    corners = [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]
    ring = [TRANSFORM @ (columns[x], rows[y]) for x, y in corners]
    polygon = transform_geom(CRS, "EPSG:4326", {"type": "Polygon", "coordinates": [ring]})
    path.write_text(json.dumps({"type": "Feature", "properties": {}, "geometry": polygon}))
    return path


def test_any_step_counts_unless_dates_are_given(cube, tmp_path):
    labels = write_tiff(tmp_path / "truth.tif", (mask(CHANGED) | mask(LATER))[None])
    assert raycd.evaluate(cube, labels=labels).f1 == 1
    assert raycd.evaluate(cube, labels=labels, end="2020-01-11").recall == 0.5
    last = raycd.evaluate(cube, labels=labels, start="2020-01-12")
    assert (last.recall, last.unanswered_change) == (0.5, 0.5)
    assert raycd.evaluate(cube, labels=labels, threshold=0).precision == 512 / 64**2
    with pytest.raises(JobError, match="No step"):
        raycd.evaluate(cube, labels=labels, start="2021")


def test_polygons_in_another_crs(cube, tmp_path):
    labels = write_polygon(tmp_path / "truth.geojson", (8, 24), (12, 44))
    scores = raycd.evaluate(cube, labels=labels, end="2020-01-11")
    assert (scores.pixels, scores.changed_pixels, scores.f1) == (64 * 64, 512, F1)


@pytest.mark.parametrize("finer", [1, 10])
def test_a_raster_of_a_part_in_another_crs_and_pixel(cube, tmp_path, finer):
    part = np.kron(mask()[4:30, 2:50], np.ones((finer, finer), np.uint8))
    south = Affine.translation(0, 10_000_000) @ TRANSFORM  # the same zone, counted from the pole
    place = south @ Affine.translation(2, 4) @ Affine.scale(1 / finer)
    labels = write_tiff(tmp_path / "truth.tif", part[None], place, crs="EPSG:32733")
    scores = raycd.evaluate(cube, labels=labels)
    assert (scores.pixels, scores.changed_pixels, scores.f1) == (26 * 48, 512, F1)


def test_labels_that_are_absent_or_elsewhere_are_refused(cube, tmp_path):
    elsewhere = TRANSFORM @ Affine.translation(900, 0)
    for labels, message in [
        (write_tiff(tmp_path / "far.tif", mask()[None], elsewhere), "outside the cube"),
        (write_polygon(tmp_path / "far.geojson", (0, 9), (900, 909)), "outside the cube"),
        (tmp_path / "absent.gpkg", "absent.gpkg cannot be read"),
        (tmp_path / "absent.tif", "cannot be read"),
        (None, "--labels"),
    ]:
        with pytest.raises(JobError, match=message):
            raycd.evaluate(cube, labels=labels)


def test_a_cube_and_a_dataset_in_a_bucket(s3, tmp_path):
    bucket, storage = s3.bucket(), {"endpoint": s3.endpoint}
    s3.fs.put(str(write_pair(tmp_path)), f"{bucket}/pairs", recursive=True)
    settings = {"detector": Difference(), "align": "none", "input_storage": storage}
    assert raycd.evaluate(f"{bucket}/pairs/", **settings).f1 == F1

    cube, labels = (
        write_cube(f"{bucket}/cube", output_storage=storage),
        f"{bucket}/pairs/label/one.png",
    )
    assert raycd.evaluate(cube, labels=labels, end="2020-01-11", input_storage=storage).f1 == F1
