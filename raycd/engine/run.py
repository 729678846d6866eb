"""Brings a cube up to date with its job, and says what that took."""

from __future__ import annotations

import logging
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from raycd.core.errors import JobError, StoreError
from raycd.core.stopwatch import Stopwatch
from raycd.cube import story
from raycd.cube.chunks import in_blocks
from raycd.cube.lease import back_off_if_held, lease
from raycd.cube.ledger import Failure, exclusion
from raycd.cube.manifest import Manifest, read_manifest
from raycd.cube.shares import find_suspect_shares
from raycd.cube.snapshot import repair_cube
from raycd.engine.estimate import second_try
from raycd.engine.output import Output, wrong_output
from raycd.engine.plan import Plan, make_plan
from raycd.engine.retention import write_inventory
from raycd.engine.tally import Tally
from raycd.execution.launcher import RayLauncher
from raycd.job import Job
from raycd.pipeline.alignment.summary import ShiftSummary

if TYPE_CHECKING:
    from raycd.engine.passes import Passes

log = logging.getLogger("raycd")


@dataclass(frozen=True)
class Summary:
    """What a run did. A block counts once for each step of the cube."""

    output: str
    complete: bool
    engine: str
    workers: int
    blocks_total: int
    blocks_computed: int
    blocks_skipped: int  # done by an earlier run, or empty
    blocks_empty: int  # no scene touches them
    blocks_failed: int
    failures: tuple[Failure, ...]
    exclude: tuple[str, ...]  # the setting that would drop the scenes which failed
    shifts: dict[str, ShiftSummary]  # of the dates that this run aligned
    suspect_dates: dict[str, float]  # the share of the answered area that changed, if it is unusual
    seconds: dict[str, float]  # read, detect and the like are summed over the workers' threads
    exports: tuple[str, ...] = ()  # the files that this run wrote
    # Suspect dates that calibration named, with the share of its samples that were outliers.
    outlier_dates: dict[str, float] = field(default_factory=dict)


def run(job: Job) -> Summary:
    if not job.output:
        raise JobError("The job has no output. Say where the cube goes with -o or output.")
    stopwatch, outcome = Stopwatch(), None
    with stopwatch("total"), closing(RayLauncher()) as launcher:
        while outcome is None:
            outcome = _attempt(job, stopwatch, launcher)
    summary, ledger = _summary(*outcome), outcome[0].plan.ledger
    assert ledger
    if summary.blocks_computed or summary.blocks_failed:
        with suppress(StoreError):  # the store itself may be what failed
            story.note_run(ledger.cube_store.under(None), asdict(summary))
    return summary


def _attempt(
    job: Job, stopwatch: Stopwatch, launcher: RayLauncher
) -> tuple[Passes, Manifest] | None:
    """Plan the job and carry it out. None if the cube has changed since the plan."""
    with stopwatch("plan"):
        output = Output.read(job)
        if output.store and not any(cube.complete for cube in output.cubes.values()):
            with wrong_output():
                back_off_if_held(output.store)
        plan = make_plan(job, output, launcher)
    if store := output.find_cube_to_repair(plan.manifest.fingerprint):
        with wrong_output(), lease(store) as held:
            repair_cube(held)
        return None
    from raycd.engine.passes import (  # it loads torch, so Ray starts first
        Passes,
        check_local_paths,
    )

    def make_passes(plan: Plan) -> Passes:
        tally = Tally(plan.pipeline, int(plan.work.blocks_left.sum()))
        return Passes(plan, launcher, stopwatch, tally)

    for note in plan.pipeline.stack.notes:
        log.info("%s", note)
    assert plan.ledger
    if plan.ledger.replaces_orphan and not job.overwrite:
        raise JobError(
            f"zarr.json of {plan.ledger.store.url} is missing or damaged, and the stored results "
            "do not match this job's settings and scenes. Run the job that made the cube to "
            "restore it, or replace it with --overwrite."
        )
    versions, fingerprint = output.versions, plan.manifest.fingerprint
    if plan.ledger.is_current and (not versions or output.latest == fingerprint):
        return make_passes(plan), plan.ledger.new

    if plan.work.left.any():
        check_local_paths(plan, launcher)
        if cost := second_try(plan):
            cost.warn()
    with ExitStack() as stack:
        with wrong_output():
            held = stack.enter_context(lease(plan.ledger.cube_store))
        if read_manifest(held) != plan.ledger.old:
            return None
        passes = make_passes(plan.under(held))
        manifest = _update(passes)
        if versions and not passes.tally.failures:
            if versions.latest() in (output.latest, fingerprint):
                versions.point_to(fingerprint, held)
            else:
                log.warning("Another run has made its cube the latest meanwhile, and that stays.")
    return passes, manifest


def _update(passes: Passes) -> Manifest:
    plan, ledger = passes.plan, passes.plan.ledger
    assert ledger
    if ledger.is_current:
        return ledger.new
    store_inventory = partial(write_inventory, ledger.store, ledger.old, ledger.new, plan.pipeline)
    if is_continued := ledger.old and ledger.old.fingerprint == ledger.new.fingerprint:
        store_inventory()  # before any manifest that needs it
    ledger.begin(plan.variables, plan.covered)
    dates, steps = plan.pipeline.stack.dates, ledger.modified_steps
    noted = {*steps, *(step + 1 for step in steps)}
    story.note_sources(ledger.store, {n: [one.scene for one in dates[n].scenes] for n in noted})
    if not is_continued:
        store_inventory()
    if plan.work.left.any():
        passes.run_all(ledger)
    if failures := passes.tally.failures:
        return ledger.end(failures)
    return ledger.publish(plan.variables, plan.covered)


def _summary(passes: Passes, manifest: Manifest) -> Summary:
    plan, left = passes.plan, passes.plan.work.blocks_left
    assert plan.ledger
    failures, dates = passes.tally.failures, plan.pipeline.stack.dates
    failed = sum(failure.blocks for failure in failures)
    return Summary(
        output=plan.ledger.store.url,
        complete=not failures,
        engine=plan.pool_spec.engine,
        workers=passes.workers,
        blocks_total=left.size,
        blocks_computed=int(left.sum()) - failed,
        blocks_skipped=int((~left).sum()),
        blocks_empty=int((~in_blocks(plan.covered, plan.work.block // plan.work.chunk)).sum()),
        blocks_failed=failed,
        failures=tuple(failures),
        exclude=exclusion(plan.manifest, failures),
        shifts={
            str(dates[n].day): ShiftSummary.from_tiles(passes.shifts[n])
            for n in sorted(passes.shifts)
        },
        suspect_dates=find_suspect_shares(manifest, passes.suspect_dates),
        outlier_dates=dict(sorted(passes.suspect_dates.items())),
        seconds={stage: round(seconds, 3) for stage, seconds in passes.stopwatch.take().items()},
    )
