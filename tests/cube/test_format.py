import json

import numpy as np
import pytest
import rasterio
import torch
import xarray as xr

import raycd
from tests.archives import CRS, TRANSFORM, as_stack, days, weathered, write_series
from tests.engine.models import Difference


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format")
    raycd.run(write_series(folder / "in", 3, 70, 90), folder / "out.zarr", block=64)
    return folder / "out.zarr"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("consolidated", [True, False])
def test_plain_xarray_finds_the_crs_transform_and_dates(output, consolidated):
    cube = xr.open_zarr(output, consolidated=consolidated)
    assert cube.change.rio.crs == cube.rio.crs == CRS
    assert cube.change.rio.transform(recalc=True) == cube.change.rio.transform() == TRANSFORM
    np.testing.assert_array_equal(cube.time, days(3)[1:])
    assert cube.change.dims == ("time", "y", "x")
    assert cube.change.encoding["chunks"] == (1, 64, 64)
    assert 0 <= cube.confidence.min() < cube.confidence.max() <= 1


def test_gdal_finds_the_crs_transform_and_pixels(output):
    with rasterio.open(f'ZARR:"{output}":/change:1') as layer:
        assert layer.crs == CRS
        assert layer.transform == TRANSFORM
        assert layer.nodata == 255
        np.testing.assert_array_equal(layer.read(1), raycd.open_cube(output).change[1])


def test_layers_are_stored_in_the_contracts_types(output):
    raw = xr.open_zarr(output, mask_and_scale=False)
    types = {name: raw[name].dtype.name for name in ("change", "confidence", "quality", "gap")}
    assert types == {"change": "uint8", "confidence": "uint8", "quality": "uint8", "gap": "uint16"}
    assert "_FillValue" not in raw.quality.attrs
    about = raw.attrs["raycd"]
    assert (about["format_version"], about["job"]["detector"]) == (1, "spectral")
    assert about["libraries"]["torch"] == torch.__version__.split("+")[0]


@pytest.mark.parametrize("threshold", [0, 0.3, 0.5, 0.701, 1])
def test_change_is_the_stored_confidence_against_the_threshold(threshold):
    cube = raycd.detect(weathered(2, 3, 60, 60), detector=Difference(), threshold=threshold)
    answered = (cube.quality & 7) == 0
    assert answered.any()
    xr.testing.assert_equal(cube.change, (cube.confidence >= threshold).where(answered))


def test_classes_add_a_layer(tmp_path):
    class Direction(torch.nn.Module):
        def forward(self, before, after):
            rise = (after - before)[:, :1] * 20
            return torch.cat([torch.full_like(rise, 5), rise, -rise], dim=1)

    pixels = np.array([[0.5, 0.5, 0.5, 0.5], [0.5, 1, 0, np.nan]], np.float32)[:, None, None]
    raycd.run(as_stack(pixels), tmp_path, detector=Direction(), model_output="classes")
    cube = raycd.open_cube(tmp_path).squeeze()
    np.testing.assert_array_equal(cube["class"], [0, 1, 2, np.nan])
    np.testing.assert_array_equal(cube.change, [0, 1, 1, np.nan])


def test_a_cube_of_a_later_format_is_refused(tmp_path):
    root = {"zarr_format": 3, "node_type": "group", "attributes": {"raycd": {"format_version": 99}}}
    (tmp_path / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(raycd.JobError, match="Upgrade raycd"):
        raycd.open_cube(tmp_path)
