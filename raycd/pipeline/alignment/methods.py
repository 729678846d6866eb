"""The bridge, the matcher and the refiner that a job's `align` asks for, and what they cost."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from raycd.core.device import Device
from raycd.core.stopwatch import format_duration
from raycd.job import AlignChoice, Job
from raycd.storage import Access

if TYPE_CHECKING:
    from raycd.aligners.dense import Matcher
    from raycd.aligners.morph import Morph
    from raycd.aligners.refiner import Recipe as SavedRefiner

VERSION = 2  # raise it when the results of the second try or of refining change
MORPH_BYTES, ROMA_BYTES = 10 * 2**30, 6 * 2**30  # allowed for the full-size networks at work
EFFICIENCY = 0.5  # of a network, against one large product of matrices

log = logging.getLogger("raycd")


class SavedMatcher(Protocol):
    @property
    def digest(self) -> str: ...

    def flops(self, side: int) -> float: ...

    def load(self, device: str) -> Matcher: ...


@dataclass(frozen=True)
class Cost:
    """Of the second try."""

    windows: int  # at most
    everywhere: bool
    flops: float  # of each
    cpu_seconds: float | None  # of each; None on a GPU, or with no network to run
    workers: int

    def __str__(self) -> str:
        count = f"{self.windows:,} window" + "s" * (self.windows != 1)
        text = count if self.everywhere else f"up to {count}, only where tie points fail"
        if self.flops:
            text += f"; {self.flops / 1e12:.3g} TFLOP each"
        if self.cpu_seconds:
            total = format_duration(self.cpu_seconds * self.windows / self.workers)
            text += f", or about {format_duration(self.cpu_seconds)}, and {total} for all"
        return text

    def warn(self) -> None:
        if self.cpu_seconds and self.windows:
            log.warning("This alignment is slow on a CPU: %s. A GPU is far quicker.", self)


@dataclass(frozen=True)
class MatcherSpec:
    """Checked on the driver, and loaded on each worker."""

    choice: AlignChoice
    morph: Morph | None
    matcher: SavedMatcher | None  # None without a second try
    refiner: SavedRefiner | None

    @classmethod
    def of(cls, job: Job) -> MatcherSpec | None:
        choice = job.align
        morph = matcher = refiner = None
        if choice.bridge == "morph":
            from raycd.aligners.morph import Morph

            settings = choice.model_dump(include={"frames", "steps", "lora_steps"})
            morph = Morph.find(choice.model, **settings)
        if choice.matcher:
            matcher = _matcher(choice, job.max_shift)
        if choice.refiner:
            from raycd.aligners.refiner import find

            refiner = find(choice.refiner, Access.to_inputs(job))
        return cls(choice, morph, matcher, refiner) if matcher or refiner else None

    @property
    def identity(self) -> dict[str, Any]:
        parts = {"morph": self.morph, "matcher": self.matcher, "refiner": self.refiner}
        settings = self.choice.model_dump(include={"bridge", "frames", "window", "everywhere"})
        return {"version": VERSION, **settings, **{k: v and v.digest for k, v in parts.items()}}

    @property
    def paths(self) -> list[str]:
        """The local files and folders that workers load."""
        names = self.choice.model, self.choice.weights
        return [name for name in names if name and Path(name).is_absolute()]

    @property
    def flops(self) -> float:
        """Of one window's second try."""
        side, links = self.choice.window, self.choice.frames - 1 if self.choice.bridge else 1
        matching = links * self.matcher.flops(side) if self.matcher else 0
        return matching + (self.morph.flops(side) if self.morph else 0)

    @property
    def bytes(self) -> int:
        return MORPH_BYTES * bool(self.morph) + ROMA_BYTES * (self.choice.matcher == "roma")

    def cost(self, windows: int, device: Device, workers: int) -> Cost | None:
        """Of trying so many windows again. A core of this machine stands for the workers'."""
        if not self.matcher:
            return None
        seconds = None
        if device.kind == "cpu" and (self.bytes or self.choice.matcher == "loftr"):
            seconds = self.flops / (EFFICIENCY * _core_flops() * device.threads)
        return Cost(windows, self.choice.everywhere, self.flops, seconds, workers)


def _matcher(choice: AlignChoice, max_shift: int) -> SavedMatcher:
    match choice.matcher:
        case "roma":
            from raycd.aligners.roma import RoMa

            return RoMa.find(choice.weights)
        case "sift" | "loftr":
            from raycd.aligners.keypoints import Keypoints

            return Keypoints.find(choice.matcher, choice.weights)
        case _:
            from raycd.aligners.tie_matcher import TieMatcher

            return TieMatcher(max_shift)


@cache
def _core_flops(side: int = 512) -> float:
    import torch

    matrix = torch.ones(side, side)
    start = time.process_time()
    for _ in range(10):
        matrix @ matrix
    return 10 * 2 * side**3 / (time.process_time() - start)
