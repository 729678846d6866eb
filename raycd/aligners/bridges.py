"""Bridge, match, compose: a flow between two frames, found in small steps through others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

from raycd.aligners.dense import Dense, Frame, Matcher


def chained(
    frames: Sequence[Frame], matcher: Matcher, tick: Callable[[], None] = lambda: None
) -> Dense:
    """From the first frame to the last. A pixel that is lost on the way has no certainty."""
    links = []
    for pair in pairwise(frames):
        tick()
        links.append(matcher.match(*pair).between(*pair))
    return reduce(Dense.then, links)


@dataclass(frozen=True)
class Known:
    """A bridge of frames that exist already, such as the dates in between. There may be none."""

    between: Sequence[Frame] = ()

    def frames(self, first: Frame, last: Frame) -> list[Frame]:
        return [first, *self.between, last]


@dataclass(frozen=True)
class CrossFade:
    """The control: its frames change in look as a morph's do, but nothing in them moves."""

    count: int

    def frames(self, first: Frame, last: Frame) -> list[Frame]:
        shares = (n / (self.count - 1) for n in range(1, self.count - 1))
        clear = first.clear & last.clear
        return [first, *(Frame(first.pixels.lerp(last.pixels, s), clear) for s in shares), last]
