"""Models in files: torch.export's .pt2, and ONNX. The driver reads them, and ships the bytes."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from raycd.core.device import Device
from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.detectors.identity import digest, weights_digest
from raycd.detectors.models import Model, blamed

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

    from raycd.job import Job

_ONNX_TYPES = {"tensor(float16)": torch.float16, "tensor(double)": torch.float64}


@dataclass(frozen=True)
class Program:
    """A .pt2 file."""

    name: str
    content: bytes = field(repr=False)

    @classmethod
    def read(cls, url: str, job: Job) -> Program:
        return cls(PurePath(redact_urls(url)).name, _fetch(url, job))

    def build(self, device: Device) -> Model:
        from torch.export.passes import move_to_device_pass

        from raycd.inference.onnx_runtime import silence_exporter

        remedy = "Save it from the CPU with torch.export.save, in this version of torch."
        with blamed(f"{self.name} cannot be loaded", remedy), silence_exporter():
            program = torch.export.load(io.BytesIO(self.content))
            weights = weights_digest(program.module())
            # A graph names the device of each tensor that it makes, and `to` cannot change that.
            module = move_to_device_pass(program, device.kind).module()
        names = program.graph_signature.user_inputs
        inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
        shapes: list[Any] = [getattr(value, "shape", ()) for value in inputs]
        window = _fixed_window(self.name, shapes)
        fewest = most = batch = shapes[0][0]
        if not isinstance(batch, int):
            bounds = program.range_constraints[batch.node.expr]
            # Export records 2 as the lower bound of a size that may also be 1.
            fewest = int(bounds.lower) if bounds.lower > 2 else 1
            most = int(min(bounds.upper, sys.maxsize))
        return Model(_Padded(module, fewest), weights, window, fewest, most)


@dataclass(frozen=True)
class Graph:
    """An ONNX file, with its external data."""

    name: str
    content: bytes = field(repr=False)
    files: dict[str, bytes] = field(repr=False)

    @classmethod
    def read(cls, url: str, job: Job) -> Graph:
        import onnx

        name, content = PurePath(redact_urls(url)).name, _fetch(url, job)
        with blamed(f"{name} is not an ONNX model", "Export it again."):
            graph = onnx.load_model_from_string(content).graph
        constants = (attribute.t for node in graph.node for attribute in node.attribute)
        entries = (e for tensor in (*graph.initializer, *constants) for e in tensor.external_data)
        files = {}
        for location in sorted({entry.value for entry in entries if entry.key == "location"}):
            if PurePath(location).is_absolute() or ".." in PurePath(location).parts:
                raise JobError(f"{name} keeps weights outside its folder. Export it again.")
            files[location] = _fetch(redact_urls(url).removesuffix(name) + location, job)
        return cls(name, content, files)

    def build(self, device: Device) -> Model:
        from raycd.inference.onnx_runtime import open_session

        with blamed(f"{self.name} cannot be loaded", "Export it again, with standard operators."):
            session = open_session(self.content, device.threads, self.files, device.kind == "cuda")
        shapes = [given.shape for given in session.get_inputs()]
        window = _fixed_window(self.name, shapes)
        batch = shapes[0][0]
        fewest, most = (batch, batch) if isinstance(batch, int) else (1, sys.maxsize)
        weights = digest(self.content, *self.files.values())
        return Model(_Padded(_Session(session), fewest), weights, window, fewest, most, opaque=True)


def _fetch(url: str, job: Job) -> bytes:
    from raycd.storage import Access

    access = Access.to_inputs(job)
    filesystem, path = access.filesystem(url)
    try:
        return access.retry(lambda: filesystem.cat_file(path))
    except Exception as error:  # each store has its own, and they may hold a signed URL
        raise JobError(
            f"The model file {url} cannot be read ({type(error).__name__}). "
            "Check its path, and input_storage."
        ) from None


def _fixed_window(name: str, shapes: Sequence[Sequence[Any]]) -> int | None:
    """The window that the shapes of a file's inputs ask for, if any."""
    if [len(shape) for shape in shapes] != [4, 4]:
        raise JobError(
            f"{name} takes inputs of shapes {[tuple(shape) for shape in shapes]}. "
            "Export it with two, before and after, each (batch, band, y, x)."
        )
    sides = {side for shape in shapes for side in shape[2:] if isinstance(side, int)}
    if len(sides) > 1:
        raise JobError(
            f"{name} takes windows of {min(sides)} by {max(sides)} px. "
            "Export it with square windows, or with dynamic sizes."
        )
    return max(sides, default=None)


class _Padded(nn.Module):
    """Fills a short batch with copies of its last window, for a model that needs `fewest`."""

    def __init__(self, model: nn.Module, fewest: int) -> None:
        super().__init__()
        self.model = model
        self.fewest = fewest

    def forward(self, before: Tensor, after: Tensor) -> Any:
        count = len(before)
        if count >= self.fewest:
            return self.model(before, after)
        rows = torch.arange(self.fewest, device=before.device).clamp(max=count - 1)
        output = self.model(before[rows], after[rows])
        return output[:count] if isinstance(output, Tensor) else output


class _Session(nn.Module):
    """An ONNX Runtime session, called as a module is."""

    def __init__(self, session: InferenceSession) -> None:
        super().__init__()
        self.session = session
        self.inputs = session.get_inputs()
        if [given.name for given in self.inputs] == ["after", "before"]:
            self.inputs.reverse()

    def forward(self, before: Tensor, after: Tensor) -> Tensor | tuple[Tensor, ...]:
        feed = {
            given.name: image.to("cpu", _ONNX_TYPES.get(given.type, torch.float32)).numpy()
            for given, image in zip(self.inputs, (before, after), strict=True)
        }
        outputs = [torch.from_numpy(one).to(before.device) for one in self.session.run(None, feed)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
