"""Fits each date of a cell to the dates before it, for what one window cannot know.

The samples are cut on the device. The fit is on the host: it is robust statistics of at most
16,384 samples, in hundreds of small steps that branch on their results.
"""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from raycd.core.errors import ReadError
from raycd.core.image import NO_DATA
from raycd.detectors.protocol import DateStatus
from raycd.pipeline.alignment.tracker import AlignmentContext
from raycd.pipeline.calibration_field import PATCH_SIDE, Cell, CellFits
from raycd.pipeline.decode import ImageSource
from raycd.pipeline.history import Observation, WindowHistory
from raycd.pipeline.records import RecordStore
from raycd.pipeline.resample import Windows
from raycd.pipeline.sampling import PatchSampler
from raycd.pipeline.spec import Pipeline
from raycd.sources.mosaic import Date

FULL_SUPPORT_PIXELS = 2 * PATCH_SIDE**2  # sampled pixels that make a fit trustworthy
SUSPECT_OUTLIER_FRACTION = 0.6
MAX_ALTERNATIVES = 4  # earlier dates that are read to confirm one that would be rejected
SAVE_INTERVAL = 10  # seconds


class CellCalibrator:
    """Resumes from the cell's record: a JSON list of [digest, fit, support] for each date."""

    def __init__(
        self, pipeline: Pipeline, context: AlignmentContext | None, store: RecordStore, cell: Cell
    ) -> None:
        assert pipeline.recipe.calibration
        self._pipeline = pipeline
        self._calibration = pipeline.recipe.calibration
        self._store = store
        self.box = pipeline.cells.get_box(cell)
        self._key = "records/survey/{}-{}.json".format(*cell)
        self._digests = pipeline.scenes.hash_dates(self.box.grown(pipeline.alignment_radius))
        self.found = self._load_fits()
        self._saved_count, self._saved_time = self.found.date_count, time.monotonic()
        self.dates = [n for n in pipeline.scenes.find_dates(self.box) if n >= self.found.date_count]
        self.sampler = PatchSampler.from_cell(pipeline, context, cell)
        self._history: WindowHistory | None = None

    def calibrate_until(self, source: ImageSource, end: int) -> None:
        """Fit the dates before `end`. A date that cannot be read is recorded in `found.errors`."""
        found, pairing = self.found, self._pipeline.pairing
        for date in [n for n in self.dates if found.date_count <= n < end]:
            try:
                self._calibrate_date(source, date)
            except ReadError as error:
                if pairing.is_remembered(date):  # later dates must not skip it
                    return self.fail_from(date, error)
                found.errors[date] = error.arguments
            found.date_count = date + 1
        found.date_count = max(found.date_count, end)
        if time.monotonic() - self._saved_time > SAVE_INTERVAL:
            self.save_fits()

    def fail_from(self, date: int, error: ReadError) -> None:
        self.found.date_count = self._pipeline.step_count + 1
        self.found.errors.update(dict.fromkeys(range(date, self.found.date_count), error.arguments))

    def save_fits(self) -> None:
        found = self.found
        count = min(found.errors, default=found.date_count)
        if count > self._saved_count:
            entries = [
                (digest, found.fits[date].tolist(), found.support[date])
                if date in found.fits
                else (digest, None, None)
                for date, digest in enumerate(self._digests[:count])
            ]
            self._store.put(self._key, json.dumps(entries).encode())
        self._saved_count, self._saved_time = count, time.monotonic()

    def _load_fits(self) -> CellFits:
        found = CellFits()
        with suppress(ValueError):  # a damaged record is as good as none
            stored = json.loads(self._store.get(self._key) or "[]")
            for (digest, fit, support), expected in zip(stored, self._digests, strict=False):
                if digest != expected:
                    break
                if fit is not None:
                    found.fits[found.date_count] = np.array(fit, np.float32)
                    found.support[found.date_count] = support
                found.date_count += 1
        return found

    def _calibrate_date(self, source: ImageSource, date: int) -> None:
        pairing, sampler = self._pipeline.pairing, self.sampler
        sampler.advance(source, date)
        history = self._history = self._history or self._rebuild_history(source, sampler, date)
        sample, dense = sampler.sample(source, date), None
        if sample.quality is not None:
            minimum = min(FULL_SUPPORT_PIXELS, sample.quality.numel() // 4)
            if np.count_nonzero(sample.quality.numpy() != NO_DATA) < minimum:
                dense = sampler.make_dense(source, self.box, date)
        if dense:
            self._fit_with_sampler(source, dense, date)
        elif not self._fit_textured(source, date, history, sample):
            self._fit(source, sampler, date, history, sample)
        status = self._get_status(date)
        if pairing.is_remembered(date) and status != DateStatus.REJECTED:
            if status == DateStatus.RESTARTED:
                history = self._history = WindowHistory(fill_value=0)
            history.append(self._observe(date, sample), pairing.get_oldest_day(date))

    def _fit_textured(
        self, source: ImageSource, date: int, history: WindowHistory, sample: Windows
    ) -> bool:
        """Fit a date to ground that the patches miss, and return whether that succeeded."""
        if history.image is None:
            return False
        if not (sampler := self.sampler.make_textured(source, self.box, date, sample)):
            return False
        self._fit_with_sampler(source, sampler, date)
        # Unmasked clouds over the sea are textured too, but are not the same on two dates.
        band_count = len(self._pipeline.stack.bands)
        return self._calibration.has_dominant_cover(self.found.fits[date], band_count)

    def _fit_with_sampler(self, source: ImageSource, sampler: PatchSampler, date: int) -> None:
        history = self._rebuild_history(source, sampler, date)
        self._fit(source, sampler, date, history, sampler.sample(source, date))

    def _fit(
        self,
        source: ImageSource,
        sampler: PatchSampler,
        date: int,
        history: WindowHistory,
        sample: Windows,
    ) -> None:
        history.expire(self._pipeline.pairing.get_oldest_day(date))
        shape = sample.pixels.shape[2:]
        clear, seen = (
            np.ones(shape, bool) if mask is None else mask[0, 0].numpy()
            for mask in (sample.clear, history.get_seen_mask(sample.pixels))
        )
        after = np.where(clear, sample.pixels[0].numpy(), np.float32(0))
        before = np.zeros((self._pipeline.recipe.planes, *shape), np.float32)
        before = before if history.image is None else history.image[0].numpy()
        fits = self.found.fits
        accepted = (n for n in reversed(fits) if self._get_status(n) != DateStatus.REJECTED)
        previous = next((fits[n] for n in accepted if n < date), None)
        alternatives = self._sample_alternatives(source, sampler, date, history)
        has_known_units = _has_known_units(self._pipeline.stack.dates[date])
        fit = self._calibration.fit(
            before, after, clear & seen, previous, alternatives, has_known_units
        )
        # A cell's first date defines its radiometry, so that needs nothing to be compared with.
        sample_count = np.count_nonzero(clear & seen if seen.any() else clear)
        self.found.support[date] = float(np.clip(sample_count / FULL_SUPPORT_PIXELS, 1e-6, 1))
        self.found.fits[date] = fit

    def _get_status(self, date: int) -> DateStatus:
        band_count = len(self._pipeline.stack.bands)
        return DateStatus(int(self._calibration.get_status(self.found.fits[date], band_count)))

    def _sample_alternatives(
        self, source: ImageSource, sampler: PatchSampler, date: int, history: WindowHistory
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the physical samples and masks of recent dates that differ from the history.

        They are the dates that it left out, where no later one has replaced them, and the last
        date before a confirmed change, to which the ground may return.
        """
        pairing, count, is_replaced = self._pipeline.pairing, 0, False
        for earlier in reversed(replace(pairing, baseline=None).get_history_dates(date)):
            if earlier not in self.found.fits:
                continue
            status, mask = self._get_status(earlier), None
            if status == DateStatus.RESTARTED or count == MAX_ALTERNATIVES:
                return
            if status == DateStatus.ACCEPTED:
                mask, is_replaced = np.array(is_replaced), False
            elif status == DateStatus.CONFIRMED and pairing.is_remembered(earlier):
                is_replaced = True
            else:
                mask = np.asarray(history.find_older(pairing.days[earlier]))
            if mask is not None and mask.any():
                sample, count = sampler.sample(source, earlier), count + 1
                clear = True if sample.clear is None else sample.clear.numpy()
                mask = np.broadcast_to(mask & clear, sample.pixels[:, :1].shape)
                yield sample.pixels[0].numpy(), mask[0, 0]

    def _observe(self, date: int, sample: Windows) -> Observation:
        fit = torch.from_numpy(self.found.fits[date][None])
        image = self._calibration.prepare(sample.pixels, fit)
        return Observation(image, sample.quality, self._pipeline.pairing.days[date])

    def _rebuild_history(
        self, source: ImageSource, sampler: PatchSampler, date: int
    ) -> WindowHistory:
        history = WindowHistory(fill_value=0)
        for earlier in reversed(self._pipeline.pairing.get_history_dates(date)):
            if (missing := history.find_missing(None)) is not None and not missing.any():
                break
            if earlier not in self.found.fits:
                continue
            if (status := self._get_status(earlier)) != DateStatus.REJECTED:
                history.prepend(self._observe(earlier, sampler.sample(source, earlier)), None)
            if status == DateStatus.RESTARTED:
                break
        history.finish_rebuilding()
        return history


def _has_known_units(date: Date) -> bool:
    """Return whether a sensor, a tag or the job gave the scale. Bytes get 1 / 255 without one."""
    bands = (band for placed in date.scenes for band in placed.scene.bands)
    return all(band.scale not in (None, 1, 1 / 255) for band in bands)


def find_suspect_dates(pipeline: Pipeline, found: Iterable[CellFits]) -> dict[str, float]:
    """Return the dates that a fit hides, with the fraction of their ground that was an outlier."""
    calibration, stack = pipeline.recipe.calibration, pipeline.stack
    samples = defaultdict(list)
    for cell in found:
        assert calibration
        for date, fit in cell.fits.items():
            fraction = calibration.get_outlier_fraction(fit, len(stack.bands))
            samples[str(stack.dates[date].day)].append((fraction, cell.support[date]))
    means = {day: fmean(*zip(*cells, strict=True)) for day, cells in samples.items()}
    return {day: round(mean, 4) for day, mean in means.items() if mean >= SUSPECT_OUTLIER_FRACTION}
