"""How to run an op that has a body as two ops of the same kind. Operands and results go by position."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from remat.compat.bodies import scan_arity
from remat.graph.cpu import unfenced
from remat.graph.ir import Env, Op, Value

if TYPE_CHECKING:
    from remat.pipeline.compile.passes.cutting import Cutter, Subgraph

ByPosition: TypeAlias = dict[int, Any]
Opener: TypeAlias = Callable[[Any, Sequence[bool]], "Cutter"]


@dataclass(frozen=True)
class Piece:
    """One of the two ops. `run` takes operands and the first's link, and gives results and its own link."""

    reads: Collection[int]
    writes: Collection[int]
    run: Callable[[ByPosition, Any], tuple[ByPosition, Any]]


class Compound(Protocol):
    def steady_outputs(self) -> set[int]: ...

    def cut(self, early: set[int], late: set[int], effects: bool) -> tuple[Piece, Piece]: ...


def compound_of(op: Op, steady: Sequence[bool], opener: Opener) -> Compound | None:
    """The rule for `op`, given which of its operands are steady. None if it can only run whole."""
    if op.params.get("branches_platforms") and unfenced(op.eqn) is None:
        return None  # Its branches may not compile for each other's platforms.
    rule = _RULES.get(op.name)
    return rule(op, steady, opener) if rule else None


class _Halves:
    """A body, cut in two."""

    def __init__(self, body: Cutter, early: Iterable[int], late: Iterable[int], effects: bool) -> None:
        self._graph = graph = body.graph
        self._early = {index: graph.outputs[index] for index in early}
        self._late = {index: graph.outputs[index] for index in late}
        self._first, self._second = body.cut([*self._early.values()], [*self._late.values()], effects=effects)
        self._crossing = [value for value in self._second.reads if value not in graph.inputs]
        self.first_reads, self.second_reads = self._positions(self._first), self._positions(self._second)

    def first(self, operands: ByPosition) -> tuple[ByPosition, list[Any]]:
        env = self._first(self._env(operands))
        return _looked_up(self._early, env), [env[value] for value in self._crossing]

    def second(self, operands: ByPosition, link: Sequence[Any]) -> ByPosition:
        env = self._second(self._env(operands) | dict(zip(self._crossing, link, strict=True)))
        return _looked_up(self._late, env)

    def _positions(self, half: Subgraph) -> set[int]:
        reads = set(half.reads)
        return {index for index, value in enumerate(self._graph.inputs) if value in reads}

    def _env(self, operands: ByPosition) -> Env:
        return {self._graph.inputs[index]: operand for index, operand in operands.items()}


def _looked_up(values: Mapping[int, Value], env: Env) -> ByPosition:
    return {index: env[value] for index, value in values.items()}


def _steady_results(body: Cutter) -> set[int]:
    return {index for index, value in enumerate(body.graph.outputs) if value in body.steady}


def _only(items: Mapping[int, Any], positions: Iterable[int]) -> ByPosition:
    return {index: items[index] for index in positions}


class _Scan:
    """Two loops. The first stacks, step by step, what the second needs."""

    def __init__(self, op: Op, steady: Sequence[bool], opener: Opener) -> None:
        self._params = op.params
        self._consts, self._carries = scan_arity(op.eqn)
        flags = list(steady)
        while True:  # A carry is steady only if it starts so and stays so.
            self._body = opener(op.params["jaxpr"], flags)
            results = _steady_results(self._body)
            drifting = [k for k in range(self._carries) if flags[self._consts + k] and k not in results]
            if not drifting:
                break
            for carry in drifting:
                flags[self._consts + carry] = False
        self._steady = {k for k in results if k >= self._carries or flags[self._consts + k]}

    def steady_outputs(self) -> set[int]:
        return self._steady

    def cut(self, early: set[int], late: set[int], effects: bool) -> tuple[Piece, Piece]:
        now = self._closed(early, lambda now: _Halves(self._body, now, (), effects).first_reads)
        later = self._closed(late, lambda later: _Halves(self._body, now, later - now, effects).second_reads)
        later -= now
        halves = _Halves(self._body, now, later, effects)
        borrowed = halves.second_reads & self._carry_operands(now)

        def first_step(operands: ByPosition, _: None) -> tuple[ByPosition, Any]:
            results, link = halves.first(operands)
            return results, (link, _only(operands, borrowed))

        def second_step(operands: ByPosition, link: Any) -> tuple[ByPosition, None]:
            return halves.second(operands | link[1], link[0]), None

        first_reads = halves.first_reads | self._carry_operands(now)
        second_reads = (halves.second_reads - borrowed) | self._carry_operands(later)
        return (
            Piece(first_reads, early | (late & now), functools.partial(self._loop, first_step)),
            Piece(second_reads, late - now, functools.partial(self._loop, second_step)),
        )

    def _carry_operands(self, results: Iterable[int]) -> set[int]:
        return {self._consts + index for index in results if index < self._carries}

    def _closed(self, results: set[int], reads: Callable[[set[int]], set[int]]) -> set[int]:
        """`results`, and every carry that they need from one step to the next."""
        carries = set(range(self._carries))
        while more := ({index - self._consts for index in reads(results)} & carries) - results:
            results = results | more
        return set(results)

    def _loop(self, step: Callable[..., Any], operands: ByPosition, link: Any) -> tuple[ByPosition, Any]:
        start, stop = self._consts, self._consts + self._carries

        def body(carry: ByPosition, sliced: Any) -> Any:
            results, sent = step(operands | carry | sliced[0], sliced[1])
            ys = {index: y for index, y in results.items() if index >= self._carries}
            return {index: results[index - start] for index in carry}, (ys, sent)

        init = {index: operand for index, operand in operands.items() if start <= index < stop}
        xs = {index: operand for index, operand in operands.items() if index >= stop}
        options = {name: self._params[name] for name in ("length", "reverse", "unroll")}
        carry, (ys, sent) = lax.scan(body, init, (xs, link), **options)
        return {index - start: value for index, value in carry.items()} | ys, sent


