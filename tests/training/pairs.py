"""Small labelled pairs whose scores are known."""

import numpy as np
import rasterio
from PIL import Image

import raycd
from tests.archives import CRS, TRANSFORM, ground
from tests.models import Difference

SIDE = 64
CHANGED = np.s_[8:24, 8:24]  # 256 px
LABELLED = np.s_[8:24, 12:44]  # 512 px, of which 192 changed
PRECISION, RECALL, F1 = 0.75, 0.375, 0.5


def mask(place=LABELLED, shape=(SIDE, SIDE)):
    truth = np.zeros(shape, np.uint8)
    truth[place] = 1
    return truth


def images(side=SIDE):
    """Two uint8 (band, y, x) that differ in CHANGED alone."""
    before = (ground(0, side, side) // 40).astype(np.uint8)
    return before, before + 100 * mask(CHANGED, (side, side))


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    is_array = isinstance(pixels, np.ndarray)
    picture = (
        Image.fromarray(np.moveaxis(pixels, 0, -1) if pixels.ndim == 3 else pixels)
        if is_array
        else pixels
    )
    picture.save(path, **options)
    return path


def write_envi(path, pixels):
    """(band, y, x) under exactly this name, with a header beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = pixels.shape
    with rasterio.open(path, "w", "ENVI", width, height, count, CRS, TRANSFORM, pixels.dtype) as f:
        f.write(pixels)


def write_pair(folder, name="one.png", parts=("A", "B", "label"), label=None):
    label = 255 * mask() if label is None else label
    for part, pixels in zip(parts, (*images(), label), strict=False):
        save(folder / part / name, pixels)
    return folder


def evaluate(dataset, **settings):
    return raycd.evaluate(dataset, **{"detector": Difference(), "align": "none"} | settings)
