import cmath
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from benchmarks import moved
from raycd.aligners.overall import overall

SHAPE = (200, 240)


def noise(seed, shape=SHAPE, bands=3):
    return torch.randn(bands, *shape, generator=torch.Generator().manual_seed(seed))


def ground(seed, shape=SHAPE, bands=3):
    """Texture at several scales."""
    layers = (noise(10 * seed + k, [n // 2**k + 2 for n in shape], bands) for k in range(1, 6))
    return sum(F.interpolate(layer[None], shape, mode="bicubic")[0] for layer in layers) + 20


def clear(image):
    return torch.ones_like(image[0], dtype=torch.bool)


def matrix(shape, degrees, scale, offset):
    turn = cmath.rect(scale, math.radians(degrees))
    centre = complex(shape[-1] - 1, shape[-2] - 1) / 2
    origin = centre + offset - turn * centre
    rows = [[turn.real, -turn.imag, origin.real], [turn.imag, turn.real, origin.imag]]
    return torch.tensor(rows)


def places(transform, shape):
    x, y = moved.positions(shape)
    return torch.stack([x, y, torch.ones_like(x)], -1) @ transform.float().T


def move(image, transform):
    """The image that `transform` aligns, black where it has no data, and where it has."""
    inverse = torch.cat([transform, torch.tensor([[0, 0, 1]])]).inverse()[:2]
    grid = (2 * places(inverse, image.shape) + 1) / torch.tensor(image.shape[:0:-1]) - 1
    pixels = F.grid_sample(image[None], grid[None], align_corners=False)[0]
    return pixels, (grid.abs() < 0.99).all(-1)


def error(found, truth, shape):
    return float((places(found, shape) - places(truth, shape)).norm(dim=-1).mean())


def search(reference, moving):
    return overall(reference, clear(reference), moving, clear(moving))


def test_whole_pixel_offset_pins_signs_and_axes():
    scene = ground(0, (260, 300))
    found = search(scene[:, 30:230, 40:280], scene[:, 50:250, 5:245])
    assert found.dtype == torch.float64
    assert error(found, torch.tensor([[1, 0, 35], [0, 1, -20]]), SHAPE) < 0.3


@pytest.mark.parametrize(
    ("degrees", "scale", "offset"),
    [(0, 1, 0), (12, 1.1, 9 - 14j), (-44, 0.8, 20j), (43, 1.25, -20), (30, 0.9, 96 - 80j)],
)
def test_finds_rotation_scale_and_offset_across_the_range(degrees, scale, offset):
    image, truth = ground(1), matrix(SHAPE, degrees, scale, offset)
    assert error(overall(image, clear(image), *move(image, truth)), truth, SHAPE) < 1


@pytest.mark.parametrize(
    ("shape", "bands"), [((48, 48), 3), ((64, 500), 1), ((333, 90), 2), ((700, 800), 13)]
)
def test_any_shape_and_number_of_bands(shape, bands):
    image, truth = ground(2, shape, bands), matrix(shape, 5, 1.05, 4 - 3j)
    assert error(search(image, move(image, truth)[0]), truth, shape) < 0.7


def test_black_corners_that_both_share_do_not_hold_the_images_together():
    truth = matrix(SHAPE, -9, 1, 12 + 5j)
    footprint = move(ground(3), matrix(SHAPE, 30, 0.9, 0))[1]
    found = search(ground(3) * footprint, move(ground(3), truth)[0] * footprint)
    assert error(found, truth, SHAPE) < 0.5
    assert search(ground(3) * footprint, ground(4) * footprint) is None


def test_what_lies_under_cloud_does_not_matter():
    image, truth = ground(5), matrix(SHAPE, 17, 0.92, -10j)
    pixels, seen = move(image, truth)
    seen[:, :140] = False
    found = overall(image, clear(image), pixels.where(seen, torch.nan), seen)
    assert error(found, truth, SHAPE) < 0.7
    assert torch.equal(found, overall(image, clear(image), pixels.where(seen, image), seen))


def test_other_units_reversed_contrast_and_much_change():
    image, truth = ground(6), matrix(SHAPE, -15, 1.1, 7)
    later = 1e4 - 100 * image
    later[:, :100] = 1e4 - 100 * ground(7)[:, :100]
    assert error(overall(image, clear(image), *move(later, truth)), truth, SHAPE) < 1


def test_a_constant_band_is_no_evidence():
    def with_alpha(image):
        return torch.cat([image[:2], torch.full_like(image[:1], 0.7)])

    assert search(with_alpha(ground(8)), with_alpha(ground(9))) is None


def featureless(kind, seed):
    x, y = moved.positions(SHAPE) - 90 - 25 * seed
    across = x + 0.2 * seed * y
    shapes = {"noise": 0, "road": across.abs() < 5, "shore": across > 0, "pond": x.hypot(y) < 13}
    if kind in shapes:
        return 0.4 + 0.02 * noise(seed) + 0.3 * shapes[kind]
    return {"blank": torch.ones(3, *SHAPE), "ramp": across.repeat(3, 1, 1)}[kind]


@pytest.mark.parametrize("kind", ["noise", "blank", "ramp", "road", "shore", "pond"])
def test_refuses_images_that_cannot_fix_a_transform(kind):
    assert search(featureless(kind, 0), featureless(kind, 1)) is None


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (31, 200)])
def test_refuses_tiny_images(shape):
    assert search(ground(0, shape), ground(0, shape)) is None


@pytest.mark.parametrize("share", [0, 0.05])
def test_refuses_images_with_next_to_nothing_clear(share):
    image = ground(0)
    specks = torch.rand(SHAPE, generator=torch.Generator().manual_seed(0)) < share
    assert overall(image, clear(image), image, specks) is None


def test_threads_agree_and_leave_the_inputs_alone():
    image = ground(1)
    pixels, _ = move(image, matrix(SHAPE, 8, 1, 3))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(search, [image] * 2, [pixels] * 2)
    assert torch.equal(first, second)
    assert torch.equal(image, ground(1))


@pytest.fixture(scope="module")
def tiles(data):
    """The middle 256 px of real pairs that are years apart."""
    window = ..., slice(384, 640), slice(384, 640)
    pairs = [*moved.levir(data), *moved.sztaki(data)]
    return [(pair.before[window], pair.after[window]) for pair in pairs]


def test_real_pairs_are_found_and_none_wrongly(tiles):
    errors = []
    for n, (before, after) in enumerate(tiles):
        truth = matrix(before.shape, 2 * n - 18, 0.9 + n / 75, cmath.rect(16, n))
        if (found := search(before, move(after, truth)[0])) is not None:
            errors.append(error(found, truth, before.shape))
    assert len(errors) >= len(tiles) - 2
    assert torch.tensor(errors).median() < 3  # as published, they are 2 to 3 px apart
    assert max(errors) < 12


def test_unrelated_real_places_are_refused(tiles):
    for n, (before, _) in enumerate(tiles):
        assert search(before, tiles[n - 1][1]) is None
