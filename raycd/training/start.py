"""The model that a training run starts from: a new one, or a folder to fine-tune."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from raycd.core.errors import JobError
from raycd.detectors.models import Factory
from raycd.networks import choose, folder
from raycd.networks.own import Own
from raycd.settings import as_word
from raycd.training.config import Config


@dataclass(frozen=True)
class Start:
    name: str
    options: dict[str, Any]
    saved: folder.Saved | None = None
    factory: Factory | None = None  # of a user's model, with its file as it was at the start

    @classmethod
    def of(cls, config: Config) -> Start:
        name, options = config.model.name, dict(config.model.args)
        if (plain := as_word(name)) in choose.BUILT_IN:
            return cls(plain, choose.resolved(plain, options))
        if ":" in PurePath(name).name:
            return cls(name, options, factory=Factory.of(name, options))
        access = config.access
        if not folder.is_model(name, access):
            near = difflib.get_close_matches(plain, choose.BUILT_IN, n=1)
            choices = f"Choose {', '.join(choose.BUILT_IN)}, module:callable or a model folder."
            remedy = f"Did you mean {near[0]!r}?" if near else choices
            raise JobError(f"There is no model {name!r}. {remedy}")
        saved = folder.read(name, access, bool(options.pop("trust_code", False)), "training")
        if saved.about.model in choose.BUILT_IN and "preset" in options:
            raise JobError(f"{name} has its size already, so preset has no use. Remove it.")
        return cls(saved.about.model, saved.about.options | options, saved)

    @property
    def code(self) -> bytes | None:
        source = self.saved or self.factory
        return source.code if source else None

    def network(self, bands: int) -> Any:
        """A Network, or a refiner."""
        if self.saved:
            return self.saved.network(self.options)
        if self.factory:
            return Own.of(self.factory)
        return choose.build(self.name, self.options, bands, pretrained=True)
