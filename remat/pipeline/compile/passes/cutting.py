"""Cutting a graph into two programs, through its loops, conditionals and `shard_map`s.

A value is *steady* if it is the same for every microbatch, as the weights and their casts are. Steady values
never cross a cut, or each microbatch would hold a copy: the second program makes them again. With `w` steady:

    whole    c = cast(w);  h = x @ c;  early = tanh(h);  late = h * sum(c)
    first    c = cast(w);  h = x @ c;  early = tanh(h)                           writes early and h
    second   c = cast(w);                                late = h * sum(c)       reads w and h
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from jax.extend.core import Jaxpr

from remat._types import Array, PyTree
from remat.graph.ir import Graph, Op, Value, flatten, is_call_or_checkpoint, run
from remat.graph.toolkit import free_values, makers
from remat.pipeline.compile.passes.compounds import ByPosition, Cuttable, Half, cuttable


def program(
    graph: Graph, writes: Iterable[Value], *, given: Collection[Value] = (), effects: bool = True
) -> Graph:
    """The least of `graph` that makes `writes` when `given` is known, with its side effects or without."""
    writes = tuple(dict.fromkeys(writes))
    ops = makers(graph.ops, writes, given, also=lambda op: effects and op.has_side_effects)
    present = {*graph.constants, *(value for op in ops for value in op.outputs)}
    reads = dict.fromkeys(value for value in (*free_values(ops), *writes) if value not in present)
    return replace(graph, inputs=tuple(reads), outputs=writes, ops=ops)


class SteadyGraph:
    """A graph whose compound ops each give only steady values or only unsteady ones."""

    def __init__(self, graph: Graph, steady_inputs: Iterable[Value]) -> None:
        self.steady = {*graph.constants, *steady_inputs}
        self.graph = replace(graph, ops=tuple(part for op in graph.ops for part in self._peeled(op)))

    def is_steady(self, op: Op) -> bool:
        return not op.has_side_effects and self.steady.issuperset(op.inputs)

    def cut(
        self,
        early: Collection[Value],
        late: Collection[Value],
        *,
        given: Collection[Value] = (),
        effects: bool = True,
    ) -> tuple[Graph, Graph]:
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
                now, *later = self._halves(op, live, deferred, effects=effects)
                first.append(now)
                second += later
                live.update(now.inputs)
        rest = program(replace(self.graph, ops=tuple(second[::-1])), late, given=given, effects=False)
        made = {value for op in first if not self.is_steady(op) for value in op.outputs}
        writes = (*early, *(value for value in rest.inputs if value in made))
        return program(replace(self.graph, ops=tuple(first[::-1])), writes, given=given), rest

    def _peeled(self, op: Op) -> list[Op]:
        """`op`, or its steady and its unsteady part. Notes the steady outputs."""
        if self.is_steady(op):
            self.steady.update(op.outputs)
            return [op]
        compound = self._cuttable(op)
        steady = {op.outputs[index] for index in compound.steady_results} if compound else set()
        if not steady:
            return [op]
        self.steady.update(steady)
        # Cut even if every output is steady, to shed the unsteady operands: only steady ops are run again.
        (part,) = self._halves(op, steady, (), effects=False)
        assert self.is_steady(part)
        return [part, *self._halves(op, {*op.outputs} - steady, ())]

    def _cuttable(self, op: Op) -> Cuttable | None:
        return cuttable(op, [value in self.steady for value in op.inputs], _OpenedBody)

    def _halves(
        self, op: Op, early: Collection[Value], late: Collection[Value], *, effects: bool = True
    ) -> list[Op]:
        """The half of `op` that makes its `early` outputs, and then the one for its `late` ones, if any."""
        whole = op.whole if isinstance(op, _HalfOp) else op
        if whole is None or (compound := self._cuttable(whole)) is None:
            return [op]
        now, later = (
            {index for index, value in enumerate(whole.outputs) if value in values and value in op.outputs}
            for values in (early, late)
        )
        effects = effects and op.has_side_effects
        first, second = compound.cut(now, later, effects)
        if not later:
            return [_HalfOp.of(whole, first, effects=effects)]
        link = (~op.outputs[0],)  # It is one value, a pytree, numbered where no other value is.
        return [_HalfOp.of(whole, first, sends=link, effects=effects), _HalfOp.of(whole, second, takes=link)]


class _OpenedBody:
    """The body of a compound op, as its rule cuts it."""

    def __init__(self, jaxpr: Jaxpr, steady: Sequence[bool]) -> None:
        graph = flatten(jaxpr, is_call_or_checkpoint)
        self._whole = SteadyGraph(graph, itertools.compress(graph.inputs, steady))
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self.steady_results = {k for k, value in enumerate(graph.outputs) if value in self._whole.steady}

    def cut(self, early: set[int], late: set[int], effects: bool) -> tuple[Half, Half]:
        first, second = self._whole.cut(
            [self._outputs[k] for k in early], [self._outputs[k] for k in late], effects=effects
        )
        crossing = [value for value in second.inputs if value not in self._inputs]
        return self._half(first, early, (), crossing), self._half(second, late, crossing, ())

    def _half(self, part: Graph, writes: set[int], takes: Sequence[Value], sends: Sequence[Value]) -> Half:
        def apply(operands: ByPosition, link: PyTree) -> tuple[ByPosition, PyTree]:
            known = {self._inputs[k]: operand for k, operand in operands.items()}
            run(part.ops, env := {**part.constants, **known, **dict(zip(takes, link, strict=True))})
            return {k: env[self._outputs[k]] for k in writes}, [env[value] for value in sends]

        reads = set(part.inputs)
        return Half({k for k, value in enumerate(self._inputs) if value in reads}, writes, apply)


@dataclass(frozen=True, eq=False, kw_only=True)
class _HalfOp(Op):
    """Half of a compound op, with any link at its last port. With no link, `whole` may be cut again."""

    half: Half
    effects: bool
    whole: Op | None

    @classmethod
    def of(
        cls,
        op: Op,
        half: Half,
        takes: Sequence[Value] = (),
        sends: Sequence[Value] = (),
        effects: bool = False,
    ) -> _HalfOp:
        inputs = (*(op.inputs[k] for k in sorted(half.reads)), *takes)
        outputs = (*(op.outputs[k] for k in sorted(half.writes)), *sends)
        whole = None if takes or sends else op
        return cls(op.eqn, inputs, outputs, op.callers, half=half, effects=effects, whole=whole)

    @property
    def has_side_effects(self) -> bool:
        return self.effects

    def bind(self, *operands: PyTree, **changed_params: object) -> list[Array]:
        reads, writes, apply = self.half
        link = operands[-1] if len(operands) > len(reads) else ()
        with self.eqn.ctx.manager:
            results, link = apply(dict(zip(sorted(reads), operands, strict=False)), link)
        return [*(results[k] for k in sorted(writes)), link][: len(self.outputs)]
