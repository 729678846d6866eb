"""Keeps the window in proportion to the grid, which is padded to a whole window."""

from __future__ import annotations

import logging
import math

from raycd.core.errors import JobError
from raycd.job import Job

log = logging.getLogger("raycd")

MAX_UNCHECKED_WINDOW = 1024  # pixels a side that are affordable on any grid
MAX_AREA_RATIO = 4  # of a larger window to the grid
MIN_CLAMPED_WINDOW = 64
MAX_WINDOW = 8192  # as for `Job.window`


def clamp_window(job: Job, shape: tuple[int, int]) -> Job:
    """Return `job`, with a smaller `window` and `overlap` if the window would be mostly padding.

    Without `window`, the label-free detectors take twice the `overlap`.
    """
    window, area = job.window or 2 * (job.overlap or 0), math.prod(shape)
    if window <= MAX_UNCHECKED_WINDOW or window**2 <= MAX_AREA_RATIO * area:
        if window > MAX_WINDOW:
            raise JobError(
                f"overlap={job.overlap} implies window={window}, and the maximum is {MAX_WINDOW}. "
                "Reduce --overlap."
            )
        return job
    # A power of two is a multiple of every usual network stride.
    side = 2 ** math.ceil(math.log2(area) / 2)
    clamped = min(max(side, MIN_CLAMPED_WINDOW), MAX_WINDOW)
    overlap = job.overlap and min(job.overlap, clamped // 2)
    log.info(
        "window=%d is far larger than the grid of %d x %d px, so window=%d is used.",
        *(window, shape[1], shape[0], clamped),
    )
    return job.model_copy(update={"window": clamped, "overlap": overlap})
