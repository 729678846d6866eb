"""A scene as its source declares it, with what has been recognised about it."""

from __future__ import annotations

import datetime as dt
import hashlib
from dataclasses import dataclass, replace
from typing import Self

from raycd.core.errors import JobError
from raycd.job import Job
from raycd.sources.dating import NamedDate
from raycd.sources.labels import Label, band_key, label_bands
from raycd.sources.provenance import Provenance
from raycd.sources.scene import Scene
from raycd.sources.sensors import Sensor, instrument_of, recognise

MOST_SCENES = 1_000_000  # the driver and each worker hold them all


@dataclass(frozen=True)
class Product:
    scene: Scene  # with every band, unnamed ones as "", and a number for its day if it has none
    input: int  # which of the job's inputs gave it
    labels: tuple[Label, ...]  # one for each band
    sensor: Sensor | None
    provenance: Provenance
    is_guessed: bool = False  # its day is only a year or month from a name, or it has none
    named: NamedDate | None = None  # what its path says of its day

    @classmethod
    def of(cls, scene: Scene, input: int, names: str, provenance: Provenance, job: Job) -> Self:
        """Recognise `scene` by its bands, and by the ids and paths in `names`."""
        own = [band.name for band in scene.bands]
        keys = {*own, *map(band_key, own)}
        sensor = recognise(names, keys, job.sensor)
        mask_key = band_key(job.mask.band) if job.mask and job.mask != "none" else None
        bands = tuple(
            (band.name, band.common, band.is_quality or band_key(band.name) == mask_key)
            for band in scene.bands
        )
        labels = label_bands(bands, sensor and instrument_of(sensor, names, keys))
        return cls(scene, input, labels, sensor, provenance)

    def on(self, day: dt.date | int, is_guessed: bool = False) -> Self:
        return replace(self, scene=replace(self.scene, day=day), is_guessed=is_guessed, named=None)

    def dated(self, date: NamedDate | None) -> Self:
        """On the day that its path gives, if any."""
        return replace(
            self.on(date.day, not date.is_exact) if date else self.on(0, True), named=date
        )


def check_count(scenes: int) -> None:
    if scenes > MOST_SCENES:
        raise JobError(
            f"The inputs hold {scenes:,} scenes or more, and the limit is {MOST_SCENES:,}. "
            "Narrow the job with aoi, start, end or max_cloud."
        )


def digest(*parts: object) -> str:
    """A short version that changes with any of its parts, which are built-in values."""
    return hash_version_text(repr(parts))


def hash_version_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
