"""What counts as an array in a loop's state, and making its types agree with what a step returns.

As `lax.scan` does, a weakly typed carry takes the step's type, and the step is traced again:

    init 0, step returns float32[]          the carry starts as float32[]
    init int32[], step returns float32[]    TypeError
"""

from __future__ import annotations

import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from remat._types import Aval, PyTree
from remat.graph.ir import Value
from remat.trees import nnx
from remat.trees.containers import same_structure
from remat.trees.marks import is_array, is_frozen, without_gradient

_PARTS = ("the function's own state", "the carry", "the mutable Linen variables")


@dataclass(frozen=True)
class Output:
    """An array that a step returns."""

    value: Value
    aval: Aval


def as_arrays(tree: PyTree) -> PyTree:
    """Python numbers as arrays, as in `lax.scan`, except inside modules, where they are settings."""
    return jax.tree.map(lambda x: jnp.asarray(x) if _is_number(x) else x, tree, is_leaf=_is_module)


def matched(state: PyTree, after: PyTree, *, may_promote: bool) -> PyTree | None:
    """None if a step keeps the state's types, else the state promoted so that it might."""
    if not same_structure(state, after):
        if may_promote and (thawed := _thawed_like(state, after)) is not None:
            return thawed
        part = next(i for i in range(3) if not same_structure(state[i], after[i]))
        raise TypeError(
            f"A step must keep the pytree structure of {_PARTS[part]}, but it takes\n  "
            f"{jax.tree.structure(state[part])}\nand returns\n  {jax.tree.structure(after[part])}"
        )
    promoted = jax.tree.map_with_path(lambda path, a, b: _promoted(path, a, b, may_promote), state, after)
    unchanged = all(a is b for a, b in zip(*map(jax.tree.leaves, (state, promoted)), strict=True))
    return None if unchanged else promoted


def _promoted(path: KeyPath[PyTree], before: PyTree, after: PyTree, may_promote: bool) -> PyTree:
    if is_array(before) and isinstance(after, Output):
        aval = jax.typeof(before)
        if (aval.shape, aval.dtype) == (after.aval.shape, after.aval.dtype):
            return before
        if may_promote and aval.weak_type and aval.shape == after.aval.shape:
            return jnp.asarray(before, jnp.result_type(before, after.aval.dtype))
    elif not is_array(before) and (before is after or before == after):
        return before
    elif may_promote and _is_number(before):  # a module's counter, not a setting
        return jnp.asarray(before)
    raise TypeError(
        f"A step must keep the type of {_PARTS[path[0].idx]}, but {jax.tree_util.keystr(path[1:]) or 'it'} "
        f"goes in as {_show(before)} and comes out as {_show(after)}. Cast or reshape one to match the other."
    )


def _thawed_like(state: PyTree, after: PyTree) -> PyTree | None:
    """`state` without the frozen marks that a step drops, if those are the only difference."""
    if not same_structure(state, after, is_frozen):
        return None

    def thaw(before: PyTree, out: PyTree) -> PyTree:
        return without_gradient(before.value) if is_frozen(before) and not is_frozen(out) else before

    return jax.tree.map(thaw, state, after, is_leaf=is_frozen)


def _show(leaf: PyTree) -> str:
    aval = leaf.aval if isinstance(leaf, Output) else jax.typeof(leaf) if is_array(leaf) else None
    return repr(leaf) if aval is None else aval.str_short()


def _is_number(leaf: PyTree) -> bool:
    return isinstance(leaf, int | float | complex)


def _is_module(node: PyTree) -> bool:
    equinox = sys.modules.get("equinox")
    return nnx.is_object(node) or (equinox is not None and isinstance(node, equinox.Module))
