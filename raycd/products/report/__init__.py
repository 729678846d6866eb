"""The report: one page about a cube, which needs no network."""

from __future__ import annotations

import logging
from dataclasses import replace

from raycd.core.errors import RaycdError
from raycd.products.export import Order
from raycd.products.imagery import Imagery
from raycd.products.report import pictures, shifts
from raycd.products.report.census import take_census
from raycd.products.report.findings import Findings
from raycd.products.report.page import is_report, render
from raycd.products.report.run import about_run
from raycd.products.report.subject import Subject

__all__ = ["is_report", "write"]

log = logging.getLogger("raycd")


def write(order: Order) -> dict[str, int]:
    cube, files, target = order.cube, order.files, order.request.path
    may_replace = files.overwrite or is_report(target, files.access)
    path = replace(files, overwrite=may_replace).file(target)

    troubles = set()
    try:
        subject = Subject(cube, Imagery.of(cube, order.job))
    except RaycdError as error:
        subject, troubles = Subject(cube, None), {str(error)}
    with order.workers(subject) as workers:
        census = take_census(subject, order.steps, workers)
        closeups = list(workers.map(pictures.closeup, census.changes))
        backdrops, unread = pictures.backdrops(subject, census, workers)
        latest = zip((frame[-1] for frame in census.frames), census.imaged, strict=True)
        moves = list(workers.map(shifts.sample, latest)) if cube.manifest.is_aligned else []
    troubles |= unread | {closeup.trouble for closeup in closeups if closeup.trouble}
    if trouble := min(troubles, default=None):
        log.warning("The report lacks pictures of the imagery. %s", trouble)

    run = about_run(subject, census)
    findings = Findings(subject, census, backdrops, moves, run["suspects"])
    path.write_bytes(render(findings.for_page(closeups, trouble) | run))
    return {}
