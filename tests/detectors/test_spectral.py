import pickle

import numpy as np
import pytest
import torch
from scipy import ndimage

from raycd.core.device import Device
from raycd.detectors import spectral
from raycd.detectors.radiometry import Radiometry
from tests.detectors.running import prepare_image

SIZE = 96
PATCH = np.s_[..., 20:44, 30:60]
UNITS = {"reflectance": (1, 0), "raw": (10000, 1000), "decibels": (30, -25), "tiny": (1e-6, 0)}


@pytest.fixture
def random():
    return np.random.default_rng(0)


def ground(random, bands, size=SIZE):
    """Textured values about 0.3, with a spread of 0.08."""
    texture = ndimage.gaussian_filter(random.normal(size=(bands, size, size)), (0, 1.5, 1.5))
    return 0.3 + 0.08 * texture / texture.std()


def relit(random, image, noise=0.005):
    gain, offset = random.uniform([0.7, -0.05], [1.4, 0.05], (len(image), 1, 1, 2)).T
    return (image + random.normal(0, noise, image.shape)) * gain.T + offset.T


def walk(dates, clear=None, sampled=True):
    """Yield each step's confidence and prepared image, with history kept as the engine keeps it."""
    bands, *shape = dates[0].shape
    recipe = spectral.recipe(bands, None, None)
    detector = recipe.load(Device())
    history = np.zeros((recipe.planes, *shape), np.float32)
    seen, fit = np.zeros(shape, bool), None
    for index, date in enumerate(dates):
        mask = np.ones(shape, bool) if clear is None else clear[index]
        pixels = np.where(mask, date, np.nan).astype(np.float32)
        fit = recipe.calibration.fit(history, pixels, seen & mask & sampled, fit)
        assert fit.dtype == np.float32 and np.isfinite(fit).all()
        after = np.where(mask, prepare_image(recipe.calibration, pixels, fit), history)
        before = np.where(seen, history, after)
        if index:
            pair = (detector.encode(torch.tensor(image)[None]) for image in (before, after))
            confidence = detector.compare(*pair, torch.tensor(fit)[None])[0, 0].numpy()
            assert ((confidence >= 0) & (confidence <= 1)).all()
            yield confidence, after
        history, seen = after, seen | mask


def changes(*dates, **options):
    return [confidence >= 0.5 for confidence, _ in walk(dates, **options)]


def assert_is_patch(change, patch=PATCH):
    truth = np.zeros_like(change)
    truth[patch] = True
    assert change[ndimage.binary_erosion(truth)].all()
    assert change[~ndimage.binary_dilation(truth)].mean() < 0.001


@pytest.mark.parametrize("bands", [1, 3, 13])
@pytest.mark.parametrize("units", UNITS)
def test_only_a_planted_change_is_found_in_any_bands_and_units(random, bands, units):
    scale, offset = UNITS[units]
    image = ground(random, bands)
    changed = image.copy()
    changed[PATCH] += 0.1
    dates = [image, image, relit(random, image), relit(random, changed)]
    same, other_light, planted = changes(*(date * scale + offset for date in dates))
    assert not same.any()
    assert other_light.mean() < 0.001
    assert_is_patch(planted)


@pytest.mark.parametrize("background", ["textured", "constant", "zero", "one band constant"])
@pytest.mark.parametrize("step", [0.05, 1000])
def test_change_in_a_noise_free_pair_has_exact_edges(random, background, step):
    image = ground(random, 3)
    image[:] = {"constant": 0.3, "zero": 0}.get(background, image)
    if background == "one band constant":
        image[1] = 0
    changed = image.copy()
    changed[PATCH] += step
    for pair in (image, changed), (changed, image):
        (change,) = changes(*pair)
        assert_is_patch(change)
        assert not change[(image == changed).all(axis=0)].any()


@pytest.mark.parametrize("bands", [1, 4])
@pytest.mark.parametrize("burnt", ["flat", "darker"])
def test_a_burn_over_two_fifths_of_the_scene_is_found(random, bands, burnt):
    image = ground(random, bands) + 0.1
    burn = np.s_[..., :38, :]
    changed = image.copy()
    changed[burn] = {"flat": 0.03, "darker": image[burn] * 0.4}[burnt]
    (change,) = changes(relit(random, image), relit(random, changed))
    assert change[burn].mean() > 0.98
    assert change[39:].mean() < 0.001


@pytest.mark.parametrize("bands", [1, 4])
@pytest.mark.parametrize("noise", [0, 0.004])
@pytest.mark.parametrize("sea", [60, 90])
def test_land_beside_a_larger_flat_sea_is_no_change(random, bands, noise, sea):
    image = ground(random, bands)
    image[:, :sea] = 0.02
    (change,) = changes(relit(random, image, noise), relit(random, image, 2 * noise))
    assert change.mean() < 0.001


