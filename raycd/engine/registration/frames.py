"""Pictures of one image's alignment: the frames of its bridges, and its flow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from threading import Lock

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from raycd.aligners.dense import Frame
from raycd.aligners.protocol import RELIABLE, SPACING
from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.pipeline.alignment.fields import ShiftField

MOST_WINDOWS = 64
SIDE, CAPTION, ARROWS = 768, 56, 16  # pixels of the flow's picture, and arrows along its side
OURS = ("flow.png", "window-*-frame-*.png")


class Frames:
    """A folder that takes the frames as they are made."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self._folder, self.windows, self._lock = folder, 0, Lock()
        self._old = {path for pattern in OURS for path in folder.glob(pattern)}
        if self._old and not overwrite:
            raise JobError(f"{min(self._old)} exists. Choose another folder, or add --overwrite.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise JobError(f"Could not make {folder}: {error.strerror}. Check the path.") from None

    def add(self, window: Box, frames: Sequence[Frame]) -> None:
        self.windows += 1
        for n, frame in enumerate(frames if self.windows <= MOST_WINDOWS else ()):
            pixels = (255 * frame.pixels * frame.clear).round().byte().permute(1, 2, 0)
            name = f"window-y{window.top}-x{window.left}-frame-{n:02}.png"
            self._save(Image.fromarray(pixels.cpu().numpy()), name)

    def add_flow(self, field: ShiftField, shape: tuple[int, int]) -> None:
        """Hue is the direction and saturation the length. Unreliable parts are darker."""
        zoom = SIDE / max(shape)
        size = max(round(shape[1] * zoom), 1), max(round(shape[0] * zoom), 1)
        scale, centre = 1 / (zoom * SPACING), 0.5 - 0.5 / SPACING
        dx, dy, support = (
            np.asarray(
                Image.fromarray(np.pad(plane, (0, 1), "edge")).transform(
                    size, Image.Transform.AFFINE, (scale, 0, centre, 0, scale, centre),
                    Image.Resampling.BILINEAR,
                )
            )
            for plane in (*field.shift, field.support)
        )  # fmt: skip
        length = np.hypot(dx, dy)
        longest = max(float(length.max()), 1)
        hue = np.arctan2(dy, dx) / (2 * np.pi) % 1
        colours = np.stack([hue, 0.7 * length / longest, np.where(support >= RELIABLE, 1, 0.6)], -1)
        picture = Image.new("RGB", (SIDE, size[1] + CAPTION), "white")
        picture.paste(Image.fromarray((255 * colours).astype("u1"), "HSV").convert("RGB"))
        pen, step = ImageDraw.Draw(picture), SIDE // ARROWS
        for y in range(min(step, size[1]) // 2, size[1], step):
            for x in range(min(step, size[0]) // 2, size[0], step):
                _arrow(pen, complex(x, y), complex(dx[y, x], dy[y, x]) * 0.8 * step / longest)
        caption = (
            "Arrows point to where each place lay in the moving image. "
            f"The longest shift is {length.max():.1f} px.\nDark parts are unreliable."
        )
        pen.text((8, size[1] + 8), caption, "black", ImageFont.load_default(16))
        self._save(picture, "flow.png")

    def _save(self, picture: Image.Image, name: str) -> None:
        """Old pictures go only now, so that a mistyped command does not cost them."""
        with self._lock:
            while self._old:
                self._old.pop().unlink(missing_ok=True)
        picture.save(self._folder / name)


def _arrow(pen: ImageDraw.ImageDraw, middle: complex, vector: complex) -> None:
    tip = middle + vector / 2
    barb = -vector / math.hypot(abs(vector), 6) * 7
    for end in (middle - vector / 2, tip + barb * (0.9 + 0.45j), tip + barb * (0.9 - 0.45j)):
        pen.line([(tip.real, tip.imag), (end.real, end.imag)], "black", 2)
