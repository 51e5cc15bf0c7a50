"""How to run an op that has a body as two ops of the same kind, given a way to cut the body.

What crosses from the first half to the second is the *link*. A backward scan over layers becomes:

    first    dx, link = scan(lambda dy, w: (dy @ w.T, dy), dy, ws)
    second   _, dws   = scan(lambda _, row: (None, row[0].T @ row[1]), None, (xs, link))

Operands and results go by their position in the op.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr

from remat._types import Array, FlatFunction, Function, PyTree
from remat.compat.bodies import body_of, scan_arity
from remat.graph.cpu import unfenced
from remat.graph.ir import Op, flatten
from remat.graph.toolkit import bodies_of

ByPosition: TypeAlias = dict[int, Array]
# From operands and the link that comes in, to results and the link that goes out. No link is `()`.
HalfFunction: TypeAlias = Callable[[ByPosition, PyTree], tuple[ByPosition, PyTree]]


class Half(NamedTuple):
    reads: set[int]
    writes: set[int]
    run: HalfFunction


class Cuttable(Protocol):
    """An op or a body. The first half gives the `early` results and, if asked, has the side effects."""

    steady_results: set[int]

    def cut(self, early: set[int], late: set[int], effects: bool) -> tuple[Half, Half]: ...


# From a body, and which of its inputs are steady.
Opener: TypeAlias = Callable[[Jaxpr, Sequence[bool]], Cuttable]


def cuttable(op: Op, steady: Sequence[bool], opener: Opener) -> Cuttable | None:
    """The rule for `op`, given which of its operands are steady. None if it can only run whole."""
    if op.params.get("branches_platforms") and unfenced(op.eqn) is None:
        return None  # Its branches may not compile for each other's platforms.
    rule = _RULES.get(op.name)
    return rule(op, steady, opener) if rule else None


def without_fences(fun: FlatFunction) -> FlatFunction:
    """`fun` without its outer fences, which save nothing when the second half needs every replay kept."""

    def apply(op: Op, operands: list[Array]) -> list[Array]:
        body = unfenced(op.eqn)
        return op.bind(*operands) if body is None else flatten(body)(*operands[1:], apply=apply)

    return lambda *args: flatten(jax.make_jaxpr(fun)(*args))(*args, apply=apply)


class _TwoScans:
    """The first stacks, step by step, what the second needs."""

    def __init__(self, op: Op, steady: Sequence[bool], opener: Opener) -> None:
        self._params = op.params
        self._consts, self._carries = scan_arity(op.eqn)
        flags = list(steady)
        while True:  # A carry is steady only if it starts so and stays so.
            self._body = opener(body_of(op.eqn), flags)
            results = self._body.steady_results
            drifting = self._carry_operands(set(range(self._carries)) - results)
            if not any(flags[index] for index in drifting):
                break
            flags = [flag and index not in drifting for index, flag in enumerate(flags)]
        self.steady_results = {k for k in results if k >= self._carries or flags[self._consts + k]}

    def cut(self, early: set[int], late: set[int], effects: bool) -> tuple[Half, Half]:
        now = self._closed(early, lambda now: self._body.cut(now, set(), effects)[0])
        later = self._closed(late, lambda later: self._body.cut(now, later - now, effects)[1]) - now
        first, second = self._body.cut(now, later, effects)
        borrowed = second.reads & self._carry_operands(now)

        def first_step(operands: ByPosition, _: PyTree) -> tuple[ByPosition, PyTree]:
            results, link = first.run(operands, ())
            return results, (link, {index: operands[index] for index in borrowed})

        def second_step(operands: ByPosition, link: PyTree) -> tuple[ByPosition, PyTree]:
            return second.run(operands | link[1], link[0])

        first_reads = first.reads | self._carry_operands(now)
        second_reads = (second.reads - borrowed) | self._carry_operands(later)
        return (
            Half(first_reads, early | (late & now), functools.partial(self._loop, first_step)),
            Half(second_reads, late - now, functools.partial(self._loop, second_step)),
        )

    def _carry_operands(self, results: Iterable[int]) -> set[int]:
        return {self._consts + index for index in results if index < self._carries}

    def _closed(self, results: set[int], half: Callable[[set[int]], Half]) -> set[int]:
        """`results`, and every carry that they need from one step to the next."""
        carries = set(range(self._carries))
        while more := ({index - self._consts for index in half(results).reads} & carries) - results:
            results = results | more
        return results

    def _loop(self, step: HalfFunction, operands: ByPosition, link: PyTree) -> tuple[ByPosition, PyTree]:
        start, stop = self._consts, self._consts + self._carries

        def body(carry: ByPosition, sliced: PyTree) -> tuple[ByPosition, PyTree]:
            results, sent = step(operands | carry | sliced[0], sliced[1])
            ys = {index: y for index, y in results.items() if index >= self._carries}
            return {index: results[index - start] for index in carry}, (ys, sent)

        init = {index: operand for index, operand in operands.items() if start <= index < stop}
        xs = {index: operand for index, operand in operands.items() if index >= stop}
        options = {name: self._params[name] for name in ("length", "reverse", "unroll")}
        carry, (ys, sent) = lax.scan(body, init, (xs, link), **options)
        return {index - start: value for index, value in carry.items()} | ys, sent


class _TwoConds:
    """Both read the same index. The branches share the slots of the link, by type."""

    def __init__(self, op: Op, steady: Sequence[bool], opener: Opener) -> None:
        self._bodies = [opener(body.jaxpr, steady[1:]) for body in bodies_of(op)]
        in_all = set.intersection(*(body.steady_results for body in self._bodies))
        self.steady_results = in_all if steady[0] else set()

    def cut(self, early: set[int], late: set[int], effects: bool) -> tuple[Half, Half]:
        firsts, seconds = zip(*(body.cut(early, late, effects) for body in self._bodies), strict=True)
        layouts: list[PyTree] = []  # Each branch's link as numbers of slots. Tracing `first` fills it in.

        def first(operands: ByPosition, _: PyTree) -> tuple[ByPosition, PyTree]:
            inner = _without_index(operands)
            slots, layouts[:] = _shared_slots(jax.eval_shape(half.run, inner, ())[1] for half in firsts)

            def padded(half: Half, layout: PyTree) -> tuple[ByPosition, list[Array]]:
                results, link = half.run(inner, ())
                own = dict(zip(jax.tree.leaves(layout), jax.tree.leaves(link), strict=True))
                return results, [own[i] if i in own else jnp.zeros_like(x) for i, x in enumerate(slots)]

            return _switch(operands[0], padded, firsts, layouts)

        def second(operands: ByPosition, link: PyTree) -> tuple[ByPosition, PyTree]:
            def finish(half: Half, layout: PyTree) -> tuple[ByPosition, PyTree]:
                return half.run(_without_index(operands), jax.tree.map(link.__getitem__, layout))

            return _switch(operands[0], finish, seconds, layouts)

        return (
            Half({0} | {index + 1 for half in firsts for index in half.reads}, early, first),
            Half({0} | {index + 1 for half in seconds for index in half.reads}, late, second),
        )


def _without_index(operands: ByPosition) -> ByPosition:
    return {index - 1: operand for index, operand in operands.items() if index}


def _switch(
    index: Array, branch: Function, halves: Sequence[Half], layouts: Sequence[PyTree]
) -> tuple[ByPosition, PyTree]:
    branches = [functools.partial(branch, *pair) for pair in zip(halves, layouts, strict=True)]
    results, link = lax.switch(index, branches)
    return results, link


def _shared_slots(links: Iterable[PyTree]) -> tuple[list[PyTree], list[PyTree]]:
    """The fewest slots that hold any one of these trees of types, and each tree as numbers of slots."""
    slots: dict[tuple[jax.ShapeDtypeStruct, int], int] = {}
    used: Counter[jax.ShapeDtypeStruct] = Counter()

    def slot(shape: jax.ShapeDtypeStruct) -> int:
        used[shape] += 1
        return slots.setdefault((shape, used[shape]), len(slots))

    layouts = []
    for link in links:
        used.clear()
        layouts.append(jax.tree.map(slot, link))
    return [shape for shape, _ in slots], layouts


class _TwoShardMaps:
    """Each device's part of the link stays on that device, as one row of a new leading axis."""

    def __init__(self, op: Op, steady: Sequence[bool], opener: Opener) -> None:
        self._params, self._axes = op.params, op.params["newly_manual_axes"]
        self._body = opener(body_of(op.eqn), steady)
        self.steady_results = self._body.steady_results

    def cut(self, early: set[int], late: set[int], effects: bool) -> tuple[Half, Half]:
        halves = self._body.cut(early, late, effects)
        link_specs: list[PyTree] = []  # Tracing `first` fills it in.

        def probe(operands: ByPosition, _: PyTree) -> tuple[ByPosition, PyTree]:
            results, link = halves[0].run(operands, ())
            link_specs[:] = jax.tree.map(self._spec_of, link)
            return results, []

        def first(operands: ByPosition, _: PyTree) -> tuple[ByPosition, PyTree]:
            jax.eval_shape(functools.partial(self._map, halves[0]._replace(run=probe), (), []), operands, ())
            return self._map(halves[0], (), link_specs, operands, ())

        second = functools.partial(self._map, halves[1], link_specs, [])
        return halves[0]._replace(run=first), halves[1]._replace(run=second)

    def _spec_of(self, local: Array) -> jax.P:
        varying = jax.typeof(local).manual_axis_type.varying if self._params["check_vma"] else self._axes
        return jax.P(tuple(name for name in self._params["mesh"].axis_names if name in varying) or None)

    def _map(
        self, half: Half, takes: PyTree, sends: PyTree, operands: ByPosition, link: PyTree
    ) -> tuple[ByPosition, PyTree]:
        """`takes` and `sends` are the partition specs of the two links."""

        def body(shards: ByPosition, rows: PyTree) -> tuple[ByPosition, PyTree]:
            results, sent = half.run(shards, jax.tree.map(lambda x: jnp.squeeze(x, 0), rows))
            return results, jax.tree.map(lambda x: jnp.expand_dims(x, 0), sent)

        return jax.shard_map(
            body,
            mesh=self._params["mesh"],
            in_specs=({index: self._params["in_specs"][index] for index in operands}, takes),
            out_specs=({index: self._params["out_specs"][index] for index in half.writes}, sends),
            axis_names=self._axes,
            check_vma=self._params["check_vma"],
        )(operands, link)


_RULES: dict[str, Callable[[Op, Sequence[bool], Opener], Cuttable]] = {
    "scan": _TwoScans,
    "cond": _TwoConds,
    "shard_map": _TwoShardMaps,
}
