"""Opens a job's imagery as its detector needs it. A model folder says what it was trained on."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from odc.geo.geobox import GeoBox

from raycd.core.errors import JobError
from raycd.detectors.choose import saved_model
from raycd.job import Job
from raycd.sources import Stack, open_sources

if TYPE_CHECKING:
    from raycd.networks.folder import Saved

OTHER_PIXEL = 2  # the ratio of pixel sizes from which a model is out of its depth


def open_imagery(job: Job, grid: GeoBox | None) -> Stack:
    saved = saved_model(job)
    if saved is None:
        return open_sources(job, grid)
    stack = with_own_bands(job, grid, saved) or open_sources(job, grid)
    if job.scale is None:
        _check_numbers(stack, saved)
    return replace(stack, notes=(*stack.notes, *_pixel_note(stack, saved)))


def with_own_bands(job: Job, grid: GeoBox | None, saved: Saved) -> Stack | None:
    from raycd.detectors.trained import has_own_bands

    bands = saved.about.bands
    if job.bands in (None, bands) and has_own_bands(saved.about):
        with suppress(JobError):  # any fault but a missing band recurs with the usual bands
            return replace(open_sources(job.model_copy(update={"bands": bands}), grid), bands=bands)
    return None


def _check_numbers(stack: Stack, saved: Saved) -> None:
    """Refuse integers that cannot be in the model's units, where their type alone shows it."""
    scene, about = stack.dates[0].scenes[0].scene, saved.about
    band, mean, spread = scene.bands[0], about.mean[0], about.spread[0]
    if len(stack.bands) != len(about.bands) or np.dtype(band.dtype).kind not in "iu":
        return
    step = band.scale or 1
    highest = np.iinfo(str(band.dtype)).max * step + (band.offset or 0)
    too_coarse = about.units == "physical" and step == 1 and abs(mean) + spread < 1
    if too_coarse or 0 < highest < mean:
        raise JobError(
            f"{scene.id} holds values up to {highest:g} in steps of {step:.3g}, but {saved.name} "
            f"was trained on values around {mean:.3g}. Set scale to bring them to that range."
        )


def _pixel_note(stack: Stack, saved: Saved) -> tuple[str, ...]:
    own, found = saved.about.pixel_metres, stack.pixel_metres
    if not (own and found) or 1 / OTHER_PIXEL < found / own < OTHER_PIXEL:
        return ()
    return (
        f"The model was trained on a pixel size of {own:g} m, and these pixels are {found:g} m, "
        "so its answers may be poor. Set resolution, or train it on such imagery.",
    )
