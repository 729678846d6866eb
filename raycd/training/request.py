"""What `evaluate` is asked: its own settings, and those of a job that apply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from raycd.core.errors import JobError
from raycd.job import Job
from raycd.settings import Finite, Text, Texts

type Move = float | Literal["severe"]


class Request(Job):
    """A job whose one input is a dataset, or a cube."""

    labels: Text | None = Field(None, description="For a cube: a label raster, or polygons.")
    split: Text | None = Field(None, description="Only this part, such as train, val or test.")
    scenes: Texts = Field((), description="Only the pairs whose names match these globs.")
    move: Annotated[Finite, Field(ge=0, le=512)] | Literal["severe"] | None = Field(
        None, description="First move each later image: by up to so many pixels, or severe."
    )
    seed: int = Field(0, description="Chooses the moves.")


OWN_SETTINGS = tuple(name for name in Request.model_fields if name not in Job.model_fields)
_UNUSED = ("inputs", "output", "overwrite", "aoi")
SETTINGS = (*OWN_SETTINGS, *(name for name in Job.model_fields if name not in _UNUSED))
_OF_A_CUBE = (
    "labels", "start", "end", "threshold", "input_storage", "output_storage", "retries", "timeout",
)  # fmt: skip


def make_request(dataset: object, settings: Mapping[str, Any]) -> Request:
    """Validate the settings, and refuse any that would have no effect."""
    request = Request.of({"inputs": [dataset], **settings})
    given = [name for name, value in settings.items() if value is not None]
    subject, used = ("a finished cube", _OF_A_CUBE) if request.labels else ("pairs", SETTINGS)
    if unused := [name for name in given if name not in used]:
        raise JobError(f"{unused[0]} has no use in scoring {subject}. Remove it.")
    return request
