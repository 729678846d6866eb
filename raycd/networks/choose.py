"""From a model's name and options to a network."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from raycd.detectors.models import Factory
from raycd.networks.own import Own

REFINER = "refiner"  # the one model that gives flows, and no change
BUILT_IN = {  # each module has `Options`
    "fm-changenet": ("raycd.networks.fm_changenet", "FMChangeNet"),
    "changeflow": ("raycd.networks.changeflow", "ChangeFlow"),
    REFINER: ("raycd.networks.refiner", "refiner"),
}


def resolved(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """All options of a built-in model, so that a later default cannot change a saved one."""
    return importlib.import_module(BUILT_IN[name][0]).Options.of(options).model_dump(mode="json")


def build(name: str, options: Mapping[str, Any], bands: int, pretrained: bool) -> Any:
    """A Network or a refiner, by its name, or by module:callable with `options` as keywords."""
    if name not in BUILT_IN:
        return Own.of(Factory.of(name, options))
    module = importlib.import_module(BUILT_IN[name][0])
    return getattr(module, BUILT_IN[name][1])(bands, module.Options.of(options), pretrained)
