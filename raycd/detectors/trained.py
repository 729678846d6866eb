"""A model folder as a detector."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from raycd.core.device import Device
from raycd.core.errors import JobError
from raycd.detectors.adapter import is_worth_exporting
from raycd.detectors.identity import Trace, digest
from raycd.detectors.models import blamed
from raycd.detectors.probe import example
from raycd.detectors.protocol import Detector, Encoding, Past, Recipe
from raycd.detectors.window_limit import clamp_window
from raycd.inference import onnx_runtime
from raycd.inference.compilation import compile_function
from raycd.inference.eager import autocast, move_module
from raycd.inference.folding import fold_batch_norms
from raycd.inference.stages import Traits
from raycd.networks.own import Own

if TYPE_CHECKING:
    from raycd.job import Job
    from raycd.networks.about import About
    from raycd.networks.folder import Saved
    from raycd.networks.protocol import Network

VERSIONS = {"fm-changenet": 1, "changeflow": 1}  # raise one when the same weights give other pixels
INFERENCE_OPTIONS = {"fm-changenet": ("times",), "changeflow": ("steps", "samples")}
STRIDE = 32
_COMPILED = ("fm-changenet",)  # it draws no noise, so ONNX Runtime can run it
_BATCH_PIXELS = {"cpu": 2 * 256**2, "cuda": 32 * 256**2}  # a CPU repacks the weights for each batch
_LARGEST_BATCH = 64


@torch.inference_mode(False)
@torch.no_grad()
def recipe(saved: Saved, job: Job, bands: tuple[str, ...], shape: tuple[int, int]) -> Recipe:
    about, args = saved.about, job.detector.args
    check_bands(saved, bands)
    adjustable = INFERENCE_OPTIONS.get(about.model, ())
    options = {key: args[key] for key in adjustable if key in args}
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers are not ours to draw
        network = saved.network(options)
    job.detector.check_args(saved.name, (*adjustable, *network.layers, "trust_code"))
    extras = tuple(layer for layer in network.layers if job.detector.is_on(layer))
    if network.free_window and job.window not in (None, about.window):
        job = clamp_window(job, shape)
    window = _window(saved, network, job)

    image = example(len(bands), window, 1)[0]
    if isinstance(network, Own):
        code, encoding = _tried(network, image)
    else:
        code, encoding = str(VERSIONS[about.model]), network.encode(image)
    config = about.model_dump(mode="json") | {
        "model": PurePath(about.model).name,
        "options": about.options | options,
    }
    identity = {
        "name": config["model"],
        "code": code,
        "weights": digest(saved.weights),
        "config": digest(json.dumps(config, sort_keys=True)),
        "layers": extras,
    }
    compiles = about.model in _COMPILED and is_worth_exporting(job, shape)
    key = digest(json.dumps(identity), str(window)) if compiles else None
    return Recipe(
        name=saved.name,
        identity=identity,
        load=_Loader(saved, options, extras, window, key),
        window=window,
        overlap=window // 8 if job.overlap is None else job.overlap,
        planes=len(bands),
        threshold=about.threshold,
        channels=1 + len(extras),
        extras=extras,
        encoding_bytes=sum(part.nbytes for part in encoding),
        neural=True,
        seeded=True,
        leeway=about.leeway,
    )


class Calibrated(nn.Module):
    """A network from the imagery's own units to confidence, and then the `extras`."""

    def __init__(self, network: Network, about: About, extras: tuple[str, ...]) -> None:
        super().__init__()
        self.network, self.slope, self.bias = network, about.slope, about.bias
        self.mean = nn.Buffer(torch.tensor(about.mean)[:, None, None])
        self.spread = nn.Buffer(torch.tensor(about.spread)[:, None, None])
        self.channels = [1 + network.layers.index(name) for name in extras]

    def encode(self, windows: Tensor) -> Encoding:
        return self.network.encode((windows - self.mean).div_(self.spread))

    def compare(self, before: Encoding, after: Encoding, seeds: Tensor | None = None) -> Tensor:
        output = self.network.compare(before, after, seeds).float()
        confidence = (self.slope * output[:, 0] + self.bias).sigmoid()
        return torch.stack([confidence, *(output[:, index] for index in self.channels)], dim=1)


