"""An array that wants no gradient, and that no optimizer moves.

It is a pytree node, and whatever flattens it reaches the array inside. So flattening is where the mark is
enforced: the leaf comes out with its gradient cut. A few callers would change the array all the same, and
neither JAX nor optax has a hook that says who is asking, so the node looks for them on the stack.
"""

from __future__ import annotations

import enum
import operator
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_frozen(leaf: Any) -> bool:
    return isinstance(leaf, Frozen)


@jax.tree_util.register_pytree_with_keys_class
class Frozen:
    """An array behind `stop_gradient`. It is a pytree node, so the mark survives transformations."""

    __slots__ = ("value",)
    __array_priority__ = 100  # NumPy's operators must defer to ours, since `value` may be a tracer.

    def __init__(self, value: Any) -> None:
        self.value = value

    def tree_flatten_with_keys(self) -> tuple[tuple[tuple[Any, Any]], None]:
        # nnx.Optimizer would store a frozen moment as a dict. Shown none, it keeps the one that it has.
        is_stored = _caller(sys._getframe().f_back) is _Caller.NNX_OPTIMIZER
        return (
            (jax.tree_util.GetAttrKey("value"), None if is_stored else without_gradient(self.value)),
        ), None

    def tree_flatten(self) -> tuple[tuple[Any], bool | None]:
        leaf, caller = without_gradient(self.value), _caller(sys._getframe().f_back)
        if caller is _Caller.APPLY_UPDATES and hasattr(leaf, "dtype"):
            leaf = _Still(leaf)
        elif caller is _Caller.WEIGHT_DECAY and hasattr(leaf, "dtype"):
            leaf = jnp.zeros_like(leaf)
        # A custom_vjp keeps the mark, because its backward rule must return the structure that came in.
        return (leaf,), caller is _Caller.CUSTOM_JVP or None

    @classmethod
    def tree_unflatten(cls, unmark: bool | None, children: Any) -> Any:
        (leaf,) = children
        return leaf if unmark else cls(leaf.value if isinstance(leaf, _Still) else leaf)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(without_gradient(self.value))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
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
_TREE_MODULE = re.compile(r"jax\.(\w+\.)?tree(_util)?|flax\.nnx\.graph(lib)?")
_UNARY = "neg pos abs invert getitem lt le eq ne gt ge".split()  # noqa: SIM905
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905


class _Still:
    """A parameter to which an update adds nothing."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __add__(self, update: object) -> Any:
        return self.value

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.value)


class _Caller(enum.Enum):
    """Those that get a leaf of their own, each with the pattern of its package and qualified name."""

    CUSTOM_JVP = re.compile(r"jax:custom_jvp\d?\.__call__")
    APPLY_UPDATES = re.compile(r"(optax|equinox):apply_updates")
    WEIGHT_DECAY = re.compile(r"optax:add_decayed_weights\.<locals>\.update_fn")
    NNX_OPTIMIZER = re.compile(r"flax:Optimizer\.update")


def _caller(frame: FrameType | None) -> _Caller | None:
    """Who called the tree function, of JAX or NNX, that is running in `frame`."""
    while frame and _TREE_MODULE.fullmatch(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    if frame is None:
        return None
    name = f"{frame.f_globals.get('__name__', '').partition('.')[0]}:{frame.f_code.co_qualname}"
    return next((caller for caller in _Caller if caller.value.fullmatch(name)), None)


def _forward(name: str, apply: Callable[..., Any], *, reflected: bool = False) -> None:
    def method(*operands: Any) -> Any:
        plain = [x.__jax_array__() if is_frozen(x) else x for x in operands]
        return apply(*(reversed(plain) if reflected else plain))

    setattr(Frozen, f"__{name}__", method)


for _name in _UNARY + _BINARY:
    _forward(_name, getattr(operator, f"__{_name}__"))
for _name in _BINARY:
    _forward(f"r{_name}", getattr(operator, f"__{_name}__"), reflected=True)
for _builtin in (bool, int, float, complex, round, divmod):
    _forward(_builtin.__name__, _builtin)
_forward("index", operator.index)


def without_gradient(array: Any) -> Any:
    """`stop_gradient`, skipped for a concrete array, which has no gradient and keeps its buffer."""
    return jax.lax.stop_gradient(array) if isinstance(array, jax.core.Tracer) else array
