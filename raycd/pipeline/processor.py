"""Runs the three kinds of task on a loaded pipeline, and recovers from running out of memory."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import batched, chain

import numpy as np
import torch

from raycd.core.box import Box
from raycd.core.cuda import is_out_of_memory
from raycd.core.errors import JobError, ReadError
from raycd.core.heap import trim_heap
from raycd.core.image import NO_DATA
from raycd.core.prefetch import prefetch
from raycd.core.threads import create_thread_pool, set_torch_threads
from raycd.cube.schema import LAYERS, Layers, layer_names
from raycd.pipeline.alignment.records import LostRecordError
from raycd.pipeline.alignment.summary import ShiftSummary
from raycd.pipeline.alignment.tiles import Tile
from raycd.pipeline.alignment.tracker import TileTracker
from raycd.pipeline.block_task import TaskFindings, process_block
from raycd.pipeline.calibration import CellCalibrator
from raycd.pipeline.calibration_field import Cell, CellFits
from raycd.pipeline.context import WorkerContext
from raycd.pipeline.decode import Atlas, ImageSource
from raycd.pipeline.resample import SOURCE_HALO, clip_boxes
from raycd.pipeline.spec import Pipeline

MAX_BUFFERED_PIXELS = 2**28  # of the steps whose layers wait for the other parts of their block
MIN_TRIMMED_PIXELS = 2**23  # a smaller block gains more from reusing the heap
_ALIGNMENT_MEMORY_MESSAGE = (
    "The device ran out of memory with one tile of alignment or calibration at a time. "
    "Use a device with more free memory, or --device cpu."
)

log = logging.getLogger("raycd")

type GetLayers = Callable[[], Layers]  # it waits for the download, and any thread may call it


class Processor:
    """Threads may share it."""

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self._max_side: int | None = None  # of a block, once the device has run out of memory

    def process_block(
        self, block: Box, steps: range, fits: Mapping[Cell, CellFits] | None, findings: TaskFindings
    ) -> Iterator[tuple[int, GetLayers]]:
        """Yield the layers of a block of the cube, computed in smaller parts if need be."""
        block = self.context.pipeline.crop.to_grid(block)
        inside_aoi = self.context.get_aoi_mask(block)

        def get_masked_layers(get_layers: GetLayers) -> Layers:
            if inside_aoi is None:
                return get_layers()
            blank = make_blank_layers(self.context.pipeline, block)
            return {n: np.where(inside_aoi, layer, blank[n]) for n, layer in get_layers().items()}

        lost_records: set[str] = set()
        while steps:
            try:
                for step, get_layers in self._process_parts(block, steps, fits, findings):
                    yield step, partial(get_masked_layers, get_layers)
                    del get_layers
                    steps = range(step + 1, steps.stop)
                if block.area >= MIN_TRIMMED_PIXELS:
                    trim_heap()
                return
            except LostRecordError as error:  # the next attempt aligns that date again
                if str(error) in lost_records:
                    raise
                lost_records.add(str(error))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._reduce_memory(block)
            _release_memory()

    def align_tiles(self, tiles: Sequence[Tile]) -> Iterator[list[tuple[int, ShiftSummary]]]:
        """Align the dates that the tiles' records lack, and yield the shifts of each."""
        try:
            yield from self._align_together(tiles)
            return
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if len(tiles) == 1:
                raise JobError(_ALIGNMENT_MEMORY_MESSAGE) from None
        _release_memory()
        for tile in tiles:
            yield from self.align_tiles([tile])

    def calibrate_cell(self, cell: Cell) -> CellFits:
        """Fit the dates that the cell's record lacks. The cell's tiles must have been aligned."""
        while True:
            try:
                return self._calibrate_cell(cell)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if not (alignment := self.context.alignment) or alignment.batch_size == 1:
                    raise JobError(_ALIGNMENT_MEMORY_MESSAGE) from None
                self.context.limit_batches(self.context.model_batch_size)
            _release_memory()

    def close(self) -> None:
        self.context.close()

    def _align_together(self, tiles: Sequence[Tile]) -> Iterator[list[tuple[int, ShiftSummary]]]:
        context, alignment = self.context, self.context.alignment
        assert alignment
        tracker = TileTracker.from_tiles(alignment, tiles, context.pipeline.step_count)

        def load_date(date: int) -> Atlas:
            box = tracker.get_pending_box(date)
            assert box
            box = box.grown(alignment.alignment.max_shift + SOURCE_HALO)
            box = Box(*clip_boxes(np.array(box), context.pipeline.shape).tolist())
            return Atlas.from_image(
                context.loader.finish_loading(context.loader.start_loading(date, box))
            )

        with ExitStack() as stack:
            stack.callback(alignment.records.flush)
            for date, source in self._prefetch_sources(stack, load_date, tracker.dates):
                with context.stopwatch("align"):
                    shifts = tracker.align_until(source, date + 1)
                yield shifts

    def _calibrate_cell(self, cell: Cell) -> CellFits:
        context, pipeline = self.context, self.context.pipeline
        calibrator = CellCalibrator(pipeline, context.alignment, context.store, cell)
        blank_source, tracker = ImageSource(context.loader), None
        if context.alignment:
            tiles = pipeline.find_cell_tiles(cell)
            tracker = TileTracker.from_tiles(context.alignment, tiles, pipeline.step_count)

        def load_date(date: int) -> Atlas | None:
            is_aligned = not (tracker and tracker.get_pending_box(date))
            return calibrator.sampler.load_atlas(blank_source, date) if is_aligned else None

        with ExitStack() as stack:
            stack.callback(calibrator.save_fits)
            if context.alignment:
                stack.callback(context.alignment.records.flush)
            for date, source in self._prefetch_sources(stack, load_date, calibrator.dates):
                with context.stopwatch("survey"):
                    try:
                        if tracker:
                            tracker.align_until(source, date + 1)
                    except ReadError as error:
                        calibrator.fail_from(date, error)
                    calibrator.calibrate_until(source, date + 1)
                if calibrator.found.date_count > pipeline.step_count:
                    break
            calibrator.calibrate_until(blank_source, pipeline.step_count + 1)
        return calibrator.found

    def _prefetch_sources(
        self, stack: ExitStack, load_date: Callable[[int], Atlas | None], dates: Sequence[int]
    ) -> Iterator[tuple[int, ImageSource]]:
        """A date that cannot be read is not resident, so the stage that needs it gets the error."""
        context = self.context
        set_torch_threads(context.device.threads if context.pipeline.matchers else 1)
        depth = context.read_ahead + context.stage_depth
        executor = create_thread_pool(depth, "raycd-stage")
        stack.callback(executor.shutdown, cancel_futures=True)
        futures = prefetch(executor, load_date, dates, depth)
        if context.device.kind == "cuda":  # or one task's tensors could make another fail
            stack.enter_context(context.device_lock)
        for date, future in zip(dates, futures, strict=True):
            atlas = None if isinstance(future.exception(), ReadError) else future.result()
            yield date, ImageSource(context.loader, {date: atlas} if atlas else {})

    def _process_parts(
        self, block: Box, steps: range, fits: Mapping[Cell, CellFits] | None, findings: TaskFindings
    ) -> Iterator[tuple[int, GetLayers]]:
        if not self._max_side or max(block.shape) <= self._max_side:
            for step, pending in process_block(self.context, block, steps, fits, findings):
                yield step, pending.get_layers
                del pending
            return
        for tile in self.context.pipeline.find_tiles(block):  # or the parts would repeat them
            findings.shifts += chain.from_iterable(self.align_tiles([tile]))
        for run in batched(steps, max(MAX_BUFFERED_PIXELS // block.area, 1)):
            joined: dict[int, Layers] = {}
            for part in block.tiled((self._max_side, self._max_side)):
                part_steps = range(run[0], run[-1] + 1)
                for step, pending in process_block(self.context, part, part_steps, fits, findings):
                    if step not in joined:
                        blank = make_blank_layers(self.context.pipeline, block)
                        joined[step] = {name: layer.copy() for name, layer in blank.items()}
                    for name, layer in pending.get_layers().items():
                        joined[step][name][..., *part.within(block)] = layer
            yield from ((step, partial(dict, joined.pop(step))) for step in sorted(joined))

    def _reduce_memory(self, block: Box) -> None:
        """Shrink the batch, and once that is one window, the block."""
        context, window = self.context, self.context.pipeline.recipe.window
        side = min(max(block.shape), self._max_side or max(block.shape))
        if context.batch_limit != 1:
            context.limit_batches(max(context.model_batch_size // 2, 1))
        elif side > window:
            self._max_side = -(-side // 2)
            context.limit_batches(None)
        else:
            raise JobError(
                f"The device ran out of memory with one window of {window} px at a time. "
                "Reduce --window, or use a device with more memory."
            )
        log.warning(
            "The device ran out of memory. Continuing with batch_size=%d and parts of %d px.",
            context.model_batch_size, self._max_side or side,
        )  # fmt: skip


def _release_memory() -> None:
    gc.collect()  # futures and their exceptions hold a failed attempt's tensors in cycles
    torch.cuda.empty_cache()


def make_blank_layers(pipeline: Pipeline, block: Box) -> Layers:
    """Return the read-only layers of a step that has no imagery."""
    recipe, layers = pipeline.recipe, {}
    for name in layer_names(recipe.output, recipe.extras):
        channels = (recipe.channels,) * ("channel" in LAYERS[name].dimensions)
        fill = np.array(NO_DATA if name == "quality" else LAYERS[name].fill, LAYERS[name].dtype)
        layers[name] = np.broadcast_to(fill, (*channels, *block.shape))
    return layers
