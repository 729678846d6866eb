"""Users' models, in forms that travel to a worker: a module object, or a callable's name."""

from __future__ import annotations

import copy
import importlib
import operator
import pickle
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import cloudpickle
import torch
from torch import Tensor, nn

from raycd.core.device import Device
from raycd.core.errors import JobError, RaycdError
from raycd.detectors.identity import digest, weights_digest

_SEEDING = threading.RLock()  # threads share torch's generator


@dataclass(frozen=True)
class Model:
    """A module in eval mode, and the limits that its file sets."""

    module: nn.Module
    weights: str  # a hash
    window: int | None = None
    fewest: int = 1  # windows in a batch
    most: int = sys.maxsize
    opaque: bool = False  # it computes outside torch, and `weights` covers its code too

    @classmethod
    def of(cls, module: nn.Module) -> Model:
        """Take over `module`, and leave it on the CPU in float32."""
        module = getattr(module, "_orig_mod", module)  # from under torch.compile
        if isinstance(module, nn.DataParallel):
            module = module.module
        with suppress(NotImplementedError):  # an exported module keeps the mode of its export
            module.eval()
        return cls(module.cpu().float(), weights_digest(module))


class Source(Protocol):
    """Where a model comes from. Picklable."""

    @property
    def name(self) -> str:
        """For people."""

    def build(self, device: Device) -> Model:
        """Make a new instance, for a worker that computes on `device`."""


@contextmanager
def blamed(fact: str, remedy: str) -> Iterator[None]:
    """Turn a failure in someone else's code into a short JobError that gives the cause."""
    try:
        yield
    except RaycdError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:240].rstrip(".")
        raise JobError(f"{fact} ({type(error).__name__}: {cause}). {remedy}") from error


@dataclass(frozen=True)
class Copied:
    """A module object, as it was when the job began."""

    name: str
    pickled: bytes = field(repr=False)
    # Unpickling a notebook's class in its own process would cut the user's class off from the
    # notebook's globals, so that process copies this instead.
    local: nn.Module | None = field(default=None, repr=False)

    @classmethod
    def of(cls, module: object) -> Copied:
        if not isinstance(module, nn.Module):
            raise JobError(
                f"The detector is a {type(module).__name__}, not a torch.nn.Module. "
                "Pass an instance of one, or a detector's name."
            )
        name = type(module).__name__
        with blamed(f"{name} cannot be copied to the workers", "Name it as module:callable."):
            local = _cpu_copy(module)
            return cls(name, cloudpickle.dumps(local), local)

    def __reduce__(self) -> tuple[Any, ...]:
        return Copied, (self.name, self.pickled)

    def build(self, device: Device) -> Model:
        with blamed(f"{self.name} cannot be rebuilt", "Make its code importable on every worker."):
            local = self.local
            return Model.of(pickle.loads(self.pickled) if local is None else _cpu_copy(local))


def _cpu_copy(module: nn.Module) -> nn.Module:
    """A deep copy that takes no GPU memory, and leaves gradients and their graphs behind."""
    memo: dict[int, Any] = {}
    attributes = (value for part in module.modules() for value in vars(part).values())
    for value in (*module.parameters(), *module.buffers(), *attributes):
        if isinstance(value, Tensor):
            moved = value.detach().to("cpu", copy=True)
            is_parameter = isinstance(value, nn.Parameter)
            memo[id(value)] = nn.Parameter(moved, requires_grad=False) if is_parameter else moved
    return copy.deepcopy(module, memo)


@dataclass(frozen=True)
class Factory:
    """`module:callable` or `path/file.py:callable`, and its keywords."""

    name: str
    args: Mapping[str, Any] = field(repr=False)
    folder: Path  # where to look for imports, after the installed packages
    code: bytes | None = field(repr=False)  # of the file, which a worker may not see

    @classmethod
    def of(cls, name: str, args: Mapping[str, Any]) -> Factory:
        place = name.rpartition(":")[0]
        if not place.endswith(".py"):
            return cls(name, args, Path.cwd(), None)
        file = Path(place).expanduser().resolve()
        with blamed(f"{place} cannot be read", "Check the detector's path."):
            return cls(Path(name).name, args, file.parent, file.read_bytes())

    def build(self, device: Device) -> Model:
        place, _, attribute = self.name.rpartition(":")
        # Weights that start at random must start alike on every worker.
        with _SEEDING, torch.random.fork_rng(devices=[]):
            with blamed(f"{self.name} cannot be imported", "Check the name, and its imports."):
                torch.default_generator.manual_seed(0)
                target = operator.attrgetter(attribute)(self._import(place))
            with blamed(f"{self.name} failed to make a model", "Check it, and its args."):
                torch.default_generator.manual_seed(0)  # only the first import draws numbers
                is_model = isinstance(target, nn.Module) and not self.args
                module = _cpu_copy(target) if is_model else target(**self.args)
                if isinstance(module, nn.Module):
                    return Model.of(module)
        raise JobError(
            f"{self.name} returned a {type(module).__name__}. Make it return a torch.nn.Module."
        )

    def _import(self, place: str) -> types.ModuleType:
        if str(self.folder) not in sys.path:
            sys.path.append(str(self.folder))
        if self.code is None:
            return importlib.import_module(place)
        # Named for its text, so that it hides no other module, and an edit is seen at once.
        module = types.ModuleType(f"raycd_model_{digest(self.code)[:12]}")
        module.__file__ = str(self.folder / place)
        sys.modules[module.__name__] = module
        exec(compile(self.code, module.__file__, "exec"), vars(module))
        return module
