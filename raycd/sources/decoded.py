"""One date as it leaves the decoders: source pixels in their stored type, not yet on the grid.

`assembly` warps, masks and mosaics them, after the upload.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raycd.core.box import Box
from raycd.core.image import Image
from raycd.core.trees import Array, ArraySpec
from raycd.sources.mosaic import Date, Units, units
from raycd.sources.paste import PasteTarget
from raycd.sources.scene import CloudMask
from raycd.sources.sheet import Layer, Sheet
from raycd.sources.warp import WarpPlan

# A source window above both limits is reduced on the host, in parts, to bound the memory.
MAX_WINDOW_PIXELS, MAX_WINDOW_RATIO = 2**23, 4

type Paste = Callable[[Sequence[Sequence[PasteTarget]]], None]


@dataclass(frozen=True)
class MaskRule:
    """The part of a CloudMask that decodes its band."""

    values: tuple[int, ...] = ()
    bits: tuple[int, ...] = ()
    fill_values: tuple[int, ...] = ()
    fill_bits: tuple[int, ...] = ()
    margin: int = 0

    @classmethod
    def from_cloud_mask(cls, mask: CloudMask) -> MaskRule:
        return cls(mask.values, mask.bits, mask.fill_values, mask.fill_bits, mask.margin)


@dataclass(frozen=True)
class DecodedLayer:
    box: Box  # of the grid
    pixels: Array  # (band, y, x) of the plan's window, or of `box` without a plan
    missing: Array  # bool (y, x), or None if nothing is
    plan: WarpPlan | None = None
    is_nearest: bool = False  # its values are codes, which must not be averaged
    rule: MaskRule | None = None  # set for a quality band


@dataclass(frozen=True)
class DecodedSheet:
    box: Box
    layers: list[DecodedLayer]
    mask: DecodedLayer | None
    units: Array  # see `DeviceImage`


@dataclass(frozen=True)
class DecodedDate:
    box: Box
    sheets: list[DecodedSheet]  # in order of priority
    keeps_stored_type: bool  # whether the sheets' stored numbers can be mixed
    band_count: int
    dtype: np.dtype  # of the result if there is no sheet
    stored_units: Units

    def to_image(self) -> Image:
        """Assemble on the host. One plain raster needs no torch."""
        if len(self.sheets) == 1 and self.keeps_stored_type:
            (sheet,) = self.sheets
            if sheet.box == self.box and len(sheet.layers) == 1 and not sheet.mask:
                pixels, missing = sheet.layers[0].pixels, sheet.layers[0].missing
                missing = np.zeros(self.box.shape, bool) if missing is None else missing
                return Image(self.box, pixels, missing.view(np.uint8), *self.stored_units)
        from raycd.core.transfer import upload_arrays
        from raycd.sources.assembly import assemble_date

        image = assemble_date(upload_arrays(self, "cpu"), "cpu").to_host()
        scale, offset = self.stored_units
        return replace(image, scale=scale, offset=offset) if self.keeps_stored_type else image


class PendingDate:
    """The allocated arrays of a DecodedDate. Paste its `targets`, and then call `finish`."""

    def __init__(
        self,
        date: Date,
        box: Box,
        sheets: Sequence[Sheet],
        allocate: Callable[[Any], Any],
        paste: Paste,
    ) -> None:
        dtypes = {tuple(layer.dtype for layer in sheet.layers) for sheet in sheets}
        is_warped = any(layer.warp for sheet in sheets for layer in sheet.layers)
        stored_units = sheets[0].units if sheets else units(date.scenes[0].scene)
        decoded = DecodedDate(
            box,
            [_plan_sheet(sheet) for sheet in sheets],
            date.stored and len(dtypes) < 2 and not is_warped,
            len(stored_units[0]),
            date.dtype,
            stored_units,
        )
        self._decoded: DecodedDate = allocate(decoded)
        self.targets: list[list[PasteTarget]] = []
        for sheet, arrays in zip(sheets, self._decoded.sheets, strict=True):
            pairs = list(zip(sheet.layers, arrays.layers, strict=True))
            if sheet.mask and arrays.mask:
                pairs.append((sheet.mask[0], arrays.mask))
            targets = [_make_target(*pair) for pair in pairs if not _is_reduced(*pair)]
            self.targets.append(targets)
            for layer, output in pairs:
                if _is_reduced(layer, output):
                    rule = sheet.mask[1] if sheet.mask and output is arrays.mask else None
                    output.missing.fill(True)
                    _reduce_on_host(layer, output, output.box, rule, paste)

    def finish(self) -> DecodedDate:
        def finish_sheet(sheet: DecodedSheet) -> DecodedSheet:
            layers = list(map(_finish_layer, sheet.layers))
            return replace(sheet, layers=layers, mask=sheet.mask and _finish_layer(sheet.mask))

        return replace(self._decoded, sheets=list(map(finish_sheet, self._decoded.sheets)))


def _plan_sheet(sheet: Sheet) -> DecodedSheet:
    mask = None
    if sheet.mask:
        layer, rule = sheet.mask
        mask = _plan_layer(layer, sheet.box.grown(rule.margin), MaskRule.from_cloud_mask(rule))
    scale, offset = sheet.units
    is_physical = all(value == 1 for value in scale) and not any(offset)
    unit_array = None if is_physical else np.array(sheet.units, np.float32)[..., None, None]
    layers = [_plan_layer(layer, sheet.box, None) for layer in sheet.layers]
    return DecodedSheet(sheet.box, layers, mask, unit_array)


def _plan_layer(layer: Layer, box: Box, rule: MaskRule | None) -> DecodedLayer:
    plan = layer.warp.make_plan(box, layer.extent) if layer.warp else None
    max_pixels = max(MAX_WINDOW_PIXELS, MAX_WINDOW_RATIO * box.area)
    window, dtype = plan.window if plan else box, layer.dtype
    if layer.warp and not (plan and window.area <= max_pixels):
        plan, window = None, box
        dtype = np.dtype(np.uint8 if rule else dtype if layer.palette else np.float32)
        rule = rule and MaskRule(margin=rule.margin)  # the host leaves 1 for cloud
    pixels = ArraySpec((layer.count, *window.shape), dtype)
    missing = ArraySpec(window.shape, np.dtype(bool))
    return DecodedLayer(box, pixels, missing, plan, layer.palette, rule)


def _is_reduced(layer: Layer, output: DecodedLayer) -> bool:
    return layer.warp is not None and output.plan is None


def _make_target(layer: Layer, output: DecodedLayer) -> PasteTarget:
    output.missing.fill(True)
    window = output.plan.window if output.plan else output.box
    return PasteTarget(layer, window, output.pixels, output.missing)


def _finish_layer(layer: DecodedLayer) -> DecodedLayer:
    return layer if layer.missing.any() else replace(layer, missing=None)


def _reduce_on_host(
    layer: Layer, output: DecodedLayer, box: Box, mask: CloudMask | None, paste: Paste
) -> None:
    """Fill `box` of `output` from source windows of bounded size."""
    from raycd.core.transfer import upload_arrays
    from raycd.sources.assembly import assemble_layer

    assert layer.warp
    if not (plan := layer.warp.make_plan(box, layer.extent)):
        return
    if plan.window.area > MAX_WINDOW_PIXELS and box.area > 1:
        height, width = box.shape
        by_rows = height > 1 and height * 16 > width  # if possible, as stripes are stored
        for half in box.tiled((-(-height // 2), width) if by_rows else (height, -(-width // 2))):
            _reduce_on_host(layer, output, half, mask, paste)
        return
    shape, rule = plan.window.shape, MaskRule.from_cloud_mask(mask) if mask else None
    pixels, missing = np.empty((layer.count, *shape), layer.dtype), np.empty(shape, bool)
    part = DecodedLayer(box, pixels, missing, plan, layer.palette, rule)
    paste([[_make_target(layer, part)]])
    values, gaps = assemble_layer(upload_arrays(_finish_layer(part), "cpu"))
    rows, columns = box.within(output.box)
    output.pixels[:, rows, columns] = values.numpy()
    output.missing[rows, columns] = False if gaps is None else gaps.numpy()
