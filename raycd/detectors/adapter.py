"""From a torch model to a recipe: its window, its identity and its runtime."""

from __future__ import annotations

import copy
import json
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from raycd.core.device import Device
from raycd.core.errors import JobError
from raycd.detectors.identity import Trace, digest
from raycd.detectors.models import Model, Source
from raycd.detectors.outputs import reading
from raycd.detectors.probe import Probe, example
from raycd.detectors.protocol import Detector, Recipe
from raycd.detectors.window_limit import clamp_window
from raycd.inference.eager import Eager, ThreadLocalDetector
from raycd.inference.folding import fold_batch_norms
from raycd.inference.stages import Traits, has_pair

if TYPE_CHECKING:
    from raycd.job import Job

log = logging.getLogger("raycd")

WINDOW = 512
PIXELWISE_WINDOW = 256  # small enough that a model's intermediate tensors stay in the cache
PROBE_WINDOW = 64
# Below either of these, exporting to ONNX Runtime costs more than it saves.
COMPILED_PIXELS = 4_000_000
COMPILED_WEIGHTS = 100_000
_BATCH_PIXELS = {"cpu": 256**2, "cuda": 32 * 512**2}
_LARGEST_BATCH = 64
_REDUCED = ("bf16", "int8")
_CONVOLUTIONS = {"conv2d", "conv_transpose2d", "convolution"}
_NEURAL = _CONVOLUTIONS | {
    *("conv1d", "conv3d", "linear", "addmm", "matmul", "bmm"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}


@torch.inference_mode(False)  # the probe counts writes to tensors, which that mode does not
@torch.no_grad()
def recipe(source: Source, job: Job, bands: tuple[str, ...], shape: tuple[int, int]) -> Recipe:
    """Build the model, find out how it behaves, and try it on one window of the job's size."""
    model = source.build(Device(threads=torch.get_num_threads()))
    if job.window and not model.window:
        job = clamp_window(job, shape)
    name, scale = source.name, 255 if job.units == "raw" else 1

    def probe_at(size: int) -> tuple[Probe, Tensor]:
        probe = Probe(model.module, name, bands, size, scale)
        return probe, probe.ordinary

    windows = _windows(model, name, job, shape, pixelwise=False)
    probe, output = _first(probe_at, windows if model.window else [PROBE_WINDOW, *windows])
    meaning = reading(probe, job.model_output, job.threshold)
    trace = Trace(model.module) if model.opaque else probe.trace()
    pixelwise = probe.is_pixelwise()
    operations = set() if pixelwise else trace.operations
    traits = replace(
        probe.calling(bool(operations & _CONVOLUTIONS), batches=model.most > 1),
        output=meaning.output,
        logits=meaning.logits,
        neural=bool(operations & _NEURAL) or (model.opaque and not pixelwise),
    )
    if has_pair(model.module) and not traits.paired:
        log.warning("%s runs whole for each pair: its encode and compare fail or differ.", name)
    device = Device(precision="bf16" if job.precision == "bf16" else "fp32")
    trial = _first(
        lambda window: _Trial.of(probe, traits, device, window),
        _windows(model, name, job, shape, pixelwise),
    )
    identity = {
        "weights": model.weights,
        "code": trace.digest(),
        "output": traits.output,
        "logits": traits.logits,
    }
    compiles = (
        traits.neural
        and model.fewest == 1
        and is_worth_exporting(job, shape)
        and sum(weight.numel() for weight in model.module.parameters()) >= COMPILED_WEIGHTS
    )
    key = digest(json.dumps(identity), repr(traits), trial.trace) if compiles else None
    reduced = job.precision in _REDUCED and traits.neural and model.fewest == 1 and not model.opaque
    folds = reduced and probe.agrees_with(lambda: _folded(model.module))
    sample = len(bands), trial.window, scale
    overlap = 0 if pixelwise else trial.window // 8
    return Recipe(
        name=name,
        identity=identity,
        load=_Loader(source, model.weights, traits, sample, key, reduced, folds),
        window=trial.window,
        overlap=overlap if job.overlap is None else job.overlap,
        planes=len(bands),
        output=traits.output,
        channels=1 if traits.output == "change" else output.shape[1],
        encoding_bytes=trial.encoding_bytes if traits.paired else 0,
        neural=traits.neural,
    )


def is_worth_exporting(job: Job, shape: tuple[int, int]) -> bool:
    """Return whether a CPU runs a network in ONNX Runtime, which is how it compiles one."""
    return math.prod(shape) >= COMPILED_PIXELS if job.compile == "auto" else bool(job.compile)


def _folded(module: nn.Module) -> nn.Module:
    """A copy, since a factory may return one module again and again."""
    fold_batch_norms(module := copy.deepcopy(module))
    return module


def _windows(
    model: Model, name: str, job: Job, shape: tuple[int, int], pixelwise: bool
) -> list[int]:
    """The windows to try, best first."""
    if model.window and job.window not in (None, model.window):
        raise JobError(
            f"{name} was exported for windows of {model.window} px, not {job.window}. "
            "Remove the window setting, or export it with dynamic sizes."
        )
    if fixed := model.window or job.window:
        windows = [fixed]
    elif pixelwise:
        windows = [min(max(32, 1 << (max(shape) - 1).bit_length()), PIXELWISE_WINDOW), WINDOW]
    else:
        windows = [min(math.ceil(max(shape) / 32) * 32, WINDOW), WINDOW]
    job.check_overlap(windows[-1])
    return [window for window in windows if window > (job.overlap or 0)]


def _first[T](attempt: Callable[[int], T], sizes: Sequence[int]) -> T:
    """The result for the first size that the model takes, or else the error for the last."""
    *others, last = dict.fromkeys(sizes)
    for size in others:
        with suppress(JobError):
            return attempt(size)
    return attempt(last)


@dataclass(frozen=True)
class _Trial:
    """One full window, run as a worker will run it."""

    window: int
    encoding_bytes: int
    trace: str

    @classmethod
    def of(cls, probe: Probe, traits: Traits, device: Device, window: int) -> _Trial:
        detector = Eager(probe.module, replace(traits, output="values", copies=True), device, 1)
        image = example(len(probe.bands), window, probe.scale)[0]
        trace = Trace(probe.module)
        trace.declare(f"input{tuple(image.shape)}", [image])
        with probe.running(window), trace:
            encoding = detector.encode(image)
            output = detector.compare(encoding, encoding, None)
        probe.checked(output, window)
        return cls(window, sum(part.nbytes for part in encoding), trace.digest())


@dataclass(frozen=True)
class _Loader:
    """A recipe's `load`."""

    source: Source
    weights: str
    traits: Traits
    example: tuple[int, int, float]  # bands, window and scale
    key: str | None  # of the compiled graphs, if the model is worth compiling
    reduced: bool  # whether a CPU runs it in fewer bits, one window at a time
    folds: bool  # whether it gives the same with its batch norms folded

    def __call__(self, device: Device) -> Detector:
        torch.set_num_threads(device.threads)
        # With graphs in the cache, a worker needs neither the model nor its imports.
        build = cache(lambda: self._build(device))
        if self.key and (device.kind, device.precision) == ("cpu", "fp32"):
            from raycd.inference import onnx_runtime

            def prepare() -> onnx_runtime.Example:
                return build().module, *example(*self.example)

            if detector := onnx_runtime.load(self.key, self.traits, prepare):
                return detector
        if self.reduced and device.kind == "cpu":
            build_copy = partial(self._reduced, device)
            is_parallel = device.threads > 1 and (device.precision == "int8" or not device.compile)
            return ThreadLocalDetector(build_copy) if is_parallel else build_copy()
        if device.precision == "int8":  # the windows of a batch would share their scales
            device = replace(device, precision="fp32")
        model = build()
        return Eager(model.module, self.traits, device, self._batch(model, device))

    def _reduced(self, device: Device) -> Detector:
        module = self._build(device).module
        return Eager(_folded(module) if self.folds else module, self.traits, device, 1)

    def _build(self, device: Device) -> Model:
        model = self.source.build(device)
        if model.weights != self.weights:
            raise JobError(
                f"{self.source.name} has other weights on a worker than when the job began. "
                "Make it load the same weights everywhere, or pass the module object."
            )
        return model

    def _batch(self, model: Model, device: Device) -> int:
        if not self.traits.batched:
            return 1
        default = _BATCH_PIXELS[device.kind] // self.example[1] ** 2
        if self.traits.neural or device.kind == "cpu":
            default = min(default, _LARGEST_BATCH)
        return min(max(device.batch_size or default, model.fewest), model.most)
