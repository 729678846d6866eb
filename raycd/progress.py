"""Progress on stderr: a bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import datetime as dt
import logging
import time
from typing import Self

from rich import progress
from rich.console import Console

LINE_EVERY = 10  # seconds

log = logging.getLogger("raycd")
console = Console(stderr=True, highlight=False)


class Progress:
    def __init__(self, blocks: int | None) -> None:
        self._total, self._done, self._pixels = blocks or 0, 0, 0
        self._start = self._last_line = time.monotonic()
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(bar_width=24),
            progress.TextColumn("{task.description}"),
            console=console,
            disable=not (console.is_terminal or console.is_jupyter),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("starting", total=blocks)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def start_clock(self) -> None:
        """Leave the time so far, which went on starting up, out of the rate."""
        self._start = time.monotonic()

    def advance(self, blocks: int, pixels: int) -> None:
        self._done += blocks
        self._pixels += pixels
        elapsed = time.monotonic() - self._start
        left = dt.timedelta(seconds=round(elapsed * (self._total - self._done) / self._done))
        rate = self._pixels / elapsed / 1e6
        text = f"{self._done}/{self._total} blocks, {rate:.3g} Mpx-pairs/s, {left} left"
        self.say(text, urgent=self._done == self._total)

    def say(self, text: str, urgent: bool = False) -> None:
        self._bar.update(self._task, completed=self._done, description=text)
        if self._bar.disable and (urgent or time.monotonic() - self._last_line > LINE_EVERY):
            self._last_line = time.monotonic()
            log.info("%s", text)
