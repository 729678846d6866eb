"""Describes an image by the direction of its edges, which outlasts seasons, light and units."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from raycd.aligners.protocol import FeatureMap
from raycd.core.tensors import allocate_tensor, dilate, may_contain, to_weights

STRIP_PIXELS = {"cpu": 2**16, "cuda": 2**24}  # a CPU is fastest on what fits its cache
SAMPLE_COUNT = 2**13  # pixels that a band's typical gradient is taken from
FAINT_GRADIENT = 1.0  # an edge this many times the typical gradient counts half
WATER_RATIO = 0.6  # water reflects less near infrared than this fraction of green
WATER_CELL = 4  # px: only a square that is all water is left out


def compute_orientation(pixels: Tensor, clear: Tensor | None, land: Tensor | None) -> FeatureMap:
    """Return z squared over (|z| squared plus a constant), z being the complex gradient.

    Squaring doubles the angle, so an edge is the same when its contrast is reversed, and bands add
    up without cancelling. A pixel is valid if the nine that it is computed from are clear.

    Args:
        pixels: (batch, band, y, x) in any units.
        clear: bool (batch, y, x), or None if every pixel is clear.
        land: bool (batch, y, x). Elsewhere the features are 0, but valid.
    """
    batch_size, _, height, width = pixels.shape
    features = allocate_tensor((batch_size, height, width, 2), torch.float32, pixels.device).zero_()
    valid = torch.zeros(batch_size, height, width, dtype=torch.bool, device=pixels.device)
    if min(height, width) < 3:
        return FeatureMap(features, valid)
    valid[:, 1:-1, 1:-1] = True if clear is None else ~dilate(~clear, 1)
    gains, used = _estimate_gains(pixels, valid), valid if land is None else valid & land
    row_count = -(-STRIP_PIXELS[pixels.device.type] // (batch_size * width))
    for top in range(1, height - 1, row_count):
        bottom = min(top + row_count, height - 1)
        if not may_contain(mask := used[:, top:bottom, 1:-1]):
            continue
        parts = _compute_strip(pixels[:, :, top - 1 : bottom + 1], gains, mask)
        target = torch.view_as_complex(features)[:, top:bottom, 1:-1]
        torch.complex(*parts, out=target)
    return FeatureMap(features, valid)


def find_land(green: Tensor, nir: Tensor, clear: Tensor | None, units: Tensor | None) -> Tensor:
    """Return bool (batch, y, x), which is false where a whole cell is clear water.

    Args:
        green: (batch, y, x) stored numbers.
        nir: The same.
        clear: bool (batch, y, x), or None if every pixel is clear.
        units: (2, 2, 1, 1) scale and offset of the two bands, or None for physical pixels.
    """
    batch_size, height, width = green.shape
    row_count = -(-STRIP_PIXELS[green.device.type] // (batch_size * width * WATER_CELL))
    cells = []
    for top in range(0, height, row_count * WATER_CELL):
        rows = slice(top, top + row_count * WATER_CELL)
        bands = [band[:, rows].float() for band in (green, nir)]
        if units is not None:
            bands = [torch.addcmul(units[1, n], units[0, n], bands[n]) for n in range(2)]
        dryness = torch.maximum(bands[1].sub(bands[0], alpha=WATER_RATIO), -bands[0])
        if clear is not None and may_contain(masked := ~clear[:, rows]):
            dryness.masked_fill_(masked, 1)
        dryness = functional.pad(dryness, (0, 0, 0, -dryness.shape[1] % WATER_CELL), value=-1)
        dryness = dryness.unflatten(1, (-1, WATER_CELL)).amax(2)
        cells.append(functional.max_pool1d(dryness, WATER_CELL, ceil_mode=True) >= 0)
    land = torch.cat(cells, 1).repeat_interleave(WATER_CELL, 2).repeat_interleave(WATER_CELL, 1)
    return land[:, :height, :width]


def _compute_strip(pixels: Tensor, gains: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the real and imaginary parts, without the border of one pixel."""
    dx, dy = _compute_gradient(pixels.to(torch.float32, copy=True).mul_(gains))
    xy = (dx * dy).sum(1).mul_(2)
    xx, yy = dx.square_().sum(1), dy.square_().sum(1)
    weight = to_weights(mask).div_((xx + yy).add_(FAINT_GRADIENT**2 * pixels.shape[1]))
    real, imaginary = xx.sub_(yy).mul_(weight), xy.mul_(weight)
    if pixels.is_floating_point():  # what lies under a mask may be NaN, or overflow
        return real.nan_to_num_(0, 0, 0), imaginary.nan_to_num_(0, 0, 0)
    return real, imaginary


def _compute_gradient(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return Sobel's dx and dy on the last two axes, without their border."""
    above, below = pixels[..., :-2, :], pixels[..., 2:, :]
    smoothed, slope = (above + below).add_(pixels[..., 1:-1, :], alpha=2), below - above
    dy = (slope[..., :-2] + slope[..., 2:]).add_(slope[..., 1:-1], alpha=2)
    return smoothed[..., 2:] - smoothed[..., :-2], dy


def _estimate_gains(pixels: Tensor, valid: Tensor) -> Tensor:
    """Return (batch, band, 1, 1): one over the median non-zero gradient, or 0 for a flat band."""
    step = -(-valid[0].numel() // (8 * SAMPLE_COUNT)) | 1
    rows = pixels.unfold(2, 3, step).transpose(3, 4).float()
    slope = torch.hypot(*_compute_gradient(rows)).flatten(2)[..., ::7]
    is_valid = valid[:, None, 1:-1:step, 1:-1].flatten(2)[..., ::7]
    medians = slope.where(is_valid & (slope > 0), torch.nan).nanmedian(2).values
    return medians.reciprocal_().nan_to_num_(0, 0, 0)[..., None, None]
