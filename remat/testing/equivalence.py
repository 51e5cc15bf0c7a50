"""`assert_equivalent`: two functions' values, gradients and state, leaf by leaf.

Recomputing and tiling reorder sums, so equal programs differ by rounding, and a fixed tolerance is either too
tight for bfloat16 or blind in float32. Each leaf gets its own: eps^(2/3) of its largest entry, where eps is
that of the coarsest dtype on the way to it. A float32 gradient that went through bfloat16 gets 3.9%.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from remat._types import Function, PyTree
from remat.planner.trace.program import Argnums, as_tuple
from remat.testing.runs import OWN, Observation, magnitude, on_host
from remat.trees.marks import is_array, is_inexact


def assert_equivalent(
    fun: Function,
    reference: Function,
    *args: PyTree,
    kwargs: Mapping[str, PyTree] | None = None,
    argnums: Argnums | None = None,
    has_aux: bool = False,
    rtol: float | None = None,
    atol: float = 0.0,
) -> None:
    """Assert that `fun` has the values, gradients and module state of `reference`, under `jit`.

    Both start from the same state, and the caller's modules do not change. Gradients are taken for
    `argnums`, by default all, with a seeded random cotangent. A leaf may be off by `atol` plus `rtol` of its
    largest entry. The default `rtol` follows the coarsest dtype that the reference computes the leaf
    through: 2.4e-5 for float32, 0.039 for bfloat16.

    >>> import jax, jax.numpy as jnp
    >>> assert_equivalent(jax.checkpoint(jnp.sin), jnp.sin, jnp.ones(3))
    >>> assert_equivalent(jax.lax.stop_gradient, lambda x: x, 1.0)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: 1 of 2 leaves differ. The worst is the gradient of args[0]: it is 0, not 1, ...
    """
    __tracebackhide__ = True  # pytest then points at the line of the caller
    selected = _selected(args, argnums)
    ours, theirs = (Observation(each, args, kwargs or {}, selected, has_aux) for each in (fun, reference))
    actual, expected = ours.leaves(), theirs.leaves()
    if ours.structure != theirs.structure:
        raise AssertionError(f"The result is {ours.structure}, but the reference's is {theirs.structure}.")
    if not ours.holds_the_arrays_of(theirs):
        expected = {name: leaf for name, leaf in expected.items() if OWN not in name}
    if missing := sorted(expected.keys() - actual.keys()):
        raise AssertionError(f"Only the reference has {missing[0]}.")
    found = (_difference(name, actual[name], expected[name], theirs, rtol, atol) for name in expected)
    if differences := sorted(filter(None, found), key=lambda difference: -difference.excess):
        worst, *others = differences
        also = f" Also: {', '.join(other.name for other in others[:5])}." if others else ""
        count = f"{len(differences)} of {len(expected)} leaves differ"
        raise AssertionError(f"{count}. The worst is {worst.name}: {worst.detail}.{also}")


@dataclass(frozen=True)
class _Difference:
    name: str
    excess: float  # the error over what is allowed
    detail: str


def _difference(
    name: str, actual: PyTree, expected: PyTree, run: Observation, rtol: float | None, atol: float
) -> _Difference | None:
    if _type(actual) != _type(expected):
        return _Difference(name, math.inf, f"it is {_type(actual)}, not {_type(expected)}")
    if not is_array(expected):
        return None
    a, b = on_host(actual), on_host(expected)
    same = (a == b) | ((a != a) & (b != b))
    if same.all():
        return None
    error, allowed = np.where(same, 0.0, 1.0), 0.0
    if is_inexact(expected):
        with np.errstate(invalid="ignore"):
            error = np.where(same, 0.0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
        allowed = atol + (run.epsilons[name] ** (2 / 3) if rtol is None else rtol) * magnitude(b)
        if rtol is None and error.max() > allowed:
            allowed = max(allowed, run.noise(name))
    if error.max() <= allowed:
        return None
    index = np.unravel_index(error.argmax(), error.shape)
    where = f"at {list(map(int, index))} " if index else ""
    detail = f"{where}it is {a[index]:.8g}, not {b[index]:.8g}, and may be off by {allowed:.2g}"
    return _Difference(name, error.max() / allowed if allowed else math.inf, detail)


def _selected(args: Sequence[PyTree], argnums: Argnums | None) -> list[int] | None:
    if argnums is None:
        return None
    numbers = list(as_tuple(argnums))
    if not all(-len(args) <= number < len(args) for number in numbers):
        raise ValueError(f"argnums={argnums!r} is out of range for {len(args)} positional argument(s).")
    return [number % len(args) for number in numbers]


def _type(leaf: PyTree) -> PyTree:
    return f"{leaf.dtype}{list(leaf.shape)}" if is_array(leaf) else leaf
