"""Improves a tile's field by windows: with a second matcher where needed, and a refiner."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from raycd.aligners import fit
from raycd.aligners.bridges import Known, chained
from raycd.aligners.dense import Dense
from raycd.aligners.nodes import by_pixel, on_nodes, then
from raycd.aligners.protocol import RELIABLE, SPACING, FeatureMap, Flow, match_pair
from raycd.core.box import Box
from raycd.core.transfer import upload_arrays
from raycd.inference.blending import WindowLayout
from raycd.pipeline.alignment.inputs import get_aligner
from raycd.pipeline.alignment.matchers import LoadedMatchers
from raycd.pipeline.alignment.tiles import get_node_box, get_node_windows
from raycd.pipeline.alignment.views import WindowViews

MIN_CLEAR_FRACTION = 0.25  # of a window: less clear land than this is not worth the cost
MIN_RELIABLE_FRACTION = (
    0.5  # the reliable share of that land, under which a window gets a second try
)
PATCH, MIN_PATCHES = 16, 16  # px, and a count
MIN_AGREEMENT, MIN_GAIN = 4.0, 1.0  # the agreement that a new field must reach, and add
MAX_DISAGREEMENT = 1.5  # px between windows, as a weighted deviation, that casts doubt on them
SMALL_CHANGE = 3.0  # px that a refiner may move a field, which still keeps its support
REACH = 3.5  # nodes over which a correction spreads to where nothing matched


@dataclass(frozen=True)
class FlowRefinement:
    """One date of one tile. Boxes count from the tile's corner."""

    matchers: LoadedMatchers
    views: WindowViews
    anchor: FeatureMap

    def refine_flow(self, flow: Flow) -> Flow:
        spec = self.matchers.spec
        if spec.matcher:
            flow = self._update_by_windows(flow, spec.choice.window, self._match_again)
        if spec.refiner:
            flow = self._update_by_windows(flow, spec.refiner.window, self._apply_refiner)
        return flow

    def _update_by_windows(
        self, flow: Flow, side: int, update: Callable[[Box, Flow], Flow | None]
    ) -> Flow:
        if not (area := self.views.area).area:
            return flow
        windows, span = get_node_windows(area.shape, side), get_node_box(area)
        whole = Box.of(windows.shape)
        blended, residuals = flow.shift.new_zeros(5, *whole.shape), []
        for node_window in windows.get_windows(whole):
            self.matchers.record_progress()
            part = node_window.moved(span.top, span.left)
            window = Box(part.top, part.left, part.bottom - 1, part.right - 1).scaled(SPACING)
            window &= area
            own = replace(
                flow, shift=flow.shift[:, *part.slices], support=flow.support[part.slices]
            )
            if min(window.shape) >= SPACING and (better := update(window, own)):
                own, weight = better, better.support + 0.05
                residuals.append(better.residual)
            else:
                weight = own.support * (own.support >= RELIABLE)
            change = own.shift - flow.shift[:, *part.slices]
            planes = [*change, change.square().sum(0), own.support, torch.ones_like(weight)]
            layout = WindowLayout.from_windows(windows, [node_window], whole)
            layout = upload_arrays(layout, flow.shift.device.type)
            layout.accumulate(blended, torch.stack(planes)[None] * weight)
        if not residuals:
            return flow

        total = blended.new_zeros(5, *flow.support.shape)
        total[:, *span.slices] = blended
        weight = total[4]
        means = total / weight.clamp(min=1e-9)
        change, known = means[:2], weight > 0
        agreed = means[2] - change.square().sum(0) < MAX_DISAGREEMENT**2
        change = change.where(known, fit.fit_smooth_field(change, known.float(), REACH))
        residual = float(torch.tensor([flow.residual, *residuals]).nanmedian())
        return Flow(flow.shift + change, means[3] * agreed, residual)

    def _match_again(self, window: Box, first: Flow) -> Flow | None:
        choice, views = self.matchers.spec.choice, self.views
        anchor = self._crop_anchor(window)
        moving_features = views.get_moving_features(window, first.shift)
        textured = _find_textured(anchor, moving_features)
        if textured.float().mean() < MIN_CLEAR_FRACTION or _is_reliable(first, textured):
            return None

        bridge = self.matchers.get_bridge()
        if choice.bridge == "dates":
            bridge = Known(views.find_frames_between(window, choice.frames - 2))
        frames = bridge.frames(
            views.get_reference_frame(window), views.get_moving_frame(window, first.shift)
        )
        self.matchers.observe_frames(views.to_grid(window), frames)
        if not (
            found := on_nodes(
                chained(frames, self.matchers.get_matcher(), self.matchers.record_progress)
            )
        ):
            return None
        # Only real pixels vouch for a flow. Generated ones match each other whatever is true.
        shift = then(found.shift, first.shift)
        polish = match_pair(
            get_aligner(views.alignment, views.date),
            anchor,
            views.get_moving_features(window, shift),
        )
        second = replace(polish, shift=then(polish.shift, shift))
        if choice.everywhere or _is_better(
            anchor, views.get_moving_features(window, second.shift), moving_features
        ):
            return second
        return None

    def _apply_refiner(self, window: Box, flow: Flow) -> Flow | None:
        offset = flow.shift.flatten(1).median(1).values.round()[:, None, None]
        reference = self.views.get_reference_frame(window)
        moving = self.views.get_moving_frame(window, offset.expand_as(flow.shift).contiguous())
        if min(frame.clear.float().mean() for frame in (reference, moving)) < MIN_CLEAR_FRACTION:
            return None
        given = by_pixel(replace(flow, shift=flow.shift - offset), reference.clear)
        refined = self.matchers.get_refiner().refine(reference, moving, given)
        # The change is fitted, not the flow, so that what the refiner leaves alone stays exact.
        change = on_nodes(Dense(refined.shift - given.shift, refined.certainty + 1e-3))
        if not change or not (change.shift.any() or change.support.max() >= RELIABLE):
            return None
        shift = flow.shift + change.shift
        if change.shift.any() and self._keeps_flow(window, flow, shift):
            return None
        kept = flow.support * (torch.hypot(*change.shift) < SMALL_CHANGE)
        support = torch.maximum(kept, change.support.clamp(max=1))
        residual = change.residual if math.isnan(flow.residual) else flow.residual
        return Flow(shift, support, residual)

    def _keeps_flow(self, window: Box, flow: Flow, other: Tensor) -> bool:
        """Only the real images can overrule tie points that hold, or vouch for a long move."""
        anchor = self._crop_anchor(window)
        moving_features = self.views.get_moving_features(window, flow.shift)
        is_long = torch.hypot(*(other - flow.shift)).mean() > SMALL_CHANGE
        if not (is_long or _is_reliable(flow, _find_textured(anchor, moving_features))):
            return False
        return not _is_better(
            anchor, self.views.get_moving_features(window, other), moving_features
        )

    def _crop_anchor(self, window: Box) -> FeatureMap:
        return self.anchor[:, *window.slices]


def _find_textured(one: FeatureMap, other: FeatureMap) -> Tensor:
    return one.features[0].any(2) & other.features[0].any(2)


def _is_reliable(flow: Flow, textured: Tensor) -> bool:
    reliable = by_pixel(flow, textured).certainty[textured] >= RELIABLE
    return bool(reliable.float().mean() >= MIN_RELIABLE_FRACTION)


def _is_better(anchor: FeatureMap, new: FeatureMap, old: FeatureMap) -> bool:
    # A score cannot pass the root of the number of patches, so a small window has a lower bar.
    patches = max(int(_find_textured(anchor, new).sum()) / PATCH**2, MIN_PATCHES)
    chance = min(MIN_AGREEMENT, 0.8 * math.sqrt(patches))
    return _measure_agreement(anchor, new) > max(chance, _measure_agreement(anchor, old) + MIN_GAIN)


def _measure_agreement(one: FeatureMap, other: FeatureMap) -> float:
    """How alike the edges run, in standard deviations of what chance gives."""
    patches = functional.avg_pool2d((one.features * other.features).sum(3), PATCH)
    return float(patches.sum() / (patches.norm() + 1e-9))
