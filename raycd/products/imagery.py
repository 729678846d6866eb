"""The imagery that a cube was made from, on the cube's grid and geometry."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raycd.core.box import Box
from raycd.core.device import Device
from raycd.core.errors import JobError, some
from raycd.core.image import Image
from raycd.job import Job
from raycd.pipeline.alignment.tiles import get_node_box
from raycd.products.stored import Stored
from raycd.sources import Reader, Stack, open_sources
from raycd.sources.stack import make_blank_date

if TYPE_CHECKING:
    from raycd.pipeline.decode import ImageSource

log = logging.getLogger("raycd")

# The settings that say which scenes there are, and how to read them.
READING = (
    *("inputs", "dates", "start", "end", "exclude", "input_storage", "bands", "sensor", "mask"),
    *("scale", "offset", "nodata", "units", "retries", "timeout"),
    "aoi",  # without it, a catalogue would be searched for the whole world
)


def make_reading_job(cube: Stored, job: Job) -> Job:
    """Return the cube's `READING` settings as a job, overridden by those that `job` sets."""
    named = {name: cube.manifest.job[name] for name in READING}
    given = job.model_fields_set - ({"inputs"} if not job.inputs else set())
    named |= {name: getattr(job, name) for name in READING if name in given}
    if any(isinstance(item, str) for item in named["inputs"]):  # the name of an object's type
        raise JobError(
            f"{cube.store.url} was made from data in memory, so it cannot find its imagery. "
            "Give that as inputs."
        )
    return Job.of(named)


@dataclass(frozen=True)
class Imagery:
    """It pickles, and threads may share it."""

    cube: Stored
    stack: Stack
    positions: tuple[int, ...]  # in the stack, of each of the cube's dates

    @classmethod
    def of(cls, cube: Stored, job: Job) -> Imagery:
        """From the job's inputs, or else from those that the cube names."""
        stack = open_sources(make_reading_job(cube, job), cube.grid)
        found = {str(date.day): position for position, date in enumerate(stack.dates)}
        if not found.keys() & set(cube.dates):
            raise JobError(
                f"The imagery of {cube.store.url} is no longer among its inputs. "
                "Give the job file in place of the cube, or give inputs."
            )
        if expired := [date for date in cube.dates if date not in found]:
            log.warning("No imagery is left of %s, so it counts as no data.", some(expired, 5))
        blank = make_blank_date(stack.dates[0])
        positions = tuple(found.get(date, len(stack.dates)) for date in cube.dates)
        return cls(
            cube, replace(stack, aoi=None, all_scenes=(), dates=(*stack.dates, blank)), positions
        )

    @property
    def bands(self) -> tuple[str, ...]:
        return self.stack.bands

    def read(self, date: int, box: Box) -> Image:
        """One of the cube's dates, in physical float32. The first has no stored shift."""
        index = self.positions[date]
        if not date or not (shift := self.cube.shift(date - 1, get_node_box(box))).any():
            return self._reader.read(index, box).physical()
        return self._source.read_image(index, box, shift)

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self))  # without the reader

    @cached_property
    def _reader(self) -> Reader:
        return self.stack.reader(1)

    @cached_property
    def _source(self) -> ImageSource:
        from raycd.pipeline.decode import ImageLoader, ImageSource  # it loads torch

        return ImageSource(ImageLoader(self.stack, Device()))
