"""An estimate of how the compiler will split each value over a mesh.

Explicit axes show in the types. Auto axes are known only at the arguments and at constraints, so they are
spread from there to every dimension that an op ties to a split one. That errs towards "split". The ties are
the axis rules that tiling uses: in `x @ w` the rows of `x` and of the result are one axis, so both are split.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import jax
from jax.sharding import Sharding

from remat.compat.bodies import Body, ports_of
from remat.compat.jaxprs import open_jaxpr
from remat.graph.axes import Cut, Prover
from remat.graph.ir import Graph, Op, Value, flatten, is_call_or_checkpoint
from remat.graph.primitives import Kind
from remat.graph.toolkit import bodies_of, links

# For each dimension, the (name, size) of the mesh axes that split it.
Partition: TypeAlias = tuple[tuple[tuple[str, int], ...], ...]
Dimension: TypeAlias = tuple[Value, int]
Tied: TypeAlias = Iterable[tuple[Dimension, Dimension]]


def partition_of(sharding: Sharding | None, rank: int) -> Partition:
    if not isinstance(sharding, jax.NamedSharding):
        return ((),) * rank
    sizes = sharding.mesh.shape
    entries = [*sharding.spec.partitions, *[None] * rank][:rank]
    names = [entry if isinstance(entry, tuple) else (entry,) for entry in entries]
    return tuple(tuple((name, sizes[name]) for name in entry if sizes.get(name, 1) > 1) for entry in names)


def spec_of(split: Partition, shape: Sequence[int]) -> jax.P:
    """The nearest valid spec: each mesh axis splits the first dimension that claims it, if it divides it."""
    used: set[str] = set()
    entries = []
    for axes, length in zip(split, shape, strict=True):
        free = [(name, size) for name, size in axes if name not in used]
        names = () if length % math.prod(size for _, size in free) else tuple(name for name, _ in free)
        used.update(names)
        entries.append(names or None)
    return jax.P(*entries)


def shard_count(split: Partition) -> int:
    return math.prod(size for _, size in set(itertools.chain(*split)))


def op_shards(op: Op, found: Sequence[Partition]) -> int:
    """Over how many devices an op's work is spread. A shard_map's body is one device's share already."""
    manual = op.params["newly_manual_axes"] if op.name == "shard_map" else ()
    used = (axis for value in op.ports for axes in found[value] for axis in axes)
    return shard_count((tuple(axis for axis in used if axis[0] not in manual),))


def splits(graph: Graph, given: Mapping[Value, Partition]) -> list[Partition]:
    """The split of every value, from those of the `given` ones."""
    ranks = [len(getattr(aval, "shape", ())) for aval in graph.avals]
    typed = [
        partition_of(getattr(aval, "sharding", None), r) for aval, r in zip(graph.avals, ranks, strict=True)
    ]
    fixed = dict(given)
    for op in graph.ops:
        if op.name == "sharding_constraint":
            fixed[op.outputs[0]] = partition_of(op.params["sharding"], ranks[op.outputs[0]])
        elif op.name == "shard_map":
            for value, spec in zip(op.outputs, op.params["out_specs"], strict=True):
                fixed[value] = partition_of(jax.NamedSharding(op.params["mesh"], spec), ranks[value])
    if not any(shard_count(split) > 1 and split != typed[value] for value, split in fixed.items()):
        return typed

    root = _classes(_all_ties(graph))
    spread: dict[Dimension, set[tuple[str, int]]] = {}
    for value, split in fixed.items():
        for dimension, axes in enumerate(split):
            spread.setdefault(root((value, dimension)), set()).update(
                set(axes) - set(typed[value][dimension])
            )

    def inferred(value: Value) -> Partition:
        found = (spread.get(root((value, d)), set()).union(own) for d, own in enumerate(typed[value]))
        return tuple(tuple(sorted(axes)) for axes in found)

    return [fixed[value] if value in fixed else inferred(value) for value in range(len(graph.avals))]


def body_splits(op: Op, body: Body, found: Sequence[Partition]) -> list[Partition]:
    """The splits of a body's inputs. A shard_map's are shards, which are split no further."""

    def split(port: int, shape: Sequence[int]) -> Partition:
        stacked = port in body.stacked
        return found[op.inputs[port]][stacked:] if op.shapes[port][stacked:] == shape else ((),) * len(shape)

    inputs = zip(body.inputs, open_jaxpr(body.jaxpr)[0].invars, strict=True)
    return [split(port, getattr(var.aval, "shape", ())) for port, var in inputs]


def _all_ties(graph: Graph) -> Tied:
    prover = Prover(graph)
    for op in graph.ops:
        if op.name not in ("sharding_constraint", "shard_map"):
            yield from _through_bodies(op) if op.traits.bodies else _by_rule(prover, op)


def _classes(ties: Tied) -> Callable[[Dimension], Dimension]:
    parents: dict[Dimension, Dimension] = {}

    def root(dimension: Dimension) -> Dimension:
        while (parent := parents.get(dimension, dimension)) != dimension:
            parents[dimension] = parents.get(parent, parent)
            dimension = parents[dimension]
        return dimension

    for a, b in ties:
        parents[root(b)] = root(a)
    return root


def _by_rule(prover: Prover, op: Op) -> Tied:
    """A split falls on the most significant factor of an axis, so only that one is followed."""
    shapes = op.shapes
    loose = {(port, axis) for port, shape in enumerate(shapes) for axis, size in enumerate(shape) if size > 1}
    for port, axis in sorted(loose):
        if (port, axis) in loose and (split := prover.split(op, port, Cut(axis))):
            cuts = {other: cut for other, cut in enumerate(split.ports) if isinstance(cut, Cut)}
            tied = [(other, cut.axis) for other, cut in cuts.items() if cut.outer == 1]
            loose.difference_update(tied)
            yield from itertools.pairwise((op.ports[other], own) for other, own in tied)
    # A slice, a window or a cumulative sum mixes along an axis, but leaves it in its place.
    for source, result in itertools.product(*ports_of(op.eqn)):
        first, second = shapes[source], shapes[result]
        in_place = op.is_a(Kind.FUSIBLE | Kind.REDUCTION) or (op.is_a(Kind.MATMUL) and not source)
        if len(first) == len(second) and (in_place or first[:-1] == second[:-1]):
            for axis, (m, n) in enumerate(zip(first, second, strict=True)):
                if {(source, axis), (result, axis)} <= loose and (in_place or m == n):
                    yield (op.ports[source], axis), (op.ports[result], axis)


def _through_bodies(op: Op) -> Tied:
    """Ties what the bodies tie, and each carry to its last value."""
    for body in bodies_of(op):
        graph = flatten(body.jaxpr, is_call_or_checkpoint)
        root, first = _classes(_all_ties(graph)), dict[Dimension, Dimension]()
        for port, inner in links(body, graph):
            for axis in range(len(getattr(graph.avals[inner], "shape", ())) if port < len(op.ports) else 0):
                outer = op.ports[port], axis + (port in body.stacked)
                yield first.setdefault(root((inner, axis)), outer), outer
                if port in body.carries:
                    yield (op.ports[body.carries[port]], axis), outer
