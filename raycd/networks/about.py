"""What a model folder says of its model, in config.json."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from raycd.core.errors import JobError
from raycd.settings import Finite

FORMAT_VERSION = 1


class About(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    model: str  # a built-in model's name, or module:callable, or file.py:callable
    options: dict[str, Any]  # all of a built-in model's, or a callable's keywords
    bands: tuple[str, ...]
    units: Literal["physical", "raw"]
    mean: tuple[Finite, ...]  # a network sees (value - mean) / spread of each band
    spread: tuple[Annotated[Finite, Field(gt=0)], ...]
    pixel_metres: float | None
    window: int = Field(gt=0)
    leeway: Finite = Field(default=0, ge=0)  # pixels that the dates of its training data lay apart
    # confidence = sigmoid(slope * logit + bias)
    slope: Finite = 1
    bias: Finite = 0
    threshold: float = Field(default=0.5, ge=0, le=1)

    @classmethod
    def parse(cls, text: bytes, file: str) -> About:
        try:
            given = json.loads(text)
        except ValueError:
            raise JobError(f"{file} is cut short or is not JSON. Copy the folder again.") from None
        if not isinstance(given, dict) or not isinstance(given.get("format_version"), int):
            raise JobError(
                f"{file} was not written by `raycd train`. Name a function that loads that "
                "model, as module:callable, or export it to .pt2 or .onnx."
            )
        if given["format_version"] > FORMAT_VERSION:
            raise JobError(
                f"{file} has format {given['format_version']}, and this raycd reads up to "
                f"{FORMAT_VERSION}. Upgrade raycd."
            )
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            where = first["loc"][0] if first["loc"] else "bands"
            raise JobError(
                f"{file} is wrong at {where!r} ({first['msg']}). Mend it, or copy the folder again."
            ) from None

    @model_validator(mode="after")
    def _one_for_each_band(self) -> Self:
        if not len(self.bands) == len(self.mean) == len(self.spread):
            raise ValueError("each band needs one mean and one spread")
        return self
