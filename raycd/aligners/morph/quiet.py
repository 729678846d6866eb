"""Hugging Face's libraries, without their progress bars and notices."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module


@contextmanager
def quiet(*libraries: str) -> Iterator[None]:
    """Their settings belong to the whole process, so they are put back afterwards."""
    with ExitStack() as undo:
        for library in libraries:
            logs = import_module(f"{library}.utils.logging")
            undo.callback(logs.set_verbosity, logs.get_verbosity())
            logs.set_verbosity_error()
            if library == "huggingface_hub":
                bars = import_module("huggingface_hub.utils")
                if not bars.are_progress_bars_disabled():
                    _hide(undo, bars.disable_progress_bars, bars.enable_progress_bars)
            elif logs.is_progress_bar_enabled():
                _hide(undo, logs.disable_progress_bar, logs.enable_progress_bar)
        yield


def _hide(undo: ExitStack, disable: Callable[[], object], enable: Callable[[], object]) -> None:
    undo.callback(_unwarned, enable)
    _unwarned(disable)


def _unwarned(switch: Callable[[], object]) -> None:
    # The hub warns when HF_HUB_DISABLE_PROGRESS_BARS overrules a switch.
    with warnings.catch_warnings(action="ignore"):
        switch()
