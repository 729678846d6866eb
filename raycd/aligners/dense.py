"""Flows at every pixel of a window, and the parts that find them: bridges, matchers, refiners."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

COLOURS = ("red", "green", "blue")
TAILS = 0.005  # the share of each band that is clipped at either end


@dataclass(frozen=True)
class Frame:
    """A window as a picture, which is what pretrained matchers and image models take."""

    pixels: Tensor  # float32 (3, y, x): red, green and blue from 0 to 1; the mean where not clear
    clear: Tensor  # bool (y, x)

    @classmethod
    def of(cls, pixels: Tensor, clear: Tensor, bands: tuple[str, ...] = ()) -> Frame:
        """From any bands in any units. Without named colours it shows the first three."""
        named = set(COLOURS) <= set(bands)
        shown = [bands.index(name) if named else n % len(pixels) for n, name in enumerate(COLOURS)]
        pixels = pixels[shown]
        if not clear.any():
            return cls(torch.full_like(pixels, 0.5), clear)
        known = pixels[:, clear]
        sample = known[:, :: known.shape[1] // 2**16 + 1]
        low, high = sample.quantile(known.new_tensor([TAILS, 1 - TAILS]), dim=1)[..., None, None]
        pixels = pixels.where(clear, known.mean(1)[:, None, None])
        return cls(((pixels - low) / (high - low).clamp(min=1e-12)).clamp_(0, 1), clear)

    @property
    def is_blank(self) -> bool:
        """Whether it shows nothing, of which a network would still make something."""
        known = self.pixels[:, self.clear]
        return bool((known == known[:, :1]).all())

    def warped(self, shift: Tensor) -> Frame:
        """The frame at p + shift(p)."""
        places = positions(shift) + shift
        clear = (at(self.clear[None].float(), places)[0] > 0.99) & inside(places, self.clear)
        return Frame(at(self.pixels, places), clear)


@dataclass(frozen=True)
class Dense:
    """On the reference's pixels, with reference(p) showing what moving(p + shift(p)) shows."""

    shift: Tensor  # float32 (2, y, x): dx and dy in pixels, finite everywhere
    certainty: Tensor  # float32 (y, x), 0 to 1; 0 where the match is masked or out of the frame

    @classmethod
    def unmatched(cls, like: Frame) -> Dense:
        zeros = like.pixels.new_zeros(3, *like.clear.shape)
        return cls(zeros[:2], zeros[2])

    def then(self, other: Dense) -> Dense:
        """This flow followed by one from the frame that it leads to."""
        places = positions(self.shift) + self.shift
        certainty = self.certainty * at(other.certainty[None], places)[0]
        return Dense(compose(other.shift, self.shift), certainty * inside(places, other.shift))

    def between(self, reference: Frame, moving: Frame) -> Dense:
        """With no certainty where either end of a match is not clear."""
        valid = reference.clear & moving.warped(self.shift).clear
        return Dense(self.shift, self.certainty * valid)


class Bridge(Protocol):
    def frames(self, first: Frame, last: Frame) -> list[Frame]:
        """Frames that lead from one to the other in small steps. The ends are the two given."""


class Matcher(Protocol):
    def match(self, reference: Frame, moving: Frame) -> Dense:
        """Of two frames of one size, which may be any."""


class Refiner(Protocol):
    def refine(self, reference: Frame, moving: Frame, flow: Dense) -> Dense:
        """A better flow between two frames of one size, which may be any."""


def positions(like: Tensor | tuple[int, ...]) -> Tensor:
    """The (x, y) of every pixel of the last two axes, of a tensor or of a shape."""
    shape, device = (like.shape, like.device) if isinstance(like, Tensor) else (like, None)
    y, x = (torch.arange(n, device=device, dtype=torch.float32) for n in shape[-2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


def compose(second: Tensor, first: Tensor) -> Tensor:
    """One shift after another, in the order of functions: first(p) + second(p + first(p))."""
    return first + at(second, positions(first) + first)


def inside(places: Tensor, like: Tensor) -> Tensor:
    (x, y), (height, width) = places, like.shape[-2:]
    return (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)


def at(planes: Tensor, places: Tensor) -> Tensor:
    """(plane, y, x) at `places` (2, row, column): bilinear inside, and as on the rim outside."""
    last = (places.new_tensor(planes.shape[:0:-1]) - 1).clamp(min=1)
    grid = places.permute(1, 2, 0) * 2 / last - 1
    return F.grid_sample(planes[None], grid[None], padding_mode="border", align_corners=True)[0]
