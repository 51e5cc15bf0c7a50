import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from remat.graph.axes import Cut, Mixing, Prover, Separation, Tile, separable_form
from remat.graph.ir import flatten, run
from remat.graph.toolkit import makers, reached


def separate_batch(graph, axes):
    """Follow these axes of the inputs through the whole graph, down to sums."""
    tracked = reached(graph.ops, axes)
    fixed = {op for op in graph.ops if tracked.isdisjoint(op.inputs)}
    seeds = [(value, Cut(axis)) for value, axis in axes.items()]
    found = Prover(graph).separate(graph.ops, seeds, optional=fixed, given=axes)
    if isinstance(found, Separation) and (op := found.narrowing_op()):
        return Mixing(op, "picks some positions along the axis")
    return found


def in_a_loop(function, *args, size, axis=0):
    """`function`, as a scan over tiles of its first argument. The last tile steps back."""
    graph = separable_form(flatten(jax.make_jaxpr(function)(*args)), 0)
    found = separate_batch(graph, {graph.inputs[0]: axis})
    assert isinstance(found, Separation), found
    assert not any(split.drawback for split in found.splits.values())
    rows, ops = args[0].shape[axis], [op for op in graph.ops if op not in found.after]
    due = np.arange(0, rows, size, dtype=np.int32)
    starts = np.minimum(due, rows - size)
    results = [*found.sums, *(value for value in graph.outputs if value in found.cuts)]

    def looped(x, *wholes):
        def step(totals, place):
            tile = Tile(place[0], size, place[1])
            found.run(ops, env := graph.environment([Cut(axis).take(x, tile), *wholes]), tile)
            for value, cut in found.cuts.items():
                if value in totals:
                    part = cut.without_repeats(env[value], tile)
                    env[value] = cut.put(jnp.zeros_like(totals[value]), part, tile)
            return {value: total + env[value] for value, total in totals.items()}, None

        zeros = {value: jnp.zeros(graph.avals[value].shape, graph.avals[value].dtype) for value in results}
        env = graph.environment([x, *wholes]) | lax.scan(step, zeros, (starts, due - starts))[0]
        run(makers(graph.ops, graph.outputs, env), env)
        return env[graph.outputs[0]]

    looped.splits = found.splits
    return looped


def one_tile(function, *args, size):
    """The body of a loop over axis 0, as a function of the tile's rows, its place and the other arguments."""
    graph = separable_form(flatten(jax.make_jaxpr(function)(*args)), 0)
    found = separate_batch(graph, {graph.inputs[0]: 0})
    assert isinstance(found, Separation), found

    def body(x, start, repeated, *wholes):
        tile = Tile(start, size, repeated)
        found.run(graph.ops, env := graph.environment([Cut(0).take(x, tile), *wholes]), tile)
        return env[graph.outputs[0]]

    return body
