"""Cutting a graph into two programs, through its loops, conditionals and `shard_map`s.

A value is *steady* if it is the same for every microbatch, as the weights and their casts are.
Steady values never cross a cut: the second program makes them again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jax.extend.core import JaxprEqn

from remat.compat.jaxprs import op_name
from remat.graph.ir import Env, Graph, Op, Value, flatten, is_plain_call, run
from remat.graph.toolkit import free_values
from remat.pipeline.compile.passes.compounds import Piece, compound_of


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Ops that give `writes`, from `reads` and the constants."""

    constants: Mapping[Value, Any]
    ops: tuple[Op, ...]
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]

    def __call__(self, known: Mapping[Value, Any]) -> Env:
        """`known`, with all that the ops make of it."""
        env = {**self.constants, **known}
        run(self.ops, env)
        return env


@dataclass(frozen=True, eq=False)
class _Part(Op):
    """Some of what a compound op does. Given `whole`, it only leaves outputs out, and may be cut again."""

    apply: Callable[..., Sequence[Any]] = field(kw_only=True)
    effects: bool = field(kw_only=True)
    whole: Op | None = field(kw_only=True)

    @property
    def has_side_effects(self) -> bool:
        return self.effects

    def bind(self, *operands: Any, **changed_params: Any) -> list[Any]:
        with self.eqn.ctx.manager:
            return list(self.apply(*operands))


def program(
    graph: Graph, writes: Iterable[Value], *, given: Collection[Value] = (), effects: bool = True
) -> Subgraph:
    """The least of `graph` that makes `writes` when `given` is known, with its side effects or without."""
    writes = tuple(dict.fromkeys(writes))
    live = {value for value in writes if value not in given}
    ops: list[Op] = []
    for op in reversed(graph.ops):
        if (effects and op.has_side_effects) or not live.isdisjoint(op.outputs):
            ops.append(op)
            live.update(value for value in op.inputs if value not in given)
    ops.reverse()
    made = {value for op in ops for value in op.outputs}
    reads = (value for value in (*free_values(ops), *writes) if value not in made)
    unknown = tuple(dict.fromkeys(value for value in reads if value not in graph.constants))
    return Subgraph(graph.constants, tuple(ops), unknown, writes)


def rewritten(
    jaxpr: Any, args: Sequence[Any], rule: Callable[[Op, Sequence[Any]], Sequence[Any] | None]
) -> list[Any]:
    """Evaluate `jaxpr`, with the results of `rule` in place of each op's unless it gives None."""
    graph = flatten(jaxpr)
    env = graph.environment(args)
    for op in graph.ops:
        operands = [env[value] for value in op.inputs]
        results = rule(op, operands)
        env.update(zip(op.outputs, op.bind(*operands) if results is None else results, strict=True))
    return [env[value] for value in graph.outputs]


def opens_for_cutting(eqn: JaxprEqn) -> bool:
    return is_plain_call(eqn) or op_name(eqn) == "checkpoint"


class Cutter:
    """A graph whose compound ops each give only steady values or only unsteady ones."""

    def __init__(self, graph: Graph, steady_inputs: Iterable[Value]) -> None:
        self.steady = {*graph.constants, *steady_inputs}
        ops: list[Op] = []
        for op in graph.ops:
            ops += self._peeled(op)
        self.graph = replace(graph, ops=tuple(ops))

    def is_steady(self, op: Op) -> bool:
        return not op.has_side_effects and self.steady.issuperset(op.inputs)

    def cut(
        self,
        early: Collection[Value],
        late: Collection[Value],
        *,
        given: Collection[Value] = (),
        effects: bool = True,
    ) -> tuple[Subgraph, Subgraph]:
        """The least program that makes `early`, and one that goes on from there to `late`.

        The first has the side effects, and also writes what the second needs of it.
        """
        both = program(self.graph, (*early, *late), given=given, effects=effects)
        useful = {*early, *late, *(value for op in both.ops for value in op.inputs)}
        live = set(early)
        first: list[Op] = []
        second: list[Op] = []
        for op in reversed(both.ops):
            if self.is_steady(op):
                first.append(op)
                second.append(op)
            elif live.isdisjoint(op.outputs) and not (effects and op.has_side_effects):
                second.append(op)
            elif live.issuperset(op.outputs) and (effects or not op.has_side_effects):
                first.append(op)
                live.update(op.inputs)
            else:
                deferred = useful.intersection(op.outputs) - live
                now, *later = self._parts(op, live, deferred, effects=effects)
                first.append(now)
                second += later
                live.update(now.inputs)
        rest = program(replace(self.graph, ops=tuple(second[::-1])), late, given=given, effects=False)
        made = {value for op in first if not self.is_steady(op) for value in op.outputs}
        writes = (*early, *(value for value in rest.reads if value in made))
        return program(replace(self.graph, ops=tuple(first[::-1])), writes, given=given), rest

    def _peeled(self, op: Op) -> list[Op]:
        """`op`, or its steady and its unsteady part. Notes the steady outputs."""
        if self.is_steady(op):
            self.steady.update(op.outputs)
            return [op]
        compound = compound_of(op, self._flags(op), _body)
        steady = {op.outputs[index] for index in compound.steady_outputs()} if compound else set()
        if not steady:
            return [op]
        self.steady.update(steady)
        # Cut even if every output is steady, to shed the unsteady operands: only steady ops are run again.
        (part,) = self._parts(op, steady, (), effects=False)
        assert self.is_steady(part)
        return [part, *self._parts(op, {*op.outputs} - steady, ())]

    def _flags(self, op: Op) -> list[bool]:
        return [value in self.steady for value in op.inputs]

    def _parts(
        self, op: Op, early: Collection[Value], late: Collection[Value], *, effects: bool = True
    ) -> list[Op]:
        """The part of `op` that makes its `early` outputs, and then the one for its `late` ones, if any."""
        whole = op.whole if isinstance(op, _Part) else op
        if whole is None or (compound := compound_of(whole, self._flags(whole), _body)) is None:
            return [op]
        now, later = (
            {index for index, value in enumerate(whole.outputs) if value in values and value in op.outputs}
            for values in (early, late)
        )
        effects = effects and op.has_side_effects
        first, second = compound.cut(now, later, effects)
        if not later:
            return [_part(whole, first, effects=effects, whole=whole)]
        # What crosses between the parts is one value, a pytree, numbered where no other value is.
        link = (~op.outputs[0],)
        return [_part(whole, first, effects=effects, sends=link), _part(whole, second, takes=link)]


def _body(jaxpr: Any, steady: Sequence[bool]) -> Cutter:
    graph = flatten(jaxpr, opens_for_cutting)
    return Cutter(graph, (value for value, flag in zip(graph.inputs, steady, strict=True) if flag))


def _part(
    op: Op,
    piece: Piece,
    *,
    takes: tuple[Value, ...] = (),
    sends: tuple[Value, ...] = (),
    effects: bool = False,
    whole: Op | None = None,
) -> Op:
    reads, writes = sorted(piece.reads), sorted(piece.writes)

    def apply(*operands: Any) -> list[Any]:
        results, link = piece.run(dict(zip(reads, operands, strict=False)), operands[-1] if takes else None)
        return [results[index] for index in writes] + [link] * len(sends)

    inputs = (*(op.inputs[index] for index in reads), *takes)
    outputs = (*(op.outputs[index] for index in writes), *sends)
    return _Part(op.eqn, inputs, outputs, op.callers, apply=apply, effects=effects, whole=whole)
