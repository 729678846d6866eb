"""The task function: takes one block through every stage, date after date."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from raycd.core.box import Box, get_bounding_box
from raycd.core.prefetch import prefetch
from raycd.core.threads import create_thread_pool
from raycd.core.transfer import Transfer
from raycd.pipeline.alignment.summary import ShiftSummary
from raycd.pipeline.alignment.tracker import TileTracker
from raycd.pipeline.calibration import CellCalibrator
from raycd.pipeline.calibration_field import Cell, CellFits
from raycd.pipeline.context import WorkerContext
from raycd.pipeline.decode import Atlas, ImageSource
from raycd.pipeline.detection import BlockDetector
from raycd.pipeline.quantise import PendingLayers
from raycd.pipeline.resample import SOURCE_HALO, clip_boxes
from raycd.sources.decoded import DecodedDate


@dataclass
class TaskFindings:
    """What a task found besides its layers, for the run's summary."""

    shifts: deque[tuple[int, ShiftSummary]] = field(default_factory=deque)  # by date, for each tile
    fits: dict[Cell, CellFits] = field(default_factory=dict)


def process_block(
    context: WorkerContext,
    block: Box,
    steps: range,
    fits: Mapping[Cell, CellFits] | None,
    findings: TaskFindings,
) -> Iterator[tuple[int, PendingLayers]]:
    """Yield the block's layers for each of `steps` that has imagery near it.

    The task aligns whichever tiles and dates the cube's records lack, from the pixels that it has
    decoded anyway. If `fits` is None, it calibrates the block's cells in the same way.
    """
    pipeline = context.pipeline
    area = pipeline.windows.add_halo(block)
    if not (dates := [step + 1 for step in steps if pipeline.scenes.touches(step + 1, area)]):
        return
    with ExitStack() as stack:
        task = _BlockTask(context, block, dates, fits, findings, stack)
        uploads = task.start_stage(
            task.decode_date, task.dates, context.read_ahead, max(context.read_ahead, 1)
        )
        stack.enter_context(context.device_lock)
        detector = task.make_detector()
        aligned = task.chain_stage(task.align_date, uploads, max(context.stage_depth - 1, 0))
        calibrated = task.chain_stage(task.calibrate_date, aligned, min(context.stage_depth, 1))
        for date in task.dates:
            source = next(calibrated).result()
            with context.stopwatch("detect"):
                layers = detector.detect(source, date, date < dates[-1]) if date in dates else None
                if date == task.history_date:
                    detector.remember(source, date)
            del source  # so that the next date has room
            if layers:
                yield date - 1, layers
            del layers


