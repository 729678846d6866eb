"""What each part of the page may weigh, so that their sum is under 20 MB for any cube.

The maps, backdrops and close-ups are 12 MB, or 16 MB as base64. The shifts of all the frames are
under 2 MB, and every text is cut to a length that leaves all of it under 1 MB when escaped.
"""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass

from PIL import Image

LARGEST_PAGE = 20_000_000
MOST_FRAMES = 200  # stops of the slider; more steps than this share them
MOST_CHANGES = 12
MAPS, WHOLE_MAP, BACKDROPS = 5_000_000, 1_000_000, 3_000_000  # bytes
CLOSEUP = 250_000  # the three pictures of one change


@dataclass
class Allowance:
    """Bytes for several things in turn. What one leaves goes to the rest."""

    left: int
    things: int

    @property
    def each(self) -> int:
        return self.left // self.things

    def spend(self, data: bytes) -> str:
        self.left, self.things = self.left - len(data), self.things - 1
        return base64.b64encode(data).decode()

    def picture(self, image: Image.Image) -> str:
        """A data URL: of a PNG if it has a palette, else of a JPEG. It shrinks until it fits."""
        kind = "png" if image.mode == "P" else "jpeg"
        while True:
            file = io.BytesIO()
            image.save(file, kind, quality=85 if max(image.size) < 1000 else 75, subsampling=0)
            if file.tell() <= self.each or image.size == (1, 1):
                return f"data:image/{kind};base64,{self.spend(file.getvalue())}"
            scale = 0.95 * (self.each / file.tell()) ** 0.5
            width, height = (max(int(side * scale), 1) for side in image.size)
            image = image.resize((width, height), Image.Resampling.LANCZOS)


def cut(text: object, most: int) -> str:
    whole = str(text)
    return whole if len(whole) <= most else f"{whole[: most // 2]} … {whole[-most // 2 :]}"
