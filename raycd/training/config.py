"""A training run's settings, defined once for its file, the command line and Python."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from raycd.core.urls import redact_urls
from raycd.job import DetectorChoice, Job
from raycd.jobfile import locate, locate_model, read_settings
from raycd.settings import Finite, Settings, Storage, Text, Texts, Word
from raycd.storage import Access

# How the imagery is read. They mean what they do in a job.
READING = ("bands", "sensor", "mask", "scale", "offset", "nodata", "units", "input_storage")


class LabelledRasters(Settings):
    """Two images of one area. Outside the polygons, all counts as unchanged."""

    before: Text
    after: Text
    labels: Text | None = None  # polygons, or a raster; a refiner needs none


class Config(Settings):
    """What to train, on what, and for how long."""

    model: DetectorChoice = Field(
        description="fm-changenet, changeflow, refiner, module:callable, or a folder to fine-tune."
    )
    data: Text | LabelledRasters = Field(
        description="A folder of labelled pairs, or a mapping of before, after and labels. "
        "For a refiner, any imagery."
    )
    output: Text = Field(description="The model folder to write: local, or in a bucket.")
    max_minutes: Finite | None = Field(None, gt=0, description="The time for the whole run.")
    epochs: Finite | None = Field(None, gt=0, description="Passes over the training area.")
    validation: Texts = Field((), description="Globs for the scenes to validate on.")
    exclude: Texts = Field((), description="Globs for the scenes to leave out.")
    window: int | None = Field(None, ge=32, le=2048, multiple_of=32, description="Pixels a side.")
    batch: int | None = Field(None, ge=2, le=4096, description="Windows in a step, on each worker.")
    seed: int = Field(0, ge=0, lt=2**31, description="Chooses the split, the crops and the noise.")
    workers: int = Field(1, ge=1, description="With more than one, it trains through Ray Train.")
    device: Annotated[Literal["auto", "cpu", "cuda"], Word] = Field(
        "auto", description="cpu, cuda or auto."
    )
    precision: Annotated[Literal["auto", "fp32", "bf16"], Word] = Field(
        "auto", description="fp32, bf16 or auto: bf16 where the hardware has it."
    )
    overwrite: bool = Field(False, description="Replace a model, or a run with other settings.")
    output_storage: Storage = Field(
        default_factory=dict, validate_default=True, description="As in a job."
    )
    bands: Any = None
    sensor: Any = None
    mask: Any = None
    scale: Any = None
    offset: Any = None
    nodata: Any = None
    units: Any = None
    input_storage: Any = None

    @field_validator("model", mode="before")
    @classmethod
    def _model(cls, given: Any) -> Any:
        """Options stand beside the name, or under `args` as a detector's do."""
        if not isinstance(given, Mapping):
            return {"name": str(given)}
        if not isinstance(given.get("args") or {}, Mapping):
            raise ValueError("args must be a mapping, such as {width: 32}.")
        options = {key: value for key, value in given.items() if key not in ("name", "args")}
        return {"name": str(given.get("name", "")), "args": options | dict(given.get("args") or {})}

    @field_validator("data", mode="before")
    @classmethod
    def _data(cls, given: Any) -> Any:
        return LabelledRasters.model_validate(given) if isinstance(given, Mapping) else given

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if not (self.max_minutes or self.epochs):
            raise ValueError("Training has no end. Set max_minutes or epochs.")
        return self

    @property
    def names(self) -> list[str]:
        """Of the data and the model, without their folders, for the card."""
        data = self.data if isinstance(self.data, str) else self.data.labels or self.data.after
        return [PurePath(redact_urls(name)).name for name in (data, self.model.name)]

    @property
    def access(self) -> Access:
        """To the data, and to a model to fine-tune."""
        return Access(self.reading("any").input_storage)

    def reading(self, *inputs: str) -> Job:
        """The job that reads these images."""
        return Job.of({"inputs": inputs} | {name: getattr(self, name) for name in READING})


def make_config(source: object, overrides: Mapping[str, Any]) -> Config:
    """The settings of a file or a mapping, with `overrides` on top and with absolute paths."""
    given = {name: value for name, value in overrides.items() if value is not None}
    if isinstance(source, Mapping) or source is None:
        settings, home = dict(source or {}), Path.cwd()
    else:
        file = Path(str(source)).expanduser().absolute()
        settings, home = read_settings(file), file.parent
    config = Config.of(settings | given)
    model, data, output = (Path.cwd() if n in given else home for n in ("model", "data", "output"))
    places: Any = config.data
    if isinstance(places, str):
        places = locate(data, places)
    else:
        places = LabelledRasters(**{name: locate(data, path) for name, path in places if path})
    config.reading("checked")
    return config.model_copy(
        update={
            "model": locate_model(model, config.model),
            "data": places,
            "output": locate(output, config.output),
        }
    )
