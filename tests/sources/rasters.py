"""Small rasters to read."""

import numpy as np
import rasterio
from affine import Affine

from raycd.core.box import Box
from raycd.core.image import NO_DATA
from raycd.job import Job
from raycd.sources import open_sources

UTM = "EPSG:32633"


def north_up(pixel=10, left=500_000, top=5_000_000):
    return Affine(pixel, 0, left, 0, -pixel, top)


def noise(*shape, seed=0, dtype="uint16"):
    return np.random.default_rng(seed).integers(1, 250, shape).astype(dtype)


def write(path, pixels, transform=None, crs=UTM, mask=None, colors=None, **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = pixels.shape
    if crs or transform:
        profile |= {"crs": crs, "transform": transform or north_up()}
    shape = {"count": count, "height": height, "width": width, "dtype": pixels.dtype}
    with rasterio.open(path, "w", **shape, **profile) as file:
        if colors:
            file.colorinterp = [rasterio.enums.ColorInterp[name] for name in colors]
        file.write(pixels)
        if mask is not None:
            file.write_mask(mask)
    return path


def stack_of(*inputs, **settings):
    return open_sources(Job.of({"inputs": list(inputs), **settings}))


def whole(stack, date=0):
    reader = stack.reader(1)
    try:
        return reader.read(date, Box.of(stack.grid.shape.yx))
    finally:
        reader.close()


def read_patches(reader, date, boxes):
    return [decoded.to_image() for decoded in reader.decode_many(date, boxes)]


def values(image):
    """Physical values, NaN for no data."""
    return np.where(image.quality == NO_DATA, np.nan, image.physical().pixels)


def assert_same(one, other):
    np.testing.assert_array_equal(one.quality, other.quality)
    np.testing.assert_array_equal(values(one), values(other))
