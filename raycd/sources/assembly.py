"""Turns a decoded date into one image on the grid: warps, cloud masks and the mosaic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

import numpy as np
import torch
from torch import Tensor

from raycd.core.image import CLEAR, CLOUD, NO_DATA
from raycd.core.tensors import DeviceImage, dilate, view_as_signed
from raycd.core.threads import MapFunction
from raycd.sources.decoded import DecodedDate, DecodedLayer, DecodedSheet, MaskRule
from raycd.sources.warp_kernels import warp_flags, warp_values


def assemble_date(date: DecodedDate, device: str, map_strips: MapFunction = map) -> DeviceImage:
    """Join the uploaded sheets. The first clear pixel wins, and otherwise the first cloudy one.

    The result may share or overwrite the tensors of `date`.
    """
    joined = None
    for sheet in date.sheets:
        image = _assemble_sheet(sheet, date.keeps_stored_type, map_strips)
        if len(date.sheets) == 1 and sheet.box == date.box:
            return image
        joined = joined or _make_blank(date, image.pixels.dtype, image.units, device)
        assert joined.quality is not None
        rows, columns = sheet.box.within(date.box)
        pixels = view_as_signed(joined.pixels)[:, rows, columns]
        quality = joined.quality[rows, columns]
        new_quality = torch.zeros_like(quality) if image.quality is None else image.quality
        is_better = (quality == NO_DATA) | ((quality == CLOUD) & (new_quality == CLEAR))
        torch.where(is_better, view_as_signed(image.pixels), pixels, out=pixels)
        torch.where(is_better, new_quality, quality, out=quality)
    return joined or _make_blank(
        date, torch.from_numpy(np.empty(0, date.dtype)).dtype, None, device
    )


def assemble_layer(
    layer: DecodedLayer, map_strips: MapFunction = map
) -> tuple[Tensor, Tensor | None]:
    """Return a layer's (band, y, x) on its box, and where it is missing.

    For a quality band, the values are one bool plane that is true under cloud.
    """
    if layer.rule:
        cloud, missing = _decode_quality_band(layer.rule, layer.pixels[0], layer.missing)
        if not layer.plan:
            return cloud[None], missing
        return warp_flags(layer.plan, cloud[None], missing, map_strips)
    if not layer.plan:
        return layer.pixels, layer.missing
    return warp_values(layer.plan, layer.pixels, layer.missing, layer.is_nearest, map_strips)


def _assemble_sheet(
    sheet: DecodedSheet, keeps_stored: bool, map_strips: MapFunction
) -> DeviceImage:
    layers = [assemble_layer(layer, map_strips) for layer in sheet.layers]
    planes, gaps = [pixels for pixels, _ in layers], [missing for _, missing in layers]
    quality = None
    if sheet.mask and sheet.mask.rule:
        cloud, missing = assemble_layer(sheet.mask, map_strips)
        gaps.append(None if missing is None else missing[sheet.box.within(sheet.mask.box)])
        quality = dilate(cloud[0], sheet.mask.rule.margin).view(torch.uint8) * CLOUD
        planes = planes or [quality.new_empty(0, *sheet.box.shape)]
    if (missing := _unite_masks(gaps)) is not None:
        flags = missing.view(torch.uint8)  # NO_DATA is 1
        quality = flags if quality is None else quality.mul_(1 - flags).add_(flags)
    if not keeps_stored or len({plane.dtype for plane in planes}) > 1:
        planes = [plane.float() for plane in planes]
    pixels = planes[0] if len(planes) == 1 else torch.cat(planes)
    image = DeviceImage(sheet.box, pixels, quality, sheet.units)
    return (
        image if keeps_stored else DeviceImage(sheet.box, image.to_physical(pixels), quality, None)
    )


def _decode_quality_band(
    rule: MaskRule, codes: Tensor, missing: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return where the codes mean cloud, and where they mean no data."""
    if codes.dtype != torch.uint8 and not codes.is_floating_point():
        codes = codes.int() if codes.itemsize < 4 else codes.long()

    def match_codes(values: Sequence[int], bits: Sequence[int]) -> list[Tensor | None]:
        # torch would wrap a value that the type cannot hold.
        possible = [value for value in values if codes.dtype != torch.uint8 or 0 <= value < 256]
        matches: list[Tensor | None] = [codes == value for value in possible]
        if bits:
            integers = codes.nan_to_num(0, 0, 0).long() if codes.is_floating_point() else codes
            bit_count = 8 * integers.itemsize - integers.dtype.is_signed
            matches.append((integers & sum(1 << b for b in set(bits) if b < bit_count)).bool())
        return matches

    missing = _unite_masks([missing, *match_codes(rule.fill_values, rule.fill_bits)])
    is_listed = bool(rule.values or rule.bits)
    cloud = _unite_masks(match_codes(rule.values, rule.bits)) if is_listed else codes != 0
    if cloud is None:
        return torch.zeros_like(codes, dtype=torch.bool), missing
    return cloud if missing is None else cloud & ~missing, missing


def _unite_masks(masks: Sequence[Tensor | None]) -> Tensor | None:
    present = [mask for mask in masks if mask is not None]
    return reduce(or_, present) if present else None


def _make_blank(
    date: DecodedDate, dtype: torch.dtype, units: Tensor | None, device: str
) -> DeviceImage:
    pixels = torch.zeros(date.band_count, *date.box.shape, dtype=dtype, device=device)
    quality = torch.full(date.box.shape, NO_DATA, dtype=torch.uint8, device=device)
    return DeviceImage(date.box, pixels, quality, units)
