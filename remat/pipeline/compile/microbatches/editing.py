"""Making new graphs out of old ones, and running them with the user's checkpoints put back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from remat.compat.jaxprs import op_name, op_params, scan_arity
from remat.graph.bodies import with_bodies
from remat.graph.derivatives import is_inexact
from remat.graph.ir import Env, Graph, Op, Value, body_of, flatten, free_values, inner_jaxprs, needed_ops, run
from remat.graph.sources import Source
from remat.regions.fence import fenced, unfenced

Callers = tuple[JaxprEqn, ...]


class Builder:
    """A graph under construction."""

    def __init__(self) -> None:
        self.avals: list[Any] = []
        self.constants: Env = {}
        self.ops: list[Op] = []

    @classmethod
    def extending(cls, graph: Graph, without: Collection[Value] = ()) -> Builder:
        """One that starts as `graph`, with the same names, but lacks the ops that make these values."""
        builder = cls()
        builder.avals, builder.constants = list(graph.avals), dict(graph.constants)
        builder.ops = [op for op in graph.ops if not any(value in without for value in op.outputs)]
        return builder

    def fresh(self, aval: Any) -> Value:
        self.avals.append(aval)
        return len(self.avals) - 1

    def adopt(self, graph: Graph, args: Sequence[Value] | None = None) -> dict[Value, Value]:
        """Our names for the constants of `graph` and, given `args`, for its inputs."""
        names = {value: self.fresh(graph.avals[value]) for value in graph.constants}
        self.constants.update((names[value], content) for value, content in graph.constants.items())
        return names if args is None else names | dict(zip(graph.inputs, args, strict=True))

    def append(self, op: Op, inputs: Iterable[Value], callers: Callers = ()) -> tuple[Value, ...]:
        """Apply another graph's op to our values."""
        outputs = tuple(self.fresh(var.aval) for var in op.eqn.outvars)
        self.ops.append(Op(op.eqn, tuple(inputs), outputs, (*callers, *op.callers)))
        return outputs

    def copy(self, ops: Iterable[Op], names: dict[Value, Value], callers: Callers = ()) -> None:
        for op in ops:
            results = self.append(op, (names[value] for value in op.inputs), callers)
            names.update(zip(op.outputs, results, strict=True))

    def call(self, fun: Callable[..., Any], *args: Value, beside: Op | None = None) -> list[Value]:
        """Trace `fun` on our values. The new ops share the source line and the regions of `beside`."""
        graph = flatten(jax.make_jaxpr(lambda *xs: fun(*xs))(*(self.avals[value] for value in args)))
        names = self.adopt(graph, args)
        self.copy(graph.ops, names, (*beside.callers, _location(beside)) if beside else ())
        return [names[value] for value in graph.outputs]

    def graph(self, inputs: Iterable[Value], outputs: Sequence[Value]) -> Graph:
        return Graph(tuple(self.avals), self.constants, tuple(inputs), tuple(outputs), tuple(self.ops))

    def finish(self, inputs: Iterable[Value], outputs: Sequence[Value]) -> Graph:
        """`graph`, without the ops that nothing needs."""
        return replace(self.graph(inputs, outputs), ops=needed_ops(self.ops, outputs))


def _location(op: Op) -> JaxprEqn:
    """A caller that only says where ops came from. It is a new object, so each use is told apart."""
    location: JaxprEqn = op.eqn.replace()
    return location


