"""Refusing a derivative mode with our own message, where JAX's would not name the fix.

A rule cannot tell whether the tangent that it builds will be evaluated (forward mode) or transposed
(reverse mode). Only a primitive finds out, so these two pass the tangent through one.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from remat.trees.marks import is_inexact


def reverse_mode_only(tree: Any, advice: str) -> Any:
    """The identity, which raises if the innermost derivative taken through it is in forward mode."""
    return _gated(tree, _transpose_only_p, f"Forward-mode differentiation (jvp, jacfwd) {advice}")


def forward_mode_only(tree: Any, advice: str) -> Any:
    """The identity, which raises if a reverse-mode derivative is taken through it."""
    return _gated(tree, _evaluate_only_p, f"A second reverse-mode derivative (grad of grad) {advice}")


def _gated(tree: Any, primitive: Primitive, message: str) -> Any:
    return jax.tree.map(lambda x: _gate(primitive, message, x) if is_inexact(x) else x, tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _gate(primitive: Primitive, message: str, x: Any) -> Any:
    return x


def _gate_jvp(primitive: Primitive, message: str, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (x,), (tangent,) = primals, tangents
    # Passing `x` too makes a further derivative with respect to it reach the primitive's rule.
    return x, tangent if isinstance(tangent, SymbolicZero) else primitive.bind(tangent, x, message=message)


_gate.defjvp(_gate_jvp, symbolic_zeros=True)


def _refuse(*_: Any, message: str) -> NoReturn:
    raise TypeError(message)


def _identity(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda tangent, x, *, message: tangent)
    batching.fancy_primitive_batchers[primitive] = lambda _, args, axes, **params: (
        primitive.bind(*args, **params),
        axes[0],
    )
    return primitive


_transpose_only_p = _identity("remat_transpose_only")
_transpose_only_p.def_impl(_refuse)
mlir.register_lowering(_transpose_only_p, _refuse)
ad.primitive_jvps[_transpose_only_p] = _refuse
ad.primitive_transposes[_transpose_only_p] = lambda cotangent, *_, message: [cotangent, None]

_evaluate_only_p = _identity("remat_evaluate_only")
_evaluate_only_p.def_impl(lambda tangent, x, *, message: tangent)
mlir.register_lowering(_evaluate_only_p, lambda _, tangent, x, *, message: [tangent])
ad.defjvp(_evaluate_only_p, lambda dot, _, x, **params: _evaluate_only_p.bind(dot, x, **params), None)
ad.primitive_transposes[_evaluate_only_p] = _refuse
