"""Counts what a run gets done, and knows when there is no use in going on."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace

from raycd.core.box import Box
from raycd.cube.ledger import Failure
from raycd.engine.tasks import TaskResult
from raycd.pipeline.spec import Pipeline

# Failed tasks in a row that end a run: before any success, and after some.
HOPELESS_AT_FIRST, HOPELESS_LATER = 8, 64

log = logging.getLogger("raycd")


class HopelessError(Exception):
    """Everything fails alike."""


class Tally:
    def __init__(self, pipeline: Pipeline, blocks: int) -> None:
        self._pipeline, self._untried = pipeline, blocks
        self._failed: Counter[Failure] = Counter()
        self._streak: list[Failure] = []
        self._patience = HOPELESS_AT_FIRST

    def add(self, result: TaskResult, blocks: int) -> None:
        self._untried -= blocks
        if not result.failure:
            self._streak, self._patience = [], HOPELESS_LATER
            return
        if result.failure not in self._failed:
            log.error("%s", result.failure.cause)
        self._failed[result.failure] += blocks
        if result.failure.in_part:  # a bad tile says nothing of other blocks
            return
        self._streak.append(result.failure)
        if len(self._streak) >= self._patience and self._untried and self._is_everywhere():
            raise HopelessError("Not tried, because the work before it failed.")

    def give_up(self, error: Exception) -> None:
        """Count all that is left as failed."""
        self._failed[Failure(str(error))] += self._untried

    @property
    def failures(self) -> list[Failure]:
        if not self._failed.total():  # a pass may fail on a date that no block turns out to need
            return []
        return [replace(failure, blocks=blocks) for failure, blocks in self._failed.most_common()]

    def _is_everywhere(self) -> bool:
        """Whether the cause is more than a bad scene or two that other blocks can do without."""
        scenes = {failure.scene for failure in self._streak}
        if len(scenes) > 2 or "" in scenes:
            return True
        grid = Box.of(self._pipeline.shape)
        first_pair = (placed for date in self._pipeline.stack.dates[:2] for placed in date.scenes)
        return any(placed.scene.id in scenes and placed.box & grid == grid for placed in first_pair)
