"""The pretrained encoders, and what `features` makes of them."""

import huggingface_hub
import numpy as np
import pytest
import xarray as xr
from PIL import Image

import raycd
from raycd.core.errors import JobError
from tests.detectors.running import chosen, features

SIZE = 168


@pytest.fixture(scope="module")
def town(data):
    features()
    pixels = np.array(Image.open(data / "levir-cd/B/test_2.png"))[:SIZE, :SIZE]
    return pixels.transpose(2, 0, 1) / 255


def confidence(*dates, names=None, detector="features", **settings):
    stack = xr.DataArray(np.stack(dates).astype(np.float32), dims=("time", "band", "y", "x"))
    stack = stack.assign_coords(band=names) if names else stack
    return raycd.detect(stack, detector=detector, align="none", **settings).confidence.values[0]


def noisy(image, seed=0):
    return image + np.random.default_rng(seed).normal(0, 0.01, image.shape)


def built_over(image):
    image = image.copy()
    image[..., 48:112, 48:112] = (np.arange(64) // 8 % 2) * 0.7 + 0.1
    return image


def test_identical_dates_show_nothing(town):
    assert confidence(town, town).max() == 0


@pytest.mark.parametrize("encoder", ["facebook/dinov2-small", "timm/resnet18.a1_in1k"])
def test_a_change_is_found_in_its_place_in_any_units(town, encoder):
    pair = town, built_over(noisy(town))
    detector = {"name": "features", "args": {"encoder": encoder}}
    found = confidence(*pair, detector=detector)
    changed = found >= 0.5
    assert changed[48:112, 48:112].mean() > 0.9
    assert changed.sum() == changed[46:114, 46:114].sum()
    in_other_units = confidence(*(image * 1e4 for image in pair), detector=detector)
    np.testing.assert_allclose(in_other_units, found, atol=0.03)


@pytest.mark.parametrize("hole", [np.s_[:, 60:90, 60:90], np.s_[:, 12:], np.s_[:, ::2, ::3]])
@pytest.mark.parametrize("dates", [[0], [1], [0, 1]])
def test_unseen_pixels_raise_no_change_around_them(town, hole, dates):
    pair = town.copy(), noisy(town)
    for date in dates:
        pair[date][hole] = np.nan
    assert np.nanmax(confidence(*pair)) < 0.1


def test_noise_on_a_flat_surface_is_no_change(town):
    flat = np.full_like(town, 0.3)
    assert confidence(noisy(flat), noisy(flat, seed=1)).max() < 0.3


def test_colours_are_taken_by_name(town):
    pair = town, built_over(noisy(town))
    names, bands = ["blue", "green", "red"], "blue,green,red"
    found = confidence(*(image[::-1] for image in pair), names=names, bands=bands)
    assert np.abs(found - confidence(*pair)).mean() < 0.002


@pytest.mark.parametrize(("bands", "window"), [(1, 1), (2, 37), (6, None)])
def test_any_bands_and_odd_windows(town, bands, window):
    image = np.tile(town, (2, 1, 1))[:bands, : window or 50, : window or 61]
    assert confidence(image, image, window=window).max() == 0


def test_the_hub_is_asked_only_for_weights_that_are_not_cached(town, monkeypatch, tmp_path):
    asked = []

    def without_network(*names, **_):
        asked.append(names)
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", without_network)
    chosen("features")
    assert not asked
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(JobError, match="not in the cache and cannot be fetched"):
        chosen("features")


def test_an_unknown_encoder_is_refused():
    with pytest.raises(JobError, match="encoder resnet19 cannot be used"):
        chosen({"name": "features", "args": {"encoder": "resnet19"}})
