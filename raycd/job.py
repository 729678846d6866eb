"""The job: every setting, defined once for the command line, job files and Python."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from raycd.core.errors import JobError
from raycd.products.request import Export, check_apart
from raycd.settings import (
    Day,
    DayOrId,
    Finite,
    Integers,
    LastDay,
    Region,
    Settings,
    Storage,
    Text,
    Texts,
    Word,
    as_text,
    as_word,
    listed,
    period,
)

# The settings that co-registering one image takes.
ALIGN_SETTINGS = ("align", "max_shift", "bands", "nodata", "mask", "device", "input_storage")
# And those that an export takes besides its own.
EXPORT_SETTINGS = ("engine", "workers", "output_storage", "input_storage", "inputs")
LABEL_FREE = {  # with the args of each
    "auto": ("history",),
    "spectral": ("history",),
    "features": ("history", "encoder"),
}
TRAINABLE = ("fm-changenet", "changeflow")
DETECTORS = (*LABEL_FREE, *TRAINABLE)


class PathInput(Settings):
    """A file, glob, folder, Zarr store or STAC document."""

    path: Text
    date: Day | None = None


class StacSearch(Settings):
    """A search of a STAC API, within the job's `aoi`, `start` and `end`."""

    stac: str
    collections: Texts = ()
    max_cloud: float | None = Field(None, ge=0, le=100)
    query: dict[str, Any] | None = None


class Mask(Settings):
    """A band that marks cloud. With neither `values` nor `bits`, all but 0 is cloud."""

    band: Text
    values: Integers = ()
    bits: Integers = ()
    margin: int = Field(0, ge=0, le=256)  # pixels of the grid


class DetectorChoice(Settings):
    name: Any = "auto"  # text, a torch module, or a model folder that has been read
    args: dict[str, Any] = Field(default_factory=dict)

    def check_args(self, subject: str, known: tuple[str, ...]) -> None:
        for key in self.args:
            if key not in known:
                remedy = f"It takes: {', '.join(known)}." if known else "Remove args."
                raise JobError(f"{subject} takes no argument {key!r}. {remedy}")

    def is_on(self, key: str) -> bool:
        if not isinstance(value := self.args.get(key, False), bool):
            raise JobError(f"The detector's argument {key} is {value!r}. Set it to true or false.")
        return value


