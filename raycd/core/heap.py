"""Returns freed memory to the operating system."""

from __future__ import annotations

import ctypes
import platform


def trim_heap() -> None:
    """glibc keeps what each thread has freed, so successive large tasks would add up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
