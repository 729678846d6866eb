"""Small models, written as a user would write them. Their weights depend only on `seed`."""

import torch
from torch import nn


def seeded(module, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        weight.data = torch.randn(weight.shape, generator=generator) * spread


class Difference(nn.Module):
    """Pixel-wise logits: changed where the mean absolute difference reaches `cut`."""

    def __init__(self, cut=0.1, gain=50.0):
        super().__init__()
        self.cut, self.gain = cut, gain

    def forward(self, before, after):
        return ((after - before).abs().mean(1, keepdim=True) - self.cut) * self.gain


class Blurred(Difference):
    """Difference, averaged over a square of `size` pixels, so that it needs its neighbours."""

    def __init__(self, size=5, **settings):
        super().__init__(**settings)
        self.size = size

    def forward(self, before, after):
        logits = nn.functional.pad(
            super().forward(before, after), [self.size // 2] * 4, "replicate"
        )
        return nn.functional.avg_pool2d(logits, self.size, 1)


class Probabilities(Difference):
    def forward(self, before, after):
        return super().forward(before, after).sigmoid()


class Classes(Difference):
    """For `model_output: classes`: 0 unchanged, 1 brighter, 2 darker."""

    def forward(self, before, after):
        rise = (after - before).mean(1, keepdim=True)
        return torch.cat([torch.full_like(rise, self.cut), rise, -rise], 1) * self.gain


class Both(nn.Module):
    """For `model_output: values`: the bands of before, then those of after, untouched."""

    def forward(self, before, after):
        return torch.cat([before, after], 1)


class Convolutional(nn.Module):
    """Only a forward, with two logits. Its zero padding makes a window's edges differ."""

    def __init__(self, bands=3, seed=0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(2 * bands, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 3, padding=1)
        )
        seeded(self, seed)

    def forward(self, before, after):
        return self.layers(torch.cat([before, after], 1))


class Siamese(nn.Module):
    """With encode and compare, at two scales. From a `width` of 112 it is worth compiling."""

    def __init__(self, bands=3, width=8, seed=0):
        super().__init__()
        self.fine = nn.Conv2d(bands, width, 3, padding=1)
        self.coarse = nn.Conv2d(width, width, 3, stride=2, padding=1)
        self.head = nn.Conv2d(width, 1, 3, padding=1)
        seeded(self, seed)

    def encode(self, image):
        fine = self.fine(image).relu()
        return [fine, self.coarse(fine).relu()]

    def compare(self, before, after):
        fine, coarse = ((a - b).abs() for a, b in zip(before, after, strict=True))
        return 4 * self.head(fine + nn.functional.interpolate(coarse, fine.shape[2:])) - 0.5

    def forward(self, before, after):
        return self.compare(self.encode(before), self.encode(after))
