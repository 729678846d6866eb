"""Aligns the dates that the records of some tiles lack, and stores the results."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from raycd.core.box import Box, get_bounding_box
from raycd.core.cancellation import CancellationToken
from raycd.core.threads import MapFunction
from raycd.pipeline.alignment.fields import ChainState, TileAlignment
from raycd.pipeline.alignment.matchers import LoadedMatchers
from raycd.pipeline.alignment.records import AlignmentRecords, RecordSeries
from raycd.pipeline.alignment.search import PoseSearch
from raycd.pipeline.alignment.spec import Alignment
from raycd.pipeline.alignment.summary import ShiftSummary
from raycd.pipeline.alignment.tile_aligner import TileAligner
from raycd.pipeline.alignment.tiles import Tile
from raycd.pipeline.decode import ImageSource
from raycd.pipeline.scene_index import REFERENCE

MAX_REBUILT_ANCHOR_DATES = 4  # later dates fill what these leave out


@dataclass(frozen=True)
class AlignmentContext:
    """What the trackers of one worker share."""

    alignment: Alignment
    records: AlignmentRecords
    search: PoseSearch
    matchers: LoadedMatchers | None
    cancellation: CancellationToken
    map_batches: MapFunction = map
    batch_size: int | None = 1  # tiles, or None for all


class TileTracker:
    """`dates` are those that any of the tiles lacks."""

    def __init__(
        self,
        context: AlignmentContext,
        all_series: Sequence[RecordSeries],
        last_date: int,
        is_sampling: bool = False,
    ) -> None:
        """See `TileAligner` for `is_sampling`."""
        self._context, self._pending = context, defaultdict(list)
        missing = context.records.find_missing(all_series, last_date)
        for series, dates in zip(all_series, missing, strict=True):
            for date in dates:
                self._pending[date].append(series)
        self.dates, self._next_index = sorted(self._pending), 0
        slots = {box: (s, index) for s in all_series for index, box in enumerate(s.boxes)}

        def get_alignment(box: Box, date: int) -> TileAlignment:
            series, index = slots[box]
            return context.records.get(series, date)[index]

        # Sites only have to agree with each other, so they need no reference image.
        has_reference = context.alignment.reference and not is_sampling
        self._first_state = ChainState((REFERENCE,), True) if has_reference else ChainState()
        self._aligner = TileAligner(
            context.alignment, context.search, context.matchers, get_alignment, is_sampling
        )

    @classmethod
    def from_tiles(
        cls, context: AlignmentContext, tiles: Sequence[Tile], last_date: int
    ) -> TileTracker:
        return cls(context, list(map(context.records.get_tile_series, tiles)), last_date)

    def get_pending_box(self, date: int) -> Box | None:
        """Return the pixels that aligning a date reads, or None if the records have it."""
        boxes = [box for series in self._pending.get(date, ()) for box in series.boxes]
        return get_bounding_box(boxes) if boxes else None

    def align_until(self, source: ImageSource, end: int) -> list[tuple[int, ShiftSummary]]:
        """Align the remaining dates before `end`, and return the date and shift of each tile."""
        summaries = []
        for date in self.dates[self._next_index : bisect.bisect_left(self.dates, end)]:
            for result in self._align_date(source, date):
                summaries.append((date, ShiftSummary.from_field(result.field, result.residual)))
            self._next_index += 1
        return summaries

    def _align_date(self, source: ImageSource, date: int) -> list[TileAlignment]:
        context = self._context

        @torch.no_grad()
        def align_batch(batch: Sequence[RecordSeries]) -> list[TileAlignment]:
            context.cancellation.record_progress()
            states = {
                box: state for series in batch for box, state in self._get_states(series, date)
            }
            results = self._aligner.align_date(source, date, states, date < self.dates[-1])
            remaining = iter(results)
            for series in batch:
                context.records.put(
                    series, date, list(itertools.islice(remaining, len(series.boxes)))
                )
            return results

        pending = self._pending[date]
        batches = list(itertools.batched(pending, context.batch_size or len(pending)))
        map_batches: MapFunction = context.map_batches if len(batches) > 1 else map
        return list(itertools.chain(*map_batches(align_batch, batches)))

    def _get_states(self, series: RecordSeries, date: int) -> list[tuple[Box, ChainState]]:
        dates = list(series.keys)
        if not (index := bisect.bisect_left(dates, date)):
            return [(box, self._first_state) for box in series.boxes]
        previous = self._context.records.get(series, dates[index - 1])
        return [
            (box, self._replace_expired_dates(result.state, series, position, dates[:index]))
            for position, (box, result) in enumerate(zip(series.boxes, previous, strict=True))
        ]

    def _replace_expired_dates(
        self, state: ChainState, series: RecordSeries, position: int, earlier_dates: list[int]
    ) -> ChainState:
        """Rebuild an anchor from the remaining dates whose stored fields lead to its geometry."""
        scenes, box = self._context.alignment.scenes, series.boxes[position]

        def keep_live(date: int | None) -> int | None:
            return None if date is None or scenes.is_expired(date, box) else date

        def is_locked(date: int) -> bool:
            result = self._context.records.get(series, date)[position]
            return date == result.state.latest_locked or date in result.state.anchors

        anchors = state.anchors
        if any(scenes.is_expired(date, box) for date in anchors):
            live = (date for date in earlier_dates if not scenes.is_expired(date, box))
            locked = itertools.islice(filter(is_locked, live), MAX_REBUILT_ANCHOR_DATES)
            anchors = tuple(
                sorted({*(n for n in anchors if not scenes.is_expired(n, box)), *locked})
            )
        if not anchors:
            return ChainState()
        return ChainState(
            anchors,
            state.is_confirmed,
            keep_live(state.latest_locked),
            keep_live(state.latest_unlocked),
        )
