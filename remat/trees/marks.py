"""The mark for arrays that want no gradient."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from remat.trees.containers import key_orders, reordered


def is_array(leaf: Any) -> bool:
    """Whether JAX can trace this leaf. A `ShapeDtypeStruct` stands for an array, so it counts."""
    if isinstance(leaf, np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype in (np.bool_, jax.dtypes.float0)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def is_inexact(leaf: Any) -> bool:
    """Whether this leaf is a floating or complex array."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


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
        return ((jax.tree_util.GetAttrKey("value"), self.value),), None

    def tree_flatten(self) -> tuple[tuple[Any], bool | None]:
        if (kind := _entering_custom_derivative()) is None:
            return (self.value,), None
        # The rule would differentiate the bare array, so the gradient is cut on the way in. A custom_vjp
        # keeps the mark, because its backward rule must return the structure that came in.
        return (without_gradient(self.value),), kind == "jvp" or None

    @classmethod
    def tree_unflatten(cls, unmark: bool | None, children: Any) -> Any:
        return children[0] if unmark else cls(*children)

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
_CUSTOM_CALL = re.compile(r"custom_(jvp|vjp)\d?\.__call__")
_UNARY = "neg pos abs invert getitem lt le eq ne gt ge".split()  # noqa: SIM905
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905


def _entering_custom_derivative() -> str | None:
    """Which of "jvp" and "vjp" is flattening its arguments, if one is. JAX has no hook that says so."""
    flatten = sys._getframe(1).f_back
    caller = flatten and flatten.f_back
    found = caller and _CUSTOM_CALL.fullmatch(caller.f_code.co_qualname)
    return found[1] if found else None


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


def frozen(tree: Any) -> Any:
    """Mark every array in `tree` as wanting no gradient. Nothing is copied.

    >>> jax.grad(lambda p: p["w"] * p["b"])({"w": 2.0, "b": frozen(jnp.float32(3))})
    {'b': frozen(Array(0., dtype=float32)), 'w': Array(3., dtype=float32, weak_type=True)}
    """
    return _mapped(lambda leaf: Frozen(leaf) if is_array(leaf) else leaf, tree)


def thaw(tree: Any) -> Any:
    """Remove the marks that `frozen` made, and give back the arrays themselves.

    >>> thaw(frozen([jnp.ones(2), "text"]))
    [Array([1., 1.], dtype=float32), 'text']
    """
    return _mapped(lambda leaf: leaf.value if is_frozen(leaf) else leaf, tree)


def requires_grad(tree: Any) -> Any:
    """True for each floating or complex array that is not frozen. The result serves as an optax mask.

    >>> requires_grad({"b": frozen(jnp.ones(2)), "steps": jnp.arange(2), "w": jnp.ones(2)})
    {'b': False, 'steps': False, 'w': True}
    """
    return _mapped(is_inexact, tree)


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    return reordered(jax.tree.map(change, tree, is_leaf=is_frozen), key_orders(tree))
