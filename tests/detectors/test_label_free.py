"""The built-in detectors on real imagery, through a whole job."""

import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

import raycd
from tests.archives import TRANSFORM, as_stack, ground, write_tiff
from tests.detectors.running import chosen, features

SIDE = 336


@pytest.fixture(scope="module")
def scenes(data):
    def pair(*inputs, **settings):
        return raycd.open_stack(list(inputs), **settings).values[..., :SIDE, :SIDE]

    city, landsat = data / "oscd/cupertino", data / "landsat-pairs/Taizhou"
    return {
        "sentinel": pair(city / "imgs_1", city / "imgs_2", bands="blue,green,red,nir"),
        "one band": pair(city / "imgs_1", city / "imgs_2", bands="nir"),
        "landsat": pair(landsat / "2000TM", landsat / "2003TM"),
        "photo": pair(data / "levir-cd/A/test_2.png", data / "levir-cd/B/test_2.png"),
    }


@pytest.fixture(
    params=[
        *(("spectral", scene) for scene in ("sentinel", "one band", "landsat", "photo")),
        *(("features", scene) for scene in ("sentinel", "photo")),
    ],
    ids="-".join,
)
def case(request, scenes):
    detector, scene = request.param
    if detector == "features":
        features()
    return detector, scenes[scene][1]


def changed(detector, *dates, **settings):
    stack = xr.DataArray(np.stack(dates).astype(np.float32), dims=("time", "band", "y", "x"))
    return raycd.detect(stack, detector=detector, align="none", **settings).change.values == 1


def noisy(image, share=0.05, seed=0):
    return image + np.random.default_rng(seed).normal(0, share * image.std(), image.shape)


@pytest.mark.parametrize(("gain", "offset", "gamma"), [(1.2, 0.03, 0.7), (0.8, -0.01, 1.4)])
def test_other_light_and_half_a_pixel_are_no_change(case, gain, offset, gamma):
    detector, image = case
    relit = noisy(gain * image**gamma + offset)
    assert changed(detector, image, relit).mean() < 0.001
    moved = ndimage.shift(relit, (0, 0.5, 0.5), order=1, mode="nearest")
    assert changed(detector, image, moved).mean() < 0.005


def test_saturation_on_either_date_is_no_change(case):
    detector, image = case
    clipped = noisy(image * 1.3).clip(max=1.3 * np.quantile(image, 0.9, (1, 2), keepdims=True))
    assert changed(detector, image, clipped, noisy(image, seed=1)).mean() < 0.001


@pytest.mark.parametrize("seam", [131, 250])
@pytest.mark.parametrize("step", ["brighter", "darker", "hazier"])
def test_a_seam_is_no_change(case, seam, step):
    detector, image = case
    other = {"brighter": image * 1.2, "darker": image * 0.85, "hazier": image + image.mean() / 7}
    rows, columns = np.indices(image.shape[1:])
    across = columns - seam - rows // 10 * (seam < 200)
    (change,) = changed(detector, image, noisy(np.where(across < 0, image, other[step])))
    assert change[abs(across) < 16].mean() < 0.005
    assert change.mean() < 0.005


