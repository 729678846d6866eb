"""Real pairs, and the known fields that the alignment benchmarks move their second image by."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raycd.aligners.dense import compose, positions
from raycd.training.moving import dense, error, move, similarity, wave

__all__ = ["compose", "dense", "error", "move", "positions", "similarity", "wave"]

DATA = Path("../shared/data")
BANDS = ("red", "green", "blue")


@dataclass(frozen=True)
class Pair:
    name: str
    before: Tensor  # float32 (band, y, x)
    after: Tensor


def oscd_bands(data: Path = DATA) -> Iterator[Pair]:
    """The Sentinel-2 bands as they came, of the cities whose two dates are on one grid."""
    for city in sorted(folder.parent for folder in data.glob("oscd/*/pair")):
        before, after = (
            np.stack([Image.open(next(city.glob(f"{date}/*B0{n}.tif"))) for n in (4, 3, 2)])
            for date in ("imgs_1", "imgs_2")
        )
        if before.shape == after.shape:
            yield Pair(city.name, *(torch.tensor(image).float() for image in (before, after)))


def oscd(data: Path = DATA) -> Iterator[Pair]:
    """The 8-bit renderings, which were registered before they were published."""
    for folder in sorted(data.glob("oscd/*/pair")):
        yield _pair(folder.parent.name, folder / "img1.png", folder / "img2.png")


def levir(data: Path = DATA, folder: str = "levir-cd") -> Iterator[Pair]:
    """The labelled pairs. The folder of the 256 px tiles is `levir-cd-256`."""
    for label in sorted(data.glob(f"{folder}/label/*.png")):
        yield _pair(label.stem, *(data / folder / side / label.name for side in "AB"))


def sztaki(data: Path = DATA) -> Iterator[Pair]:
    for folder in sorted(data.glob("sztaki/Szada/*")):
        paths = sorted(folder.glob("im[12].*", case_sensitive=False), key=lambda p: p.name.lower())
        yield _pair(f"szada_{folder.name}", *paths)


def _pair(name: str, *paths: Path) -> Pair:
    images = (torch.from_numpy(np.array(Image.open(path).convert("RGB"))) for path in paths)
    return Pair(name, *(image.permute(2, 0, 1).contiguous().float() for image in images))
