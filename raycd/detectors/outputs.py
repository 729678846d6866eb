"""What a model's numbers mean: logits, probabilities, classes or values."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from raycd.core.errors import JobError
from raycd.detectors.probe import Probe, varies
from raycd.inference.stages import Traits

log = logging.getLogger("raycd")

_ROUNDING = 1e-3  # also covers the small constant that distances keep under their root


def reading(probe: Probe, declared: str | None, threshold: float | None) -> Traits:
    """How to read the model's output, given the job's `model_output` and `threshold`."""
    name, channels = probe.name, probe.ordinary.shape[1]
    if declared == "values":
        return Traits("values")
    if declared == "classes":
        if channels < 2:
            raise JobError(
                f"{name} returns one channel, but classes need one each, with the first for "
                "unchanged. Set model_output to logits or probabilities."
            )
        return Traits("classes", logits=not _gives_probabilities(probe))
    if channels > 2:
        raise JobError(
            f"{name} returns {channels} channels, where change needs 1 or 2. "
            "Set model_output to classes or values."
        )
    if declared == "probabilities" and not any(_in_unit(out) for _, out in probe.outputs((1,))):
        raise JobError(
            f"{name} returns numbers outside 0 to 1, which are no probabilities. "
            "Set model_output to logits or values."
        )
    if declared:
        return Traits("change", logits=declared == "logits")
    if _gives_probabilities(probe):
        return Traits("change")
    if channels == 2 and _always(probe, _in_unit):
        raise JobError(
            f"{name} returns two channels that stay within 0 and 1 but do not add up to 1. Set "
            "model_output to probabilities if the second is that of change, or else to logits."
        )
    if channels == 1 and (threshold or 0) <= 0.5 and _gives_distance(probe):
        raise JobError(
            f"{name} returns a distance, which as logits would mark every pixel changed. "
            "Subtract from it the distance that counts as change, or set model_output: values."
        )
    return Traits("change", logits=True)


def _gives_probabilities(probe: Probe) -> bool:
    def possible(output: Tensor) -> bool:
        wrong_sum = output.shape[1] > 1 and ((output.sum(1) - 1).abs() > _ROUNDING).any()
        return _in_unit(output) and not wrong_sum

    if found := _always(probe, possible):
        log.info("%s stays within 0 and 1, so its output is read as probabilities.", probe.name)
    return found


def _gives_distance(probe: Probe) -> bool:
    never_negative = _always(probe, lambda output: not (output < -_ROUNDING).any())
    return never_negative and bool((probe.unchanged.abs() <= _ROUNDING).all())


def _always(probe: Probe, holds: Callable[[Tensor], bool]) -> bool:
    """Whether something is true of every output. A constant model shows nothing."""
    if not all(holds(output) for _, output in probe.outputs()):
        return False
    outputs = torch.cat([probe.unchanged, *(output for _, output in probe.outputs())])
    return holds(probe.unchanged) and varies(outputs)


def _in_unit(output: Tensor) -> bool:
    return not ((output < -_ROUNDING) | (output > 1 + _ROUNDING)).any()
