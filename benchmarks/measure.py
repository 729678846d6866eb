"""Times a whole process, and watches the memory of all that it starts."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Measured:
    seconds: float
    gigabytes: float  # peak of the summed proportional set sizes, so shared pages count once
    cpu_seconds: float
    stdout: str


def _cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def _get_memory(process: psutil.Process) -> int:
    """Reading a proportional set size stalls a large process, and a single one needs none."""
    if children := process.children(recursive=True):
        return sum(member.memory_full_info().pss for member in [process, *children])
    return process.memory_info().rss


def measure(
    command: Sequence[object], env: dict[str, str] | None = None, tracks_memory: bool = True
) -> Measured:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start, cpu_start, peak = time.perf_counter(), _cpu_seconds(), 0
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, env=env)
        while process.returncode is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, _get_memory(psutil.Process(process.pid)) if tracks_memory else 0)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
        seconds = time.perf_counter() - start
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(stderr.read())
        return Measured(seconds, peak / 1e9, _cpu_seconds() - cpu_start, stdout.read())
