"""From one function to its forward pass, its backward pass, and the two halves of that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from remat.graph.cpu import unfenced
from remat.graph.ir import Graph, Op, Value, flatten
from remat.graph.primitives import Kind, names_of
from remat.pipeline.compile.passes.cutting import Cutter, Subgraph, opens_for_cutting, program, rewritten
from remat.trees.marks import is_inexact

FlatFunction: TypeAlias = Callable[..., Sequence[Any]]

_VIEWS = names_of(Kind.ALIAS | Kind.MOVE) - {"convert_element_type"}
_CHEAP = names_of(Kind.ARITHMETIC | Kind.TRANSCENDENTAL) | {
    "broadcast_in_dim",
    "convert_element_type",
    "reshape",
}
_LIGHT = names_of(Kind.FUSIBLE | Kind.REDUCTION)


@dataclass(frozen=True, eq=False)
class Backward:
    """A backward pass or one half of it. `gradients` maps a function's input to its gradient's value."""

    program: Subgraph
    gradients: dict[Value, Value]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Passes:
    """The programs of one function, over one numbering of values.

    Attributes:
        fixed: The inputs that every microbatch shares, such as the weights.
        varying: The other inputs.
        seeds: For each output, its cotangent. None if no wanted gradient depends on that output.
        prepare: Makes, once, what is worth making of `fixed` alone, such as casts.
        kept: All that the backward pass needs of one forward pass. None of it comes of `fixed` alone.
        backward: By kind of action: "B" for the whole pass, and "I" and "W" for its halves.
    """

    fixed: tuple[Value, ...]
    varying: tuple[Value, ...]
    outputs: tuple[Value, ...]
    seeds: tuple[Value | None, ...]
    prepare: Subgraph
    forward: Subgraph
    kept: tuple[Value, ...]
    backward: dict[str, Backward]


def differentiate(
    fun: FlatFunction,
    fixed: Sequence[Any],
    varying: Sequence[Any],
    wanted: Sequence[bool],
    *,
    seeded: Sequence[bool] | None = None,
    halves: bool = False,
    prepares: bool = False,
) -> Passes:
    """Trace `fun(*fixed, *varying)` once.

    Args:
        wanted: Which of those arguments need a gradient.
        seeded: Which outputs get a cotangent. By default, those that a wanted gradient depends on.
        halves: Whether to cut the backward pass in two as well.
        prepares: Whether `prepare` may hold values for all microbatches. If not, each pass makes its own.
    """
    fun = _unfenced(fun) if halves else fun
    forward_jaxpr, backward_jaxpr, floating = _jaxprs(fun, [*fixed, *varying], wanted, seeded)
    graph = flatten(forward_jaxpr)
    inputs, outputs, residuals = graph.inputs, graph.outputs[: len(floating)], graph.outputs[len(floating) :]
    forward = Cutter(graph, inputs[: len(fixed)])
    prepared = _worth_preparing(forward, inputs[: len(fixed)]) if prepares else set()

    pullback = flatten(backward_jaxpr)
    replay = replace(graph, ops=tuple(_replayed(forward, residuals, pullback)))
    seeds = {index: len(graph.avals) + index for index, flag in enumerate(floating) if flag}
    replay = replace(replay, avals=[*graph.avals, *(graph.avals[value] for value in outputs)])
    operands = (*residuals, *seeds.values())
    sources = [value for value, flag in zip(inputs, wanted, strict=True) if flag]
    whole = _followed_by(replay, pullback, operands)
    gradients = dict(zip(sources, whole.outputs, strict=True))
    backward = {"B": Backward(program(whole, whole.outputs, given=prepared), gradients)}
    if halves:
        opened = _followed_by(replay, flatten(backward_jaxpr, opens_for_cutting), operands)
        backward |= _halves(Cutter(opened, forward.steady), sources, inputs[len(fixed) :], prepared)

    read = {value for each in backward.values() for value in each.program.reads}
    kept = tuple(dict.fromkeys(v for v in residuals if v in read and v not in forward.steady))
    forward_program = program(
        forward.graph, (*outputs, *(v for v in kept if v not in inputs)), given=prepared
    )
    return Passes(
        fixed=inputs[: len(fixed)],
        varying=inputs[len(fixed) :],
        outputs=outputs,
        seeds=tuple(seed if seeded or seed in read else None for seed in map(seeds.get, range(len(outputs)))),
        prepare=program(replay, sorted(prepared & {*read, *forward_program.reads}), effects=False),
        forward=forward_program,
        kept=kept,
        backward=backward,
    )


def _jaxprs(
    fun: FlatFunction, args: Sequence[Any], wanted: Sequence[bool], seeded: Sequence[bool] | None
) -> tuple[Any, Any, list[bool]]:
    """The jaxprs of `args -> outputs, residuals` and of `residuals, cotangents -> gradients`.

    The third result says which outputs have cotangents: the `seeded` ones, or else the floating ones.
    """
    floating: list[bool] = []

    def forward(*args: Any) -> Any:
        def of_wanted(*chosen: Any) -> tuple[list[Any], list[Any]]:
            supply = iter(chosen)
            outputs = fun(*(next(supply) if flag else arg for arg, flag in zip(args, wanted, strict=True)))
            outputs = [jnp.asarray(output) for output in outputs]
            floating[:] = seeded or map(is_inexact, outputs)
            return [output for output, flag in zip(outputs, floating, strict=True) if flag], outputs

        if not any(wanted):
            return of_wanted()[1], None
        chosen = (arg for arg, flag in zip(args, wanted, strict=True) if flag)
        _, pullback, outputs = jax.vjp(of_wanted, *chosen, has_aux=True)
        return outputs, pullback

    forward_jaxpr, (outputs, pullback) = jax.make_jaxpr(forward, return_shape=True)(*args)
    cotangents = [output for output, flag in zip(outputs, floating, strict=True) if flag]
    backward = jax.make_jaxpr(lambda pullback, cotangents: pullback(cotangents) if any(wanted) else ())
    return forward_jaxpr, backward(pullback, cotangents), floating


def _unfenced(fun: FlatFunction) -> FlatFunction:
    """`fun` without its outer fences, which save nothing when the weight half needs every replay kept."""

    def opened(op: Op, operands: Sequence[Any]) -> Sequence[Any] | None:
        body = unfenced(op.eqn)
        return None if body is None else rewritten(body, operands[1:], opened)

    return lambda *args: rewritten(jax.make_jaxpr(fun)(*args), args, opened)


def _replayed(forward: Cutter, residuals: Sequence[Value], pullback: Graph) -> Iterator[Op]:
    """The forward ops that the backward pass may run again, so that their results need not be kept.

    They are the steady ones, and elementwise ones that fuse into their readers: to repeat those takes less
    time than to write their results to memory and read them back.
    """
    unfused = {value for op in pullback.ops if op.name not in _LIGHT for value in op.inputs}
    stored = {value for value, read in zip(residuals, pullback.inputs, strict=False) if read in unfused}
    known = {*forward.steady, *residuals}
    for op in forward.graph.ops:
        if forward.is_steady(op):
            yield op
        elif op.name in _CHEAP and known.issuperset(op.inputs) and stored.isdisjoint(op.outputs):
            known.update(op.outputs)
            yield op


def _followed_by(first: Graph, second: Graph, operands: Sequence[Value]) -> Graph:
    """One graph that runs `first`, and then `second` on `operands`."""
    numbers = dict(zip(second.inputs, operands, strict=True))

    def renumbered(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(numbers.get(value, value + len(first.avals)) for value in values)

    ops = (replace(op, inputs=renumbered(op.inputs), outputs=renumbered(op.outputs)) for op in second.ops)
    constants = dict(zip(renumbered(second.constants), second.constants.values(), strict=True))
    return Graph(
        avals=[*first.avals, *second.avals],
        constants={**first.constants, **constants},
        inputs=first.inputs,
        outputs=renumbered(second.outputs),
        ops=(*first.ops, *ops),
    )


def _halves(
    cutter: Cutter, sources: Sequence[Value], varying: Sequence[Value], prepared: set[Value]
) -> dict[str, Backward]:
    gradients = dict(zip(sources, cutter.graph.outputs, strict=True))

    def cut(deferred: Sequence[Value]) -> dict[str, Backward]:
        late = {source: gradients[source] for source in deferred}
        early = {source: value for source, value in gradients.items() if source not in late}
        first, second = cutter.cut([*early.values()], [*late.values()], given=prepared)
        return {"I": Backward(first, early), "W": Backward(second, late)}

    weights = [source for source in sources if source not in varying]
    halves = cut(weights)
    if len(weights) == len(sources):
        return halves
    # To put off the gradient of a bias or a gain would hold a whole activation, to gain almost no time.
    heavy = _after_heavy_work(op for op in halves["W"].program.ops if not cutter.is_steady(op))
    return cut([weight for weight in weights if gradients[weight] in heavy] or weights)


def _after_heavy_work(ops: Iterable[Op]) -> set[Value]:
    values: set[Value] = set()
    for op in ops:
        if op.name not in _LIGHT or not values.isdisjoint(op.inputs):
            values.update(op.outputs)
    return values


def _worth_preparing(cutter: Cutter, fixed: Sequence[Value]) -> set[Value]:
    """The steady values that take work to make, and are no larger than what they are made of.

    A view or a broadcast fuses into its reader, so to store one would only cost memory.
    """

    def elements(value: Value) -> int:
        return math.prod(getattr(cutter.graph.avals[value], "shape", ()))

    limits = {value: elements(value) for value in fixed}
    chosen: set[Value] = set()
    for op in filter(cutter.is_steady, cutter.graph.ops):
        if sizes := [limits[value] for value in op.inputs if value in limits]:
            for value in op.outputs:
                limits[value] = max(*sizes, elements(value) if op.is_a(Kind.MATMUL) else 0)
            if op.name not in _VIEWS and all(elements(value) <= limits[value] for value in op.outputs):
                chosen.update(op.outputs)
    return chosen