class _BlockTask:
    def __init__(
        self,
        context: WorkerContext,
        block: Box,
        dates: list[int],
        fits: Mapping[Cell, CellFits] | None,
        findings: TaskFindings,
        stack: ExitStack,
    ) -> None:
        pipeline = context.pipeline
        self._context, self._block, self._findings, self._stack = context, block, findings, stack
        self._area = pipeline.windows.add_halo(block)
        cells = pipeline.find_cells(block) if fits is None else []
        self._tracker = None
        if context.alignment:
            tiles = {
                *pipeline.find_tiles(block),
                *(t for c in cells for t in pipeline.find_cell_tiles(c)),
            }
            self._tracker = TileTracker.from_tiles(context.alignment, sorted(tiles), dates[-1])
            stack.callback(context.alignment.records.flush)
        self._calibrators = {
            c: CellCalibrator(pipeline, context.alignment, context.store, c) for c in cells
        }
        for cell, calibrator in self._calibrators.items():
            findings.fits[cell] = calibrator.found
            stack.callback(calibrator.save_fits)
        self._fits = findings.fits if fits is None else fits

        # A history of one date is prefetched like the rest. A longer one is read backwards.
        history = [
            n
            for n in pipeline.pairing.get_history_dates(dates[0])
            if pipeline.scenes.touches(n, self._area)
        ]
        is_adjacent = len(history) == 1 and (
            pipeline.pairing.baseline is None or history[0] == dates[0] - 1
        )
        self._first_date = history[0] if is_adjacent else dates[0]
        self.history_date = history[0] if is_adjacent else None
        others = [*(self._tracker.dates if self._tracker else ())]
        others += [date for calibrator in self._calibrators.values() for date in calibrator.dates]
        self.dates = sorted(
            {self._first_date, *dates, *(n for n in others if self._first_date < n < dates[-1])}
        )

    def start_stage[A, R](
        self, function: Callable[[A], R], arguments: Iterable[A], depth: int, thread_count: int = 1
    ) -> Iterator[Future[R]]:
        executor = create_thread_pool(thread_count, "raycd-stage")
        self._stack.callback(executor.shutdown, cancel_futures=True)
        return prefetch(executor, function, arguments, depth)

    def chain_stage[A, R](
        self, function: Callable[[int, A], R], inputs: Iterator[Future[A]], depth: int
    ) -> Iterator[Future[R]]:
        """Call `function` on each date in order, in a thread of its own, until a date fails."""
        errors: list[BaseException] = []
        dates = iter(self.dates)

        def run_date(future: Future[A]) -> R:
            try:
                if errors:
                    raise errors[0]
                return function(next(dates), future.result())
            except BaseException as error:
                errors.append(error)
                raise

        self._stack.callback(errors.clear)  # a traceback holds the tensors of its frames
        return self.start_stage(run_date, inputs, depth)

    def make_detector(self) -> BlockDetector:
        """Catch up with the dates before the first, and rebuild the history from them."""
        context, source = self._context, ImageSource(self._context.loader)
        self._align_until(source, self._first_date)
        self._calibrate_until(source, self._first_date)
        get_field = context.alignment.records.get_field if context.alignment else None
        detector = BlockDetector(
            context.pipeline,
            context.get_runtime(),
            self._block,
            self._find_needed_pixels(),
            get_field,
            self._fits,
        )
        if self.history_date is None:
            with context.stopwatch("detect"):
                detector.rebuild_history(source, self._first_date)
        return detector

    def decode_date(self, date: int) -> Transfer[DecodedDate]:
        return self._context.loader.start_loading(date, self._get_source_box(date))

    def align_date(self, date: int, upload: Transfer[DecodedDate]) -> ImageSource:
        loader = self._context.loader
        source = ImageSource(loader, {date: Atlas.from_image(loader.finish_loading(upload))})
        self._align_until(source, date + 1)
        return source

    def calibrate_date(self, date: int, source: ImageSource) -> ImageSource:
        self._calibrate_until(source, date + 1)
        return source

    def _find_needed_pixels(self) -> np.ndarray | None:
        """Return the whole windows that touch the aoi, so that its edge alters no result."""
        if (inside := self._context.get_aoi_mask(self._block)) is None:
            return None
        needed = np.zeros(self._area.shape, bool)
        for window in self._context.pipeline.windows.get_windows(self._block):
            if inside[(window & self._block).within(self._block)].any():
                needed[window.within(self._area)] = True
        return needed

    def _align_until(self, source: ImageSource, end: int) -> None:
        if self._tracker:
            with self._context.stopwatch("align"):
                self._findings.shifts += self._tracker.align_until(source, end)

    def _calibrate_until(self, source: ImageSource, end: int) -> None:
        for calibrator in self._calibrators.values():
            with self._context.stopwatch("survey"):
                calibrator.calibrate_until(source, end)

    def _get_source_box(self, date: int) -> Box:
        """Return the pixels that all the stages need of a date, as far as that is known."""
        alignment, box = self._context.alignment, self._area
        if alignment and self._tracker:
            if pending := self._tracker.get_pending_box(date):
                box = get_bounding_box(
                    [box.grown(alignment.alignment.max_shift + SOURCE_HALO), pending]
                )
            elif (shift := alignment.records.get_field(date, box).shift).any():
                low, high = np.floor(shift.min((1, 2))[::-1]), np.ceil(shift.max((1, 2))[::-1])
                box = Box(*(box + np.r_[low, high]).astype(int).tolist()).grown(SOURCE_HALO)
        return Box(*clip_boxes(np.array(box), self._context.pipeline.shape).tolist())