class _Cond:
    """Two conditionals on the same index. The branches share the slots of the link, by type."""

    def __init__(self, op: Op, steady: Sequence[bool], opener: Opener) -> None:
        self._bodies = [opener(branch, steady[1:]) for branch in op.params["branches"]]
        self._steady_index = steady[0]

    def steady_outputs(self) -> set[int]:
        return set.intersection(*map(_steady_results, self._bodies)) if self._steady_index else set()

    def cut(self, early: set[int], late: set[int], effects: bool) -> tuple[Piece, Piece]:
        branches = [_Halves(body, early, late, effects) for body in self._bodies]
        layouts: dict[_Halves, tuple[Any, list[int]]] = {}  # Tracing `first` fills it in for `second`.

        def first(operands: ByPosition, _: None) -> tuple[ByPosition, Any]:
            index, inner = self._unpacked(operands)
            slots: dict[Hashable, Any] = {}
            for branch in branches:
                shapes, tree = jax.tree.flatten(jax.eval_shape(branch.first, inner)[1])
                names = _slot_names(shapes)
                slots |= dict(zip(names, shapes, strict=True))
                layouts[branch] = tree, [list(slots).index(name) for name in names]

            def padded(branch: _Halves) -> tuple[ByPosition, list[Any]]:
                results, link = branch.first(inner)
                own = dict(zip(layouts[branch][1], jax.tree.leaves(link), strict=True))
                return results, [
                    own[i] if i in own else jnp.zeros_like(x) for i, x in enumerate(slots.values())
                ]

            results, link = lax.switch(index, [functools.partial(padded, branch) for branch in branches])
            return results, link

        def second(operands: ByPosition, link: Any) -> tuple[ByPosition, None]:
            index, inner = self._unpacked(operands)

            def finish(branch: _Halves) -> ByPosition:
                tree, own = layouts[branch]
                return branch.second(inner, tree.unflatten(link[slot] for slot in own))

            return lax.switch(index, [functools.partial(finish, branch) for branch in branches]), None

        return (
            Piece({0} | {i + 1 for branch in branches for i in branch.first_reads}, early, first),
            Piece({0} | {i + 1 for branch in branches for i in branch.second_reads}, late, second),
        )

    @staticmethod
    def _unpacked(operands: ByPosition) -> tuple[Any, ByPosition]:
        return operands[0], {index - 1: operand for index, operand in operands.items() if index}


def _slot_names(shapes: Iterable[Any]) -> list[Hashable]:
    seen: Counter[Any] = Counter()
    names: list[Hashable] = []
    for shape in shapes:
        names.append((shape, seen[shape]))
        seen[shape] += 1
    return names


class _ShardMap:
    """Two maps. Each device's part of the link stays on that device, as one row of a new leading axis."""

    def __init__(self, op: Op, steady: Sequence[bool], opener: Opener) -> None:
        self._params = op.params
        self._axes = op.params["newly_manual_axes"]
        self._body = opener(op.params["jaxpr"], steady)

    def steady_outputs(self) -> set[int]:
        return _steady_results(self._body)

    def cut(self, early: set[int], late: set[int], effects: bool) -> tuple[Piece, Piece]:
        halves = _Halves(self._body, early, late, effects)
        ins, outs = (dict(enumerate(self._params[name])) for name in ("in_specs", "out_specs"))
        link_specs: list[Any] = []  # Tracing `first` fills it in for `second`.

        def probe(operands: ByPosition) -> None:
            link_specs[:] = jax.tree.map(self._spec_of, halves.first(operands)[1])

        def first_body(operands: ByPosition) -> tuple[ByPosition, Any]:
            results, link = halves.first(operands)
            return results, jax.tree.map(lambda x: jnp.expand_dims(x, 0), link)

        def first(operands: ByPosition, _: None) -> tuple[ByPosition, Any]:
            specs = (_only(ins, operands),)
            jax.eval_shape(self._mapped(probe, specs, None), operands)
            results, link = self._mapped(first_body, specs, (_only(outs, early), link_specs))(operands)
            return results, link

        def second_body(operands: ByPosition, link: Any) -> ByPosition:
            return halves.second(operands, jax.tree.map(lambda x: jnp.squeeze(x, 0), link))

        def second(operands: ByPosition, link: Any) -> tuple[ByPosition, None]:
            specs = (_only(ins, operands), link_specs)
            return self._mapped(second_body, specs, _only(outs, late))(operands, link), None

        return Piece(halves.first_reads, early, first), Piece(halves.second_reads, late, second)

    def _spec_of(self, local: Any) -> Any:
        varying = jax.typeof(local).manual_axis_type.varying if self._params["check_vma"] else self._axes
        return jax.P(tuple(name for name in self._params["mesh"].axis_names if name in varying) or None)

    def _mapped(self, body: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        options = {name: self._params[name] for name in ("mesh", "check_vma")}
        return jax.shard_map(body, in_specs=in_specs, out_specs=out_specs, axis_names=self._axes, **options)


_RULES: dict[str, Callable[[Op, Sequence[bool], Opener], Compound]] = {
    "scan": _Scan,
    "cond": _Cond,
    "shard_map": _ShardMap,
}
