"""Evaluating a group, and the derivative rule that makes a loss's gradient in the same loop."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import zeros_like_aval

from remat.graph.axes import is_float
from remat.graph.ir import Env, Graph, Op, Value, free_values, run
from remat.planner.tiling.groups import Group, Way
from remat.planner.tiling.loop import TileLoop


def run_group(graph: Graph, group: Group, way: Way, tiles: int, env: Env) -> None:
    """Evaluate a group in `tiles` trips, and add the values that are read after it to `env`.

    The backward pass keeps the group's inputs and recomputes one tile at a time. A group that ends in the
    loss recomputes nothing, and keeps the gradients of its inputs instead.
    """
    if way.hoisted:
        hoisted = {value: env[value] for value in free_values(way.hoisted)}
        run(way.hoisted, hoisted)
        env.update(hoisted)
    ops = [op for op in graph.ops[group.start : group.tail] if op not in way.hoisted]
    loop = TileLoop(graph, ops, way, tiles)
    if group.loss is None:
        env.update(loop({value: env[value] for value in loop.inputs}))
    else:
        _run_to_loss(loop, graph.ops[group.tail : group.stop], group.loss, group.outputs, env)


def _run_to_loss(loop: TileLoop, tail: Sequence[Op], loss: Value, outputs: Sequence[Value], env: Env) -> None:
    avals = loop.graph.avals
    made = {*loop.results, *(value for op in tail for value in op.outputs)}
    outputs = [value for value in outputs if value in made]
    free = {value: env[value] for value in (*loop.inputs, *free_values(tail)) if value not in made}
    arrays = {value: x for value, x in free.items() if isinstance(x, jax.Array)}
    literals = {value: x for value, x in free.items() if value not in arrays}

    def for_loop(arrays: Env) -> Env:
        return {value: arrays[value] if value in arrays else literals[value] for value in loop.inputs}

    def finish(arrays: Env, results: Env) -> Env:
        run(tail, known := literals | arrays | results)
        return {value: known[value] for value in outputs}

    def function(arrays: Env) -> Env:
        return finish(arrays, loop(for_loop(arrays)))

    def derivative(primals: tuple[Env], tangents: tuple[Env]) -> tuple[Env, Env]:
        (arrays,) = primals
        dots = {v: t for v, t in tangents[0].items() if is_float(avals[v]) and type(t) is not SymbolicZero}
        moving = {value: arrays[value] for value in dots}

        # The tail is affine in the loop's results, so their cotangents are known before the loop runs.
        blank = {value: zeros_like_aval(avals[value]) for value in loop.results}
        read = {loss, *free_values(tail)}
        cotangents = jax.grad(lambda floats: finish(arrays, blank | floats)[loss])(
            {value: zeros for value, zeros in blank.items() if value in read}
        )
        results, grads = loop.with_gradient(
            for_loop(arrays), [v for v in loop.inputs if v in dots], cotangents
        )
        outs, out_dots = jax.jvp(lambda moving: finish(arrays | moving, results), (moving,), (dots,))
        slope = out_dots[loss] + sum(jnp.sum(grad * dots[value]) for value, grad in grads.items())

        # Other outputs get their tangents from a second loop, which is dead code unless someone reads them.
        if any(value != loss and is_float(avals[value]) for value in outputs):
            _, out_dots = jax.jvp(lambda moving: function(arrays | moving), (moving,), (dots,))
        return outs, out_dots | {loss: slope.astype(avals[loss].dtype)}

    fused = jax.custom_jvp(function)
    fused.defjvp(derivative, symbolic_zeros=True)
    env.update(fused(arrays))
