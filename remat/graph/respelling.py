"""Applying ops in their fast CPU spellings, in the backward pass too.

A gradient's matmuls are made by JAX's transpose rules, after we have emitted ours. So a result is marked
with how it was made, and the mark takes over the transposition. The gradient holds only ordinary ops,
and the backward pass keeps the same values as without the mark.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from remat.compat.jaxprs import op_name
from remat.graph.bodies import with_bodies
from remat.graph.ir import (
    PRODUCT_MARK,
    Env,
    Graph,
    Op,
    flatten,
    inner_eqns,
    inner_jaxprs,
    needed_ops,
)
from remat.graph.spellings import bind_fast, gains

_OPENED = frozenset({"checkpoint", "cond", "jit", "scan", "shard_map"})

Product = Callable[[Any, Any], Any]


def respelled(fun: Callable[..., Any], names: Collection[str]) -> Callable[..., Any]:
    """`fun`, with the ops of these names respelled, except inside custom derivative rules."""
    if not names:
        return fun

    def function(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(lambda: fun(*args), return_shape=True)()
        graph = flatten(jaxpr, opens=lambda _: False)
        return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(graph, names))

    return function


def run_respelled(ops: Iterable[Op], env: Env, names: Collection[str]) -> None:
    """Evaluate `ops` in order, adding their results to `env`."""
    for op in ops:
        env.update(zip(op.outputs, bind_respelled(op, [env[v] for v in op.inputs], names), strict=True))


def bind_respelled(op: Op, operands: Sequence[Any], names: Collection[str]) -> list[Any]:
    """`op.bind(*operands)`, respelled if it has one of `names` or a body that does."""
    if op.name in names and gains(op):
        (result,) = bind_fast(op, operands)
        with op.context():
            return [_product_p.bind(result, *operands, product=lambda a, b: op.bind(a, b)[0])]
    if not (names and op.name in _OPENED and any(op_name(eqn) in names for eqn in inner_eqns(op.eqn))):
        return op.bind(*operands)
    graphs = (flatten(body, opens=lambda _: False) for body in inner_jaxprs(op.eqn))
    return with_bodies(op, [functools.partial(_evaluate, graph, names) for graph in graphs], operands)


def _evaluate(graph: Graph, names: Collection[str], *args: Any) -> list[Any]:
    run_respelled(graph.ops, env := graph.environment(args), names)
    return [env[value] for value in graph.outputs]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, product: Product) -> tuple[Any, Any]:
    (result, left, right), (_, d_left, d_right) = primals, tangents
    pairs = [pair for pair in ((d_left, right), (left, d_right)) if ad.Zero not in map(type, pair)]
    terms = [_product_p.bind(product(*pair), *pair, product=product) for pair in pairs]
    return result, functools.reduce(ad.add_jaxvals, terms) if terms else tangents[0]


def _transpose(cotangent: Any, result: Any, left: Any, right: Any, *, product: Product) -> list[Any]:
    on_left = ad.is_undefined_primal(left)
    if type(cotangent) is ad.Zero or on_left == ad.is_undefined_primal(right):
        return [cotangent, None, None]
    linear, fixed = (left, right) if on_left else (right, left)

    def pullback(at: Any, fixed: Any, cotangent: Any) -> Any:
        return jax.vjp(lambda x: product(x, fixed) if on_left else product(fixed, x), at)[1](cotangent)

    # A product is linear in each operand, so its pullback does not read the point that it is taken at.
    graph = flatten(jax.make_jaxpr(pullback)(linear.aval, fixed, cotangent))
    env = graph.environment([None, fixed, cotangent])
    for op in needed_ops(graph.ops, graph.outputs):
        env.update(zip(op.outputs, bind_fast(op, [env[value] for value in op.inputs]), strict=True))
    pulled = env[graph.outputs[0]]
    return [None, pulled, None] if on_left else [None, None, pulled]


def _batched(_: Any, args: Sequence[Any], axes: Sequence[Any], *, product: Product) -> tuple[Any, Any]:
    out_axis, *in_axes = axes
    if out_axis is None or in_axes == [None, None]:
        return args[0], out_axis
    return _product_p.bind(*args, product=jax.vmap(product, tuple(in_axes), out_axis)), out_axis


# `result`, which the caller promises is `product(left, right)`.
_product_p = Primitive(PRODUCT_MARK)
_product_p.def_impl(lambda result, left, right, product: result)
_product_p.def_abstract_eval(lambda result, left, right, product: result)
mlir.register_lowering(_product_p, lambda context, result, left, right, product: [result])
ad.primitive_jvps[_product_p] = _jvp
ad.primitive_transposes[_product_p] = _transpose
batching.fancy_primitive_batchers[_product_p] = _batched
