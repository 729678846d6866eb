import numpy as np
import pytest
import yaml

from raycd.core.errors import JobError
from tests.sources.rasters import north_up, stack_of, values, whole, write

COVERS = {  # green, red, nir
    "forest": (0.05, 0.03, 0.35),
    "sea": (0.05, 0.03, 0.005),
    "desert": (0.25, 0.38, 0.46),
    "snow": (0.9, 0.88, 0.8),
}


def scene(folder, day="20230601", tile=0, cover="forest", added=1000, baseline="0500", cloud=0):
    """A tile whose first `cloud` rows are clouded. Its name claims an offset from baseline 0400."""
    name = f"S2A_MSIL2A_{day}T101559_N{baseline}_R065_T32TM{'RS'[tile]}_{day}T120000"
    noise = np.random.default_rng(0).normal(0, 30, (4, 1, 256, 256))
    pixels = np.array([*COVERS[cover], 0.2])[:, None, None, None] * 1e4 + noise + added
    classes = np.full((1, 256, 256), 4)
    pixels[..., :cloud, :], classes[:, :cloud] = 8000, 9
    for band, layer in zip(("B03", "B04", "B08", "B11", "SCL"), (*pixels, classes), strict=True):
        place = north_up(left=500_000 + 2560 * tile)
        write(folder / f"{name}_{band}.tif", layer.clip(1).astype("uint16"), place)
    return name


def remedy(stack, date=0):
    with pytest.raises(JobError, match="With an offset") as caught:
        whole(stack, date)
    return yaml.safe_load(str(caught.value).partition("source: ")[2])


@pytest.mark.parametrize("cover", COVERS)
@pytest.mark.parametrize("added", [0, 1000])
def test_dark_pixels_expose_a_wrong_offset_and_bright_ones_prove_nothing(tmp_path, cover, added):
    id = scene(tmp_path, cover=cover, added=added, cloud=200)
    if not added and cover in ("forest", "sea"):
        assert remedy(stack_of(tmp_path)) == {"offset": {id: 0}}
    else:
        whole(stack_of(tmp_path))


@pytest.mark.parametrize("cover", COVERS)
def test_an_offset_that_the_metadata_denies_is_noticed_in_dark_pixels(tmp_path, cover):
    scene(tmp_path, "20210601", cover=cover)
    for path in tmp_path.iterdir():
        path.rename(tmp_path / f"T32TMR_20210601T101559_{path.name[-7:]}")
    if cover in ("forest", "sea"):
        assert remedy(stack_of(tmp_path)) == {"offset": {"T32TMR_20210601T101559": -0.1}}
    else:
        whole(stack_of(tmp_path))


@pytest.mark.parametrize("grid", [{}, {"crs": "EPSG:32633", "resolution": 200}])
def test_one_wrong_tile_is_found_whatever_the_bands_and_mended_by_its_id(tmp_path, grid):
    scene(tmp_path, added=0, baseline="0301")
    wrong = scene(tmp_path, tile=1, added=0)
    line = remedy(stack_of(tmp_path, bands="swir16", **grid))
    assert line == {"offset": {wrong: 0}}
    pixels = values(whole(stack_of(tmp_path, bands="swir16", **grid, **line)))
    np.testing.assert_allclose(pixels[np.isfinite(pixels)], 0.2, atol=0.02)


def test_an_offset_for_one_date_leaves_the_others_checked(tmp_path):
    scene(tmp_path, "20220601", added=0)
    second = scene(tmp_path, added=0)
    stack = stack_of(tmp_path, offset={"2022-06-01": -0.1})
    assert values(whole(stack))[1].mean() == pytest.approx(-0.07, abs=0.001)  # as it was told
    assert remedy(stack, 1) == {"offset": {second: 0}}
    with pytest.raises(JobError, match="neither a date nor a scene's id"):
        stack_of(tmp_path, offset={"S2A": 0})
