"""The fast runtime for a CPU: a model's stages, exported once and run by ONNX Runtime."""

from __future__ import annotations

import io
import logging
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from raycd.core.errors import JobError
from raycd.detectors.identity import digest
from raycd.detectors.protocol import Encoding, Past
from raycd.inference.compilation import get_cache_directory
from raycd.inference.stages import Stages, Traits

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

log = logging.getLogger("raycd")

type Example = tuple[nn.Module, Tensor, Tensor]  # a model, and two windows to check it on

_FORMAT = "2"  # raise it when the same model would give other graphs
_EXPORTING = threading.RLock()  # torch.export, and keeping it quiet, use global state
_LIBRARIES = ("torch", "onnxscript", "onnxruntime")
_TOLERANCE = 1e-3  # a quarter of one stored step of confidence


def open_session(
    graph: Path | bytes,
    threads: int,
    files: dict[str, bytes] | None = None,
    cuda: bool = False,
) -> InferenceSession:
    """Load an ONNX graph. `files` is the external data of one that is given as bytes."""
    # The official builds report to their maker unless this is set before they are imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the user imported it first
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors are raised too
    # Threads that spin between calls take cores from reading and writing.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if files:
        options.add_external_initializers_from_files_in_memory(
            list(files), list(files.values()), [len(content) for content in files.values()]
        )
    requested = ["CUDAExecutionProvider"] * cuda + ["CPUExecutionProvider"]
    providers = [name for name in requested if name in onnxruntime.get_available_providers()]
    return onnxruntime.InferenceSession(graph, options, providers)


class OnnxDetector:
    """A detector that runs the graphs in `directory`, one window at a time."""

    batch_size = 1  # on a CPU, larger batches only fall out of the cache
    is_thread_safe = True

    def __init__(self, directory: Path, traits: Traits) -> None:
        self._traits = traits
        self._encode = open_session(directory / "encode.onnx", 1) if traits.paired else None
        self._compare = open_session(directory / "compare.onnx", 1)

    def encode(self, windows: Tensor) -> Encoding:
        return _run(self._encode, [windows]) if self._encode else (windows,)

    def compare(
        self, before: Encoding, after: Encoding, fit: Tensor | None, past: Past | None = None
    ) -> Tensor:
        # ONNX Runtime's sigmoid is several times slower than torch's, so the graph stops short.
        return self._traits.read(*_run(self._compare, [*before, *after]))


def _run(session: InferenceSession, tensors: Sequence[Tensor]) -> Encoding:
    """Both ways, the arrays share their memory with the tensors."""
    feed = {f"input{index}": tensor.numpy() for index, tensor in enumerate(tensors)}
    return tuple(map(torch.from_numpy, session.run(None, feed)))


def load(key: str, traits: Traits, prepare: Callable[[], Example]) -> OnnxDetector | None:
    """The compiled detector for `key`, or None if there can be none.

    Only the first to ask calls `prepare`.
    """
    root = get_cache_directory() / "onnx"
    directory = root / digest(key, _FORMAT, *map(version, _LIBRARIES))[:32]
    failure = directory / "failure.txt"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not directory.exists() and (detector := _compile(directory, traits, prepare())):
                return detector
        if not failure.exists():
            return OnnxDetector(directory, traits)
        log.info("The model runs in PyTorch, since it cannot be exported: see %s.", failure)
    except JobError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no narrower base
        log.warning("The model runs in PyTorch, since the cache %s failed: %s", directory, error)
    return None


def _compile(directory: Path, traits: Traits, example: Example) -> OnnxDetector | None:
    """Fill `directory`, in one step, with checked graphs or with the reason that there are none."""
    log.info("Exporting the model to ONNX Runtime. Later runs reuse it.")
    with tempfile.TemporaryDirectory(dir=directory.parent) as scratch:
        draft = Path(scratch) / "draft"
        draft.mkdir()
        try:
            detector = _export_and_check(draft, traits, example)
        except (OSError, MemoryError):  # no fault of the model's, so not remembered
            raise
        except Exception as error:
            detector = None
            for graph in draft.iterdir():
                graph.unlink()
            (draft / "failure.txt").write_text(f"{type(error).__name__}: {error}\n", "utf-8")
        draft.rename(directory)
    return detector


@torch.no_grad()
def _export_and_check(directory: Path, traits: Traits, example: Example) -> OnnxDetector:
    module, before, after = example
    stages = Stages(module, replace(traits, output="values", channels_last=False, copies=True))
    first, second = stages.encode(before.clone()), stages.encode(after.clone())
    expected = traits.read(stages.compare(first, second))

    def encode(windows: Tensor) -> Encoding:
        return stages.encode(windows.clone())

    def compare(*parts: Tensor) -> Tensor:
        return stages.compare(parts[: len(first)], parts[len(first) :])

    _export(_Stage(module, compare), (*first, *second), directory / "compare.onnx")
    if traits.paired:
        _export(_Stage(module, encode), (before,), directory / "encode.onnx")
    detector = OnnxDetector(directory, traits)
    found = detector.compare(detector.encode(before), detector.encode(after), None)
    size = float(expected.abs().max()) if traits.output == "values" else 1
    torch.testing.assert_close(found, expected, rtol=0, atol=_TOLERANCE * size)
    return detector


class _Stage(nn.Module):
    """A function of a model, as the module that the exporter wants."""

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, *tensors: Tensor) -> Any:
        return self.function(*tensors)


def _export(stage: _Stage, example: Encoding, file: Path) -> None:
    # Unlike tracing, this exporter refuses a model that branches on its data.
    names = [f"input{index}" for index in range(len(example))]
    with silence_exporter():
        program = torch.export.export(stage, example, strict=False)
        torch.onnx.export(program, f=file, input_names=names, external_data=False, verbose=False)


@contextmanager
def silence_exporter() -> Iterator[None]:
    """The exporter warns, logs and prints, about things that a user cannot act on."""
    with _EXPORTING, warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        level = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(level)
