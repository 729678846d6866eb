"""The residual refiner of Morphing Through Time (arXiv 2511.07976): a U-Net of six levels."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from raycd.networks.protocol import Learner, Moves, WarpedPairs, standardised
from raycd.networks.pyramid import convolution

LEVELS = 6
SQUEEZE = 16
UNIT = 16  # px: flows enter and leave in these, so that their numbers are about 1
RIGHT = 3  # px: certainty is the chance that the flow is this near the truth


class ResidualUNet(Learner[WarpedPairs]):
    """Beside the paper's residual it gives a certainty, which has no say in what it learns."""

    batch, crop = 4, 256
    moves = Moves()

    def __init__(self, width: int, rate: float) -> None:
        super().__init__()
        widths, self.rate = [width * 2**level for level in range(LEVELS)], rate
        deepest, squeezed = widths[-1], widths[-1] // SQUEEZE
        self.down = nn.ModuleList(map(_block, [6, *widths], widths))
        self.flow = nn.Conv2d(2, deepest, 1)
        self.excitation = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(deepest, squeezed, 1),
            nn.ReLU(),
            nn.Conv2d(squeezed, deepest, 1),
            nn.Sigmoid(),
        )
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.merge = nn.ModuleList(_block(2 * w, w) for w in widths[-2::-1])
        self.residual = nn.Conv2d(width, 2, 3, padding=1)
        self.certainty = nn.Conv2d(width, 1, 3, padding=1)
        for weight in self.residual.parameters():  # it starts by leaving a flow as it is
            nn.init.zeros_(weight)

    def forward(self, reference: Tensor, moving: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        """The refined flow and the logit of its certainty, for pictures of any size."""
        height, width = flow.shape[2:]
        rim = (0, -width % 2 ** (LEVELS - 1), 0, -height % 2 ** (LEVELS - 1))
        features = functional.pad(
            torch.cat([standardised(reference), standardised(moving)], 1), rim
        )
        skips: list[Tensor] = []
        for block in self.down:
            features = block(functional.max_pool2d(features, 2) if skips else features)
            skips.append(features)
        coarse = functional.pad(flow / UNIT, rim, "replicate")
        coarse = functional.interpolate(coarse, features.shape[2:], mode="bilinear")
        features = skips.pop() + self.flow(coarse)
        features = features * self.excitation(features)
        for up, merge in zip(self.up, self.merge, strict=True):
            features = merge(torch.cat([up(features), skips.pop()], 1))
        features = features[..., :height, :width]
        refined = flow + UNIT * self.residual(features).float()
        return refined, self.certainty(features.detach()).float()[:, 0]

    def losses(self, batch: WarpedPairs) -> dict[str, Tensor]:
        flow, logit = self(batch.reference, batch.moving, batch.flow)
        right = (flow.detach() - batch.truth).square().sum(1) < RIGHT**2
        return {
            "flow": functional.smooth_l1_loss(flow, batch.truth),
            "certainty": functional.binary_cross_entropy_with_logits(logit, right.float()),
        }

    def optimizers(self) -> list[Optimizer]:
        return [torch.optim.Adam(self.parameters(), self.rate, fused=True)]


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(convolution(inputs, outputs), convolution(outputs, outputs))
