"""An array that wants no gradient, and that no optimizer moves.

It is a pytree node, and whatever flattens it reaches the array inside. So flattening is where the mark is
enforced, and what comes out depends on who is asking (`compat/flattening.py`):

    anyone             stop_gradient(w)
    a custom_jvp       the same, and it unflattens without the mark, since rules call `lax` on their tangents
    apply_updates      a stand-in for which `w + update` is `w`
    weight decay       zeros
    nnx.Optimizer      nothing, so that it keeps the moments that it has
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from remat._types import Array, Function, PyTree
from remat.compat.flattening import Flattener, flattener

_Leaf = TypeVar("_Leaf")


def is_frozen(leaf: PyTree) -> bool:
    return isinstance(leaf, Frozen)


def unmarked(leaf: PyTree) -> PyTree:
    return leaf.value if is_frozen(leaf) else leaf


@jax.tree_util.register_pytree_with_keys_class
class Frozen:
    """An array behind `stop_gradient`. It is a pytree node, so the mark survives transformations."""

    __slots__ = ("value",)
    __array_priority__ = 100  # NumPy's operators must defer to ours, since `value` may be a tracer.

    def __init__(self, value: PyTree) -> None:
        self.value = value

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, PyTree]], None]:
        # nnx.Optimizer would store a frozen moment as a dict.
        is_stored = flattener(sys._getframe().f_back) is Flattener.NNX_OPTIMIZER
        leaf = None if is_stored else without_gradient(self.value)
        return [(jax.tree_util.GetAttrKey("value"), leaf)], None

    def tree_flatten(self) -> tuple[tuple[PyTree], bool | _Aside | None]:
        leaf, caller = without_gradient(self.value), flattener(sys._getframe().f_back)
        if caller is Flattener.APPLY_UPDATES and hasattr(leaf, "dtype"):
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return (aside := _Aside(leaf),), aside
            leaf = _Still(leaf)
        elif caller is Flattener.WEIGHT_DECAY and hasattr(leaf, "dtype"):
            leaf = jnp.zeros_like(leaf)
        # A custom_vjp keeps the mark, because its backward rule must return the structure that came in.
        return (leaf,), caller is Flattener.CUSTOM_JVP or None

    @classmethod
    def tree_unflatten(cls, unmark: bool | _Aside | None, children: tuple[PyTree]) -> PyTree:
        if isinstance(unmark, _Aside):
            return cls(unmark.value)
        (leaf,) = children
        return leaf if unmark else cls(leaf.value if isinstance(leaf, _Still) else leaf)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(without_gradient(self.value))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype=dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _NOT_FORWARDED:
            raise AttributeError(f"A frozen array has no attribute {name!r}.")
        return getattr(self.value if name in _METADATA else self.__jax_array__(), name)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.__jax_array__())

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)

    def __repr__(self) -> str:
        return f"frozen({self.value!r})"

    __hash__ = None  # type: ignore[assignment]


# JAX takes anything with an `aval` for a plain array, which would drop the mark unseen.
_NOT_FORWARDED = frozenset({"value", "aval"})
_METADATA = frozenset({"shape", "dtype", "ndim", "size", "nbytes", "sharding", "weak_type", "is_deleted"})
_UNARY = "neg pos abs invert getitem lt le eq ne gt ge".split()  # noqa: SIM905
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905


class _Still:
    """A parameter to which an update adds nothing."""

    def __init__(self, value: Array) -> None:
        self.value = value

    def __add__(self, update: PyTree) -> Array:
        return self.value

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.value)


class _Aside(_Still):
    """Random keys, which optax would fail to cast. It gets a number, and they wait in the node's data."""

    def __add__(self, update: PyTree) -> Array:
        return self.__jax_array__()

    def __jax_array__(self) -> jax.Array:
        return jnp.zeros(())

    def __eq__(self, other: object) -> bool:
        return True  # The update's node has other data, and must match.


def _forward(name: str, apply: Function, *, reflected: bool = False) -> None:
    def method(*operands: Frozen | ArrayLike) -> PyTree:
        plain = [x.__jax_array__() if isinstance(x, Frozen) else x for x in operands]
        return apply(*(reversed(plain) if reflected else plain))

    setattr(Frozen, f"__{name}__", method)


for _name in _UNARY + _BINARY:
    _forward(_name, getattr(operator, f"__{_name}__"))
for _name in _BINARY:
    _forward(f"r{_name}", getattr(operator, f"__{_name}__"), reflected=True)
for _builtin in (bool, int, float, complex, round, divmod):
    _forward(_builtin.__name__, _builtin)
_forward("index", operator.index)


def without_gradient(array: _Leaf) -> _Leaf:
    """`stop_gradient`, skipped for a concrete array, which has no gradient and keeps its buffer."""
    return jax.lax.stop_gradient(array) if isinstance(array, jax.core.Tracer) else array
