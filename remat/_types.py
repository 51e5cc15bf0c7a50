"""The types that every package shares."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

# A concrete array or a tracer. In a graph it may also be a literal, which acts as one.
Array: TypeAlias = jax.Array
# The type of a value in a jaxpr. That of a token has no shape or dtype.
Aval: TypeAlias = jax.core.ShapedArray
Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[np.generic]

# Python's types cannot describe a pytree, or the parameters of a primitive.
PyTree: TypeAlias = Any
Params: TypeAlias = Mapping[str, Any]

# A user's function, from pytrees to a pytree.
Function: TypeAlias = Callable[..., PyTree]
# A function from arrays to a list of arrays, as a graph is.
FlatFunction: TypeAlias = Callable[..., list[Array]]
