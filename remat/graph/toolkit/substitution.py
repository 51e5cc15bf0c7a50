"""Making new graphs out of old ones.

>>> graph = flatten(jax.make_jaxpr(jax.lax.square)(3.0))
>>> new = rewritten(graph, lambda op: Replacement(lambda x: x * x, op.inputs))
>>> [op.name for op in new.ops], new.outputs == graph.outputs
(['mul'], True)
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

import jax
from jax.extend.core import JaxprEqn

from remat._types import Array, Aval, Function
from remat.graph.ir import Env, Graph, Op, Value, flatten
from remat.graph.toolkit.slicing import pruned

T = TypeVar("T")
Callers: TypeAlias = tuple[JaxprEqn, ...]


def substituted(op: Op, names: Mapping[Value, Value]) -> Op:
    """`op`, reading and making other values."""
    inputs, outputs = (tuple(names.get(value, value) for value in each) for each in (op.inputs, op.outputs))
    return replace(op, inputs=inputs, outputs=outputs)


def of_some(fun: Callable[..., T], args: Sequence[Array], positions: Iterable[int]) -> Callable[..., T]:
    """`fun(*args)`, as a function of the arguments at these positions alone."""
    chosen = list(positions)
    return lambda *some: fun(*(dict(enumerate(args)) | dict(zip(chosen, some, strict=True))).values())


class Builder:
    """A graph under construction."""

    def __init__(self) -> None:
        self.avals: list[Aval] = []
        self.constants: Env = {}
        self.ops: list[Op] = []

    @classmethod
    def extending(cls, graph: Graph, without: Collection[Value] = ()) -> Builder:
        """One that starts as `graph`, with the same names, but lacks the ops that make these values."""
        builder = cls()
        builder.avals, builder.constants = list(graph.avals), dict(graph.constants)
        builder.ops = [op for op in graph.ops if not any(value in without for value in op.outputs)]
        return builder

    def fresh(self, aval: Aval) -> Value:
        self.avals.append(aval)
        return len(self.avals) - 1

    def adopt(self, graph: Graph, args: Sequence[Value] | None = None) -> dict[Value, Value]:
        """Our names for the constants of `graph` and, given `args`, for its inputs."""
        names = {value: self.fresh(graph.avals[value]) for value in graph.constants}
        self.constants.update((names[value], content) for value, content in graph.constants.items())
        return names if args is None else names | dict(zip(graph.inputs, args, strict=True))

    def append(self, op: Op, inputs: Iterable[Value], callers: Callers = ()) -> tuple[Value, ...]:
        """Apply another graph's op to our values."""
        outputs = tuple(map(self.fresh, op.avals[len(op.inputs) :]))
        self.ops.append(Op(op.eqn, tuple(inputs), outputs, (*callers, *op.callers)))
        return outputs

    def copy(self, ops: Iterable[Op], names: dict[Value, Value], callers: Callers = ()) -> None:
        for op in ops:
            results = self.append(op, (names[value] for value in op.inputs), callers)
            names.update(zip(op.outputs, results, strict=True))

    def call(self, fun: Function, *args: Value, beside: Op | None = None) -> list[Value]:
        """Trace `fun` on our values. The new ops share the source line and the regions of `beside`."""
        graph = flatten(jax.make_jaxpr(lambda *xs: fun(*xs))(*(self.avals[value] for value in args)))
        names = self.adopt(graph, args)
        self.copy(graph.ops, names, (*beside.callers, location(beside)) if beside else ())
        return [names[value] for value in graph.outputs]

    def put(self, replacement: Replacement, outputs: Sequence[Value]) -> None:
        """Trace a function that makes these of our values."""
        start = len(self.ops)
        results = self.call(replacement.function, *replacement.inputs)
        made, names = {value for op in self.ops[start:] for value in op.outputs}, dict[Value, Value]()
        for result, output in zip(results, outputs, strict=True):
            # A result that is an operand, or that stands twice, needs an op of its own to take the name.
            is_own = result in made and result not in names
            names[result if is_own else self.call(jax.numpy.copy, result)[0]] = output
        self.ops[start:] = (substituted(step, names) for step in self.ops[start:])

    def graph(self, inputs: Iterable[Value], outputs: Sequence[Value]) -> Graph:
        return Graph(tuple(self.avals), self.constants, tuple(inputs), tuple(outputs), tuple(self.ops))

    def finish(self, inputs: Iterable[Value], outputs: Sequence[Value]) -> Graph:
        """`graph`, without the ops that nothing needs."""
        return pruned(self.graph(inputs, outputs))


def location(op: Op) -> JaxprEqn:
    """A caller that only says where ops came from. It is a new object, so each use is told apart."""
    copy: JaxprEqn = op.eqn.replace()
    return copy


class Replacement(NamedTuple):
    """`function` makes an op's outputs from `inputs`."""

    function: Function
    inputs: Sequence[Value]


def rewritten(graph: Graph, replacement_of: Callable[[Op], Replacement | None]) -> Graph:
    """`graph`, with the ops of each replacement in the place of its op. Values keep their numbers."""
    builder = Builder.extending(replace(graph, ops=()))
    for op in graph.ops:
        if (found := replacement_of(op)) is None:
            builder.ops.append(op)
            continue
        with op.context():
            builder.put(found, op.outputs)
    return builder.graph(graph.inputs, graph.outputs)