def opened(jaxpr: Any, unrolled: Collection[Source] = ()) -> Graph:
    """The graph with calls and checkpoints inlined, and the scans on the `unrolled` lines written out.

    A shard_map or a cond on those lines takes its bodies' numbers as operands instead.
    """
    builder = Builder()

    def inline(graph: Graph, args: Sequence[Value], callers: Callers) -> list[Value]:
        names = builder.adopt(graph, args)
        for op in graph.ops:
            inputs = [names[value] for value in op.inputs]
            inside = (*callers, *op.callers, _location(op))
            if op.name == "checkpoint":
                results: Sequence[Value] = inline(flatten(body_of(op.eqn)), inputs, inside)
            elif (body := unfenced(op.eqn)) is not None:
                results = inline(flatten(body), inputs[1:], inside)
            elif op.name == "scan" and (scan := replace(op, callers=inside[:-1])).source in unrolled:
                results = unroll(scan, inputs)
            elif can_take_numbers(op) and (call := replace(op, callers=inside[:-1])).source in unrolled:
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
            results = inline(body, [*inputs[:consts], *carry, *xs], (*scan.callers, _location(scan)))
            carry, ys[step] = results[:carries], results[carries:]
        columns = zip(*(ys[step] for step in steps), strict=True)
        return [*carry, *(builder.call(lambda *rows: jnp.stack(rows), *c, beside=scan)[0] for c in columns)]

    graph = flatten(jaxpr)
    inputs = [builder.fresh(graph.avals[value]) for value in graph.inputs]
    return builder.finish(inputs, inline(graph, inputs, ()))


def can_take_numbers(op: Op) -> bool:
    return op.name == "shard_map" or (op.name == "cond" and not op.params.get("branches_platforms"))


def _with_numbers_outside(builder: Builder, op: Op, inputs: Sequence[Value]) -> list[Value]:
    """Out there, the divisor of a mean is a constant that a microbatch can take from the whole batch."""
    bodies = [flatten(body) for body in inner_jaxprs(op.eqn)]
    numbers: dict[tuple[int, Value], Value] = {}
    for index, body in enumerate(bodies):
        for value in _factors(body):
            aval = jax.core.ShapedArray((), body.avals[value].dtype, weak_type=body.avals[value].weak_type)
            numbers[index, value] = builder.fresh(aval)
            builder.constants[numbers[index, value]] = body.constants[value]

    def run_body(index: int, *args: Any) -> list[Any]:
        body, count = bodies[index], len(bodies[index].inputs)
        own = {value: x for (i, value), x in zip(numbers, args[count:], strict=True) if i == index}
        return list(replace(body, constants={**body.constants, **own})(*args[:count]))

    def apply(*args: Any) -> Any:
        runs = [functools.partial(run_body, index) for index in range(len(bodies))]
        if op.name == "shard_map":
            return with_bodies(op, runs, args)
        with op.context():
            return lax.switch(args[0], runs, *args[1:])

    return builder.call(apply, *inputs, *numbers.values(), beside=op)


def _factors(body: Graph) -> list[Value]:
    """The scalar constants that are read as floats. The proof must still see indices, and zeros."""
    floats = {value for value, aval in enumerate(body.avals) if is_inexact(aval)}
    for op in reversed(body.ops):
        if op.name in ("convert_element_type", "pvary") and op.outputs[0] in floats:
            floats.update(op.inputs)
    return [v for v, x in body.constants.items() if v in floats and not body.avals[v].shape and np.asarray(x)]


def _row_reader(row: int) -> Callable[..., list[Any]]:
    return lambda *stacks: [lax.index_in_dim(stack, row, keepdims=False) for stack in stacks]


def regions_of(op: Op) -> list[JaxprEqn]:
    """The checkpoints and fences that `opened` took an op out of, outermost first."""
    return [eqn for eqn in op.callers if op_name(eqn) == "checkpoint" or unfenced(eqn) is not None]


def run_in_regions(ops: Sequence[Op], env: Env, wanted: Sequence[Value], depth: int = 0) -> list[Any]:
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


def _run_region(eqn: JaxprEqn, ops: Sequence[Op], env: Env, outputs: Sequence[Value], depth: int) -> Any:
    inputs = [value for value in free_values(ops) if isinstance(env[value], jax.core.Tracer)]

    def body(*args: Any) -> list[Any]:
        return run_in_regions(ops, env | dict(zip(inputs, args, strict=True)), outputs, depth + 1)

    if unfenced(eqn) is not None:
        region = fenced(body)
    else:
        params = op_params(eqn)
        prevent_cse = params.get("prevent_cse") is not False
        region = jax.checkpoint(body, policy=params.get("policy"), prevent_cse=prevent_cse)
    return region(*(env[value] for value in inputs))
