"""What a worker loads once, and shares between its tasks."""

from __future__ import annotations

import threading
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import numpy as np

from raycd.core.box import Box
from raycd.core.cancellation import CancellationToken
from raycd.core.cuda import prepare_cuda
from raycd.core.device import GPU_BATCH_PIXELS, Device
from raycd.core.stopwatch import Stopwatch
from raycd.core.threads import MapFunction, create_thread_pool, set_torch_threads
from raycd.inference.compilation import compile_function
from raycd.pipeline.alignment.matchers import LoadedMatchers
from raycd.pipeline.alignment.records import AlignmentRecords
from raycd.pipeline.alignment.search import PoseSearch
from raycd.pipeline.alignment.spec import Alignment
from raycd.pipeline.alignment.tracker import AlignmentContext
from raycd.pipeline.decode import ImageLoader
from raycd.pipeline.detection import DetectionRuntime
from raycd.pipeline.records import RecordStore
from raycd.pipeline.spec import Pipeline


class WorkerContext:
    def __init__(
        self,
        pipeline: Pipeline,
        device: Device,
        store: RecordStore,
        read_ahead: int,
        stage_depth: int,
    ) -> None:
        """
        Args:
            pipeline: The job.
            device: Where to compute.
            store: Holds the records of alignment and calibration.
            read_ahead: How many dates are decoded ahead.
            stage_depth: How many more dates are aligned and calibrated ahead of detection.
        """
        self.pipeline, self.device, self.store = pipeline, device, store
        self.read_ahead, self.stage_depth = read_ahead, stage_depth
        self.stopwatch, self.cancellation = Stopwatch(), CancellationToken()
        self.device_lock = threading.Lock()  # one task computes while the others decode
        self._exit_stack = ExitStack()
        with self.stopwatch("load"):
            self._detector = pipeline.recipe.load(device)
        if device.kind == "cuda":
            self._exit_stack.enter_context(prepare_cuda(device))
        self._detector_lock = threading.Lock()
        calibration = pipeline.recipe.calibration
        self._prepare = (
            compile_function(calibration.prepare, "Calibration", device.compile)
            if calibration
            else None
        )
        self.batch_limit: int | None = None  # windows, once the device has run out of memory

        is_parallel = device.kind == "cpu" and device.threads > 1
        # With one queue, preparing the next date would wait until this one has been detected.
        self._pools = [
            create_thread_pool(device.threads, f"raycd-{name}")
            for name in ("prepare", "detect")
            if is_parallel
        ]
        self._map: MapFunction = self._pools[0].map if is_parallel else map
        alignment = pipeline.alignment
        stack = alignment.stack if alignment else pipeline.stack
        reference = alignment.reference if alignment else None
        self.loader = ImageLoader(
            stack, device, reference, self._map, self.stopwatch, self.cancellation
        )
        self._aoi_reader = pipeline.crop.stack.reader()
        self.alignment = self._make_alignment_context(alignment) if alignment else None

    def use_store(self, store: RecordStore) -> None:
        """Switch to other records, between tasks."""
        self.store = store
        if self.alignment:
            self.alignment.records.close()
            records = AlignmentRecords(store, self.alignment.alignment)
            self.alignment = replace(self.alignment, records=records)

    @property
    def model_batch_size(self) -> int:
        return min(self._detector.batch_size, self.batch_limit or self._detector.batch_size)

    def limit_batches(self, window_count: int | None) -> None:
        """Limit the model's batches. Any limit also makes alignment take one tile at a time."""
        self.batch_limit = window_count
        if self.alignment and window_count:
            self.alignment = replace(self.alignment, batch_size=1)

    def get_aoi_mask(self, block: Box) -> np.ndarray | None:
        """Return which pixels of a block on the working grid are in the aoi, or None for all."""
        inside = self._aoi_reader.inside(self.pipeline.crop.to_cube(block))
        return None if inside is None or inside.all() else inside

    def get_runtime(self) -> DetectionRuntime:
        """Return how to run the detector, and set the calling thread's torch threads to match."""
        detector, recipe, device = self._detector, self.pipeline.recipe, self.device
        batch_size = history_batch_size = self.model_batch_size
        if device.kind == "cuda" and not self.batch_limit:
            history_batch_size *= max(GPU_BATCH_PIXELS // (batch_size * recipe.window**2), 1)
        # A compiled function, and a network that threads cannot share, divide each call instead.
        is_parallel = self._pools and (
            detector.is_thread_safe or not (recipe.neural or device.compile)
        )
        set_torch_threads(1 if is_parallel or device.kind == "cuda" else device.threads)
        lock = nullcontext() if detector.is_thread_safe else self._detector_lock
        return DetectionRuntime(
            detector, self._prepare, device.kind, batch_size, history_batch_size,
            self._pools[1].map if is_parallel else map, lock, self.cancellation,
        )  # fmt: skip

    def _make_alignment_context(self, alignment: Alignment) -> AlignmentContext:
        records = AlignmentRecords(self.store, alignment)
        search = PoseSearch(alignment.always_searches)
        context = AlignmentContext(alignment, records, search, None, self.cancellation)
        if spec := alignment.matchers:  # one tile at a time, on all the cores
            matchers = LoadedMatchers(spec, self.device.kind, self.cancellation.record_progress)
            return replace(context, matchers=matchers)
        return replace(
            context, map_batches=self._map, batch_size=1 if self.device.kind == "cpu" else None
        )

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(cancel_futures=True)
        if self.alignment:
            self.alignment.records.close()
        self.loader.close()
        self._aoi_reader.close()
        self._exit_stack.close()
