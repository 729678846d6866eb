"""Plans Europe at 10 m from synthetic STAC metadata: python -m benchmarks.continent FOLDER [DATES]

Each date has 1,000 Sentinel-2 items, shaped as Earth Search serves them. No asset exists.
"""

from __future__ import annotations

import datetime as dt
import json
import pickle
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyproj import Transformer

from benchmarks.measure import measure
from raycd.sources.sensors import MSI

SCENES_A_DATE = 1000
SIDE = 109_800  # metres
COG = "image/tiff; application=geotiff; profile=cloud-optimized"
METRES = dict.fromkeys(("blue", "green", "red", "nir"), 10) | {"coastal": 60, "nir09": 60}


def tiles() -> list[dict[str, Any]]:
    """Squares that are 100 km apart, from 10 W to 44 E and from 31 N to 74 N, west to east."""
    found = []
    for zone in range(29, 38):
        to_degrees = Transformer.from_crs(32600 + zone, 4326, always_xy=True)
        for left in range(199_980, 800_000, 100_020):
            for top in range(3_600_000, 8_200_000, 100_020):
                corners = [(0, 0), (0, -SIDE), (SIDE, -SIDE), (SIDE, 0), (0, 0)]
                ring = [to_degrees.transform(left + x, top + y) for x, y in corners]
                if abs((ring[0][0] + ring[2][0]) / 2 - (zone * 6 - 183)) < 3.5:
                    name = f"{zone}{chr(65 + left // 100_000)}{chr(65 + top // 2_600_000)}"
                    name += chr(65 + top // 100_000 % 26)
                    found.append(
                        {"name": name, "zone": zone, "left": left, "top": top, "ring": ring}
                    )
    return found


def item(tile: dict[str, Any], day: dt.date) -> dict[str, Any]:
    name, stamp = tile["name"], f"{day:%Y%m%d}T100031"
    id = f"S2A_{name}_{day:%Y%m%d}_0_L2A"
    folder = f"s3://synthetic-sentinel/sentinel-s2-l2a-cogs/{name}/{day.year}/{day.month}/{id}"

    def asset(file: str, metres: int, roles: list[str], **stored: Any) -> dict[str, Any]:
        return {
            "href": f"{folder}/{file}.tif",
            "type": COG,
            "title": f"{file} - {metres}m",
            "gsd": metres,
            "proj:shape": [SIDE // metres] * 2,
            "proj:transform": [metres, 0, tile["left"], 0, -metres, tile["top"]],
            "raster:bands": [{"nodata": 0, "spatial_resolution": metres, **stored}],
            "roles": roles,
        }

    units = {"data_type": "uint16", "scale": 0.0001, "offset": -0.1}
    assets = {
        common: asset(key.upper(), METRES.get(common, 20), ["data", "reflectance"], **units)
        | {"eo:bands": [{"name": common, "common_name": common, "center_wavelength": 0.665}]}
        for key, common in MSI.bands.items()
        if common != "cirrus"
    } | {
        "scl": asset("SCL", 20, ["data"], data_type="uint8"),
        "aot": asset("AOT", 20, ["data"], data_type="uint16", scale=0.001),
        "wvp": asset("WVP", 20, ["data"], data_type="uint16", scale=0.001),
        "visual": asset("TCI", 10, ["visual"], data_type="uint8"),
        "thumbnail": {"href": f"{folder}/thumbnail.jpg", "type": "image/jpeg"},
        "granule_metadata": {"href": f"{folder}/metadata.xml", "type": "application/xml"},
    }
    east, north = zip(*tile["ring"], strict=True)
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": id,
        "collection": "sentinel-2-l2a",
        "bbox": [min(east), min(north), max(east), max(north)],
        "geometry": {"type": "Polygon", "coordinates": [tile["ring"]]},
        "properties": {
            "datetime": f"{day}T10:00:31Z",
            "updated": f"{day}T16:00:00Z",
            "platform": "sentinel-2a",
            "eo:cloud_cover": 20,
            "proj:epsg": 32600 + tile["zone"],
            "s2:processing_baseline": "05.09",
            "s2:product_uri": f"S2A_MSIL2A_{stamp}_N0509_R122_T{name}_{stamp}.SAFE",
            "s2:datastrip_id": f"S2A_OPER_MSI_L2A_DS_2APS_{stamp}_S{stamp}_N05.09",
        },
        "assets": assets,
    }


def catalogue(folder: Path, dates: int) -> list[Path]:
    """One document for each date, whose swath goes on from where the last one ended."""
    folder.mkdir(parents=True, exist_ok=True)
    places, paths = tiles(), []
    for n in range(dates):
        day = dt.date(2023, 1, 1) + dt.timedelta(2 * n)
        paths.append(folder / f"{day}.json")
        if not paths[-1].exists():
            swath = range(n * SCENES_A_DATE, (n + 1) * SCENES_A_DATE)
            items = [item(places[place % len(places)], day) for place in swath]
            paths[-1].write_text(json.dumps({"type": "FeatureCollection", "features": items}))
    return paths


@contextmanager
def timed(what: str) -> Iterator[None]:
    start = time.process_time()
    yield
    print(f"{what}: {time.process_time() - start:.1f} s of CPU")


def start_of_a_run(paths: list[Path]) -> None:
    """What the driver does between the plan and the first task, and a worker before its first."""
    from raycd.engine.plan import make_plan
    from raycd.jobfile import make_job

    plan = make_plan(make_job(list(map(str, paths)), {}))
    with timed("listing the cells and tiles"):
        cells, tiles = plan.pipeline.find_dependencies(plan.work.blocks())
    with timed("the first task"):
        next(iter(plan.work.tasks(plan.pool_spec.workers)))
    with timed("pickling the pipeline"):
        pickled = pickle.dumps(plan.pipeline)
    with timed("unpickling it"):
        pickle.loads(pickled)
    print(f"{len(cells):,} cells, {len(tiles):,} tiles, a pipeline of {len(pickled) / 1e6:.0f} MB")


if __name__ == "__main__":
    documents = catalogue(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 100)
    run = measure([sys.executable, "-m", "raycd", "plan", *documents])
    print(
        f"{run.stdout}{run.seconds:.1f} s, {run.cpu_seconds:.1f} s of CPU, {run.gigabytes:.2f} GB"
    )
    start_of_a_run(documents)
