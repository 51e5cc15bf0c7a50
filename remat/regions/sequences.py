"""The layers of a sequence, and how each is given the result of the one before."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import TypeAlias

from remat._types import Function, PyTree

Feed: TypeAlias = Callable[[Function, PyTree], PyTree]


def layers_of(sequence: PyTree) -> tuple[list[Function], list[Feed]]:
    """The layers, and for each a `feed(layer, x)` that calls it as `sequence` itself would."""
    if not callable(sequence) and isinstance(sequence, Iterable):
        layers = list(sequence)
        return layers, [_whole] * len(layers)
    for library, (first, later) in _FEEDS.items():
        if library in sys.modules and _is_called_as(sequence, sys.modules[library].Sequential):
            layers = list(sequence.layers)
            return layers, [later if index else first for index in range(len(layers))]
    raise TypeError(
        f"checkpoint_sequential takes a list of functions, or a Sequential of Flax or Equinox, but this is a "
        f"{type(sequence).__name__}, which may do more than call its layers in turn. Give a list of all its "
        "steps, activations included."
    )


def _is_called_as(module: object, cls: type) -> bool:
    """False for a subclass with a `__call__` of its own. One that only wraps it, as a region does, passes."""
    return isinstance(module, cls) and inspect.unwrap(type(module).__call__) is inspect.unwrap(cls.__call__)


def _whole(layer: Function, x: PyTree) -> PyTree:
    return layer(x)


def _unpacked(layer: Function, x: PyTree) -> PyTree:
    if isinstance(x, tuple):
        return layer(*x)
    return layer(**x) if isinstance(x, dict) else layer(x)


def _without_key(layer: Function, x: PyTree) -> PyTree:
    return layer(x, key=None)


# How each library's `Sequential` feeds its first layer, and the others.
_FEEDS: dict[str, tuple[Feed, Feed]] = {
    "flax.nnx": (_whole, _unpacked),
    "flax.linen": (_whole, _unpacked),
    "equinox.nn": (_without_key, _without_key),
}
