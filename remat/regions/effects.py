"""Keeping prints, callbacks and mutable arrays out of a checkpoint, whose replay would repeat them.

k = io_callback(draw, ...)                    k = io_callback(draw, ...)
h = sin(k * x)                   becomes      h, y = checkpoint(the two sines)(x, k)
debug.print("{}", h)                          debug.print("{}", h)
y = sin(h)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
from jax.extend.core import Jaxpr

from remat._types import Array, Aval, FlatFunction
from remat.graph.ir import Graph, Op, run
from remat.graph.primitives import Effect, effects_of
from remat.graph.toolkit import free_values, needed_ops


def has_effects(jaxpr: Jaxpr) -> bool:
    return any(effects_of(eqn) & (Effect.PRINT | Effect.CALLBACK | Effect.ACCESS) for eqn in jaxpr.eqns)


def around(graph: Graph, wrap: Callable[[Graph], FlatFunction]) -> FlatFunction:
    """`graph` as a function that runs its effects itself, in order, and the rest through `wrap`.

    A callback that returns nothing runs afterwards, on extra results of the wrapped part. Any other
    effect runs before, so the ops that feed it run once more. A print in a loop or a branch that also
    computes something stays where it is, and `printing_once` keeps it out of the replay.
    """
    end = max((index + 1 for index, op in enumerate(graph.ops) if _must_run_first(op)), default=0)
    done = [op for op in graph.ops[:end] if op.has_side_effects or _must_run_first(op)]
    made = [value for op in done for value in op.outputs]
    before = needed_ops(graph.ops[:end], made)
    after = [op for op in graph.ops[end:] if _can_run_last(op)]
    outputs = (*graph.outputs, *free_values(after))
    outside = {*done, *after}
    ops = needed_ops([op for op in graph.ops if op not in outside], outputs)
    given = tuple(value for value in made if not _is_ref(graph.avals[value]))
    inside = wrap(dataclasses.replace(graph, inputs=graph.inputs + given, outputs=outputs, ops=ops))

    def body(*args: Array) -> list[Array]:
        env = graph.environment(args)
        run(before, env)
        env.update(zip(outputs, inside(*args, *(env[value] for value in given)), strict=True))
        run(after, env)
        return [env[value] for value in graph.outputs]

    return body


def _must_run_first(op: Op) -> bool:
    if any(map(_is_ref, op.avals)):
        return True
    return Effect.CALLBACK in effects_of(op.eqn) and not _can_run_last(op)


def _can_run_last(op: Op) -> bool:
    effects = effects_of(op.eqn) & Effect.SIDE_EFFECT
    return bool(effects) and effects in Effect.PRINT | Effect.CALLBACK and not op.outputs


def _is_ref(aval: Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)
