"""Pretrained encoders: from a standardised RGB window to features at several scales."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raycd import hub
from raycd.detectors.models import blamed
from raycd.inference.int8 import Unquantised

DINOV2 = "facebook/dinov2-small"
WITHOUT = "set detector: spectral"
PATCH = 14
_TIMM_NAMES = {  # of DINOv2's weights, by their names in transformers
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


class Transformer(nn.Module):
    """The first blocks of DINOv2, on the window and on it at half its size."""

    DEPTH = 5  # deeper blocks know what a place is, but no longer where it ends
    shares = (0.85, 0.15)
    cut = 0.327  # the distance that, by itself, is as likely a change as not

    def __init__(self, file: str) -> None:
        super().__init__()
        self.vit = dinov2(file, self.DEPTH)
        first = self.vit.blocks[0].mlp
        first.fc1 = Unquantised(first.fc1)  # in 8 bits it would cause two thirds of all the error

    def forward(self, image: Tensor) -> list[Tensor]:
        levels = []
        for cell in (PATCH, 2 * PATCH):
            cells = max(round(image.shape[-1] / cell), 1)
            sized = functional.interpolate(image, cells * PATCH, mode="bilinear")
            tokens = self.vit.forward_features(sized)[:, self.vit.num_prefix_tokens :]
            levels.append(tokens.unflatten(1, (cells, cells)).permute(0, 3, 1, 2))
        return levels

    def enlarged(self, cells: Tensor, level: int, size: int) -> Tensor:
        return functional.interpolate(cells, size, mode="bilinear")


class Convolutional(nn.Module):
    """The middle stages of a timm network: for a ResNet, cells of 8 and 16 px."""

    shares = (0.4, 0.6)
    cut = 0.37

    def __init__(self, architecture: str, file: str) -> None:
        import timm

        super().__init__()
        self.stages: Any = timm.create_model(
            architecture,
            pretrained=True,
            pretrained_cfg_overlay={"file": file},
            features_only=True,
            out_indices=(2, 3),
        )
        if getattr(self.stages, "output_fmt", "NCHW") != "NCHW":
            raise ValueError("it is not convolutional")

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.stages(image.contiguous(memory_format=torch.channels_last))

    def enlarged(self, cells: Tensor, level: int, size: int) -> Tensor:
        """A strided convolution centres cell i on pixel i * stride, which resizing ignores."""
        side = (cells.shape[-1] - 1) * self.stages.feature_info.reduction()[level] + 1
        spread = functional.interpolate(cells, side, mode="bilinear", align_corners=True)
        return functional.pad(spread, (0, size - side, 0, size - side), "replicate")


type Encoder = Transformer | Convolutional


def pretrained(name: str) -> Encoder:
    """The encoder that a job names, which callers share and must not change."""
    if name == DINOV2:
        return _built(name, weights_file(name, WITHOUT))
    remedy = f"Name {DINOV2}, or a convolutional timm model such as timm/resnet18.a1_in1k."
    with blamed(f"The encoder {name} cannot be used", remedy):
        return _built(name, timm_weights(name.removeprefix("timm/"), WITHOUT))


@cache
def _built(name: str, file: str) -> Encoder:
    if name == DINOV2:
        return Transformer(file).eval()
    return Convolutional(name.removeprefix("timm/"), file).eval()


def dinov2(file: str, depth: int) -> Any:
    """timm's ViT-S, with the first blocks of the weights that DINOv2's makers published."""
    import timm
    from safetensors.torch import load_file

    with torch.device("meta"):
        vit = timm.create_model("vit_small_patch14_dinov2", depth=depth, dynamic_img_size=True)
    state = {}
    for name, weight in load_file(file).items():
        for theirs, ours in _TIMM_NAMES.items():
            name = name.replace(theirs, ours)
        state[name] = weight
    for name in vit.state_dict():
        if ".qkv." in name:
            parts = (f"attention.attention.{part}" for part in ("query", "key", "value"))
            state[name] = torch.cat([state[name.replace("attn.qkv", part)] for part in parts])
    vit.load_state_dict({name: state[name].clone() for name in vit.state_dict()}, assign=True)
    return vit


def timm_weights(architecture: str, otherwise: str = "choose another encoder") -> str:
    import timm

    card = timm.get_pretrained_cfg(architecture, allow_unregistered=False)
    if card is None or not card.hf_hub_id:
        raise ValueError("timm has no such weights")
    return weights_file(card.hf_hub_id, otherwise)


def weights_file(
    repository: str, otherwise: str = "choose another", name: str = "model.safetensors"
) -> str:
    with blamed(
        f"The weights of {repository} are not in the cache and cannot be fetched",
        f"Run `hf download {repository}` with a connection, or {otherwise}.",
    ):
        return str(hub.fetch(repository, name))
