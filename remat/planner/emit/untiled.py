"""Which values a plan leaves whole, and why."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from jax.extend.core import JaxprEqn

from remat._types import Aval
from remat.graph.digests import type_text
from remat.graph.ir import Op, Value, aval_bytes, flatten, is_inexact
from remat.graph.partitions import shard_count
from remat.graph.primitives import Kind, names_of
from remat.graph.sources import Source, source_of
from remat.graph.toolkit import bodies_of
from remat.planner.options.tiled import TiledBlock
from remat.planner.solver.steps import Steps, spans_of
from remat.targets.buffers import HeldArray, Role

_VIEWS = names_of(Kind.VIEW) | {"broadcast_in_dim", "iota"}
_WORTH_A_NOTE = 0.1  # of the peak, for all the values of one type
_NO_GAIN = "It can be tiled, but that was not found to lower the peak."
_AT_AN_END = "It goes into or comes out of a loop over tiles, so it exists whole."
_INSIDE = "It is inside a {}, which the planner takes as one op. Put remat.chunked or remat.scan inside that."
_UNSEEN = "A derivative rule or the compiler makes it, and tiles are chosen by the values of the function."
_MUST = "A policy's MUST_ answer fixes it, so it is neither tiled nor planned. Answer PREFER_ instead."


@dataclass(frozen=True)
class MadeValue:
    """A value as a plan makes it, split over `shards` devices and `tiles` trips of a loop."""

    eqns: tuple[JaxprEqn, ...]
    aval: Aval
    shards: int
    tiles: int
    why_whole: str
    could_be_tiled: bool = False

    @cached_property
    def source(self) -> Source:
        return source_of(self.eqns)

    @property
    def size_bytes(self) -> int:
        return aval_bytes(self.aval) // self.shards // self.tiles


def made_values(block: TiledBlock, steps: Steps, outer: tuple[JaxprEqn, ...] = ()) -> Iterator[MadeValue]:
    """Every value of the forward pass that takes memory of its own, at any depth."""
    groups = block.groups.values()
    sliced = {value for group in groups for way in group.ways for value in way.sliced}
    inner = {v for g in groups for op in block.graph.ops[g.start : g.stop] for v in op.outputs}
    inner -= {value for group in groups for value in group.outputs}
    for span in spans_of(*steps):
        counts: dict[Value, int] = {}
        for tiles in span.choice.tiles:
            group = block.groups[span.start + tiles.offset]
            counts |= dict.fromkeys(group.ways[tiles.way].sliced, tiles.count)
        for op in block.graph.ops[span.start : span.stop]:
            eqns = (*outer, *op.callers, op.eqn)
            for value in () if op.name in _VIEWS else op.outputs:
                aval, why = block.graph.avals[value], _MUST if block.must(op) else block.why_whole(value)
                shards = shard_count(block.splits[value])
                if value in sliced and value not in inner:
                    yield MadeValue(eqns, aval, shards, 1, _AT_AN_END)
                else:
                    yield MadeValue(eqns, aval, shards, counts.get(value, 1), why, value in sliced)
            for number, inside in enumerate(span.choice.bodies):
                yield from made_values(block.bodies(span.start)[number], inside, eqns)
            for nested, aval in () if span.choice.bodies else _hidden(op, eqns):
                shards = 1 if op.name == "shard_map" else block.shards(op)
                count = max((counts.get(value, 1) for value in op.ports), default=1)
                yield MadeValue(nested, aval, shards, count, _INSIDE.format(op.name.removesuffix("_call")))


def _hidden(op: Op, eqns: tuple[JaxprEqn, ...]) -> Iterator[tuple[tuple[JaxprEqn, ...], Aval]]:
    """The values in an op's bodies that are larger than its own."""
    largest = max(map(aval_bytes, op.avals), default=0)
    for inner in (each for body in bodies_of(op) for each in flatten(body.jaxpr).ops):
        nested = (*eqns, *inner.callers, inner.eqn)
        made = () if inner.name in _VIEWS else inner.avals[len(inner.inputs) :]
        yield from ((nested, aval) for aval in made if aval_bytes(aval) > largest)
        yield from (found for found in _hidden(inner, nested) if aval_bytes(found[1]) > largest)


def largest_untiled(values: Iterable[MadeValue], peak_bytes: int) -> tuple[str, ...]:
    """A note on why the largest whole value was not tiled, unless that is too small to matter."""
    whole = [value for value in values if value.tiles == 1 and len(getattr(value.aval, "shape", ()))]
    if (largest := max(whole, key=lambda value: value.size_bytes, default=None)) is None:
        return ()
    text = type_text(largest.aval)
    if sum(value.size_bytes for value in whole if type_text(value.aval) == text) < _WORTH_A_NOTE * peak_bytes:
        return ()
    return (f"The largest untiled value is {text} at {largest.source}. {largest.why_whole}",)


def why_so_large(array: HeldArray, values: Sequence[MadeValue], *, is_planned: bool) -> str:
    """Why an array of the smallest plan is not in smaller tiles, by the value that it most likely stands for.

    The compiler reshapes and fuses, so that is one of as many elements from the same line. A gradient has the
    line of its value's reader, so next comes one of the same shape, and then the line's largest.
    """
    at, count, shape = (array.source.file, array.source.line), math.prod(array.shape), sorted(array.shape)

    def likeness(value: MadeValue) -> tuple[bool, bool, bool, int]:
        own, tiles = getattr(value.aval, "shape", ()), value.tiles if is_planned else 1
        is_here = (value.source.file, value.source.line) == at
        is_as_large = math.prod(own) == count * tiles * (1 if array.is_estimate else value.shards)
        return is_here and is_as_large, sorted(own) == shape and tiles == 1, is_here, value.size_bytes

    is_float = not array.dtype.startswith(("int", "uint", "bool"))
    best = max((each for each in values if is_inexact(each.aval) == is_float), key=likeness, default=None)
    if best is None or not any(likeness(best)[:3]):
        return _UNSEEN
    if best.tiles > 1 and is_planned:
        return f"That line runs in {best.tiles} tiles already. Shrink the axes that stay whole."
    if array.size_bytes > 2 * best.size_bytes * best.tiles and array.role is Role.GRADIENT:
        return _UNSEEN
    return _NO_GAIN if best.could_be_tiled or best.tiles > 1 else f"It is not tiled. {best.why_whole}"
