"""Running a model on a few small synthetic windows, to learn how it behaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from raycd.core.errors import JobError
from raycd.detectors.identity import Trace
from raycd.detectors.models import blamed
from raycd.inference.eager import move_module
from raycd.inference.stages import Stages, Traits, forward, has_forward, has_pair

type Pair = tuple[Tensor, Tensor]

_LARGE = 1e4
_SCALES = (1, 255, _LARGE, 1e7)  # reflectance, 8-bit and 16-bit numbers, and far beyond


def example(bands: int, size: int, scale: float) -> Pair:
    """Two windows of noise, which differ little at the left and wholly at the right."""
    noise = np.random.default_rng(int(scale)).random((2, 1, bands, size, size), np.float32)
    before, other = torch.from_numpy((0.02 + 0.98 * noise) * np.float32(scale))
    share = torch.arange(1, size + 1) / size
    return before.clone(), before * (1 - share) + other * share


@dataclass(frozen=True)
class Probe:
    """Experiments on one model. Each runs only when it is asked for, as windows cost time."""

    module: nn.Module
    name: str
    bands: tuple[str, ...]
    size: int
    scale: float  # of ordinary input
    _outputs: dict[float, Tensor | None] = field(default_factory=dict)

    def pair(self, scale: float) -> Pair:
        return example(len(self.bands), self.size, scale)

    def running(self, size: int) -> AbstractContextManager[None]:
        """Explains the model's failure on windows of this size."""
        bands = f"the bands {', '.join(self.bands)} ({len(self.bands)} in all)"
        return blamed(
            f"{self.name} fails on windows of {size} px with {bands}",
            "Set bands and window to what its forward(before, after) takes.",
        )

    def run(self, before: Tensor, after: Tensor) -> Tensor:
        with self.running(before.shape[-1]):
            output = forward(self.module, before.clone(), after.clone())
        return self.checked(output, before.shape[-1])

    def checked(self, output: object, size: int) -> Tensor:
        """The output for one window as (1, channel, y, x), if it can be read so."""
        if not isinstance(output, Tensor):
            raise JobError(
                f"{self.name} returns a {type(output).__name__}. "
                "Make it return one tensor of shape (batch, channel, y, x)."
            )
        shaped = output[:, None] if output.ndim == 3 else output
        if (*shaped.shape[:1], *shaped.shape[2:]) != (1, size, size) or not shaped.numel():
            raise JobError(
                f"{self.name} returns shape {tuple(output.shape)} for one window of {size} px. "
                f"Make it return (batch, channel, {size}, {size}), or set another window."
            )
        return shaped.to(torch.float32, copy=True)

    @cached_property
    def ordinary(self) -> Tensor:
        """The output for ordinary input, which must be sane and the same each time."""
        if not (has_forward(self.module) or has_pair(self.module)):
            raise JobError(f"{self.name} has no forward. Give it forward(before, after).")
        output = self.run(*self.pair(self.scale))
        if output.isnan().any():
            raise JobError(
                f"{self.name} returns NaN for ordinary input, from 0 to {self.scale:g}. "
                "Check its weights, and its divisions, roots and logarithms."
            )
        if not _close(self.run(*self.pair(self.scale)), output):
            raise JobError(
                f"{self.name} gives two answers for one input in eval mode, so no run could be "
                "repeated. Turn off its dropout or noise, and call eval() before any export."
            )
        return output

    @cached_property
    def unchanged(self) -> Tensor:
        """The output for two identical windows."""
        image = self.pair(self.scale)[0]
        return self.run(image, image)

    def outputs(self, scales: tuple[float, ...] = _SCALES) -> Iterator[tuple[float, Tensor]]:
        """The ordinary scale with its output, and then each of `scales` that the model takes."""
        yield self.scale, self.ordinary
        for scale in scales:
            if scale != self.scale and scale not in self._outputs:
                try:
                    self._outputs[scale] = self.run(*self.pair(scale))
                except JobError:
                    self._outputs[scale] = None
            if (output := self._outputs.get(scale)) is not None:
                yield scale, output

    def trace(self) -> Trace:
        """What the model does with small and with large numbers, in case it branches on them."""
        trace = Trace(self.module)
        for scale, _ in self.outputs((_LARGE,)):
            pair = self.pair(scale)
            trace.declare("input", pair)
            with self.running(self.size), trace:
                output = forward(self.module, *pair)
            trace.note(output)
        return trace

    def agrees_with(self, build: Callable[[], nn.Module]) -> bool:
        """Whether another form of the model can be built, and gives the same."""

        def agrees(build: Callable[[], nn.Module]) -> bool:
            return _close(replace(self, module=build()).run(*self.pair(self.scale)), self.ordinary)

        return _holds(agrees, build)

    def is_pixelwise(self) -> bool:
        """Whether a pixel's answer is the same wherever it lies, and whatever lies around it."""
        order = torch.from_numpy(np.random.default_rng(0).permutation(self.size**2))
        part = slice(self.size // 4, self.size // 4 * 3)

        def commutes(move: Callable[[Tensor], Tensor]) -> bool:
            return all(
                _close(self.run(*map(move, self.pair(scale))), move(output))
                for scale, output in self.outputs()
            )

        return (
            _holds(commutes, lambda image: image[..., part, part].contiguous())
            and _holds(commutes, lambda image: image.flatten(2)[..., order].reshape(image.shape))
            and any(varies(output) for _, output in self.outputs())
        )

    def calling(self, convolutional: bool, batches: bool) -> Traits:
        """Start from the safest way to call the model, and keep each faster one that agrees."""
        traits = Traits()

        def adopt(experiment: Callable[[Traits], bool], faster: Traits) -> Traits:
            return faster if _holds(experiment, faster) else traits

        if has_pair(self.module):
            traits = adopt(self._agrees, replace(traits, paired=True, copies=True))
        if traits.paired:
            traits = adopt(self._keeps_encodings, replace(traits, copies=False))
        if batches:
            traits = adopt(self._batches, replace(traits, batched=True))
        if convolutional:
            move_module(self.module, "cpu", channels_last=True)
            experiment = self._batches if traits.batched else self._agrees
            traits = adopt(experiment, replace(traits, channels_last=True))
        return traits

    def _agrees(self, traits: Traits) -> bool:
        stages = Stages(self.module, traits)
        return all(
            self._matches(stages.compare(*map(stages.encode, self.pair(scale))), output, scale)
            for scale, output in self.outputs((_LARGE,))
        )

    def _keeps_encodings(self, traits: Traits) -> bool:
        stages = Stages(self.module, traits)
        for scale, _ in self.outputs((_LARGE,)):
            before, after = map(stages.encode, self.pair(scale))
            parts = [(part, part._version, part.clone()) for part in (*before, *after)]
            stages.compare(before, after)
            # The count of writes misses those made through numpy, and values miss idle ones.
            if not all(part._version == count and part.equal(was) for part, count, was in parts):
                return False
        return True

    def _batches(self, traits: Traits) -> bool:
        """Whether a window keeps its answer beside a brighter one, encoded with it or apart."""
        stages = Stages(self.module, traits)
        (dim, first), (bright, second) = self.outputs((_LARGE,))
        befores, afters = zip(self.pair(dim), self.pair(bright), strict=True)
        apart = tuple(map(torch.cat, zip(*map(stages.encode, befores), strict=True)))
        together = stages.encode(torch.cat(afters))
        if any(part.shape[:1] != (2,) for part in (*apart, *together)):
            return False
        one, other = stages.compare(apart, together).split(1)
        kept = self._matches(one, first, dim) and self._matches(other, second, bright)
        return kept and varies(torch.cat([first, second]))

    def _matches(self, found: Tensor, expected: Tensor, scale: float) -> bool:
        # Far outside its range, a deep network magnifies rounding errors.
        return _close(found, expected) if scale == self.scale else _close(found, expected, 0.02)


def varies(outputs: Tensor) -> bool:
    """Whether any channel of (batch, channel, y, x) holds more than one value."""
    values = outputs.nan_to_num()
    return bool((values.amax((0, 2, 3)) > values.amin((0, 2, 3))).any())


def _holds[T](experiment: Callable[[T], bool], subject: T) -> bool:
    """A model that fails in an experiment lacks the property, whatever the error."""
    try:
        return experiment(subject)
    except Exception:
        return False


def _close(found: Tensor, expected: Tensor, share: float = 2e-4) -> bool:
    """Equal to within a share of the spread, which may be tiny in an untrained model."""
    if found.shape != expected.shape or not found.isfinite().equal(expected.isfinite()):
        return False
    found, expected = (one.nan_to_num(0, 0, 0).double().flatten(2) for one in (found, expected))
    spread = (expected - expected.mean(2, keepdim=True)).norm(dim=2)
    tolerance = share * spread + 2e-6 * expected.norm(dim=2)
    return bool(((found - expected).norm(dim=2) <= tolerance).all())
