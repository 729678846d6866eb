"""A plain Siamese ResNet-18, as a user would write it: the yardstick for the papers' models."""

import timm
import torch
from torch import nn
from torch.nn import functional

from raycd.networks.protocol import adamw


class Siamese(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.encoder = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(1, 2, 3, 4)
        )
        self.lateral = nn.ModuleList(
            nn.Conv2d(c, width, 1) for c in self.encoder.feature_info.channels()
        )
        self.head = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, 1, 1),
        )
        self.to(memory_format=torch.channels_last)

    def encode(self, image):
        return self.encoder(image)

    def compare(self, before, after):
        merged = None
        for lateral, one, other in reversed(list(zip(self.lateral, before, after, strict=True))):
            level = lateral((one - other).abs())
            merged = (
                level
                if merged is None
                else level + functional.interpolate(merged, level.shape[2:], mode="bilinear")
            )
        return functional.interpolate(self.head(merged), scale_factor=4, mode="bilinear")

    def forward(self, before, after):
        levels = [level.chunk(2) for level in self.encode(torch.cat([before, after]))]
        return self.compare(*zip(*levels, strict=True))

    def optimizer(self):
        """FM-ChangeNet's, so that only the models differ."""
        return adamw(self, self.encoder, 4e-3, 0.4, 0.05)
