"""A tiny archive whose cube is known without raycd, and kills at a chosen storage operation."""

import datetime as dt
import itertools
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import raycd
from raycd.cube.store import Store
from tests.archives import write_tiff
from tests.models import Difference

HEIGHT, WIDTH = 16, 32
JOB = {"block": 16, "window": 16, "overlap": 0, "align": "none", "engine": "local", "workers": 1}


class Archive:
    """One scene of random levels 1 to 4 for each day offset. Change is a difference over `cut`."""

    def __init__(self, directory, days=(0, 10, 20)):
        self.directory, self.pixels, self._seeds = Path(directory), {}, itertools.count()
        for day in days:
            self.write_scene(day)

    def get_path(self, day):
        return self.directory / f"{get_date(day)}.tif"

    def write_scene(self, day, width=WIDTH):
        levels = np.random.default_rng(next(self._seeds)).integers(1, 5, (1, HEIGHT, WIDTH))
        write_tiff(self.get_path(day), levels[..., :width].astype(np.float32))
        self.pixels[day] = np.where(np.arange(WIDTH) < width, levels[0], np.nan)

    def remove_scene(self, day):
        self.get_path(day).unlink()
        del self.pixels[day]

    def run_job(self, output, cut=0.5, **settings):
        return raycd.run(self.directory, output, detector=Difference(cut), **JOB | settings)

    def get_expected_change(self, cut=0.5, excluded_days=()):
        """Return the `change` layer of a fresh run, as `read_change` does."""
        first, *days = sorted(set(self.pixels) - set(excluded_days))
        history, change = self.pixels[first], {}
        for day in days:
            difference = np.abs(self.pixels[day] - history)
            layer = np.where(np.isnan(difference), 255, difference > cut)
            change[get_date(day)] = layer.astype(np.uint8).tobytes()
            history = np.where(np.isnan(self.pixels[day]), history, self.pixels[day])
        return change


def get_date(day):
    return str(dt.date(2020, 1, 1) + dt.timedelta(day))


def read_change(cube):
    """Return the bytes of each step of `change`, by date."""
    layers = cube.change.fillna(255).values.astype(np.uint8)
    dates = map(str, cube.time.values.astype("datetime64[D]"))
    return {date: layer.tobytes() for date, layer in zip(dates, layers, strict=True)}


class KilledError(BaseException):
    """Stands for SIGKILL: the run makes no further write."""


@contextmanager
def intercept_writes(callback):
    """Call `callback(operation, key)` before each put, copy and deletion outside the lease."""

    def wrap(name):
        method = getattr(Store, name)

        def call(store, *arguments):
            keys = arguments[0] if name == "delete" else [arguments[name == "copy"]]
            if keys and "lease" not in keys[0]:
                callback(name, keys[0])
            return method(store, *arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("put", "copy", "delete"):
            patch.setattr(Store, name, wrap(name))
        yield


@contextmanager
def kill_at(is_fatal):
    """Kill the enclosed run at the first write for which `is_fatal(operation, key)` is true."""
    kills = []

    def check_write(operation, key):
        if kills or is_fatal(operation, key):
            kills.append(key)
            raise KilledError

    with intercept_writes(check_write), suppress(KilledError):
        yield kills


def kill_after(write_count):
    counter = itertools.count()
    return kill_at(lambda *_: next(counter) >= write_count)
