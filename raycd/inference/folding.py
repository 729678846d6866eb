"""Folds batch norms into the convolutions before them, which saves a pass over each feature map."""

from __future__ import annotations

import itertools
import re

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

# Only in these is a layer known to be fed by the one listed before it. Importing them is slow.
_CHAINS = re.compile(
    r"torch\.nn\.modules\.container\.Sequential|timm\.models\._features\.FeatureListNet"
    r"|(timm|torchvision)\.models\.resnet\.(ResNet|BasicBlock|Bottleneck)"
)


def fold_batch_norms(network: nn.Module) -> None:
    """Change `network`, which is in eval mode, in place."""
    for chain in list(network.modules()):
        if not _CHAINS.fullmatch(f"{type(chain).__module__}.{type(chain).__name__}"):
            continue
        for (name, layer), (after, norm) in itertools.pairwise(list(chain.named_children())):
            if type(layer) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(chain, name, fuse_conv_bn_eval(layer, norm))
                setattr(chain, after, nn.Identity())
