"""What a job's `align` setting resolves to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from odc.geo.geobox import GeoBox

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.job import Job
from raycd.pipeline.alignment.methods import MatcherSpec
from raycd.pipeline.alignment.tiles import NEIGHBOUR_RANGE, TileGrid
from raycd.pipeline.calibration_field import CellGrid
from raycd.pipeline.scene_index import REFERENCE, SceneIndex
from raycd.sources import Placed, Stack, open_sources

VERSION = 2  # raise it when any aligner's reliable fields change


@dataclass(frozen=True)
class Alignment:
    stack: Stack  # as it lies before it is aligned
    reference: Stack | None
    max_shift: int
    always_searches: bool  # for rotation and scale on every date, not only where tie points fail
    leaves_footprints: bool  # pixels may move out of their scene's box
    deadband: float = 0  # see `blend_fields`
    matchers: MatcherSpec | None = None
    requested_box: Box | None = None  # starts on a node; the rest of the grid is only read from

    @classmethod
    def from_job(cls, job: Job, stack: Stack, deadband: float) -> Alignment | None:
        if job.align.is_off:
            return None
        reference = None
        if job.align.reference:
            shared = {name: getattr(job, name) for name in ("input_storage", "retries", "timeout")}
            own = Job.of({"inputs": job.align.reference, "units": "raw", **shared})
            reference = open_single_date(own, stack.grid, f"reference {job.align.reference}")
        searches, matchers = job.align.searches, MatcherSpec.of(job)
        # Any setting beyond the default asks for the exact geometry.
        deadband = 0 if searches or reference or matchers else deadband
        return cls(stack, reference, job.max_shift, searches, searches, deadband, matchers)

    @cached_property
    def tiles(self) -> TileGrid:
        return TileGrid(self.stack.grid.shape.yx)

    @cached_property
    def scenes(self) -> SceneIndex:
        """Each scene's box holds wherever alignment may put its pixels."""
        if not self.leaves_footprints:
            return SceneIndex(self.stack)
        grid = Box.of(self.stack.grid.shape.yx)

        def widen_box(placed: Placed) -> Placed:
            margin = max(*placed.box.shape, 2 * self.max_shift) // 2
            return replace(placed, box=placed.box.grown(margin) & grid)

        dates = (replace(d, scenes=tuple(map(widen_box, d.scenes))) for d in self.stack.dates)
        return SceneIndex(replace(self.stack, dates=tuple(dates)))

    @property
    def dependency_radius(self) -> int:
        """How far from a tile a scene can lie and still affect its field, in pixels."""
        radius = NEIGHBOUR_RANGE * TileGrid.max_side
        cells = CellGrid(self.stack.grid.shape.yx)
        return max(radius, cells.dependency_radius) if self.always_searches else radius

    def get_bands(self, date: int) -> tuple[str, ...]:
        return (self.reference if date == REFERENCE and self.reference else self.stack).bands


def open_single_date(job: Job, grid: GeoBox | None, role: str) -> Stack:
    stack = open_sources(job, grid)
    if len(stack.dates) != 1:
        raise JobError(f"The {role} holds {len(stack.dates)} dates. Give one image or one mosaic.")
    return stack