class Trained:
    """A detector that runs a calibrated network in PyTorch."""

    def __init__(self, model: Calibrated, window: int, device: Device) -> None:
        is_built_in = not isinstance(model.network, Own)  # a user's module may keep state
        if is_built_in:
            fold_batch_norms(model)
        move_module(model, device.kind, channels_last=is_built_in)
        default = min(max(_BATCH_PIXELS[device.kind] // window**2, 1), _LARGEST_BATCH)
        # In int8, the windows of a batch would share their scales.
        self.batch_size = 1 if device.precision == "int8" else device.batch_size or default
        self._layout = torch.channels_last if is_built_in else torch.contiguous_format
        compiles = device.compile and device.precision != "int8"
        self.is_thread_safe = is_built_in and not compiles
        self._encode = compile_function(model.encode, "The model", compiles, self.batch_size)
        self._compare = compile_function(model.compare, "The model", compiles, self.batch_size)
        self._device = device

    def encode(self, windows: Tensor) -> Encoding:
        with autocast(self._device):
            return self._encode(windows.contiguous(memory_format=self._layout))

    def compare(
        self, before: Encoding, after: Encoding, fit: Tensor | None, past: Past | None = None
    ) -> Tensor:
        with autocast(self._device):
            return self._compare(before, after, fit)


@dataclass(frozen=True)
class _Loader:
    """A recipe's `load`."""

    saved: Saved
    options: Mapping[str, Any]
    extras: tuple[str, ...]
    window: int
    key: str | None  # of the compiled graphs, if the network is worth compiling

    def __call__(self, device: Device) -> Detector:
        torch.set_num_threads(device.threads)
        if self.key and (device.kind, device.precision) == ("cpu", "fp32"):
            traits = Traits(paired=True, batched=True, neural=True)
            if detector := onnx_runtime.load(self.key, traits, self._example):
                return detector
        return Trained(self._build(), self.window, device)

    def _build(self) -> Calibrated:
        with torch.random.fork_rng(devices=[]):
            network = self.saved.network(self.options)
        return Calibrated(network, self.saved.about, self.extras).eval()

    def _example(self) -> onnx_runtime.Example:
        model = self._build()
        before, after = example(len(model.mean), self.window, 1)
        return model, model.mean + model.spread * before, model.mean + model.spread * after


def has_own_bands(about: About) -> bool:
    """Whether its bands can be looked for in other imagery. A plain 1, 2, 3 cannot."""
    numbers = [_number(band) for band in about.bands]
    return numbers != list(range(1, len(numbers) + 1))


def _number(band: str) -> int | None:
    match = re.fullmatch(r"(?:band[ _]?)?(\d+)", band.lower())
    return int(match[1]) if match else None


def check_bands(saved: Saved, bands: tuple[str, ...]) -> None:
    """A band without a name, on either side, is taken for the one in its place."""
    own = saved.about.bands
    if len(own) != len(bands) or not all(
        one.lower() == other.lower() or _number(one) or _number(other)
        for one, other in zip(own, bands, strict=True)
    ):
        raise JobError(
            f"The job has the bands {', '.join(bands)}, but {saved.name} needs {len(own)}: "
            f"{', '.join(own)}. Choose other inputs, or name these, in this order, with --bands."
        )


def _window(saved: Saved, network: Network, job: Job) -> int:
    own = saved.about.window
    window = job.window or own
    if window != own and not network.free_window:
        raise JobError(
            f"{saved.name} runs only on the windows of {own} px that it was trained on, "
            f"not {window}. Remove the window setting."
        )
    if window != own and window % STRIDE:
        raise JobError(
            f"{saved.name} needs a window that is a multiple of {STRIDE} px, not {window}. "
            "Change the window setting, or remove it."
        )
    job.check_overlap(window)
    return window


def _tried(network: Own, image: Tensor) -> tuple[str, Encoding]:
    """A digest of what a user's code does with one window, and that window's encoding."""
    trace = Trace(network)
    trace.declare("input", [image])
    fact = f"{network.name} fails on a window of {image.shape[-1]} px"
    with blamed(fact, "Run it with the window and the code that it was trained with."), trace:
        encoding = network.encode(image)
        network.compare(encoding, encoding)
    return trace.digest(), encoding
