"""The layers of a sequence, and how each is given the result of the one before."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

Layer: TypeAlias = Callable[..., Any]
Feed: TypeAlias = Callable[[Layer, Any], Any]


def layers_of(sequence: Any) -> tuple[list[Layer], list[Feed]]:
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


def _is_called_as(module: Any, cls: type) -> bool:
    """False for a subclass with a `__call__` of its own. One that only wraps it, as a region does, passes."""
    return isinstance(module, cls) and inspect.unwrap(type(module).__call__) is inspect.unwrap(cls.__call__)


def _whole(layer: Layer, x: Any) -> Any:
    return layer(x)


def _unpacked(layer: Layer, x: Any) -> Any:
    if isinstance(x, tuple):
        return layer(*x)
    return layer(**x) if isinstance(x, dict) else layer(x)


def _without_key(layer: Layer, x: Any) -> Any:
    return layer(x, key=None)


# How each library's `Sequential` feeds its first layer, and the others.
_FEEDS: dict[str, tuple[Feed, Feed]] = {
    "flax.nnx": (_whole, _unpacked),
    "flax.linen": (_whole, _unpacked),
    "equinox.nn": (_without_key, _without_key),
}
