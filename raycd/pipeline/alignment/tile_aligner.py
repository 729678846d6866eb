"""Brings the dates of tiles onto one reference geometry, in order and without drift.

Each step runs on the batch of tiles that needs it. Most dates need only the first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from raycd.aligners.protocol import RELIABLE, SPACING, FeatureMap, Flow, Reference
from raycd.aligners.sparse_tie_points import has_enough_points
from raycd.core.box import Box
from raycd.pipeline.alignment.anchors import Anchor, TileFeatures, join_anchors, join_feature_maps
from raycd.pipeline.alignment.fields import ChainState, ShiftField, TileAlignment
from raycd.pipeline.alignment.inputs import get_aligner
from raycd.pipeline.alignment.matchers import LoadedMatchers
from raycd.pipeline.alignment.matching import (
    Coverage,
    get_reliable_fraction,
    make_unmatched_flow,
    match_offsets,
    match_tiles,
)
from raycd.pipeline.alignment.neighbours import find_neighbour_offset
from raycd.pipeline.alignment.refinement import FlowRefinement
from raycd.pipeline.alignment.search import PoseSearch
from raycd.pipeline.alignment.spec import Alignment
from raycd.pipeline.alignment.tiles import get_node_box
from raycd.pipeline.alignment.views import WindowViews
from raycd.pipeline.calibration_field import CellGrid
from raycd.pipeline.decode import ImageSource
from raycd.pipeline.scene_index import REFERENCE

# Reliable fractions of the matchable ground, under which the latest date is tried, then the search.
WELL_MATCHED_FRACTION, LOCKED_FRACTION = 0.85, 0.3
STEEP_RANGE = 12  # px by which a field varies over its tile
MIN_NEW_FRACTION = 0.05  # of a tile: less new ground than this does not extend the anchor
MIN_LATEST_FRACTION = 0.25  # of a tile: a date that shows less does not replace an older one


@dataclass
class _Attempt:
    """One tile on the date that is being aligned."""

    box: Box
    state: ChainState
    moving: FeatureMap | None  # None if sparse tie points sufficed
    anchor: Anchor | None
    flow: Flow
    coverage: Coverage
    reference_date: int | None = None  # set where the flow does not lead to the anchor
    used_earlier_date: bool = False

    def is_reliable_below(self, fraction: float) -> bool:
        return get_reliable_fraction(self.flow) <= fraction * self.coverage.matchable


class TileAligner:
    """Threads may share it if they work on different tiles."""

    def __init__(
        self,
        alignment: Alignment,
        search: PoseSearch,
        matchers: LoadedMatchers | None,
        get_alignment: Callable[[Box, int], TileAlignment],
        is_sampling: bool,
    ) -> None:
        """
        Args:
            alignment: The job's settings.
            search: The worker's search.
            matchers: The worker's second matcher and refiner, if the job has any.
            get_alignment: Returns the result of an earlier date of the tile at a box.
            is_sampling: The boxes are a calibration cell's sites, and not the grid's tiles.
        """
        self._alignment, self._search, self._matchers = alignment, search, matchers
        self._get_alignment, self._is_sampling = get_alignment, is_sampling
        self._prepare_reference = get_aligner(alignment, 0).prepare_reference
        self._results: dict[Box, tuple[int, TileAlignment]] = {}
        self._features = TileFeatures(alignment, self._get_shift, is_sampling)

    def align_date(
        self, source: ImageSource, date: int, states: Mapping[Box, ChainState], has_next: bool
    ) -> list[TileAlignment]:
        """Return a date's field for each tile, given its state after its previous date.

        With `has_next`, what later dates need of this one is prepared while it is resident.
        """
        anchor_dates = {box: state.anchors for box, state in states.items() if state.anchors}
        anchors = self._features.get_anchors(source, anchor_dates)
        found = {a.box: a for a in self._match_sparsely(source, date, states, anchors)}
        if remaining := {box: state for box, state in states.items() if box not in found}:
            found |= {a.box: a for a in self._match_densely(source, date, remaining, anchors)}
        attempts = [found[box] for box in states]
        anchored = [a for a in attempts if a.moving and a.anchor and a.coverage.valid]
        if not self._matchers or self._matchers.spec.choice.has_first_try:
            self._chain_through_latest(source, date, anchored)
            self._apply_poses(source, date, anchored)
        if self._matchers:
            for attempt in anchored:
                self._refine_flow(source, date, attempt, self._matchers)
        self._match_latest_unlocked(source, date, [a for a in anchored if not _is_locked(a.flow)])
        results = [self._conclude(source, date, attempt) for attempt in attempts]
        self._results.update((a.box, (date, r)) for a, r in zip(attempts, results, strict=True))
        if has_next:
            self._prepare_next_date(source, date, attempts, results)
        return results

    def _match_sparsely(
        self,
        source: ImageSource,
        date: int,
        states: Mapping[Box, ChainState],
        anchors: Mapping[Box, Anchor],
    ) -> list[_Attempt]:
        """Return the tiles that one offset aligns, and those that are wholly masked."""
        boxes, alignment = list(anchors), self._alignment
        is_default = not (self._matchers or alignment.always_searches)
        if not (is_default and boxes and has_enough_points(boxes[0].shape)):
            return []
        image, origins = self._features.locate_tiles(source, date, boxes)
        matches = match_offsets(
            get_aligner(alignment, date), [*anchors.values()], image, origins, alignment.max_shift
        )
        return [
            _Attempt(box, states[box], None, anchors[box], flow, coverage)
            for box, (flow, coverage) in zip(boxes, matches, strict=True)
            if not (math.isnan(flow.residual) and coverage.valid)
        ]

    def _match_densely(
        self,
        source: ImageSource,
        date: int,
        states: Mapping[Box, ChainState],
        anchors: Mapping[Box, Anchor],
    ) -> list[_Attempt]:
        moving, reference = self._features.extract(source, date, list(states)), None
        if held := [anchors[box] for box in states if box in anchors]:
            # A tile without an anchor takes any other, so that the batch stays whole.
            reference = self._join_anchors([anchors.get(box, held[0]) for box in states])
        matches = match_tiles(get_aligner(self._alignment, date), reference, moving)
        attempts = []
        for index, (box, (flow, coverage)) in enumerate(zip(states, matches, strict=True)):
            anchor = anchors.get(box) if coverage.reference_valid else None
            if not anchor or (self._matchers and not self._matchers.spec.choice.has_first_try):
                flow = make_unmatched_flow(flow.support.shape)
            own = moving[index : index + 1]
            attempts.append(_Attempt(box, states[box], own, anchor, flow, coverage))
        return attempts

    def _join_anchors(self, anchors: Sequence[Anchor]) -> Reference:
        return join_anchors(anchors, self._prepare_reference)

    def _match_earlier(
        self, source: ImageSource, date: int, attempts: Sequence[_Attempt], dates: dict[Box, int]
    ) -> list[tuple[Flow, Coverage]]:
        if not attempts:
            return []
        for attempt in attempts:
            attempt.used_earlier_date = True
        aligner = get_aligner(self._alignment, date)
        earlier = join_feature_maps(self._features.get_aligned(source, dates))
        moving = join_feature_maps([attempt.moving for attempt in attempts if attempt.moving])
        return match_tiles(aligner, aligner.prepare_reference(earlier), moving)

    def _chain_through_latest(
        self, source: ImageSource, date: int, attempts: Sequence[_Attempt]
    ) -> None:
        dates = {
            a.box: a.state.latest_locked
            for a in attempts
            if a.state.latest_locked is not None
            and a.state.latest_locked != a.state.anchors[0]
            and a.is_reliable_below(WELL_MATCHED_FRACTION)
        }
        attempts = [attempt for attempt in attempts if attempt.box in dates]
        matches = self._match_earlier(source, date, attempts, dates)
        for attempt, (chained, _) in zip(attempts, matches, strict=True):
            attempt.flow = _merge_flows(attempt.flow, chained)

    def _apply_poses(self, source: ImageSource, date: int, attempts: Sequence[_Attempt]) -> None:
        """Search for an overall transform, and compose it with the tie points found after it."""
        posed = self._find_poses(source, date, attempts)
        if not posed:
            return
        shifts = np.stack([_apply_pose(matrix, attempt.box, 0) for attempt, matrix in posed])
        moving = self._features.extract(source, date, [attempt.box for attempt, _ in posed], shifts)
        anchors = self._join_anchors([attempt.anchor for attempt, _ in posed if attempt.anchor])
        matches = match_tiles(get_aligner(self._alignment, date), anchors, moving)
        for (attempt, matrix), (flow, _) in zip(posed, matches, strict=True):
            shift = _apply_pose(matrix, attempt.box, flow.shift.numpy())
            flow = replace(flow, shift=torch.from_numpy(shift))
            is_better = get_reliable_fraction(flow) > 1.05 * get_reliable_fraction(attempt.flow)
            # A plain offset that tie points had in range, and refused twice, is probably chance.
            is_far = np.abs(shift).max() > self._alignment.max_shift
            is_credible = self._alignment.always_searches or is_far or _is_steep(flow)
            if is_better or (is_credible and not _is_locked(attempt.flow)):
                attempt.flow = flow

    def _find_poses(
        self, source: ImageSource, date: int, attempts: Sequence[_Attempt]
    ) -> list[tuple[_Attempt, np.ndarray]]:
        always = self._alignment.always_searches
        weak = [
            a
            for a in attempts
            if always
            or a.is_reliable_below(WELL_MATCHED_FRACTION if _is_steep(a.flow) else LOCKED_FRACTION)
        ]
        if self._is_sampling:  # one small site often fails, and a search reads the whole cell
            weak_area = sum(attempt.coverage.matchable for attempt in weak)
            if weak_area <= sum(attempt.coverage.matchable for attempt in attempts) / 2:
                return []
        cells, posed = CellGrid(self._alignment.tiles.shape), []
        for attempt in weak:
            # A rotation moves a far tile out of its own box, so the search covers the tile's cell,
            # unless that would read a cell for each blank tile of a large grid.
            area = attempt.box
            if always or self._is_sampling or cells.counts == (1, 1):
                area = cells.get_box(cells.find_nearest(attempt.box))
            matrix = self._search.find_pose(source, area, attempt.state.anchors[0], date)
            if matrix is not None:
                posed.append((attempt, matrix))
        return posed

    def _refine_flow(
        self, source: ImageSource, date: int, attempt: _Attempt, matchers: LoadedMatchers
    ) -> None:
        assert attempt.anchor
        box, flow, device = attempt.box, attempt.flow, source.loader.device
        anchors = {
            n: None if n == REFERENCE else self._get_shift(box, n) for n in attempt.state.anchors
        }
        views = WindowViews(self._alignment, source, box, date, anchors)
        flow = replace(flow, shift=flow.shift.to(device), support=flow.support.to(device))
        flow = FlowRefinement(matchers, views, attempt.anchor.feature_map).refine_flow(flow)
        attempt.flow = replace(flow, shift=flow.shift.cpu(), support=flow.support.cpu())

    def _match_latest_unlocked(
        self, source: ImageSource, date: int, attempts: Sequence[_Attempt]
    ) -> None:
        dates = {
            a.box: a.state.latest_unlocked for a in attempts if a.state.latest_unlocked is not None
        }
        attempts = [attempt for attempt in attempts if attempt.box in dates]
        matches = self._match_earlier(source, date, attempts, dates)
        for attempt, (flow, coverage) in zip(attempts, matches, strict=True):
            if not _is_locked(flow):
                continue
            attempt.flow, earlier = flow, dates[attempt.box]
            if attempt.state.is_confirmed:
                attempt.reference_date = self._get_reference_date(attempt.box, earlier)
            else:  # two dates that agree outvote one that nothing matches
                attempt.state, attempt.coverage = ChainState((earlier,)), coverage

    def _conclude(self, source: ImageSource, date: int, attempt: _Attempt) -> TileAlignment:
        flow, state, coverage = attempt.flow, attempt.state, attempt.coverage

        def choose_latest(held: int | None) -> int:
            return date if held is None or coverage.valid > MIN_LATEST_FRACTION else held

        if not coverage.valid:
            return _make_result(make_unmatched_flow(flow.support.shape), date, state)
        if _is_locked(flow) and attempt.reference_date is None:
            anchors = state.anchors
            if coverage.new > MIN_NEW_FRACTION:
                anchors += (date,)
                flow = flow if anchors[0] == REFERENCE else _add_support(flow, coverage.new_nodes)
            state = ChainState(anchors, True, choose_latest(state.latest_locked))
            return _make_result(flow, self._get_reference_date(attempt.box, anchors[0]), state)
        is_weak_anchor = not state.is_confirmed and 4 * coverage.reference_valid < coverage.valid
        if not attempt.anchor or is_weak_anchor:
            return self._create_anchor(source, date, attempt)
        state = replace(state, latest_unlocked=choose_latest(state.latest_unlocked))
        reference_date = date if attempt.reference_date is None else attempt.reference_date
        return _make_result(flow, reference_date, state)

    def _create_anchor(self, source: ImageSource, date: int, attempt: _Attempt) -> TileAlignment:
        """Make this date the anchor: on the geometry of the tiles nearby, or else on its own."""
        flow = make_unmatched_flow(attempt.flow.support.shape)
        flow, reference_date = _add_support(flow, attempt.coverage.valid_nodes), date
        if not self._is_sampling and (
            borrowed := find_neighbour_offset(self._alignment, source, attempt.box, date)
        ):
            reference_date, offset = borrowed
            flow = replace(flow, shift=flow.shift + offset[:, None, None])
        return _make_result(flow, reference_date, ChainState((date,), False, date))

    def _prepare_next_date(
        self,
        source: ImageSource,
        date: int,
        attempts: Sequence[_Attempt],
        results: Sequence[TileAlignment],
    ) -> None:
        states = {a.box: result.state for a, result in zip(attempts, results, strict=True)}
        # A tile that needed an earlier date will probably need this one next.
        needed = [
            attempt
            for attempt in attempts
            if date in (state := states[attempt.box]).anchors
            or state.latest_unlocked == date
            or (attempt.used_earlier_date and state.latest_locked == date)
        ]
        for attempt in needed:
            if attempt.moving and not self._get_shift(attempt.box, date).any():
                self._features.remember(attempt.box, date, attempt.moving)
        dates = {attempt.box: date for attempt in needed}
        for box, aligned in zip(dates, self._features.get_aligned(source, dates), strict=True):
            self._features.remember(box, date, aligned)
        self._features.get_anchors(
            source, {box: s.anchors for box, s in states.items() if s.anchors}
        )
        for box, state in states.items():
            self._features.forget_all_but(box, (state.latest_locked, state.latest_unlocked))

    def _get_shift(self, box: Box, date: int) -> np.ndarray:
        last_date, result = self._results.get(box, (None, None))
        return (
            result if result and last_date == date else self._get_alignment(box, date)
        ).field.shift

    def _get_reference_date(self, box: Box, date: int) -> int:
        return (
            date if date == REFERENCE else int(self._get_alignment(box, date).field.reference_date)
        )


def _make_result(flow: Flow, reference_date: int, state: ChainState) -> TileAlignment:
    field = ShiftField(flow.shift.numpy(), flow.support.numpy(), reference_date)
    return TileAlignment(field, flow.residual, state)


def _apply_pose(matrix: np.ndarray, box: Box, refinement: np.ndarray | float) -> np.ndarray:
    """Return the shift on a tile's nodes that `refinement` followed by `matrix` amounts to."""
    rows, columns = np.mgrid[get_node_box(box).slices] * SPACING
    positions = np.stack([columns, rows])
    moved = np.tensordot(matrix[:, :2], positions + refinement, 1) + matrix[:, 2, None, None]
    return (moved - positions).astype(np.float32)


def _add_support(flow: Flow, first_nodes: np.ndarray) -> Flow:
    """Where a date is the first to be clear, later ones follow it, so its field is right."""
    return replace(flow, support=torch.maximum(flow.support, torch.from_numpy(first_nodes)))


def _merge_flows(direct: Flow, chained: Flow) -> Flow:
    """A direct match adds no earlier date's error, so it leads wherever it is reliable."""
    if not _is_locked(direct):
        return chained
    direct_weight = (direct.support / RELIABLE).clamp(max=1)
    chained_weight = (1 - direct_weight) * chained.support
    fraction = chained_weight / (direct_weight + chained_weight).clamp(min=1e-6)
    shift = torch.lerp(direct.shift, chained.shift, fraction)
    return Flow(shift, torch.maximum(direct.support, chained.support), direct.residual)


def _is_steep(flow: Flow) -> bool:
    """Tie points follow a slight rotation only near its centre."""
    return bool(np.ptp(flow.shift.numpy(), axis=(1, 2)).max() > STEEP_RANGE)


def _is_locked(flow: Flow) -> bool:
    return get_reliable_fraction(flow) > 0
