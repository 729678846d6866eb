"""The tensor primitives whose best implementation depends on the device.

A CPU is fastest on slices that fit its cache, and reading a value costs it nothing. A GPU is
fastest on one kernel for a whole batch, and reading a value makes the host wait for it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Concatenate, TypeGuard

import numpy as np
import torch
from torch import Tensor

from raycd.core.box import Box
from raycd.core.image import Image

# Most kernels lack these types. Copies of their bits use the signed type of the same size.
_SIGNED_TYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass(frozen=True)
class DeviceImage:
    """One date's pixels on a box of the grid, as tensors. See `Image`."""

    box: Box
    pixels: Tensor  # (band, y, x), in the stored type
    quality: Tensor | None  # uint8 (y, x), or None if every pixel is CLEAR
    units: Tensor | None  # float32 (2, band, 1, 1): scale and offset; None for physical pixels

    def to_physical(self, values: Tensor) -> Tensor:
        """Convert float32 (..., band, y, x) stored numbers to physical units, in place."""
        return values if self.units is None else values.mul_(self.units[0]).add_(self.units[1])

    def to_host(self) -> Image:
        """Return the image as arrays, which share the memory of CPU tensors."""
        pixels = self.pixels.cpu().numpy()
        quality = np.zeros(self.box.shape, np.uint8)
        quality = quality if self.quality is None else self.quality.cpu().numpy()
        if self.units is None:
            return Image.of(self.box, pixels, quality)
        scale, offset = map(tuple, self.units.flatten(1).tolist())
        return Image(self.box, pixels, quality, scale, offset)


def may_contain(mask: Tensor | None) -> TypeGuard[Tensor]:
    """Return False if `mask` is known to be all zero without waiting for a device."""
    if mask is None or not mask.numel():
        return False
    if not mask.is_cpu or torch.compiler.is_compiling():
        return True
    # A maximum over bytes is vectorised, and `any` is not.
    return bool(mask.view(torch.uint8).amax() if mask.itemsize == 1 else mask.any())


def collapse_uniform(planes: Tensor) -> Tensor:
    """Return (..., 1, 1) if each (y, x) is known to hold one value, and otherwise `planes`."""
    if planes.is_cpu and not may_contain(planes.amax((-2, -1)) - planes.amin((-2, -1))):
        return planes[..., :1, :1]
    return planes


def find_above(values: Tensor, limit: float) -> Tensor:
    """Return the indexes at which 1-D `values` exceed `limit`. It waits for a device."""
    if values.is_cpu:  # numpy vectorises both steps
        return torch.from_numpy(np.flatnonzero(values.numpy() > limit))
    return (values > limit).nonzero()[:, 0]


def take_flat(values: Tensor, indexes: Tensor) -> Tensor:
    """Like `Tensor.take` of a contiguous tensor, in half the time on a CPU."""
    return values.view(-1).index_select(0, indexes.view(-1)).view(indexes.shape)


def select_where(mask: Tensor) -> Tensor | slice:
    """Return an index that includes all that is true in a 1-D mask, without waiting."""
    return mask.nonzero()[:, 0] if mask.is_cpu else slice(None)


def select_rows(rows: Tensor, indexes: Tensor) -> Tensor:
    """Return `rows[indexes]`, where `rows` may be a view whose rows overlap."""
    return rows.index_select(0, indexes) if rows.is_cpu else rows[indexes]


