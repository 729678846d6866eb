"""Choosing and running a detector, as the engine does."""

import pickle

import torch

from raycd.core.device import Device
from raycd.core.errors import JobError
from raycd.detectors import choose
from raycd.job import Job
from tests.needs import need

RGB = ("red", "green", "blue")
LARGE = (2000, 2000)  # a grid on which models are compiled


def chosen(detector, bands=RGB, shape=(64, 64), metres=None, **settings):
    job = Job.of({"inputs": ["unused"], "detector": detector, **settings})
    return choose(job, bands, shape, metres)


def features(**settings):
    try:
        return chosen("features", **settings)
    except JobError as error:
        need("cannot be fetched" not in str(error), str(error))
        raise


def loaded(recipe, **device):
    """As on a worker, which gets the recipe by pickle."""
    return pickle.loads(pickle.dumps(recipe)).load(Device(**device))


def images(size=64, batch=1, bands=3, seed=1):
    """Before and after."""
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.rand(batch, bands, size, size, generator=generator) for _ in range(2))


@torch.no_grad()
def detected(detector, before, after, fit=None):
    batches = zip(before.split(detector.batch_size), after.split(detector.batch_size), strict=True)
    return torch.cat(
        [
            detector.compare(
                detector.encode(one),
                detector.encode(other),
                None if fit is None else fit.expand(len(one), -1),
            )
            for one, other in batches
        ]
    )


@torch.no_grad()
def one_by_one(model, before, after):
    """The model's own output, for each window alone."""
    pairs = zip(before.split(1), after.split(1), strict=True)
    return torch.cat([model(one.clone(), other.clone()) for one, other in pairs])


def prepare_image(calibration, pixels, fit):
    """Take and return (band, y, x) arrays."""
    return calibration.prepare(torch.tensor(pixels)[None], torch.tensor(fit)[None])[0].numpy()


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