class AlignChoice(Settings):
    name: Annotated[Literal["auto", "match", "roma", "morph", "none"], Word] = "auto"
    reference: Text | None = None  # an image whose geometry every date is brought onto
    refiner: Text | None = None  # a model folder
    # The second try, which there is if there is a matcher.
    matcher: Annotated[Literal["ties", "roma", "sift", "loftr"], Word] | None = None
    weights: Text | None = None  # the matcher's
    bridge: Annotated[Literal["morph", "dates", "fade"], Word] | None = None
    frames: int = Field(5, ge=3, le=64)  # with the two ends
    window: int = Field(256, ge=64, le=2048, multiple_of=32)
    everywhere: bool = False  # and with no first try
    model: Text = "stable-diffusion-v1-5/stable-diffusion-v1-5"
    steps: int = Field(50, ge=1, le=500)
    lora_steps: int = Field(200, ge=0, le=10_000)

    @property
    def is_off(self) -> bool:
        return self.name == "none" and not self.refiner

    @property
    def has_first_try(self) -> bool:
        return self.name != "none" and not self.everywhere

    @property
    def searches(self) -> bool:
        """Whether every date is searched for rotation and scale."""
        return self.name != "auto"

    @model_validator(mode="before")
    @classmethod
    def _implied(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        given = {key: value for key, value in given.items() if value is not None}
        implied = {"roma": {"matcher": "roma"}, "morph": {"bridge": "morph"}}
        given = implied.get(str(as_word(given.get("name"))), {}) | given
        given = {k: v for k, v in given.items() if k not in ("bridge", "refiner") or v != "none"}
        return {"matcher": "ties"} | given if "bridge" in given else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        needs = {  # what each option is of no use without
            ("reference",): (not self.is_off, "alignment"),
            ("bridge", "matcher"): (self.name != "none", "alignment"),
            ("window", "everywhere"): (self.matcher, "a bridge or a matcher"),
            ("weights",): (self.matcher in ("roma", "loftr"), "the matcher roma or loftr"),
            ("frames",): (self.bridge, "a bridge"),
            ("model", "steps", "lora_steps"): (self.bridge == "morph", "the morph"),
        }
        for options, (met, what) in needs.items():
            for option in options:
                if not met and getattr(self, option) != AlignChoice.model_fields[option].default:
                    hint = " A matcher's files are its weights." * (option == "model")
                    raise ValueError(f"{option} has no use without {what}. Remove it.{hint}")
        return self


class Job(Settings):
    """What to read, how to compare it, and where the result goes."""

    inputs: tuple[Any, ...] = Field(
        (), description="Files, globs, folders, Zarr stores or STAC, local or in a bucket."
    )
    output: Text | None = Field(
        None, description="The cube to write: a folder or a bucket URL. It may hold {fingerprint}."
    )
    dates: tuple[Day, ...] | str | None = Field(
        None, description="A date for each input, or a pattern for the names, such as %d%m%Y."
    )
    start: Day | None = Field(None, description="Leave out earlier dates.")
    end: LastDay | None = Field(None, description="Leave out later dates.")
    exclude: Texts = Field((), description="Scene ids, globs or dates to leave out.")
    input_storage: Storage = Field(
        default_factory=dict, validate_default=True,
        description="For inputs and models: endpoint, anonymous, requester_pays.",
    )  # fmt: skip
    output_storage: Storage = Field(
        default_factory=dict, validate_default=True,
        description="For the cube: endpoint, anonymous, requester_pays.",
    )  # fmt: skip

    bands: Texts | None = Field(
        None, min_length=1, description="Common names, the source's own names, or numbers from 1."
    )
    sensor: Annotated[str, Word] | None = Field(
        None, description="The sensor, where it is not recognised, or none."
    )
    mask: Mask | Literal["none"] | None = Field(
        None, description="A cloud mask of your own: band, values or bits, margin. Or none."
    )
    scale: Finite | None = Field(None, description="Physical value = stored * scale + offset.")
    offset: Finite | dict[DayOrId, Finite] | None = Field(
        None, description="Added after the scale: one number, or one by date or scene id."
    )
    nodata: float | None = Field(None, description="The stored value that means no data.")
    units: Annotated[Literal["physical", "raw"], Word] = Field(
        "physical", description="What a model gets: physical values, or the raw stored numbers."
    )

    crs: Text | None = Field(None, description="The grid's CRS.")
    resolution: Finite | None = Field(None, gt=0, description="The grid's pixel, in CRS units.")
    aoi: Region | None = Field(
        None, description="A lon/lat box (west,south,east,north), a vector file or a raster mask."
    )

    detector: DetectorChoice = Field(
        default_factory=dict, validate_default=True,
        description="auto (default), spectral, features, a model folder or Hugging Face id, "
        "a .pt2 or .onnx file, or module:callable.",
    )  # fmt: skip
    model_output: (
        Annotated[Literal["logits", "probabilities", "classes", "values"], Word] | None
    ) = Field(None, description="What a model returns: logits, probabilities, classes or values.")
    align: AlignChoice = Field(
        default_factory=dict, validate_default=True,
        description="auto (default), match (for rotation and scale), roma, morph or none. "
        "Takes options as a mapping: {name: morph, model: ...}.",
    )  # fmt: skip
    max_shift: int = Field(
        32, ge=1, le=512, description="The largest offset searched along each axis, in pixels."
    )
    pairing: Annotated[Literal["last-clear", "baseline"], Word] = Field(
        "last-clear", description="Compare with each pixel's last-clear look, or with a baseline."
    )
    baseline: Day | None = Field(None, description="The baseline's date, if not the first.")
    lookback: int = Field(
        730, ge=0, le=65534, description="Days of history. The previous eight dates always count."
    )
    threshold: float | None = Field(
        None, ge=0, le=1, description="The confidence from which a pixel counts as changed."
    )
    window: int | None = Field(None, ge=1, le=8192, description="Pixels a side that a model sees.")
    overlap: int | None = Field(None, ge=0, description="Pixels that neighbouring windows share.")

    block: int | None = Field(None, ge=1, le=32768, description="Pixels a side of a unit of work.")
    engine: Annotated[Literal["auto", "ray", "local"], Word] = Field(
        "auto", description="ray, local (this process) or auto."
    )
    workers: int | None = Field(
        None,
        ge=1,
        description="Ray actors to ask for. Without it, as many as the cluster has room for.",
    )
    gpus_per_worker: float | None = Field(None, ge=0, le=1, description="GPUs for each actor.")
    cpus_per_worker: int | None = Field(None, ge=1, description="Cores for each actor.")
    device: Annotated[Literal["auto", "cpu", "cuda"], Word] = Field(
        "auto", description="cpu, cuda or auto."
    )
    precision: Annotated[Literal["auto", "fp32", "fp16", "bf16", "int8"], Word] = Field(
        "auto", description="fp32, fp16, bf16, int8 or auto: fp32 on a CPU, and mixed on a GPU."
    )
    batch_size: int | None = Field(None, ge=1, le=65536, description="Windows for each model call.")
    compile: Annotated[Literal["auto"] | bool, Word] = Field(
        "auto",
        description="Compile the model and per-pixel stages: true, false, or auto for long jobs.",
    )
    retries: int = Field(8, ge=0, le=100, description="Further tries after a passing error.")
    timeout: Finite = Field(30, gt=0, description="Seconds that a request may stall.")
    stall: Finite = Field(
        120, gt=0, description="Seconds that an actor may get nowhere before it is replaced."
    )
    wait: Finite = Field(
        900, ge=0, description="Seconds to wait for an autoscaler to add a node that fits a worker."
    )
    overwrite: bool = Field(False, description="Replace a cube that was made with other settings.")
    prune: bool = Field(
        False, description="Drop the steps of dates that have left the inputs, or start and end."
    )
    exports: tuple[Export, ...] = Field(
        (), description="Files to make after each run: paths, or mappings as export takes."
    )

    def check_overlap(self, window: int) -> None:
        if (self.overlap or 0) >= window:
            raise JobError(f"overlap must be less than window ({window}). Lower it.")

    @field_validator("inputs", mode="before")
    @classmethod
    def _inputs(cls, given: Any) -> tuple[Any, ...]:
        """Each becomes a PathInput or a StacSearch. Objects, such as xarray's, stay as they are."""

        def parse(item: Any) -> Any:
            if isinstance(item, str | os.PathLike | int):
                return PathInput(path=str(item))
            if isinstance(item, dict) and "stac_version" not in item:
                return (StacSearch if "stac" in item else PathInput).model_validate(item)
            return item

        return tuple(map(parse, given if isinstance(given, list | tuple) else [given]))

    @field_validator("exports", mode="before")
    @classmethod
    def _exports(cls, given: Any) -> list[Any]:
        items = listed(given)
        return [item if isinstance(item, Mapping | Export) else {"path": item} for item in items]

    @field_validator("dates", mode="before")
    @classmethod
    def _dates(cls, given: Any) -> Any:
        if isinstance(given, str) and "%" in given:
            return given
        return tuple(period(day)[0] for day in listed(given))

    @field_validator("mask", mode="before")
    @classmethod
    def _mask(cls, given: Any) -> Any:
        if given is False or as_word(given) in ("none", "false", "no", "off"):
            return "none"
        return Mask.model_validate({"band": given} if isinstance(given, str | int) else given)

    @field_validator("crs", mode="before")
    @classmethod
    def _crs(cls, given: Any) -> str:
        return f"EPSG:{given}" if str(given).isdigit() else str(given)

    @field_validator("detector", mode="before")
    @classmethod
    def _detector(cls, given: Any) -> Any:
        if isinstance(given, DetectorChoice):
            return given
        choice = given if isinstance(given, Mapping) else {"name": given}
        return {key: as_text(value) for key, value in choice.items()}

    @field_validator("align", mode="before")
    @classmethod
    def _align(cls, given: Any) -> Any:
        if isinstance(given, Mapping | AlignChoice):
            return given
        return {"name": "auto" if given is True else given or "none"}

    @model_validator(mode="before")
    @classmethod
    def _baseline_implies_its_pairing(cls, given: Any) -> Any:
        if given.get("baseline") is not None and given.get("pairing") is None:
            return {**given, "pairing": "baseline"}
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.inputs:
            raise ValueError("The job has no inputs. Name the imagery of two dates or more.")
        if self.start and self.end and self.start > self.end:
            raise ValueError(f"start ({self.start}) is after end ({self.end}). Swap them.")
        if self.baseline and self.pairing != "baseline":
            raise ValueError("baseline has no use with pairing: last-clear. Remove one of them.")
        if self.window:
            self.check_overlap(self.window)
        if self.scale == 0:
            raise ValueError("A scale of 0 would erase the imagery. Give the real one.")
        if self.gpus_per_worker == 0 and self.device == "cuda":
            raise ValueError("device and gpus_per_worker disagree. Remove one of them.")
        check_apart(self.exports)
        return self
