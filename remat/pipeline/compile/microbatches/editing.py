"""Opening a trace so that the proof sees inside it, and running its ops with the checkpoints put back.

The proof can take a sum over examples only from the top level of a graph, so `opened` inlines checkpoints.
Each op remembers those that it was in, and `run_in_regions` wraps them again, wherever the graph was cut
meanwhile:

    traced         checkpoint(a b c) d
    opened         a b c d
    cut and run    checkpoint(a b)  |  checkpoint(c) d
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from remat._types import Array, FlatFunction
from remat.compat.bodies import body_of, scan_arity
from remat.compat.jaxprs import inner_eqns, op_name
from remat.graph.cpu import fenced, unfenced
from remat.graph.ir import Env, Graph, Op, Value, flatten, is_inexact, run
from remat.graph.microbatches.refusals import SIZE_INSIDE, Refusal
from remat.graph.sources import Source
from remat.graph.toolkit import bodies_of, free_values, with_bodies
from remat.graph.toolkit.substitution import Builder, Callers, location

_MOST_UNROLLED_OPS = 20_000


def is_worth_opening(refusal: Refusal) -> bool:
    """A scan may hide a sum, such as a penalty for each layer, and any body the divisor of a mean."""
    op = refusal.op
    if _can_take_numbers(op):
        return refusal.cause == SIZE_INSIDE
    if op.name != "scan" or not refusal.may_hide_sum:
        return False
    return bool(0 < op.params["length"] * len(list(inner_eqns(op.eqn))) <= _MOST_UNROLLED_OPS)


def opened(jaxpr: Jaxpr, unrolled: Collection[Source] = ()) -> Graph:
    """The graph with calls and checkpoints inlined, and the scans on the `unrolled` lines written out.

    A shard_map or a cond on those lines takes its bodies' numbers as operands instead.
    """
    builder = Builder()

    def inline(graph: Graph, args: Sequence[Value], callers: Callers) -> list[Value]:
        names = builder.adopt(graph, args)
        for op in graph.ops:
            inputs = [names[value] for value in op.inputs]
            inside = (*callers, *op.callers, location(op))
            if op.name == "checkpoint":
                results: Sequence[Value] = inline(flatten(body_of(op.eqn)), inputs, inside)
            elif (body := unfenced(op.eqn)) is not None:
                results = inline(flatten(body), inputs[1:], inside)
            elif op.name == "scan" and (scan := replace(op, callers=inside[:-1])).source in unrolled:
                results = unroll(scan, inputs)
            elif _can_take_numbers(op) and (call := replace(op, callers=inside[:-1])).source in unrolled:
                results = _with_numbers_outside(builder, call, inputs)
            else:
                results = builder.append(op, inputs, callers)
            names.update(zip(op.outputs, results, strict=True))
        return [names[value] for value in graph.outputs]

    def unroll(scan: Op, inputs: list[Value]) -> list[Value]:
        (consts, carries), body = scan_arity(scan.eqn), flatten(body_of(scan.eqn))
        carry, stacks = inputs[consts : consts + carries], inputs[consts + carries :]
        steps = range(scan.params["length"])
        ys: dict[int, list[Value]] = {}
        for step in reversed(steps) if scan.params["reverse"] else steps:
            xs = builder.call(_row_reader(step), *stacks, beside=scan)
            results = inline(body, [*inputs[:consts], *carry, *xs], (*scan.callers, location(scan)))
            carry, ys[step] = results[:carries], results[carries:]
        columns = zip(*(ys[step] for step in steps), strict=True)
        return [*carry, *(builder.call(lambda *rows: jnp.stack(rows), *c, beside=scan)[0] for c in columns)]

    graph = flatten(jaxpr)
    inputs = [builder.fresh(graph.avals[value]) for value in graph.inputs]
    return builder.finish(inputs, inline(graph, inputs, ()))


def _can_take_numbers(op: Op) -> bool:
    return op.name == "shard_map" or (op.name == "cond" and not op.params.get("branches_platforms"))


def _with_numbers_outside(builder: Builder, op: Op, inputs: Sequence[Value]) -> list[Value]:
    """Out there, the divisor of a mean is a constant that a microbatch can take from the whole batch."""
    bodies = [flatten(body.jaxpr) for body in bodies_of(op)]
    numbers: dict[tuple[int, Value], Value] = {}
    for index, body in enumerate(bodies):
        for value in _factors(body):
            aval = jax.core.ShapedArray((), body.avals[value].dtype, weak_type=body.avals[value].weak_type)
            numbers[index, value] = builder.fresh(aval)
            builder.constants[numbers[index, value]] = body.constants[value]

    def run_body(index: int, *args: Array) -> list[Array]:
        body, count = bodies[index], len(bodies[index].inputs)
        own = {value: x for (i, value), x in zip(numbers, args[count:], strict=True) if i == index}
        return body.evaluate(body.environment(args[:count]) | own)

    def apply(*args: Array) -> list[Array]:
        runs = [functools.partial(run_body, index) for index in range(len(bodies))]
        if op.name == "shard_map":
            return with_bodies(op, runs, args)
        with op.context():
            return list(lax.switch(args[0], runs, *args[1:]))

    return builder.call(apply, *inputs, *numbers.values(), beside=op)


def _factors(body: Graph) -> list[Value]:
    """The scalar constants that are read as floats. The proof must still see indices, and zeros."""
    floats = {value for value, aval in enumerate(body.avals) if is_inexact(aval)}
    for op in reversed(body.ops):
        if op.name in ("convert_element_type", "pvary") and op.outputs[0] in floats:
            floats.update(op.inputs)
    return [v for v, x in body.constants.items() if v in floats and not body.avals[v].shape and np.asarray(x)]


def _row_reader(row: int) -> FlatFunction:
    return lambda *stacks: [lax.index_in_dim(stack, row, keepdims=False) for stack in stacks]


def regions_of(op: Op) -> list[JaxprEqn]:
    """The checkpoints and fences that `opened` took an op out of, outermost first."""
    return [eqn for eqn in op.callers if op_name(eqn) == "checkpoint" or unfenced(eqn) is not None]


def run_in_regions(ops: Sequence[Op], env: Env, wanted: Sequence[Value], depth: int = 0) -> list[Array]:
    """Evaluate `ops`, with each run of them that came from one checkpoint inside such a checkpoint again."""

    def region(op: Op) -> JaxprEqn | None:
        return next(iter(regions_of(op)[depth:]), None)

    last_read = {value: index for index, op in enumerate(ops) for value in op.inputs}
    last_read |= dict.fromkeys(wanted, len(ops))
    done = 0
    for _, group in itertools.groupby(ops, key=lambda op: id(region(op))):
        part = list(group)
        done += len(part)
        if (eqn := region(part[0])) is None:
            run(part, env)
        else:
            outputs = [value for op in part for value in op.outputs if last_read.get(value, -1) >= done]
            env.update(zip(outputs, _run_region(eqn, part, env, outputs, depth), strict=True))
    return [env[value] for value in wanted]


def _run_region(
    eqn: JaxprEqn, ops: Sequence[Op], env: Env, outputs: Sequence[Value], depth: int
) -> list[Array]:
    inputs = [value for value in free_values(ops) if isinstance(env[value], jax.core.Tracer)]

    def body(*args: Array) -> list[Array]:
        return run_in_regions(ops, env | dict(zip(inputs, args, strict=True)), outputs, depth + 1)

    args = [env[value] for value in inputs]
    return with_bodies(Op(eqn, (), ()), [body], args) if unfenced(eqn) is None else list(fenced(body)(*args))
