"""Turns a block's blended model output into the numbers that the cube stores."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.core.image import CLOUD, NO_DATA, NO_EARLIER
from raycd.core.tensors import allocate_tensor, may_contain
from raycd.core.threads import MapFunction
from raycd.core.transfer import Transfer, start_download
from raycd.cube.schema import CONFIDENCE_STEPS, LAYERS, Layers, layer_names, stored_threshold
from raycd.detectors.protocol import Recipe

_STRIP_PIXELS = {"cpu": 2**18, "cuda": 2**31}


@dataclass(frozen=True)
class PendingLayers:
    """One step of a block, on its way to the host."""

    names: list[str]
    download: Transfer[list[np.ndarray]]  # the layers, and then for each row whether it has a NaN
    block: Box
    model_name: str

    def get_layers(self) -> Layers:
        """Wait for the download. Raise if the model returned NaN for valid imagery."""
        *arrays, nan_columns = self.download.wait_on_host()
        if len(rows := np.flatnonzero(nan_columns >= 0)):
            row, column = rows[0] + self.block.top, nan_columns[rows[0]] + self.block.left
            raise JobError(
                f"The model {self.model_name} returned NaN for valid imagery, at row {row}, column "
                f"{column}. Check that it suits these bands and units, and try --precision fp32."
            )
        layers = zip(self.names, arrays, strict=True)
        return {name: array.view(LAYERS[name].dtype) for name, array in layers}


def quantise_layers(
    blended: Tensor,
    quality: Tensor,
    gap: Tensor,
    block: Box,
    recipe: Recipe,
    map_strips: MapFunction,
) -> PendingLayers:
    """Quantise a block, and start the download of its layers.

    Args:
        blended: float32 (channel, y, x), which stays as it is.
        quality: uint8 (y, x) flags.
        gap: int16 (y, x) with the bits of the cube's uint16.
        block: Where they lie on the grid.
        recipe: How to read the channels.
        map_strips: Runs the strips of rows.
    """
    layers = {"quality": quality, "gap": gap}
    for name in layer_names(recipe.output, recipe.extras):
        if name not in layers:
            shape = blended.shape if "channel" in LAYERS[name].dimensions else quality.shape
            layers[name] = allocate_tensor(
                shape, getattr(torch, LAYERS[name].dtype), quality.device
            )
    nan_columns = torch.full_like(quality[:, 0], -1, dtype=torch.int64)
    row_count = max(_STRIP_PIXELS[quality.device.type] // block.shape[1], 1)

    def quantise_strip(top: int) -> None:
        rows = slice(top, top + row_count)
        values, flags = blended[:, rows], quality[rows] & (NO_DATA | CLOUD | NO_EARLIER)
        unanswered = flags.clamp_(max=1) if may_contain(flags) else None
        if may_contain(values.sum().isnan()):
            is_nan = values.isnan().any(0) & ~flags.view(torch.bool)
            has_nan, columns = is_nan.max(1)
            nan_columns[rows] = columns.where(has_nan, -1)
        for name, layer in _quantise_values(values, recipe).items():
            if unanswered is not None and layer.is_floating_point():
                layer = layer.masked_fill(unanswered.view(torch.bool), math.nan)
            elif unanswered is not None:
                layer = layer | unanswered * LAYERS[name].fill
            layers[name][..., rows, :] = layer

    list(map_strips(quantise_strip, range(0, block.shape[0], row_count)))
    return PendingLayers(
        list(layers), start_download([*layers.values(), nan_columns]), block, recipe.name
    )


def _quantise_values(values: Tensor, recipe: Recipe) -> dict[str, Tensor]:
    if recipe.output == "values":
        return {"values": values}
    probability = 1 - values[0] if recipe.output == "classes" else values[0]
    confidence = probability.mul(CONFIDENCE_STEPS).round_().clamp_(0, CONFIDENCE_STEPS).byte()
    threshold = stored_threshold(recipe.threshold)
    # A CPU vectorises arithmetic on bytes, but not their comparison.
    change = (confidence + 1).clamp_(threshold, threshold + 1).sub_(threshold)
    layers = {"change": change, "confidence": confidence}
    layers |= {name: values[channel] for channel, name in enumerate(recipe.extras, 1)}
    if recipe.output == "classes":
        layers["class"] = values[1:].max(dim=0).indices.add_(1).byte().mul_(change)
    return layers
