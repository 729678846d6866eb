"""Polygons from a sparse cube: python -m benchmarks.polygons FOLDER [SIDE]

Against rasterio.features.shapes and geopandas on the whole array, and then at ten times the area.
The aim is twice the speed, in under 1 GB that stays flat. The peer gives only shapes and areas.
"""

from __future__ import annotations

import datetime as dt
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

SIDE, CHUNK, PATTERNS = 30_000, 2048, 5
BLOBS = 400  # in each chunk, none of which is without change


def pattern(seed: int) -> dict[str, np.ndarray]:
    """One chunk's layers: ragged blobs of all sizes, some with holes, over noisy confidence."""
    rng = np.random.default_rng(seed)
    change = np.zeros((CHUNK, CHUNK), np.uint8)
    for radius in np.minimum(rng.lognormal(1.2, 0.7, BLOBS), 60):
        y, x = np.mgrid[-90:91, -90:91]
        inside = np.hypot(y, x) + rng.normal(0, 0.5, y.shape) < radius
        row, column = rng.integers(0, CHUNK, 2)
        change[(y[inside] + row) % CHUNK, (x[inside] + column) % CHUNK] = 1
    confidence = rng.exponential(3, change.shape).clip(0, 120).astype(np.uint8) + 125 * change
    gap = np.full(change.shape, 10, np.uint16)
    return {"change": change, "confidence": confidence, "quality": change * 0, "gap": gap}


def make_cube(path: Path, side: int) -> None:
    """One step, written without a run. Chunks are hard links to a few, which saves the disk."""
    from affine import Affine
    from odc.geo.geobox import GeoBox

    from raycd.cube.chunks import CODEC, Chunk, Record
    from raycd.cube.manifest import Manifest
    from raycd.cube.metadata import write_metadata
    from raycd.cube.schema import layer_names, variables
    from raycd.cube.store import Store
    from raycd.settings import Storage
    from raycd.storage import Access

    store, count = Store.at(str(path), Access(Storage())), -(-side // CHUNK)
    patterns = [pattern(seed) for seed in range(PATTERNS)]
    for seed, layers in enumerate(patterns):
        for name, layer in layers.items():
            store.put(f"records/patterns/{name}-{seed}", CODEC.encode(layer))
    counts = [(int(layers["change"].sum()), CHUNK**2) for layers in patterns]
    names = layer_names("change", ())
    for at, seed in np.ndenumerate(np.random.default_rng(0).integers(0, PATTERNS, (count, count))):
        chunk = Chunk(0, *at)
        for name in names:
            (path / chunk.key(name)).parent.mkdir(parents=True, exist_ok=True)
            (path / chunk.key(name)).hardlink_to(path / f"records/patterns/{name}-{seed}")
        store.put(Record(chunk, 0, counts[seed]).key, b"")
    grid = GeoBox((side, side), Affine(10, 0, 500_000 - 5 * side, 0, -10, 5e6), "EPSG:32633")
    placed = {"crs": str(grid.crs), "transform": grid.transform[:6], "shape": (side, side)}
    manifest = Manifest(
        complete=True, fingerprint="", job={}, libraries={}, layers=names, channels=1,
        settings={"grid": placed, "align": {}, "pairing": "last-clear"},
        dates=("2020-01-01", "2020-01-11"), area=side**2, scenes=(), chunk=CHUNK, block=CHUNK,
        digests=("",), unfinished=(),
    )  # fmt: skip
    described = variables(grid, [dt.date(2020, 1, 11)], names, 1)
    with ThreadPoolExecutor(1) as threads:
        write_metadata(store, manifest, described, np.ones((1, count, count), bool), threads)


def peer(cube: str, target: str) -> None:
    import geopandas
    import zarr
    from affine import Affine
    from rasterio.features import shapes
    from shapely.geometry import shape

    array = zarr.open_array(f"{cube}/change", mode="r")
    change, transform = array[0], Affine(*array.attrs["spatial:transform"])
    found = [shape(outline) for outline, _ in shapes(change, change == 1, transform=transform)]
    frame = geopandas.GeoDataFrame(geometry=found, crs=array.attrs["proj:wkt2"])
    frame["area_m2"] = frame.area
    if target.endswith(".geojson"):
        frame = frame.to_crs("EPSG:4326")
    frame.to_parquet(target) if target.endswith(".parquet") else frame.to_file(target)
    print(json.dumps({"counts": {"polygons": len(frame)}}))


def main(folder: Path, side: int) -> None:
    from benchmarks.measure import measure

    ours = ["-m", "raycd", "export", "--json"]
    theirs = ["-c", "import sys, benchmarks.polygons as p; p.peer(*sys.argv[1:])"]
    for size, ways, suffixes in (
        (side, {"peer": theirs, "raycd": ours}, (".gpkg", ".parquet", ".geojson")),
        (round(side * math.sqrt(10)), {"raycd": ours}, (".gpkg", ".parquet")),
    ):
        if not (cube := folder / f"sparse-{size}.zarr").exists():
            make_cube(cube, size)
        for target in (folder / f"polygons{suffix}" for suffix in suffixes):
            for name, command in ways.items():
                found = measure([sys.executable, *command, cube, target])
                target.unlink()
                print(
                    f"{size:,} px, {target.suffix}, {name}: {found.seconds:.1f} s, "
                    f"{found.cpu_seconds:.1f} CPU s, {found.gigabytes:.2f} GB, "
                    f"{json.loads(found.stdout)['counts']['polygons']:,} polygons",
                    flush=True,
                )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else SIDE)
