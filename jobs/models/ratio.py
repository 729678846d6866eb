"""A small Siamese model with no weights, to show what raycd asks of yours."""

import math

from torch import Tensor, nn


class LogRatio(nn.Module):
    """Calls a pixel changed when its bands grew or shrank by `factor`, on average."""

    def __init__(self, factor: float = 1.5) -> None:
        super().__init__()
        self.limit = math.log(factor)
        self.smooth = nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False)

    # With `encode` and `compare` in place of `forward(before, after)`, each date is encoded once.
    def encode(self, image: Tensor) -> Tensor:
        """`image` is float32 (batch, band, y, x): the job's bands, here as reflectance."""
        return self.smooth(image).clamp(min=0.01).log()

    def compare(self, before: Tensor, after: Tensor) -> Tensor:
        """Logits of change, (batch, 1, y, x)."""
        return 5 * ((after - before).abs().mean(dim=1, keepdim=True) / self.limit - 1)
