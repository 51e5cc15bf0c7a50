"""An estimate of how the compiler will split each value over a mesh.

Explicit axes show in the types. Auto axes are known only at the arguments and at constraints, so they are
spread from there to every dimension that an op ties to a split one. That errs towards "split".
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from remat.compat.jaxprs import scan_arity
from remat.graph import kinds
from remat.graph.ir import Graph, Op, Value, flatten, inner_jaxprs, is_call_or_checkpoint

# For each dimension, the (name, size) of the mesh axes that split it.
Partition: TypeAlias = tuple[tuple[tuple[str, int], ...], ...]
Dimension: TypeAlias = tuple[Value, int]
Ties: TypeAlias = Iterable[tuple[Dimension, Dimension]]


def partition_of(sharding: Any, rank: int) -> Partition:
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
    used = (axis for value in (*op.inputs, *op.outputs) for axes in found[value] for axis in axes)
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


def _all_ties(graph: Graph) -> Ties:
    return (tie for op in graph.ops for tie in _TIES.get(op.name, _by_position)(graph, op))


def _classes(ties: Ties) -> Callable[[Dimension], Dimension]:
    parents: dict[Dimension, Dimension] = {}

    def root(dimension: Dimension) -> Dimension:
        while (parent := parents.get(dimension, dimension)) != dimension:
            parents[dimension] = parents.get(parent, parent)
            dimension = parents[dimension]
        return dimension

    for a, b in ties:
        parents[root(b)] = root(a)
    return root


def _shape(graph: Graph, value: Value) -> tuple[int, ...]:
    return tuple(getattr(graph.avals[value], "shape", ()))


def _tied(a: Value, dims_a: Iterable[int], b: Value, dims_b: Iterable[int]) -> Ties:
    return [((a, i), (b, j)) for i, j in zip(dims_a, dims_b, strict=False)]


def _others(graph: Graph, value: Value, dims: Iterable[int]) -> list[int]:
    return sorted(set(range(len(_shape(graph, value)))).difference(dims))


def _by_position(graph: Graph, op: Op) -> Ties:
    """Elementwise ops and slices keep every dimension in its place. Of others, assume it for equal shapes."""
    in_place = op.name in kinds.FUSIBLE | kinds.REDUCTIONS
    for a, b in itertools.product(op.inputs, op.outputs):
        first, second = _shape(graph, a), _shape(graph, b)
        if len(first) == len(second) and (in_place or first[:-1] == second[:-1]):
            sizes = enumerate(zip(first, second, strict=True))
            yield from (((a, d), (b, d)) for d, (m, n) in sizes if min(m, n) > 1 and (in_place or m == n))


def _dot(graph: Graph, op: Op) -> Ties:
    (lhs, rhs), (out,) = op.inputs, op.outputs
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = op.params["dimension_numbers"]
    from_lhs = [*lhs_batch, *_others(graph, lhs, (*lhs_sum, *lhs_batch))]
    return [
        *_tied(lhs, (*lhs_sum, *lhs_batch), rhs, (*rhs_sum, *rhs_batch)),
        *_tied(lhs, from_lhs, out, itertools.count()),
        *_tied(rhs, _others(graph, rhs, (*rhs_sum, *rhs_batch)), out, itertools.count(len(from_lhs))),
    ]


def _convolution(graph: Graph, op: Op) -> Ties:
    (lhs, rhs), (out,), specs = op.inputs, op.outputs, op.params["dimension_numbers"]
    return [
        *_tied(lhs, (specs.lhs_spec[0], *specs.lhs_spec[2:]), out, (specs.out_spec[0], *specs.out_spec[2:])),
        *_tied(rhs, specs.rhs_spec[:1], out, specs.out_spec[1:2]),
    ]


def _reshape(graph: Graph, op: Op) -> Ties:
    """A split falls on the most significant factor, so dimensions that start at the same stride are tied."""

    def starts(value: Value) -> dict[int, Dimension]:
        shape = _shape(graph, value)
        return {math.prod(shape[:d]): (value, d) for d, size in enumerate(shape) if size > 1}

    before, after = starts(op.inputs[0]), starts(op.outputs[0])
    return [(before[start], after[start]) for start in before if start in after]


def _broadcast(graph: Graph, op: Op) -> Ties:
    shape = _shape(graph, op.inputs[0])
    places = enumerate(op.params["broadcast_dimensions"])
    return [((op.inputs[0], d), (op.outputs[0], place)) for d, place in places if shape[d] > 1]


def _reduction(graph: Graph, op: Op) -> Ties:
    return _tied(
        op.inputs[0], _others(graph, op.inputs[0], op.params["axes"]), op.outputs[0], itertools.count()
    )


def _gather(graph: Graph, op: Op) -> Iterator[tuple[Dimension, Dimension]]:
    (operand, indices), (out,), numbers = op.inputs, op.outputs, op.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    yield from _tied(indices, itertools.count(), out, _others(graph, out, numbers.offset_dims))
    yield from _tied(operand, _others(graph, operand, dropped), out, numbers.offset_dims)
    yield from _tied(operand, numbers.operand_batching_dims, indices, numbers.start_indices_batching_dims)


def _scatter(graph: Graph, op: Op) -> Iterator[tuple[Dimension, Dimension]]:
    (operand, indices, updates), (out,), numbers = op.inputs, op.outputs, op.params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    yield from _tied(operand, range(len(_shape(graph, out))), out, itertools.count())
    yield from _tied(indices, itertools.count(), updates, _others(graph, updates, numbers.update_window_dims))
    yield from _tied(operand, _others(graph, operand, dropped), updates, numbers.update_window_dims)
    yield from _tied(operand, numbers.operand_batching_dims, indices, numbers.scatter_indices_batching_dims)


def _through_bodies(graph: Graph, op: Op) -> Iterator[tuple[Dimension, Dimension]]:
    """Ties what the bodies tie. A scan's stacked values have one more dimension, in front."""
    for body in (flatten(jaxpr, is_call_or_checkpoint) for jaxpr in inner_jaxprs(op.eqn)):
        root = _classes(_all_ties(body))
        pairs = [
            *zip(op.inputs[op.name == "cond" :], body.inputs, strict=False),
            *zip(op.outputs, body.outputs, strict=False),
        ]
        first: dict[Dimension, Dimension] = {}
        for outer, inner in pairs:
            stacked = len(_shape(graph, outer)) - len(_shape(body, inner))
            for d in range(len(_shape(body, inner))):
                yield first.setdefault(root((inner, d)), (outer, d + stacked)), (outer, d + stacked)
    if op.name == "scan":
        consts, carries = scan_arity(op.eqn)
        for start, end in zip(op.inputs[consts:], op.outputs[:carries], strict=False):
            yield from _tied(start, range(len(_shape(graph, start))), end, itertools.count())


_TIES: dict[str, Callable[[Graph, Op], Ties]] = {
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "transpose": lambda graph, op: _tied(
        op.inputs[0], op.params["permutation"], op.outputs[0], itertools.count()
    ),
    "gather": _gather,
    **dict.fromkeys((name for name in kinds.INDEXING if name.startswith("scatter")), _scatter),
    **dict.fromkeys(("sharding_constraint", "shard_map"), lambda graph, op: ()),
    **dict.fromkeys(("scan", "cond", "jit"), _through_bodies),
    **dict.fromkeys(
        ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "argmax", "argmin"), _reduction
    ),
}
