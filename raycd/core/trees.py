"""Nested lists and dataclasses whose leaves are arrays. They cross to the device as one value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

type Array = Any  # a numpy array on the host, and a tensor after the upload; None if absent


class ArraySpec(NamedTuple):
    """A leaf that stands for an array which is not allocated yet."""

    shape: tuple[int, ...]
    dtype: np.dtype


def map_arrays[T](tree: T, function: Callable[[Any], Any]) -> T:
    """Return a copy of `tree` with `function` applied to each array and each ArraySpec."""
    node: Any = tree
    if isinstance(node, np.ndarray | ArraySpec):
        return function(node)
    if isinstance(node, list):
        return cast(T, [map_arrays(item, function) for item in node])
    if is_dataclass(type(node)):
        values = {f.name: map_arrays(getattr(node, f.name), function) for f in fields(node)}
        return replace(node, **values)
    return tree


def allocate_arrays[T](tree: T) -> T:
    """Replace each ArraySpec with an uninitialised array."""
    return map_arrays(tree, lambda leaf: np.empty(*leaf) if isinstance(leaf, ArraySpec) else leaf)
