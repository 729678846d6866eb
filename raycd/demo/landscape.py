"""An invented valley of fields, forest, a river and a town, and what happens to it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

SIZE = 1536  # pixels a side; places below are (x, y) as fractions of it

# Blue, green, red and near-infrared reflectance, and the strength of the texture.
COVERS = {
    "meadow": (0.045, 0.095, 0.060, 0.40, 0.05),
    "maize": (0.035, 0.072, 0.040, 0.46, 0.04),
    "barley": (0.055, 0.118, 0.088, 0.38, 0.04),
    "stubble": (0.095, 0.150, 0.172, 0.30, 0.04),
    "soil": (0.075, 0.102, 0.135, 0.20, 0.05),
    "forest": (0.022, 0.045, 0.026, 0.29, 0.22),
    "garden": (0.058, 0.088, 0.072, 0.28, 0.16),
    "water": (0.075, 0.062, 0.028, 0.02, 0.02),
    "road": (0.160, 0.165, 0.170, 0.19, 0.02),
    "tiles": (0.085, 0.110, 0.215, 0.24, 0.05),
    "metal": (0.280, 0.275, 0.270, 0.30, 0.02),
    "sand": (0.140, 0.175, 0.200, 0.31, 0.12),
    "ash": (0.032, 0.038, 0.044, 0.07, 0.20),
}
CODE = {name: code for code, name in enumerate(COVERS)}
CROPS = ("meadow", "meadow", "maize", "maize", "barley", "barley", "stubble", "soil")

FORESTS = ((0.14, 0.16, 0.27), (0.86, 0.84, 0.25), (0.10, 0.88, 0.11))  # x, y, radius
TOWN = (0.66, 0.33)
QUARRY = (0.30, 0.62)  # opened on QUARRY_DATE, when the archive puts a cloud over it
QUARRY_DATE = 2


def clumps(random: np.random.Generator, *sizes: int) -> np.ndarray:
    """Smooth noise with a spread of about 1, with features of the given sizes in pixels."""
    total = np.zeros((SIZE, SIZE), np.float32)
    for size in sizes:
        coarse = random.standard_normal((SIZE // size + 1,) * 2, np.float32)
        smooth = Image.fromarray(coarse).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
        total += np.asarray(smooth) * size**0.8
    return total / total.std()


def distance(x: float, y: float) -> np.ndarray:
    """From a place to each pixel, as a fraction of the side."""
    steps = np.arange(SIZE, dtype=np.float32) / SIZE
    return np.sqrt((steps - x) ** 2 + (steps[:, None] - y) ** 2)


class Landscape:
    """A map of land cover that `advance` changes from one date to the next."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self.ragged = clumps(random, 80, 32, 10)

        parcels = Image.new("I", (SIZE, SIZE))
        pen = ImageDraw.Draw(parcels)
        corners = np.array([(-0.1, -0.35), (1.35, -0.05), (1.1, 1.35), (-0.35, 1.05)]) * SIZE
        for number, field in enumerate(self._fields(corners), 1):
            pen.polygon(field.ravel().tolist(), fill=number, outline=0)
        self.parcels = np.asarray(parcels)  # 0 is the hedges
        crops = random.choice([CODE[crop] for crop in CROPS], self.parcels.max() + 1)
        crops[0] = CODE["forest"]
        self.cover = crops.astype(np.uint8)[self.parcels]
        self.tone = random.normal(1, 0.07, len(crops)).astype(np.float32)[self.parcels]
        self.grain = 0.8 * clumps(random, 3) + 0.6 * clumps(random, 40, 10)

        for x, y, radius in FORESTS:
            self._spread("forest", x, y, radius)
        self._spread("garden", *TOWN, 0.105)
        self._build("tiles", *TOWN, 0.095, pitch=15)
        along = np.linspace(-0.02, 1.02, 2 * SIZE)
        river = 0.58 - 0.14 * along + 0.045 * np.sin(13 * along) + 0.018 * np.sin(29 * along + 1)
        self._trace("forest", river, along, 38)
        self._trace("water", river, along, 19)
        self._trace("road", along, 0.33 + 0.22 * np.sin(2 * (0.66 - along)) ** 3, 4)
        self._trace("road", 0.66 + 0.08 * np.sin(3 * (along - 0.33)), along, 4)

    def advance(self, date: int) -> None:
        """Make the changes that happen before `date`, which counts from 0."""
        if date == 1:
            self._fell(0.20, 0.18)
        if date == QUARRY_DATE:
            self._spread("sand", *QUARRY, 0.04)
            self._build("metal", 0.84, 0.20, 0.06, pitch=44)
        if date == 3:
            self._spread("ash", 0.84, 0.82, 0.11, over="forest")
        if date == 4:
            self._spread("water", 0.47, 0.80, 0.075)
        if date == 5:
            self._fell(0.10, 0.30)
            self._build("metal", 0.86, 0.47, 0.045, pitch=36)
        if date:
            green = np.isin(self.cover, (CODE["maize"], CODE["meadow"]))
            reaped = self.random.choice(np.unique(self.parcels[green]), 4, replace=False)
            self.cover[green & np.isin(self.parcels, reaped)] = CODE["stubble"]

    def reflectance(self) -> np.ndarray:
        """Float32 (band, y, x)."""
        looks = np.array(list(COVERS.values()), np.float32).T.take(self.cover, axis=1)
        tone = np.where(np.isin(self.cover, [CODE[crop] for crop in CROPS]), self.tone, 1)
        return looks[:4] * (tone * (1 + looks[4] * self.grain))

    def _fields(self, corners: np.ndarray) -> Iterator[np.ndarray]:
        """Halve a quadrilateral across its length, again and again."""
        a, b, c, d = corners
        length, width = np.hypot(*(b - a)), np.hypot(*(d - a))
        if length * width < self.random.uniform(3000, 13000):
            yield corners
            return
        if length < width * self.random.uniform(0.6, 1.4):
            a, b, c, d = b, c, d, a
        near, far = self.random.uniform(0.38, 0.62) + self.random.normal(0, 0.025, 2)
        one, other = a + near * (b - a), d + far * (c - d)
        yield from self._fields(np.array([a, one, other, d]))
        yield from self._fields(np.array([one, b, c, other]))

    def _spread(self, cover: str, x: float, y: float, radius: float, over: str = "") -> None:
        inside = distance(x, y) < radius + 0.06 * radius**0.5 * self.ragged
        if over:
            inside &= self.cover == CODE[over]
        self.cover[inside] = CODE[cover]

    def _fell(self, x: float, y: float) -> None:
        """Clear the forest from the parcels around a place."""
        near = self.parcels[distance(x, y) < 0.025]
        felled = np.isin(self.parcels, near[near > 0]) & (self.cover == CODE["forest"])
        self.cover[felled] = CODE["soil"]

    def _trace(self, cover: str, x: np.ndarray, y: np.ndarray, width: int) -> None:
        canvas = Image.fromarray(self.cover)
        pen = ImageDraw.Draw(canvas)
        for point in np.stack([x, y], axis=1) * SIZE:
            pen.circle(point.tolist(), width / 2, CODE[cover])
        self.cover = np.array(canvas)

    def _build(self, roof: str, x: float, y: float, radius: float, pitch: int) -> None:
        """Rows of buildings, `pitch` pixels apart."""
        canvas = Image.fromarray(self.cover)
        pen = ImageDraw.Draw(canvas)
        turn = np.array([(0.97, 0.24), (-0.24, 0.97)])
        square = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
        steps = np.arange(-radius * SIZE, radius * SIZE, pitch)
        for plot in np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2):
            if np.hypot(*plot) < radius * SIZE * self.random.uniform(0.7, 1.1):
                walls = plot + square * pitch * self.random.uniform(0.2, 0.38, 2)
                outline = walls @ turn + (x * SIZE, y * SIZE)
                cover = roof if self.random.random() < 0.75 else "road"
                pen.polygon(outline.ravel().tolist(), CODE[cover])
        self.cover = np.array(canvas)
