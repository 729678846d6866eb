"""Saves romatch's own network with untrained weights, in the files that its authors publish."""

import math
from pathlib import Path
from unittest import mock

import torch

from raycd.aligners import roma


def save(folder: Path, seed: int = 0) -> Path:
    """The large tensors are views of one pool of numbers, so each file takes 17 MB."""
    with mock.patch.object(torch.nn.Module, "load_state_dict"):
        network = roma.skeleton({}, {}, 56, 64)
    pool = torch.randn(4097 * 1024, generator=torch.Generator().manual_seed(seed)) * 0.02

    def untrained(key, like):
        if like.ndim > 1:
            return pool[: math.prod(like.shape)].view(like.shape)
        return torch.full(like.shape, key.endswith(("weight", "running_var")), dtype=like.dtype)

    folder.mkdir(parents=True, exist_ok=True)
    for file, part in (roma.OUTDOOR, network), (roma.DINOV2, network.encoder.dinov2_vitl14[0]):
        state = {key: untrained(key, like) for key, like in part.state_dict().items()}
        torch.save(state, folder / file.name)
    return folder