def struck(image, disaster):
    after = image.copy()
    third = after[:, : SIDE // 3]
    if disaster == "burn":
        third *= 0.4
    else:
        third[:] = 0.7 * np.quantile(image, 0.01, axis=(1, 2), keepdims=True)
    return noisy(after)


@pytest.mark.parametrize("disaster", ["burn", "flood"])
def test_a_disaster_over_a_third_of_the_scene_and_whole_blocks_is_found(case, disaster):
    detector, image = case
    (change,) = changed(detector, image, struck(image, disaster), block=112)
    assert change[: SIDE // 3].mean() > 0.9
    assert change[SIDE // 3 + 2 :].mean() < 0.005


@pytest.mark.parametrize("scene", ["sentinel", "landsat"])
@pytest.mark.parametrize("disaster", ["burn", "flood"])
def test_a_disaster_stands_out_from_years_of_real_differences(scenes, scene, disaster):
    before, after = scenes[scene]
    (change,) = changed("spectral", before, struck(after, disaster))
    assert change[: SIDE // 3].mean() > 0.9


def test_a_change_has_sharp_edges(case):
    detector, image = case
    after, truth = image.copy(), np.zeros(image.shape[1:], bool)
    truth[101:150, 203:241] = True
    after[:, truth] = image.max() * 1.2
    (change,) = changed(detector, image, noisy(after))
    assert change[ndimage.binary_erosion(truth)].all()
    assert not change[~ndimage.binary_dilation(truth)].any()


def test_a_missed_cloud_is_reported_as_it_comes_and_not_as_it_goes(case):
    detector, image = case
    dates = [noisy(image[:, :168, :168], seed=seed) for seed in range(5)]
    dates[3][:, 40:90, 60:110] = image.max() * 1.2
    *quiet, comes, goes = changed(detector, *dates)
    assert comes[40:90, 60:110].mean() > 0.95
    assert not np.any(quiet)
    assert goes.mean() < 0.001


@pytest.mark.parametrize(
    ("bands", "metres", "name"),
    [
        (3, None, "features"),
        (4, 0.6, "features"),
        (3, 10, "spectral"),
        (1, 0.5, "spectral"),
        (4, None, "spectral"),
    ],
)
def test_auto_chooses_by_bands_and_pixel_size(bands, metres, name):
    features()
    assert chosen("auto", tuple("abcd")[:bands], metres=metres).name == name


@pytest.mark.parametrize(("scale", "name"), [(0.1, "features"), (1, "spectral")])
def test_the_cube_records_what_auto_chose(tmp_path, scale, name):
    features()
    place = TRANSFORM @ TRANSFORM.scale(scale)
    for year in "2020", "2021":
        write_tiff(tmp_path / f"{year}.tif", ground(0, 56, 56), place)
    raycd.run(tmp_path / "*.tif", tmp_path / "out")
    assert raycd.open_cube(tmp_path / "out").attrs["raycd"]["job"]["detector"] == name


@pytest.mark.parametrize(("gain", "offset", "gamma"), [(1.3, 0.04, 0.6), (1.5, -0.05, 1)])
def test_bytes_that_overflow_are_no_change(data, gain, offset, gamma):
    image = raycd.open_stack(data / "sztaki/Szada/1/im1.bmp").values[0, :, :SIDE, :SIDE]
    relit = ((gain * image**gamma + offset) * 255).round().clip(0, 255) / 255
    assert changed("spectral", image, relit).mean() < 0.001


@pytest.mark.parametrize("scene", ["sentinel", "landsat", "photo"])
@pytest.mark.parametrize(("gain", "offset"), [(1.3, 0), (0.72, 0), (1, 0.04)])
def test_a_strong_seam_in_the_earlier_date_is_no_change(scenes, scene, gain, offset):
    image = scenes[scene][1]
    rows, columns = np.indices(image.shape[1:])
    seamed = np.where(rows + columns < 1.1 * SIDE, image, image * gain + offset)
    assert changed("spectral", seamed, image).mean() < 0.002


def test_a_seam_beside_no_data_is_no_change(scenes):
    image = scenes["sentinel"][1]
    after = noisy(image)
    after[..., 200:] *= 1.15
    after[..., 245:] = np.nan
    assert changed("spectral", image, after).mean() < 0.001


def test_two_missed_clouds_do_not_blind_a_place(scenes):
    dates = [noisy(scenes["sentinel"][1][:, :96, :96], seed=seed) for seed in range(7)]
    for date, value in {1: 0.5, 3: 0.55, 5: 0.01, 6: 0.01}.items():
        dates[date][:, 30:60, 30:60] = value
    found = changed("spectral", *dates)[:, 30:60, 30:60].mean(axis=(1, 2))
    assert found[4] > 0.9
    assert found[5] == 0


@pytest.mark.parametrize("share", [0.6, 0.8])
def test_snow_over_most_of_a_date_is_what_changed_and_is_named(scenes, tmp_path, share):
    dates = np.stack([noisy(scenes["sentinel"][1], seed=seed) for seed in range(4)])
    edge = int(share * SIDE)
    dates[2, :, :edge] = np.random.default_rng(0).normal(0.7, 0.02, (4, edge, SIDE))
    summary = raycd.run(as_stack(dates), tmp_path, align="none")
    quiet, comes, goes = raycd.open_cube(tmp_path).change.values == 1
    assert list(summary.suspect_dates) == ["2020-01-21"]
    assert comes[:edge].mean() > 0.99
    assert not comes[edge + 1 :].any()
    assert not quiet.any()
    assert goes.mean() < 0.01  # the brightest roofs, which looked much like the snow


def test_a_wrong_offset_raises_no_change_but_is_named(scenes, tmp_path):
    dates = np.stack([noisy(scenes["sentinel"][1], seed=seed) for seed in range(4)])
    dates[2] += 0.1
    assert list(raycd.run(as_stack(dates), tmp_path).suspect_dates) == ["2020-01-21"]
    assert raycd.open_cube(tmp_path).change.mean() < 0.001
