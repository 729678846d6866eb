"""Tiny synthetic archives, for the tests of finding scenes."""

import json

import numpy as np
import rasterio
from affine import Affine

from raycd.job import Job
from raycd.sources.find import find_scenes

SIZE = 8


def find(*inputs, **settings):
    return find_scenes(Job.of({"inputs": list(inputs), **settings}))


def days(found):
    return [str(scene.day) for scene in found.scenes]


def write(path, values=1000, count=1, dtype="uint16", column=0, names=None, scale=None, **profile):
    """A raster of 80 m a side, in the `column`th place of a row of tiles."""
    path.parent.mkdir(parents=True, exist_ok=True)
    count = len(names) if names else count
    transform = Affine(10, 0, 500_000 + 10 * SIZE * column, 0, -10, 5_000_000)
    profile = {"driver": "GTiff", "crs": "EPSG:32632", "transform": transform} | profile
    with rasterio.open(
        path, "w", profile.pop("driver"), SIZE, SIZE, count, dtype=dtype, **profile
    ) as file:
        file.write(np.broadcast_to(values, (count, SIZE, SIZE)).astype(dtype))
        if names:
            file.descriptions = names
        if scale:
            file.scales = [scale] * count
    return path


def write_all(folder, *names, **settings):
    return [write(folder / name, **settings) for name in names]


def item(id, time, assets, longitude=9.0, **properties):
    """A STAC item on the grid that `write` uses. `assets` maps keys to hrefs or whole assets."""
    west, east = longitude, longitude + 0.001
    ring = [[west, 45.1528], [east, 45.1528], [east, 45.1535], [west, 45.1535], [west, 45.1528]]
    grid = {
        "proj:epsg": 32632,
        "proj:shape": [SIZE, SIZE],
        "proj:transform": [10, 0, 500_000, 0, -10, 5_000_000],
    }
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": id,
        "bbox": [west, 45.1528, east, 45.1535],
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"datetime": time, **grid, **properties},
        "assets": {k: v if isinstance(v, dict) else {"href": str(v)} for k, v in assets.items()},
        "links": [],
    }


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document), encoding="utf-8-sig")
    return path
