"""Detectors: tensors in, tensors out. `choose` gives the one that a job names."""

from raycd.detectors.choose import choose

__all__ = ["choose"]
