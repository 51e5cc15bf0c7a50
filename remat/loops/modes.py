"""Refusing a derivative mode with our own message, where JAX's would not name the fix.

A rule cannot tell whether the tangent that it builds will be evaluated (forward mode) or transposed
(reverse mode). Only a primitive finds out, so a gate passes its tangent through one that does only one.

    x -> gate -> loop     jvp evaluates the gate's tangent, which raises; grad transposes it, which does not
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad

from remat._types import Array, PyTree
from remat.compat.hijax import expand_with_new_rules
from remat.compat.primitives import define, first
from remat.trees.marks import is_inexact

# The op that each floating operand of a binomial loop passes through.
GATE = "remat_gate"


def reverse_mode_only(tree: PyTree, advice: str) -> PyTree:
    """The identity, which raises if the innermost derivative taken through it is in forward mode."""
    return _gated(tree, _transpose_only_p, f"Forward-mode differentiation (jvp, jacfwd) {advice}")


def forward_mode_only(tree: PyTree, advice: str) -> PyTree:
    """The identity, which raises if a reverse-mode derivative is taken through it."""
    return _gated(tree, _evaluate_only_p, f"A second reverse-mode derivative (grad of grad) {advice}")


def _gated(tree: PyTree, tangent_p: Primitive, message: str) -> PyTree:
    def gate(x: Array) -> Array:
        return _gate_p.bind(x, tangent_p=tangent_p, message=message) if is_inexact(x) else x

    return jax.tree.map(gate, tree)


def _gate_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, tangent_p: Primitive, message: str
) -> tuple[Array, Array]:
    # Passing the primal too makes a further derivative with respect to it reach the tangent's rules.
    return primals[0], tangent_p.bind(*tangents, *primals, message=message)


def _refuse(*_: object, message: str) -> NoReturn:
    raise TypeError(message)


_gate_p = define(GATE, jvp=_gate_jvp)

_evaluate_only_p = define("remat_evaluate_only", transpose=_refuse)
ad.defjvp(_evaluate_only_p, lambda dot, _, x, **params: _evaluate_only_p.bind(dot, x, **params), None)

_transpose_only_p = define(
    "remat_transpose_only",
    _refuse,
    types=first,
    jvp=_refuse,
    transpose=lambda cotangent, *_, message: [cotangent, None],
    batched=_refuse,
)
expand_with_new_rules(_transpose_only_p, _refuse)
