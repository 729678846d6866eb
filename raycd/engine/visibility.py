"""Whether the other nodes of a cluster see the local paths that a job names."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from raycd.core.errors import JobError
from raycd.execution.paths import LocalPaths
from raycd.pipeline.spec import Pipeline
from raycd.sources import Placed

SAMPLE = 64  # inputs, spread over the archive
UPLOADED = "working_dir_files"  # where each Ray node unpacks a job's working directory


@contextmanager
def local_paths(pipeline: Pipeline, output: str | None) -> Iterator[LocalPaths]:
    """`output` is the cube's folder, or None if it lies in a bucket."""
    descriptions = {path: f"The input {path}" for path in _inputs(pipeline)}
    if pipeline.matchers:
        descriptions |= {path: f"The aligner's {path}" for path in pipeline.matchers.paths}
    with ExitStack() as stack:
        if output:
            folder = Path(output)
            if UPLOADED in folder.parts:
                raise JobError(
                    f"The output {folder.name} lies in the working directory that Ray uploaded, "
                    "which each node has its own copy of, and which is deleted after the job. "
                    "Write to a bucket, or give an absolute path on a shared disk."
                )
            # Every node has a /tmp or a /data, so only a new file shows that it is the same one.
            nearest = next(path for path in (folder / "records", *folder.parents) if path.is_dir())
            if os.access(nearest, os.W_OK):
                probe = stack.enter_context(
                    tempfile.NamedTemporaryFile(dir=nearest, prefix=".raycd-")
                )
                descriptions[probe.name] = f"The output {output}"
        yield LocalPaths(descriptions)


def _inputs(pipeline: Pipeline) -> list[str]:
    stack, alignment = pipeline.stack, pipeline.alignment
    placed = [each for date in stack.dates for each in date.scenes]
    placed = [*placed[:: len(placed) // SAMPLE + 1], placed[-1]]
    if alignment and alignment.reference:
        placed += alignment.reference.dates[0].scenes
    if isinstance(aoi := pipeline.crop.stack.aoi, Placed):
        placed.append(aoi)
    addresses = (each.scene.bands[0].raster.address for each in placed)
    return [path for path in addresses if Path(path).is_absolute() and Path(path).exists()]
