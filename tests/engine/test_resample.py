"""Each resampling method keeps masks and values apart."""

import numpy as np
import pytest
import torch

from raycd.core.box import Box
from raycd.core.image import CLEAR, CLOUD, NO_DATA
from raycd.core.tensors import DeviceImage
from raycd.core.transfer import upload_arrays
from raycd.pipeline.resample import plan_resampling, resample_windows

HEIGHT, WIDTH = 37, 53
X, Y = torch.meshgrid(torch.arange(WIDTH) * 1.0, torch.arange(HEIGHT) * 1.0, indexing="xy")
METHODS = pytest.mark.parametrize("method", ["translate", "warp"])


def make_noise():
    return torch.rand(2, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0))


def make_quality():
    quality = torch.zeros(HEIGHT, WIDTH, dtype=torch.uint8)
    quality[5:12, 8:20], quality[20:30, 30:41], quality[15, 25] = NO_DATA, CLOUD, NO_DATA
    return quality


def resample(pixels, quality, dx, dy, method="translate"):
    """Move an image evenly. To force `warp`, a node beyond the image has another shift."""
    box = Box.of(pixels.shape[1:])
    nodes = np.zeros((1, 2, 4, 4), np.float32) + np.float32([dx, dy])[:, None, None]
    nodes[..., -1, -1] += method == "warp"
    plan = plan_resampling([box], nodes, box.shape).locate(np.zeros(2, int))
    assert plan.groups[0].method == method
    image = DeviceImage(box, pixels, quality, None)
    windows = resample_windows(image, upload_arrays(plan, "cpu"), keeps_masked=True)
    clear = torch.zeros(box.shape, dtype=torch.uint8)
    return windows.pixels[0], clear if windows.quality is None else windows.quality[0, 0]


def test_whole_shift_copies_pixels_and_quality():
    pixels, quality = resample(make_noise(), make_quality(), -3, 2, "copy")
    assert torch.equal(pixels[:, :-2, 3:], make_noise()[:, 2:, :-3])
    assert torch.equal(quality[:-2, 3:], make_quality()[2:, :-3])


@pytest.mark.parametrize("method", ["copy", "warp"])
def test_negligible_shift_keeps_values(method):
    assert torch.equal(resample(make_noise(), None, 0.01, -0.01, method)[0], make_noise())


@METHODS
def test_fine_detail_survives_a_half_pixel_shift(method):
    def draw_pattern(x, y):
        return (torch.sin(x) * torch.cos(0.8 * y))[None]

    pixels, _ = resample(draw_pattern(X, Y), None, 0.5, -0.5, method)
    error = (pixels - draw_pattern(X + 0.5, Y - 0.5))[:, 2:-2, 2:-2]
    assert error.abs().max() < 0.06  # bilinear is off by 0.19


@METHODS
@pytest.mark.parametrize("hidden", [torch.nan, torch.inf, -3e38])
def test_masked_values_never_reach_clear_pixels(hidden, method):
    quality, pixels = make_quality(), torch.full((1, HEIGHT, WIDTH), 7.0)
    pixels[:, quality == NO_DATA], pixels[:, quality == CLOUD] = hidden, 1e6
    pixels, quality = resample(pixels, quality, 0.3, -0.45, method)
    assert (pixels[:, quality == CLEAR] - 7).abs().max() < 1e-4
    assert (pixels[:, quality == CLOUD] == 1e6).all()


@METHODS
def test_masks_move_without_growing(method):
    _, quality = resample(make_noise(), make_quality(), 1.4, -0.4, method)
    assert torch.equal(quality[:, :-1], make_quality()[:, 1:])


@METHODS
def test_mask_changes_nothing_far_from_it(method):
    plain, _ = resample(make_noise(), None, 0.3, 0.2, method)
    masked, _ = resample(make_noise(), make_quality(), 0.3, 0.2, method)
    assert torch.equal(masked[:, :, 44:], plain[:, :, 44:])


@METHODS
@pytest.mark.parametrize(("dx", "dy"), [(-0.6, 0), (-0.4, 0), (0.4, 0), (0, 0.6), (500.5, 0)])
def test_outside_the_grid_is_no_data(dx, dy, method):
    pixels, quality = resample(torch.ones(1, 1, 1), None, dx, dy, method)
    is_inside = max(abs(dx), abs(dy)) < 0.5
    assert quality.item() == (CLEAR if is_inside else NO_DATA)
    assert not is_inside or pixels.item() == pytest.approx(1)


@pytest.mark.parametrize(("dx", "dy"), [(4.99, 2.3), (-2.4, 3.0)])
def test_translating_equals_warping(dx, dy):
    translated, warped = (resample(make_noise(), None, dx, dy, m) for m in ("translate", "warp"))
    torch.testing.assert_close(translated, warped, atol=2e-5, rtol=0)


@METHODS
def test_image_with_nothing_clear_keeps_its_nearest_pixels(method):
    cloud = torch.full((HEIGHT, WIDTH), CLOUD, dtype=torch.uint8)
    pixels, quality = resample(make_noise(), cloud, 0.8, 0.1, method)
    assert torch.equal(pixels[..., :-1], make_noise()[..., 1:])
    assert (quality[:, :-1] == CLOUD).all()
