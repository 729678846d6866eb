"""One date's pixels on a piece of the grid."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from raycd.core.box import Box

# Values of `Image.quality`, and flags of the cube's `quality` layer.
CLEAR = 0
NO_DATA = 1
CLOUD = 2
NO_EARLIER = 4
ALIGNMENT_UNRELIABLE = 8


@dataclass(frozen=True)
class Image:
    """Pixels with their mask, their box and their units. It owns its arrays.

    Pixels keep their stored type for as long as they can, since uint16 takes half the memory of
    float32. Where `quality` is NO_DATA they may hold anything. Elsewhere they are finite.
    """

    box: Box
    pixels: np.ndarray  # (band, y, x), in native byte order
    quality: np.ndarray  # (y, x) uint8: CLEAR, NO_DATA or CLOUD
    scale: tuple[float, ...]  # for each band: physical = stored * scale + offset
    offset: tuple[float, ...]

    @classmethod
    def of(cls, box: Box, physical: np.ndarray, quality: np.ndarray) -> Image:
        """An image whose float32 pixels are in physical units already."""
        return cls(box, physical, quality, (1.0,) * len(physical), (0.0,) * len(physical))

    @property
    def units(self) -> tuple[np.dtype, tuple[float, ...], tuple[float, ...]]:
        """Stored numbers of two images can be mixed when this is equal."""
        return self.pixels.dtype, self.scale, self.offset

    def physical(self) -> Image:
        """The same image as float32 in physical units. It shares the arrays that it can."""
        scaled = any(scale != 1 for scale in self.scale) or any(self.offset)
        with np.errstate(over="ignore", invalid="ignore"):  # no-data may hold anything
            pixels = self.pixels.astype(np.float32, copy=scaled)
            if scaled:
                pixels *= np.array(self.scale, np.float32)[:, None, None]
                pixels += np.array(self.offset, np.float32)[:, None, None]
        return Image.of(self.box, pixels, self.quality)

    def crop(self, box: Box) -> Image:
        """A view of a part of this image."""
        rows, columns = box.within(self.box)
        pixels, quality = self.pixels[:, rows, columns], self.quality[rows, columns]
        return Image(box, pixels, quality, self.scale, self.offset)
