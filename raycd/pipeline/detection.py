"""Takes the windows of one block through resampling, history, inference and blending.

Each batch of windows has its own history, and goes through all the steps before the next. On a
CPU a batch fits the cache. On a GPU it is a large part of the block.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raycd.core.box import Box, get_bounding_box
from raycd.core.cancellation import CancellationToken
from raycd.core.tensors import DeviceImage, allocate_tensor, may_contain
from raycd.core.threads import MapFunction
from raycd.core.transfer import upload_arrays
from raycd.detectors.protocol import DateStatus, Detector
from raycd.inference.blending import WindowLayout
from raycd.inference.sliding_window import SlidingWindowInferer, make_seeds
from raycd.pipeline.alignment.fields import ShiftField
from raycd.pipeline.calibration_field import Cell, CellFits, interpolate_fits
from raycd.pipeline.decode import ImageSource
from raycd.pipeline.history import NO_GAP, Observation, WindowHistory
from raycd.pipeline.observations import DAY_ORIGIN
from raycd.pipeline.observe import (
    BatchPlan,
    Footprints,
    add_statuses,
    expand_geometry,
    locate_batch,
    plan_batches,
    resample_batch,
)
from raycd.pipeline.quantise import PendingLayers, quantise_layers
from raycd.pipeline.spec import Pipeline

# What a user's model gets where neither date has data. With 0, a band ratio would be NaN.
UNSEEN_VALUE = 0.1
# Older observations count only from this many of the dates whose scenes touch a window, so that a
# cloudy area does not make a new date read the whole archive.
RING_DATE_COUNT = 16


@dataclass(frozen=True)
class DetectionRuntime:
    """How a worker runs its detector."""

    detector: Detector
    prepare: Callable[[Tensor, Tensor], Tensor] | None  # see `Calibration.prepare`
    device: str
    model_batch_size: int  # windows
    history_batch_size: int  # a multiple of that
    map_batches: MapFunction
    detector_lock: AbstractContextManager[object]
    cancellation: CancellationToken


@dataclass(frozen=True)
class _Batch:
    boxes: np.ndarray  # (window, 4)
    layout: WindowLayout
    history: WindowHistory
    inferer: SlidingWindowInferer


@dataclass(frozen=True)
class _ResidentDate:
    """All that the batches need of one date, on the device."""

    index: int
    image: DeviceImage
    plans: Mapping[int, BatchPlan]  # by batch
    excluded: Tensor | None  # see `resample_batch`


class BlockDetector:
    """Start the history with `remember` or `rebuild_history`, and then `detect` each date."""

    def __init__(
        self,
        pipeline: Pipeline,
        runtime: DetectionRuntime,
        block: Box,
        inside_aoi: np.ndarray | None,
        get_field: Callable[[int, Box], ShiftField] | None,
        fits: Mapping[Cell, CellFits],
    ) -> None:
        """`inside_aoi` is bool (y, x) on the block with its halo."""
        self._pipeline, self._runtime, self._block = pipeline, runtime, block
        self._get_field, self._fits = get_field, fits
        self._area, recipe = pipeline.windows.add_halo(block), pipeline.recipe
        windows = pipeline.windows.get_windows(block)
        batches = list(itertools.batched(windows, runtime.history_batch_size))
        layouts = [WindowLayout.from_windows(pipeline.windows, b, self._area) for b in batches]
        outside = None if inside_aoi is None or inside_aoi.all() else (~inside_aoi).view(np.uint8)
        layouts, self._outside_aoi = upload_arrays([layouts, outside], runtime.device)
        self._windows, self._batches = np.array(windows), []
        for boxes, layout in zip(batches, layouts, strict=True):
            fill_value = 0 if recipe.calibration else UNSEEN_VALUE
            history = WindowHistory(fill_value, pipeline.history_depth, len(pipeline.stack.bands))
            inferer = SlidingWindowInferer(
                runtime.detector, recipe, runtime.model_batch_size, runtime.cancellation,
                runtime.detector_lock,
            )  # fmt: skip
            self._batches.append(_Batch(np.array(boxes), layout, history, inferer))
        self._device = layouts[0].origins.device
        self._blended = allocate_tensor(
            (recipe.channels, *self._area.shape), torch.float32, self._device
        )

    @torch.no_grad()
    def detect(self, source: ImageSource, date: int, has_next: bool) -> PendingLayers:
        """Compare a date with the history, and with `has_next` add it to that."""
        pipeline, recipe = self._pipeline, self._pipeline.recipe
        is_remembered = has_next and pipeline.pairing.is_remembered(date)
        resident, shape = self._load_date(source, date), self._area.shape
        shape = shape[0] + 1, shape[1]  # see `WindowLayout.write_cores`
        quality = allocate_tensor(shape, torch.uint8, self._device)
        gap = allocate_tensor(shape, torch.int16, self._device)

        @torch.no_grad()
        def detect_batch(index: int) -> Tensor | None:
            batch, plan = self._batches[index], resident.plans[index]
            if plan.is_restarted is not None:
                batch.history.forget_windows(plan.is_restarted)
            observation = self._observe(resident, index)
            if not isinstance(observation, Observation):
                batch.layout.write_cores(quality, observation)
                batch.layout.write_cores(gap, NO_GAP)
                return None
            pairing, fit = pipeline.pairing, plan.fit
            comparison = batch.history.compare(
                observation, pairing.get_oldest_day(date), is_remembered, plan.ring_days
            )
            if recipe.seeded:
                fit = make_seeds(pipeline.stack.dates[date].day, batch.boxes)
            output = batch.inferer.infer_windows(comparison.pair, fit)
            if is_remembered:
                batch.history.remember(observation, comparison.pair.after)
            batch.layout.write_cores(quality, comparison.quality)
            batch.layout.write_cores(gap, comparison.gap)
            return output

        outputs = self._runtime.map_batches(detect_batch, range(len(self._batches)))
        self._blended.zero_()
        for batch, output in zip(self._batches, outputs, strict=True):
            if output is not None:  # in the order of the grid, so that a CPU always rounds alike
                batch.layout.accumulate(self._blended, output)
        own = self._block.within(self._area)
        layers = self._blended[:, *own], quality[own], gap[own]
        return quantise_layers(*layers, self._block, recipe, self._runtime.map_batches)

    def remember(self, source: ImageSource, date: int) -> None:
        """Add the first date to the history."""
        resident = self._load_date(source, date)
        oldest_day = self._pipeline.pairing.get_oldest_day(date)

        @torch.no_grad()
        def remember_batch(index: int) -> None:
            batch, observation = self._batches[index], self._observe(resident, index)
            if isinstance(observation, Observation):
                batch.history.append(observation, oldest_day)

        list(self._runtime.map_batches(remember_batch, range(len(self._batches))))

    def rebuild_history(self, source: ImageSource, date: int) -> None:
        """Build the history of `date` by reading backwards, and only what can still add to it."""
        pipeline, ring_days = self._pipeline, self._get_ring_days(date)
        is_closed = np.zeros(len(self._windows), bool)  # a later date restarted the history
        for earlier in reversed(pipeline.pairing.get_history_dates(date)):
            if not pipeline.scenes.touches(earlier, self._area):
                continue
            is_ring_date: list[Tensor | None] = [None] * len(self._batches)
            if ring_days is not None:
                (flags,) = upload_arrays(
                    [ring_days <= pipeline.pairing.days[earlier] + DAY_ORIGIN], self._runtime.device
                )
                is_ring_date = list(flags.split(self._runtime.history_batch_size))
            pairs = zip(self._batches, is_ring_date, strict=True)
            missing = dict(enumerate(batch.history.find_missing(flags) for batch, flags in pairs))
            if not (missing := _drop_empty_masks(missing)):
                break
            statuses = np.where(is_closed, DateStatus.REJECTED, self._get_statuses(earlier))
            if (statuses != DateStatus.REJECTED).any():
                self._prepend_date(source, earlier, missing, is_ring_date, statuses)
            is_closed |= statuses == DateStatus.RESTARTED
        for batch in self._batches:
            batch.history.finish_rebuilding()

    def _prepend_date(
        self,
        source: ImageSource,
        date: int,
        missing: Mapping[int, Tensor | None],
        is_ring_date: list[Tensor | None],
        statuses: np.ndarray,
    ) -> None:
        if any(batch.history.image is not None for batch in self._batches):
            masks = self._load_date(source, date, list(missing), statuses, is_mask_only=True)
            useful = {}
            for index, mask in missing.items():
                plan, size = masks.plans[index], self._pipeline.recipe.window
                _, quality = resample_batch(masks.image, plan, masks.excluded, size)
                clear = None if quality is None else ~quality.bool()
                useful[index] = mask if clear is None else clear if mask is None else clear & mask
            if not (missing := _drop_empty_masks(useful)):
                return
        resident = self._load_date(source, date, list(missing), statuses)

        @torch.no_grad()
        def prepend_batch(index: int) -> None:
            if isinstance(observation := self._observe(resident, index), Observation):
                self._batches[index].history.prepend(observation, is_ring_date[index])

        list(self._runtime.map_batches(prepend_batch, missing))

    def _load_date(
        self,
        source: ImageSource,
        date: int,
        indexes: list[int] | None = None,
        statuses: np.ndarray | None = None,
        is_mask_only: bool = False,
    ) -> _ResidentDate:
        """Plan the batches at `indexes`, by default all, and upload the plans in one copy."""
        pipeline, fits, footprints = self._pipeline, None, None
        if pipeline.recipe.calibration:
            fits = interpolate_fits(pipeline.cells, self._fits, date, self._windows)
        field = self._get_field(date, self._area) if self._get_field else None
        if field:
            # The plan lists the chunks with pixels before any shift is known, so none may leave.
            footprints = Footprints.from_boxes(
                pipeline.scenes.get_footprints(date, self._area), self._area
            )
        batches, ring_days = [batch.boxes for batch in self._batches], self._get_ring_days(date)
        plans = plan_batches(pipeline, date, self._area, batches, field, fits, ring_days)
        if (statuses := self._get_statuses(date, fits) if statuses is None else statuses).any():
            parts = np.split(statuses, np.cumsum([len(boxes) for boxes in batches])[:-1])
            is_remembered = pipeline.pairing.is_remembered(date)
            plans = [add_statuses(*pair, is_remembered) for pair in zip(plans, parts, strict=True)]
        indexes = indexes or list(range(len(plans)))
        box = get_bounding_box(np.concatenate([plans[n].resampling.source_boxes for n in indexes]))
        image = source.loader.load_mask(date, box) if is_mask_only else source.find_image(date, box)
        located = [locate_batch(plans[index], image) for index in indexes]
        located, footprints = upload_arrays([located, footprints], self._runtime.device)
        excluded = self._outside_aoi
        if footprints:
            excluded = (
                footprints.rasterise() if excluded is None else footprints.rasterise() | excluded
            )
        return _ResidentDate(date, image, dict(zip(indexes, located, strict=True)), excluded)

    def _get_statuses(self, date: int, fits: np.ndarray | None = None) -> np.ndarray:
        """Return each window's `DateStatus`. `fits` saves interpolating them again."""
        pipeline = self._pipeline
        if not (calibration := pipeline.recipe.calibration):
            return np.full(len(self._windows), DateStatus.ACCEPTED)
        if fits is None:
            fits = interpolate_fits(pipeline.cells, self._fits, date, self._windows)
        statuses = calibration.get_status(fits, len(pipeline.stack.bands))
        if statuses.any():  # a block that the date misses skips it, so every such window must
            statuses[~pipeline.scenes.touches_each(date, self._windows)] = DateStatus.ACCEPTED
        return statuses

    def _observe(self, date: _ResidentDate, index: int) -> Observation | Tensor:
        """Return a batch's observation, or only its quality if it is known to be all masked."""
        self._runtime.cancellation.record_progress()
        plan, size = date.plans[index], self._pipeline.recipe.window
        pixels, quality = resample_batch(date.image, plan, date.excluded, size)
        if quality is not None and not may_contain(~quality.bool()):
            return quality
        if self._runtime.prepare:
            pixels = self._runtime.prepare(pixels, plan.fit)
        day = self._pipeline.pairing.days[date.index]
        return Observation(pixels, quality, day, expand_geometry(plan, size))

    def _get_ring_days(self, date: int) -> np.ndarray | None:
        """Return int16 (window,): the oldest day whose observations count for `date`."""
        pipeline, pairing = self._pipeline, self._pipeline.pairing
        if pipeline.history_depth == 1:
            return None
        days = np.full(len(self._windows), pairing.get_oldest_day(date))
        counts = np.zeros(len(self._windows), int)
        for earlier in reversed(pairing.get_history_dates(date)):
            touches = pipeline.scenes.touches_each(earlier, self._windows)
            counts += touches
            days[touches & (counts == RING_DATE_COUNT)] = pairing.days[earlier]
            if counts.min() >= RING_DATE_COUNT:
                break
        return (days + DAY_ORIGIN).astype(np.int16)


def _drop_empty_masks(masks: Mapping[int, Tensor | None]) -> dict[int, Tensor | None]:
    """Keep the masks that are true anywhere, as None is, at the cost of one synchronisation."""
    maxima = {n: mask.view(torch.uint8).amax() for n, mask in masks.items() if mask is not None}
    flags = torch.stack([*maxima.values()]).tolist() if maxima else []
    empty = {index for index, flag in zip(maxima, flags, strict=True) if not flag}
    return {index: mask for index, mask in masks.items() if index not in empty}
