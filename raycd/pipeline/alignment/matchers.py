"""A worker's bridge, second matcher and refiner."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from raycd.aligners.bridges import CrossFade, Known
from raycd.aligners.dense import Bridge, Frame, Matcher, Refiner
from raycd.core.box import Box
from raycd.pipeline.alignment.methods import MatcherSpec


class LoadedMatchers:
    """Each is loaded once, when it is first needed."""

    def __init__(
        self,
        spec: MatcherSpec,
        device: str,
        record_progress: Callable[[], None] = lambda: (
            None
        ),  # is called often, and may raise to stop the work
        observe_frames: Callable[[Box, Sequence[Frame]], None] = lambda *_: (
            None
        ),  # is shown each bridge
    ) -> None:
        self.spec = spec
        self.record_progress = record_progress
        self.observe_frames = observe_frames
        self._device = device
        self._loaded: dict[str, Any] = {}
        self._lock = threading.Lock()

    def get_bridge(self) -> Bridge:
        choice, morph = self.spec.choice, self.spec.morph
        if morph:
            return self._load_once("bridge", lambda: morph.load(self._device, self.record_progress))
        return CrossFade(choice.frames) if choice.bridge == "fade" else Known()

    def get_matcher(self) -> Matcher:
        saved = self.spec.matcher
        assert saved
        return self._load_once("matcher", lambda: saved.load(self._device))

    def get_refiner(self) -> Refiner:
        saved = self.spec.refiner
        assert saved
        return self._load_once("refiner", lambda: saved.load(self._device))

    def _load_once[T](self, name: str, load: Callable[[], T]) -> T:
        with self._lock:
            if name not in self._loaded:
                self._loaded[name] = load()
            return self._loaded[name]
