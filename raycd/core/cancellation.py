"""Cooperative cancellation, with a progress counter for stall detection."""

from __future__ import annotations

from concurrent.futures import CancelledError
from threading import Event


class CancellationToken(Event):
    """Set it to cancel the work."""

    progress_count = 0

    def record_progress(self) -> None:
        """Call this before each small unit of work. It raises if the token is set."""
        if self.is_set():
            raise CancelledError
        self.progress_count += 1
