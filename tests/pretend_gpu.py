"""A simulated GPU: a CPU that refuses, as CUDA does, to mix its tensors with the host's.

It finds tensors that are on the wrong device, and counts copies, synchronisations and operations.
It says nothing of CUDA's kernels, memory or speed.
"""

import threading
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
# These take tensors from either side.
CROSSING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}
INDEXING = {"__getitem__", "__setitem__", "index_put_"}
HOST_ONLY = {"numpy", "__array__", "pin_memory"}
SYNCHRONISING = {
    *("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "equal"),
    *("nonzero", "masked_select", "unique", "bincount"),
}
_device_storages = weakref.WeakSet()  # storages, so that views are on the device too


def is_on_gpu(tensor):
    return tensor.layout == torch.strided and tensor.untyped_storage() in _device_storages


def _find_tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _mark(result):
    _device_storages.update(tensor.untyped_storage() for tensor in _find_tensors(result))
    return result


class _SimulatedGpu(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            name, value = func.__self__.__name__, func(*args)
            posed = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return posed[name] if name in posed and is_on_gpu(args[0]) else value
        if name in ("to", "cuda", "cpu"):
            return self._move(name, *args, **kwargs)
        kwargs.pop("pin_memory", None)
        inputs, device = _find_tensors(args, kwargs), kwargs.get("device")
        if name == "_parse_to" or not (device or any(map(is_on_gpu, inputs))):
            return args[0] if name == "pin_memory" else func(*args, **kwargs)
        checked = inputs
        if device:
            if torch.device(device).type != "cuda":
                return func(*args, **kwargs)
            kwargs["device"], checked = "cpu", []
        if name in INDEXING and is_on_gpu(args[0]):  # indexes may come from the host
            checked = _find_tensors(args[2:]) if _find_tensors(args[1]) else []
        stray = [tuple(t.shape) for t in checked if t.ndim and not is_on_gpu(t)]
        if (stray and name not in CROSSING) or name in HOST_ONLY or kwargs.get("generator"):
            raise RuntimeError(f"{name} mixes the GPU and the host: {stray}")
        result = func(*args, **kwargs)
        self._count_call(name, args, kwargs, inputs, result)
        if name == "__deepcopy__" or name not in CROSSING:
            _mark(result)
        return result

    def _count_call(self, name, args, kwargs, inputs, result):
        indexes = tree_leaves(args[1]) if name in INDEXING else []
        has_host_input = any(tensor.ndim and not is_on_gpu(tensor) for tensor in inputs)
        is_list_index = name in INDEXING and list in map(type, (args[1], *_as_tuple(args[1])))
        if name == "copy_" and not is_on_gpu(args[0]):
            self._count_copy("download", args[0])
        elif (
            name in ("tensor", "new_tensor", "as_tensor")
            or is_list_index
            or (has_host_input and name in ("copy_", *INDEXING))
        ):
            self.counts["uploads"] += 1
        has_mask_index = any(isinstance(i, Tensor) and i.dtype == torch.bool for i in indexes)
        self.counts["synchronisations"] += name in SYNCHRONISING or has_mask_index
        # A view launches no kernel.
        storages = [tensor.untyped_storage() for tensor in inputs]
        is_new = any(t.untyped_storage() not in storages for t in _find_tensors(result))
        writes = name.startswith(("__i", "__setitem")) or name[-2] != "_" == name[-1]
        self.counts["operations"] += is_new or writes or "out" in kwargs

    def _count_copy(self, direction, tensor):
        self.counts[f"{direction}s"] += 1
        self.counts[f"{direction}_bytes"] += tensor.nbytes

    def _move(self, name, tensor, *args, **kwargs):
        device, dtype = torch.device(name if name != "to" else "meta"), None
        if name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(
                *args, **{key: value for key, value in kwargs.items() if key != "copy"}
            )
            if args and isinstance(args[0], Tensor):
                device = CUDA if is_on_gpu(args[0]) else device
        to_gpu = device.type == "cuda" if device else is_on_gpu(tensor)
        crosses = to_gpu != is_on_gpu(tensor)
        layout = kwargs.get("memory_format", torch.preserve_format)
        copy = kwargs.get("copy", False) or crosses
        moved = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
        if crosses:
            self._count_copy("upload" if to_gpu else "download", tensor)
        self.counts["operations"] += to_gpu and not crosses and moved is not tensor
        return _mark(moved) if to_gpu else moved


def _as_tuple(index):
    return index if isinstance(index, tuple) else ()


@contextmanager
def pretend_gpu():
    """Simulate in this thread, and in those that start meanwhile. Yields the Counter."""
    run, counts = threading.Thread.run, Counter()

    def run_simulated(thread):
        with _SimulatedGpu(counts):
            run(thread)

    def count_synchronisation():
        counts["synchronisations"] += 1

    class Event:
        def __init__(self, blocking):
            self.synchronize = count_synchronisation

    class Stream:
        def record_event(self, event):
            return event

        def wait_event(self, other):
            pass

        wait_stream = wait_event

    cuda = {"Event": Event, "Stream": Stream, "default_stream": Stream, "stream": nullcontext}
    with (
        mock.patch.object(threading.Thread, "run", run_simulated),
        mock.patch.object(Tensor, "record_stream", lambda tensor, stream: None),
        mock.patch.multiple(torch.cuda, device_count=lambda: 1, **cuda),
        _SimulatedGpu(counts),
    ):
        yield counts
