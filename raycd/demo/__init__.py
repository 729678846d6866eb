"""The demo: make a synthetic archive, run the main job on it, score it and write its report."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import raycd
from raycd.core.errors import JobError
from raycd.demo.archive import CLOUD, DATES, LABEL, SHADOW, scene_paths, write_archive
from raycd.demo.sheet import save_sheet
from raycd.products.report import is_report
from raycd.settings import Storage
from raycd.storage import Access

JOB = f"""\
# {LABEL}
# To repeat the run: raycd run job.yaml
inputs: [archive/synthetic_*.tif]
output: change.zarr
mask: {{band: cloud, values: [{CLOUD}, {SHADOW}]}}
engine: ray
block: 768
"""


def demo(folder: Path) -> int:
    """Run the demo in `folder`, and return the exit status."""
    archive, job, truth_path = folder / "archive", folder / "job.yaml", folder / "truth.tif"
    output, picture, report = folder / "change.zarr", folder / "change.png", folder / "report.html"
    for path in (job, truth_path, picture, report, *scene_paths(archive)):
        if path.exists() and not _is_ours(path):
            raise JobError(
                f"{path} is not as the demo made it, and would be overwritten. "
                "Give the demo another folder."
            )

    print(f"Making a synthetic archive of {len(DATES)} dates in {archive}", flush=True)
    try:
        truth = write_archive(archive, truth_path)
        job.write_text(JOB)
    except OSError as error:
        raise JobError(f"The demo cannot write in {folder}: {error}. Give it another.") from None

    if not raycd.run(job).complete:
        print(f"The run did not finish. To see why: raycd status {output}")
        return 1

    cube = raycd.open_cube(output)
    save_sheet(raycd.open_stack(job), cube, picture, title=LABEL)
    raycd.report(job, report, engine="local")  # quicker than starting Ray again
    precision, recall, f1 = _score(cube.change.values == 1, truth == 1)
    print(
        f"\nAgainst the synthetic truth: precision {precision:.3f}, recall {recall:.3f}, "
        f"F1 {f1:.3f}\n\n"
        f"  picture  {picture}\n"
        f"  cube     {output}\n"
        f"  truth    {truth_path}\n"
        f"  job      {job}\n\n"
        f"Open the report in a browser: {report}"
    )
    return 0


def _is_ours(path: Path) -> bool:
    """Whether it is the unedited job or report, or an image with the demo's label in its header."""
    if not path.is_file():
        return False
    if path.suffix == ".html":
        return is_report(str(path), Access(Storage.of({})))
    with path.open("rb") as file:
        start = file.read(8192)
    if path.suffix == ".yaml":
        return start.splitlines() == JOB.encode().splitlines()
    return LABEL.encode() in start


def _score(found: np.ndarray, true: np.ndarray) -> tuple[float, float, float]:
    """Precision, recall and F1 over pixels and dates."""
    hits = (found & true).sum()
    return hits / max(found.sum(), 1), hits / true.sum(), 2 * hits / (found.sum() + true.sum())