def cache_on_device[**P](
    build: Callable[P, np.ndarray],
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Decorate the builder of a constant, which is then uploaded once for each device.

    The result takes a tensor first, and returns the constant on that tensor's device. Callers
    must not modify it. float64 becomes float32.
    """

    @lru_cache(128)
    def upload_constant(device: torch.device, *args: Any) -> Tensor:
        array = build(*args)  # type: ignore[call-arg]
        dtype = np.float32 if array.dtype == np.float64 else array.dtype
        return torch.from_numpy(np.array(array, dtype, order="C")).to(device)

    return lambda like, *args: upload_constant(like.device, *args)  # type: ignore[return-value]


def to_weights(mask: Tensor) -> Tensor:
    """Convert bool to float32. A CPU vectorises this conversion only from bytes."""
    return (mask if torch.compiler.is_compiling() else mask.view(torch.uint8)).float()


def multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Unlike numpy's BLAS, whose idle threads spin, torch obeys the calling thread's limit."""
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()


def view_as_signed(values: Tensor) -> Tensor:
    return values.view(_SIGNED_TYPES.get(values.dtype, values.dtype))


def allocate_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised tensor for a buffer of many megabytes."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(np.prod(shape) * dtype.itemsize, np.uint8)  # numpy requests huge pages
    return torch.from_numpy(memory).view(dtype).view(shape)


def gather_windows(
    planes: Tensor, origins: Tensor, shape: tuple[int, int], dtype: torch.dtype | None = None
) -> Tensor:
    """Copy windows out of an image, whose edge pixels repeat beyond its bounds.

    Args:
        planes: (plane, y, x).
        origins: int64 (window, 2), the row and column of each window's first pixel.
        shape: The height and width of a window.
        dtype: The type of the result, by default that of `planes`.

    Returns:
        A new contiguous (window, plane, y, x).
    """
    dtype, extent = dtype or planes.dtype, Box.of((planes.shape[1], planes.shape[2]))
    if not planes.is_cpu:
        indexes = origins[..., None] + torch.arange(max(shape), device=origins.device)
        y = indexes[:, 0, : shape[0]].clamp(0, extent.bottom - 1)
        x = indexes[:, 1, : shape[1]].clamp(0, extent.right - 1)
        windows = torch.empty(len(origins), len(planes), *shape, dtype=dtype, device=planes.device)
        return windows.copy_(gather_lattice(planes, y, x))
    windows = torch.empty(len(origins), len(planes), *shape, dtype=dtype)
    for window, (top, left) in zip(windows, origins.tolist(), strict=True):
        # A window that misses the image keeps one row or column of overlap.
        top = min(max(top, 1 - shape[0]), extent.bottom - 1)
        left = min(max(left, 1 - shape[1]), extent.right - 1)
        box = Box.of(shape).moved(top, left)
        rows, columns = (box & extent).within(box)
        window[:, rows, columns] = planes[:, *(box & extent).slices]
        if box & extent != box:
            window[:, : rows.start, columns] = window[:, rows.start, None, columns]
            window[:, rows.stop :, columns] = window[:, rows.stop - 1, None, columns]
            window[..., : columns.start] = window[..., columns.start, None]
            window[..., columns.stop :] = window[..., columns.stop - 1, None]
    return windows


def gather_lattice(planes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return (batch, plane, n, m): of (plane, y, x), the (batch, n) rows and (batch, m) columns."""
    # Indexing with two tensors would expand both to the size of the result on CUDA.
    planes = planes if planes.stride(2) == 1 else planes.contiguous()
    indexes = columns[:, None].add(rows[..., None], alpha=planes.stride(1))
    span = planes.stride(1) * (planes.shape[1] - 1) + planes.shape[2]
    flat = view_as_signed(planes).as_strided((len(planes), span), (planes.stride(0), 1))
    values = flat.gather(1, indexes.flatten().expand(len(planes), -1))
    return values.view(planes.dtype).unflatten(1, indexes.shape).transpose(0, 1)


def dilate(values: Tensor, radius: int) -> Tensor:
    """Return the maximum of float or bool (..., y, x) over a square, less a `radius` px border."""
    side, covered = 2 * radius + 1, 1
    combine = torch.maximum if values.is_floating_point() else torch.bitwise_or
    while covered < side:
        step = min(covered, side - covered)
        values = combine(values[..., step:, :], values[..., :-step, :])
        values = combine(values[..., step:], values[..., :-step])
        covered += step
    return values