@pytest.mark.parametrize("bands", [1, 3])
def test_resampling_and_a_sub_pixel_shift_are_no_change(random, bands):
    image = np.kron(random.uniform(0.1, 0.4, (1, 6, 6)), np.ones((bands, 16, 16)))
    moved = ndimage.shift(image, (0, 0.3, 0.3), order=1, mode="nearest")
    moved[PATCH] += 0.4
    (change,) = changes(relit(random, image, 0.002), relit(random, moved, 0.002))
    assert change[PATCH].all()
    assert change.sum() <= 26 * 32


def test_land_may_be_noisier_than_a_larger_calm_sea(random):
    image, noise = ground(random, 4), np.full((SIZE, 1), 0.015)
    image[:, :64], noise[:64] = 0.02, 0.002
    changed, patch = image.copy(), np.s_[..., 70:90, 30:60]
    changed[patch] += 0.3
    (change,) = changes(relit(random, image, noise), relit(random, changed, noise))
    assert change[patch].all()
    assert change[64:, 62:].mean() < 0.02


def test_a_change_of_all_the_brightest_ground_is_found(random):
    image = ground(random, 4)
    image[:, :30] += 0.4
    changed = image.copy()
    changed[:, :30] = 0.3
    assert_is_patch(changes(relit(random, image), relit(random, changed))[0], np.s_[:30])


def test_rounding_to_bytes_is_no_change(random):
    image = ground(random, 3) * 200
    assert not changes(image.round(), (image * 1.002 + 0.1).round())[0].any()


def test_the_first_date_keeps_its_units(random):
    image = ground(random, 2).astype(np.float32)
    nowhere = np.zeros((SIZE, SIZE), bool)
    fit = Radiometry().fit(np.zeros((3, SIZE, SIZE), np.float32), image, nowhere, None)
    planes = prepare_image(Radiometry(), image, fit)
    assert planes.shape == (3, SIZE, SIZE) and planes.dtype == np.float32
    np.testing.assert_array_equal(planes[:2], image)


def test_radiometry_does_not_drift_over_hundreds_of_noisy_cloudy_dates(random):
    image = ground(random, 2)
    dates = [image] + [relit(random, image, random.uniform(0.005, 0.015)) for _ in range(200)]
    clear = [np.roll(np.indices((SIZE, SIZE))[0] > 30, random.integers(SIZE), 0) for _ in dates]
    steps = list(walk(dates, clear))
    last = steps[-1][1][:2]
    np.testing.assert_allclose(last.std(axis=(1, 2)), image.std(axis=(1, 2)), rtol=0.06)
    np.testing.assert_allclose(last.mean(axis=(1, 2)), image.mean(axis=(1, 2)), atol=0.01)
    assert np.mean([confidence >= 0.5 for confidence, _ in steps]) < 0.001


@pytest.mark.parametrize("noisy", [0, 1, 2])
def test_a_pixel_is_judged_by_the_noise_of_both_of_its_dates(random, noisy):
    image = ground(random, 3)
    noises = [0.002] * (noisy + 3)
    noises[noisy] = 0.03
    dates = [relit(random, image, noise) for noise in noises]
    clear = np.ones((len(dates), SIZE, SIZE), bool)
    clear[-2, 60:] = False  # so the last date meets the noisy one there
    dates[-1][PATCH] += 0.03
    *earlier, last = changes(*dates, clear=clear)
    assert np.mean(earlier) < 0.001
    assert_is_patch(last)


def test_a_wholly_cloudy_date_costs_no_sensitivity(random):
    image = ground(random, 3)
    for cloudy in 0, 1:
        dates = [relit(random, image) for _ in range(3)]
        dates[-1][PATCH] += 0.06
        clear = np.ones((3, SIZE, SIZE), bool)
        clear[cloudy] = False
        hidden, shown = changes(*dates, clear=clear)
        assert not hidden.any()
        assert_is_patch(shown)


@pytest.mark.parametrize("units", UNITS)
def test_without_common_samples_only_large_changes_count(random, units):
    image = ground(random, 3)
    changed = image * 1.15 + random.normal(0, 0.01, image.shape)
    changed[PATCH] += 0.5
    scale, offset = UNITS[units]
    (change,) = changes(image * scale + offset, changed * scale + offset, sampled=False)
    assert_is_patch(change)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_tiny_images_show_no_change_in_slightly_other_light(random, size):
    image = random.uniform(0.2, 0.4, (4, size, size))
    dates = [image * gain + random.normal(0, 0.004, image.shape) for gain in [1, 1.1] * 10]
    assert np.mean(changes(*dates)) < 0.01


def test_a_single_pixel_can_change():
    assert changes(np.full((3, 1, 1), 0.1), np.full((3, 1, 1), 0.6))[0].all()


@pytest.mark.parametrize(("window", "overlap"), [(None, None), (1, None), (3, None), (None, 300)])
def test_recipe_is_consistent_and_picklable(window, overlap):
    recipe = pickle.loads(pickle.dumps(spectral.recipe(4, window, overlap)))
    assert 0 <= recipe.overlap < recipe.window
    assert (recipe.planes, recipe.identity["weights"]) == (5, None)
    assert recipe.load(Device()).batch_size >= 1
