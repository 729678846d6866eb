"""A job on S3 with 50 ms added to each request, against the same job on disk and against odc-stac.

python -m benchmarks.buckets [--folder DIR] [--model difference|siamese] [--dates N] [--repeat N]
"""

from __future__ import annotations

import argparse
import datetime as dt
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import rasterio
from odc.geo.geobox import GeoBox

from benchmarks.imagery import archive
from benchmarks.measure import measure
from tests.servers import KEY, SECRET, Fault, proxy_server, s3_server

LATENCY = 0.05
IMAGERY = {"difference": (8192, 4, "uint16"), "siamese": (3584, 3, "uint8")}  # for each model


def items(files: list[Path], bucket: str) -> dict[str, object]:
    with rasterio.open(files[0]) as file:
        grid = GeoBox(file.shape, file.transform, file.crs.to_string())
        bands = [{"data_type": dtype} for dtype in file.dtypes]
    outline = grid.extent.to_crs("EPSG:4326")
    asset = {"type": "image/tiff; application=geotiff", "roles": ["data"]}
    asset |= {"raster:bands": bands}
    placed = {"proj:code": str(grid.crs), "proj:shape": list(grid.shape)}
    placed |= {"proj:transform": list(grid.transform)[:6]}
    extensions = ("projection/v2.0.0", "raster/v1.1.0")
    features = [
        {
            "type": "Feature",
            "stac_version": "1.1.0",
            "stac_extensions": [
                f"https://stac-extensions.github.io/{e}/schema.json" for e in extensions
            ],
            "id": path.stem,
            "geometry": outline.json,
            "bbox": list(outline.boundingbox),
            "properties": {"datetime": f"{dt.date.fromisoformat(path.stem)}T10:00:00Z", **placed},
            "assets": {"image": {"href": f"{bucket}/in/{path.name}", **asset}},
            "links": [],
        }
        for path in files
    ]
    return {"type": "FeatureCollection", "features": features}


def compare(folder: Path, model: str, dates: int, repeat: int) -> None:
    files = archive(folder, dates, *IMAGERY[model])
    with s3_server() as s3, proxy_server(s3.endpoint) as proxy:
        bucket, catalogue = s3.bucket(), folder / "items.json"
        for path in files:
            s3.fs.put_file(path, f"{bucket}/in/{path.name}")
        catalogue.write_text(json.dumps(items(files, bucket)))
        env = os.environ | {
            "AWS_ENDPOINT_URL": proxy.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        python, output = [sys.executable, "-m"], f"{bucket}/out.zarr"
        ours = [
            *python,
            "raycd",
            "run",
            "--detector",
            f"benchmarks.models:{model}",
            "--align",
            "none",
        ]
        cases = {
            "raycd, on disk": (0, [*ours, *files, "-o", folder / "out.zarr"]),
            "raycd, S3": (0, [*ours, catalogue, "-o", output]),
            "raycd, S3 + 50 ms": (LATENCY, [*ours, catalogue, "-o", output]),
            "odc-stac and dask, S3 + 50 ms": (
                LATENCY,
                [*python, "benchmarks.stac_peer", model, catalogue, output],
            ),
        }
        runs, fetched = defaultdict(list), {}
        for _ in range(repeat):
            for name, (delay, command) in cases.items():
                shutil.rmtree(folder / "out.zarr", ignore_errors=True)
                if s3.fs.exists(output):
                    s3.fs.rm(output, recursive=True)
                proxy.rule, proxy.log = lambda _, delay=delay: Fault(delay=delay), []
                runs[name].append(measure(command, env))
                fetched[name] = sum(one.bytes for one in proxy.log if "/in/" in one.path)

    size, pairs = (
        sum(path.stat().st_size for path in files),
        (dates - 1) * IMAGERY[model][0] ** 2 / 1e6,
    )
    print("| | Seconds | Mpx-pairs/s | Its own CPU seconds | Bytes fetched, over the archive's |")
    print("|---|---|---|---|---|")
    for name, measured in runs.items():
        took = statistics.median(run.seconds for run in measured)
        cpu = statistics.median(run.cpu_seconds for run in measured)
        print(
            f"| {name} | {took:.1f} | {pairs / took:.3g} | {cpu:.1f} | {fetched[name] / size:.3f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir(), "raycd-benchmarks")
    )
    parser.add_argument("--model", choices=IMAGERY, default="difference")
    parser.add_argument("--dates", type=int, default=8)
    parser.add_argument("--repeat", type=int, default=1)
    compare(**vars(parser.parse_args()))
