"""Applies tilings by hand, with no planner to choose among them."""

import jax
import numpy as np

from remat.graph.cpu import Workarounds
from remat.graph.ir import flatten, run
from remat.planner.tiling import find_groups, run_group


def tilings_of(fun, *args, min_bytes, is_loss=True, is_sharded=lambda value, axis: False):
    graph = flatten(jax.make_jaxpr(fun)(*args))
    loss = graph.outputs[0] if is_loss else None
    return find_groups(graph, loss=loss, is_sharded=is_sharded, min_bytes=min_bytes)


def compiled(fun, *args):
    """`fun` for these arguments, without the machine-code optimisation that most compile time goes to."""
    return jax.jit(fun).lower(*args).compile({"xla_backend_optimization_level": 0})


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def first_refusal(tilings):
    return next(iter(tilings.refusals.values()))


def longest(group):
    return max(group.ways, key=lambda way: way.length)


def tiled(fun, *args, tiles=4, pick=longest, **options):
    """`fun`, with each group run in the way that `pick` chooses."""
    tilings = tilings_of(fun, *args, **options)
    graph, tree = tilings.graph, jax.tree.structure(jax.eval_shape(fun, *args))

    def function(*args):
        env, done = graph.environment(jax.tree.leaves(args)), 0
        for group in tilings.groups:
            run(graph.ops[done : group.start], env)
            run_group(graph, group, pick(group), tiles, env, Workarounds())
            done = group.stop
        run(graph.ops[done:], env)
        return tree.unflatten([env[value] for value in graph.outputs])

    function.tilings = tilings
    return function
