"""Our small refiner's network: it describes places so that one looks the same on any date.

The product of two descriptors says how alike their places are. A match adds up many such products,
so it is trained on their sums over patches, and likeness that is broad is taken out.
"""

from __future__ import annotations

from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from raycd.aligners.dense import positions
from raycd.aligners.fit import get_blur_matrices
from raycd.core.errors import JobError
from raycd.networks.protocol import Learner, Moves, WarpedPairs, adamw, standardised
from raycd.networks.pyramid import Pyramid, convolution

CELL = 4  # px: descriptor (i, j) is that of pixel (i * CELL, j * CELL)
HIDDEN = 64
BROAD = 4.0  # cells: likeness broader than this says little about position
NEARBY = 2.5  # cells over which lengths are evened out, so that no one object decides a match
PATCHES = (4, 8)  # cells a side
REACH = 4  # cells along each axis, within which a patch is told from its neighbours
ENCODER_SHARE, WEIGHT_DECAY = 0.5, 0.05


class Descriptors(Learner[WarpedPairs]):
    batch, crop = 8, 128
    moves = Moves(degrees=6, scales=(0.88, 1.14), shift=8)  # larger turns are searched for

    def __init__(self, encoder: str, width: int, rate: float, pretrained: bool) -> None:
        super().__init__()
        self.encoder, self.rate = Pyramid(encoder, 3, pretrained, scales=2), rate
        if self.encoder.strides[0] != CELL:
            raise JobError(
                f"The encoder {encoder} has no features at every {CELL}th pixel. "
                "Name one that has, such as resnet18.a1_in1k."
            )
        self.fine, self.coarse = (convolution(n, HIDDEN, 1) for n in self.encoder.widths)
        self.head = nn.Sequential(convolution(HIDDEN, HIDDEN), nn.Conv2d(HIDDEN, width, 1))
        self.gains = nn.Parameter(torch.zeros(len(PATCHES)))

    def forward(self, pictures: Tensor) -> Tensor:
        """(batch, feature, row, column), for pictures of any size."""
        fine, coarse = self.encoder(standardised(pictures))
        coarse = functional.interpolate(self.coarse(coarse), scale_factor=2, mode="bilinear")
        merged = self.fine(fine) + coarse[..., : fine.shape[2], : fine.shape[3]]
        values = self.head(merged)
        with torch.autocast(values.device.type, enabled=False):
            return _evened(values.float().contiguous(), pictures[:, 3:, ::CELL, ::CELL])

    def losses(self, batch: WarpedPairs) -> dict[str, Tensor]:
        """The cross-entropy of where each patch of one picture lies in the other."""
        reference, moving = self(torch.cat([batch.reference, batch.moving])).chunk(2)
        with torch.autocast(reference.device.type, enabled=False):
            truth = batch.truth[..., ::CELL, ::CELL] / CELL
            grid = (positions(truth) + truth).permute(0, 2, 3, 1)
            grid = grid * 2 / (truth.shape[-1] - 1) - 1
            moving = functional.grid_sample(moving, grid, align_corners=True)
            scores = _correlations(reference, moving)
            terms = {}
            for side, gain in zip(PATCHES, self.gains.exp(), strict=True):
                logits = gain * side * functional.avg_pool2d(scores, side // PATCHES[0])
                terms[f"{side * CELL} px"] = -logits.log_softmax(1)[:, scores.shape[1] // 2].mean()
        return terms

    def optimizers(self) -> list[Optimizer]:
        return [adamw(self, self.encoder, self.rate, ENCODER_SHARE, WEIGHT_DECAY)]


def _evened(values: Tensor, clear: Tensor) -> Tensor:
    """With a local mean of 0 and a local length of under 2, and 0 where not clear."""

    def local(planes: Tensor, sigma: float) -> Tensor:
        down, across = get_blur_matrices(clear, sigma)
        return down @ planes @ across / (down @ clear @ across).clamp(min=1e-3)

    values = (values - local(values * clear, BROAD)) * clear
    power = values.square().sum(1, keepdim=True)
    typical = power.sum((2, 3), keepdim=True) / clear.sum((2, 3), keepdim=True).clamp(min=1)
    return values * (2 * (local(power, NEARBY) + 0.5 * typical + 1e-6).rsqrt())


def _correlations(ours: Tensor, theirs: Tensor) -> Tensor:
    """(batch, offset, row, column): the mean product over each of the smallest patches."""
    side, span = PATCHES[0], 2 * REACH + 1
    patches = ours.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
    wide = side + 2 * REACH
    around = functional.pad(theirs, (REACH,) * 4).unfold(2, wide, side).unfold(3, wide, side)
    products = patches.flatten(3, 4) @ around.permute(0, 2, 3, 1, 4, 5).flatten(4)
    products = products.unflatten(4, (wide, wide))
    parts = (
        part[..., n // side : n // side + span, n % side : n % side + span]
        for n, part in enumerate(products.unbind(3))
    )
    return reduce(torch.add, parts).flatten(3).permute(0, 3, 1, 2) / side**2
