"""From one function to its forward pass, its backward pass, and the two halves of that.

`jax.vjp` returns a pullback that holds the weights among its residuals, so each microbatch in flight would
hold a copy. Here both passes are cut from one graph instead. For `y = tanh(x @ cast(w))`:

    prepare    c = cast(w)                      once per step
    forward    y = tanh(x @ c)                  keeps x and y
    "I"        g = dy * (1 - y**2);  dx = g @ c.T
    "W"        dw = x.T @ g

"B" is the last two together. Zero-bubble schedules (Qi et al., "Zero Bubble Pipeline Parallelism") run them
apart, since only `dx` keeps another stage waiting. What they hold meanwhile depends on the `Span`:

    "keep"         x and g, and so the operands of every matmul in the stage, whatever is checkpointed
    "offload"      the same, in host memory
    "recompute"    dy and what the forward pass kept, from which "W" makes g again
    "early"        nothing, since "I" makes dw too
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from remat._types import Array, FlatFunction, PyTree
from remat.graph.ir import Graph, Op, Value, flatten, is_call_or_checkpoint, is_inexact
from remat.graph.primitives import Kind
from remat.graph.toolkit import Builder, of_some, reached
from remat.pipeline.compile.passes.compounds import without_fences
from remat.pipeline.compile.passes.cutting import SteadyGraph, program

# Ops that take about one pass over memory, and that the compiler fuses with their neighbours.
_LIGHT = Kind.FUSIBLE | Kind.REDUCTION

Span: TypeAlias = Literal["keep", "offload", "recompute", "early"]


@dataclass(frozen=True, eq=False)
class Backward:
    """A backward pass or one half of it. `gradients` maps a function's input to its gradient's value."""

    program: Graph
    gradients: dict[Value, Value]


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
    prepare: Graph
    forward: Graph
    kept: tuple[Value, ...]
    backward: dict[str, Backward]


def differentiate(
    fun: FlatFunction,
    fixed: Sequence[Array | jax.ShapeDtypeStruct],
    varying: Sequence[Array | jax.ShapeDtypeStruct],
    wanted: Sequence[bool],
    *,
    seeded: Sequence[bool] | None = None,
    halves: bool = False,
    span: Span = "keep",
    prepares: bool = False,
) -> Passes:
    """Trace `fun(*fixed, *varying)` once.

    Args:
        wanted: Which of those arguments need a gradient.
        seeded: Which outputs get a cotangent. By default, those that a wanted gradient depends on.
        halves: Whether to cut the backward pass in two as well.
        span: What the first half leaves for the second.
        prepares: Whether `prepare` may hold values for all microbatches. If not, each pass makes its own.
    """
    keeps = halves and span in ("keep", "offload")
    fun = without_fences(fun) if keeps else fun
    forward_jaxpr, backward_jaxpr, floating = _jaxprs(fun, [*fixed, *varying], wanted, seeded)
    graph = flatten(forward_jaxpr)
    inputs, outputs, residuals = graph.inputs, graph.outputs[: len(floating)], graph.outputs[len(floating) :]
    forward = SteadyGraph(graph, inputs[: len(fixed)])
    prepared = _worth_preparing(forward, inputs[: len(fixed)]) if prepares else set()

    pullback = flatten(backward_jaxpr)
    builder = Builder.extending(replace(graph, ops=tuple(_replayed(forward, residuals, pullback))))
    seeds = {k: builder.fresh(graph.avals[value]) for k, value in enumerate(outputs) if floating[k]}
    replay = builder.graph(inputs, ())
    operands = (*residuals, *seeds.values())
    sources = list(itertools.compress(inputs, wanted))
    whole = _followed_by(replay, pullback, operands)
    gradients = dict(zip(sources, whole.outputs, strict=True))
    backward = {"B": Backward(program(whole, whole.outputs, given=prepared), gradients)}
    if keeps:
        opened = _followed_by(replay, flatten(backward_jaxpr, is_call_or_checkpoint), operands)
        backward |= _halves(SteadyGraph(opened, forward.steady), sources, inputs[len(fixed) :], prepared)
    elif halves:
        early = {
            v: gradient
            for v, gradient in gradients.items()
            if span == "early" or v not in inputs[: len(fixed)]
        }
        late = {v: gradient for v, gradient in gradients.items() if v not in early}
        # Checkpoints stay closed, and JAX drops from each half the gradients that it does not return.
        backward["I"] = Backward(program(whole, early.values(), given=prepared), early)
        backward["W"] = Backward(program(whole, late.values(), given=prepared, effects=False), late)

    read = {value for each in backward.values() for value in each.program.inputs}
    kept = tuple(dict.fromkeys(v for v in residuals if v in read and v not in forward.steady))
    made = [value for value in kept if value not in inputs]
    forward_program = program(forward.graph, (*outputs, *made), given=prepared)
    return Passes(
        fixed=inputs[: len(fixed)],
        varying=inputs[len(fixed) :],
        outputs=outputs,
        seeds=tuple(seed if seeded or seed in read else None for seed in map(seeds.get, range(len(outputs)))),
        prepare=program(replay, sorted(prepared & {*read, *forward_program.inputs}), effects=False),
        forward=forward_program,
        kept=kept,
        backward=backward,
    )


def _jaxprs(
    fun: FlatFunction,
    args: Sequence[Array | jax.ShapeDtypeStruct],
    wanted: Sequence[bool],
    seeded: Sequence[bool] | None,
) -> tuple[Jaxpr, Jaxpr, list[bool]]:
    """The jaxprs of `args -> outputs, residuals` and of `residuals, cotangents -> gradients`.

    The third result says which outputs have cotangents: the `seeded` ones, or else the floating ones.
    """
    floating: list[bool] = []
    positions = list(itertools.compress(range(len(args)), wanted))

    def with_aux(*args: Array) -> tuple[list[Array], list[Array]]:
        outputs = [jnp.asarray(output) for output in fun(*args)]
        floating[:] = seeded or map(is_inexact, outputs)
        return list(itertools.compress(outputs, floating)), outputs

    def forward(*args: Array) -> tuple[list[Array], PyTree]:
        if not positions:
            return with_aux(*args)[1], None
        chosen = itertools.compress(args, wanted)
        _, pullback, outputs = jax.vjp(of_some(with_aux, args, positions), *chosen, has_aux=True)
        return outputs, pullback

    forward_jaxpr, (outputs, pullback) = jax.make_jaxpr(forward, return_shape=True)(*args)
    backward = jax.make_jaxpr(lambda pullback, cotangents: pullback(cotangents) if positions else ())
    return forward_jaxpr, backward(pullback, list(itertools.compress(outputs, floating))), floating


def _replayed(forward: SteadyGraph, residuals: Sequence[Value], pullback: Graph) -> Iterator[Op]:
    """The forward ops that the backward pass may run again, so that their results need not be kept.

    They are the steady ones, and elementwise ones that fuse into their readers: to repeat those takes less
    time than to write their results to memory and read them back.
    """
    unfused = {value for op in pullback.ops if not op.is_a(_LIGHT) for value in op.inputs}
    stored = {value for value, read in zip(residuals, pullback.inputs, strict=False) if read in unfused}
    known = {*forward.steady, *residuals}
    for op in forward.graph.ops:
        is_cheap = op.is_a(Kind.ARITHMETIC | Kind.TRANSCENDENTAL | Kind.LAYOUT) or _is_cast(op)
        if forward.is_steady(op):
            yield op
        elif is_cheap and known.issuperset(op.inputs) and stored.isdisjoint(op.outputs):
            known.update(op.outputs)
            yield op


def _followed_by(first: Graph, second: Graph, operands: Sequence[Value]) -> Graph:
    """One graph that runs `first`, and then `second` on `operands`."""
    builder = Builder.extending(first)
    builder.copy(second.ops, names := builder.adopt(second, operands))
    return builder.graph(first.inputs, [names[value] for value in second.outputs])


def _halves(
    whole: SteadyGraph, sources: Sequence[Value], varying: Sequence[Value], prepared: set[Value]
) -> dict[str, Backward]:
    gradients = dict(zip(sources, whole.graph.outputs, strict=True))

    def cut(deferred: Sequence[Value]) -> dict[str, Backward]:
        late = {source: gradients[source] for source in deferred}
        early = {source: value for source, value in gradients.items() if source not in late}
        first, second = whole.cut([*early.values()], [*late.values()], given=prepared)
        return {"I": Backward(first, early), "W": Backward(second, late)}

    weights = [source for source in sources if source not in varying]
    halves = cut(weights)
    if len(weights) == len(sources):
        return halves
    # To put off the gradient of a bias or a gain would hold a whole activation, to gain almost no time.
    ops = [op for op in halves["W"].program.ops if not whole.is_steady(op)]
    heavy = reached(ops, (value for op in ops if not op.is_a(_LIGHT) for value in op.outputs))
    return cut([weight for weight in weights if gradients[weight] in heavy] or weights)


def _worth_preparing(whole: SteadyGraph, fixed: Sequence[Value]) -> set[Value]:
    """The steady values that take work to make, and are no larger than what they are made of.

    A view or a broadcast fuses into its reader, so to store one would only cost memory.
    """

    def elements(value: Value) -> int:
        return math.prod(getattr(whole.graph.avals[value], "shape", ()))

    limits = {value: elements(value) for value in fixed}
    chosen: set[Value] = set()
    for op in filter(whole.is_steady, whole.graph.ops):
        if sizes := [limits[value] for value in op.inputs if value in limits]:
            for value in op.outputs:
                limits[value] = max(*sizes, elements(value) if op.is_a(Kind.MATMUL) else 0)
            takes_work = _is_cast(op) or not op.is_a(Kind.ALIAS | Kind.MOVE)
            if takes_work and all(elements(value) <= limits[value] for value in op.outputs):
                chosen.update(op.outputs)
    return chosen


def _is_cast(op: Op) -> bool:
    return op.name == "convert_element_type"
