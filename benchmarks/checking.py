"""How long it takes to check a cube of 100,000 blocks on S3, with 50 ms added to each request.

python -m benchmarks.checking

The cube's metadata and records are real. Its pixel chunks, which no check reads, are left out.
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.imagery import archive
from benchmarks.measure import measure
from raycd.cube.chunks import Chunk, Record
from raycd.engine.plan import make_plan
from raycd.jobfile import make_job
from tests.servers import KEY, SECRET, Fault, proxy_server, s3_server

os.environ.update(
    AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET, AWS_EC2_METADATA_DISABLED="true"
)

with s3_server() as s3, proxy_server(s3.endpoint) as proxy:
    files = archive(Path(tempfile.gettempdir(), "raycd-benchmarks"), 11, 3200, 1, "uint8")
    output = f"{s3.bucket()}/out.zarr"
    plan = make_plan(
        make_job(
            files, {"output": output, "block": 32, "output_storage": {"endpoint": s3.endpoint}}
        )
    )
    assert plan.ledger
    plan.ledger.begin(plan.variables, plan.covered)
    chunks = [Chunk(*index) for index in np.argwhere(plan.covered).tolist()]
    keys = (Record(chunk, int(plan.work.digests[chunk])).key for chunk in chunks)
    s3.fs.pipe({f"{output}/{key}": b"" for key in keys}, batch_size=32)

    proxy.rule = lambda _: Fault(delay=0.05)
    raycd, env = [sys.executable, "-m", "raycd"], os.environ | {"AWS_ENDPOINT_URL": proxy.endpoint}
    run = [*raycd, "run", *files, "-o", output, "--block", 32]
    print(f"| {len(chunks):,} blocks | Seconds | Requests |\n|---|---|---|")
    for name, command in {
        "run, killed just before it marked the cube complete": run,
        "run, on the complete cube": run,
        "status": [*raycd, "status", output],
    }.items():
        proxy.log.clear()
        print(f"| {name} | {measure(command, env).seconds:.1f} | {len(proxy.log)} |")
