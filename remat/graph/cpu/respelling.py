"""Applying ops in their fast CPU spellings, in the backward pass too.

A gradient's matmuls are made by JAX's transpose rules, after we have emitted ours. So a result is marked
with how it was made, and the mark takes over the transposition. The gradient holds only ordinary ops,
and the backward pass keeps the same values as without the mark.

    y = einsum("btd,df->btf", x, w)      marked
    dw = flat(x).T @ flat(dy)            one summed axis, where JAX's rule would sum over b and t
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import jax
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad

from remat._types import Array, Function, PyTree
from remat.compat.jaxprs import inner_eqns, op_name
from remat.compat.primitives import BatchAxis, BatchDims, define
from remat.graph.cpu.spellings import bind_fast, gains
from remat.graph.ir import PRODUCT_MARK, Op, flatten
from remat.graph.toolkit import REBUILDABLE, bodies_of, pruned, with_bodies

Product: TypeAlias = Callable[[Array, Array], Array]


def respelled(fun: Function, names: Collection[str]) -> Function:
    """`fun`, with the ops of these names respelled, except inside custom derivative rules."""
    if not names:
        return fun

    def function(*args: PyTree) -> PyTree:
        jaxpr, shapes = jax.make_jaxpr(lambda: fun(*args), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(jaxpr, names))

    return function


def bind_respelled(op: Op, operands: Sequence[Array], names: Collection[str]) -> list[Array]:
    """`op.bind(*operands)`, respelled if it has one of `names` or a body that does."""
    if op.name in names and gains(op):
        (result,) = bind_fast(op, operands)
        with op.context():
            return [_product_p.bind(result, *operands, product=lambda a, b: op.bind(a, b)[0])]
    can_open = op.name in REBUILDABLE
    if not (names and can_open and any(op_name(eqn) in names for eqn in inner_eqns(op.eqn))):
        return op.bind(*operands)
    return with_bodies(
        op, [functools.partial(_evaluate, body.jaxpr, names) for body in bodies_of(op)], operands
    )


def _evaluate(jaxpr: Jaxpr, names: Collection[str], *args: Array) -> list[Array]:
    return flatten(jaxpr, opens=lambda _: False)(*args, apply=functools.partial(bind_respelled, names=names))


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, product: Product) -> tuple[Array, Array]:
    (result, left, right), (_, d_left, d_right) = primals, tangents
    pairs = [pair for pair in ((d_left, right), (left, d_right)) if ad.Zero not in map(type, pair)]
    terms = [_product_p.bind(product(*pair), *pair, product=product) for pair in pairs]
    return result, functools.reduce(ad.add_jaxvals, terms) if terms else tangents[0]


def _transpose(
    cotangent: Array, result: Array, left: Array, right: Array, *, product: Product
) -> list[Array | None]:
    on_left = ad.is_undefined_primal(left)
    if isinstance(cotangent, ad.Zero) or on_left == ad.is_undefined_primal(right):
        return [cotangent, None, None]
    linear, fixed = (left, right) if on_left else (right, left)

    def pullback(at: Array, fixed: Array, cotangent: Array) -> PyTree:
        return jax.vjp(lambda x: product(x, fixed) if on_left else product(fixed, x), at)[1](cotangent)

    # A product is linear in each operand, so its pullback does not read the point that it is taken at.
    graph = flatten(jax.make_jaxpr(pullback)(linear.aval, fixed, cotangent))
    (pulled,) = pruned(graph)(linear, fixed, cotangent, apply=bind_fast)
    return [None, pulled, None] if on_left else [None, None, pulled]


def _batched(
    op: Primitive, _: BatchAxis, args: Sequence[Array], axes: BatchDims, *, product: Product
) -> tuple[Array, int | None]:
    out_axis, *in_axes = axes
    if out_axis is None or in_axes == [None, None]:
        return args[0], out_axis
    return op.bind(*args, product=jax.vmap(product, tuple(in_axes), out_axis)), out_axis


# `result`, which the caller promises is `product(left, right)`.
_product_p = define(PRODUCT_MARK, jvp=_jvp, transpose=_transpose, batched=_batched)
