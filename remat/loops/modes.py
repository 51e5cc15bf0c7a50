"""Refusing a derivative mode with our own message, where JAX's would not name the fix.

A rule cannot tell whether the tangent that it builds will be evaluated (forward mode) or transposed
(reverse mode). Only a primitive finds out, so a gate passes its tangent through one that does only one.
"""

from __future__ import annotations

from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from remat.trees.marks import is_inexact

# The op that each floating operand of a binomial loop passes through.
GATE = "remat_gate"


def reverse_mode_only(tree: Any, advice: str) -> Any:
    """The identity, which raises if the innermost derivative taken through it is in forward mode."""
    return _gated(tree, _transpose_only_p, f"Forward-mode differentiation (jvp, jacfwd) {advice}")


def forward_mode_only(tree: Any, advice: str) -> Any:
    """The identity, which raises if a reverse-mode derivative is taken through it."""
    return _gated(tree, _evaluate_only_p, f"A second reverse-mode derivative (grad of grad) {advice}")


def _gated(tree: Any, tangent_p: Primitive, message: str) -> Any:
    def gate(x: Any) -> Any:
        return _gate_p.bind(x, tangent_p=tangent_p, message=message) if is_inexact(x) else x

    return jax.tree.map(gate, tree)


def _gate_jvp(primals: Any, tangents: Any, *, tangent_p: Primitive, message: str) -> tuple[Any, Any]:
    # Passing the primal too makes a further derivative with respect to it reach the tangent's rules.
    return primals[0], tangent_p.bind(*tangents, *primals, message=message)


def _refuse(*_: Any, message: str) -> NoReturn:
    raise TypeError(message)


def _identity(name: str) -> Primitive:
    """A primitive that returns its first operand."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x, *_, **params: x)
    primitive.def_abstract_eval(lambda x, *_, **params: x)
    mlir.register_lowering(primitive, lambda context, x, *_, **params: [x])
    batching.fancy_primitive_batchers[primitive] = lambda _, args, axes, **params: (
        primitive.bind(*args, **params),
        axes[0],
    )
    return primitive


_gate_p = _identity(GATE)
ad.primitive_jvps[_gate_p] = _gate_jvp

_evaluate_only_p = _identity("remat_evaluate_only")
ad.defjvp(_evaluate_only_p, lambda dot, _, x, **params: _evaluate_only_p.bind(dot, x, **params), None)
ad.primitive_transposes[_evaluate_only_p] = _refuse

_transpose_only_p = _identity("remat_transpose_only")
ad.primitive_transposes[_transpose_only_p] = lambda cotangent, *_, message: [cotangent, None]
_transpose_only_p.def_impl(_refuse)
mlir.register_lowering(_transpose_only_p, _refuse)
ad.primitive_jvps[_transpose_only_p] = batching.fancy_primitive_batchers[_transpose_only_p] = _refuse
