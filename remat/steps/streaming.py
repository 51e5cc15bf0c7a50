"""Evaluating a graph of which some arguments and results live in the host's memory.

The elementwise ops that follow from a host array become one loop, which updates its arrays in place:

    m = 0.9 * m + g;  w = w - m     ->    for rows in slices:
                                              here = 0.9 * to_device(m[rows]) + g[rows]
                                              m[rows], w[rows] = to_host(here), w[rows] - here

Any other op, such as a norm or a matmul, gets its operands whole, and a further loop may follow it. So each
op has a *stage*: even ones run as they are, and odd ones in loops.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import jax
from jax import lax

from remat._types import Array, Shape
from remat.compat.traces import is_in_host_memory, zeros_like
from remat.graph.ir import Env, Graph, Op, Value, run
from remat.graph.primitives import Kind
from remat.graph.toolkit import free_values, needed_ops
from remat.steps.state import is_differentiated_work

_MOST_SLICES = 32
_LEAST_SLICE_BYTES = 2**20


def streamed(
    graph: Graph,
    args: Sequence[Array],
    successors: Mapping[int, int],
    on_host: Collection[int],
    split: Collection[int] = (),
) -> list[Array]:
    """`graph(*args)`, where the arguments `on_host` and their `successors` among the results are there.

    Those in `split` are sharded along their first axis, so each passes through in one piece.
    """
    hosted = {graph.inputs[index] for index in on_host}
    # The argument whose buffer each result may take.
    homes = {graph.outputs[result]: graph.inputs[index] for index, result in successors.items()}
    leaving = {graph.outputs[successors[index]]: graph.inputs[index] for index in on_host}
    staying = {v for n, v in enumerate(graph.outputs) if n not in {successors[i] for i in on_host}}
    whole = {graph.inputs[index] for index in split}

    runs = _runs(graph, hosted)
    readers = defaultdict[Value, set[int]](set)
    for number, (ops, _) in enumerate(runs):
        for value in free_values(ops):
            readers[value].add(number)

    env, sent = graph.environment(args), dict[Value, Array]()
    for ops, members in runs:
        if not members:
            run(ops, env, lambda op, operands: op.bind(*_fetched(op.inputs, operands, hosted)))
            continue
        made = [value for op in members for value in op.outputs]
        kept = [value for value in made if readers[value] or value in staying]
        targets = [(v, homes[v] if homes.get(v, v) not in {v, *hosted} else None) for v in kept]
        targets += [(value, leaving[value]) for value in made if value in leaving]
        results = _loop(graph, ops, env, targets, in_one_piece=not whole.isdisjoint(free_values(ops)))
        env.update(zip(kept, results, strict=False))
        sent.update(zip((value for value, _ in targets[len(kept) :]), results[len(kept) :], strict=True))

    to_host = {successors[index] for index in on_host}
    return [
        _moved((sent if value in sent else env)[value], to_host=True)
        if number in to_host
        else _fetched([value], [env[value]], hosted)[0]
        for number, value in enumerate(graph.outputs)
    ]


def _runs(graph: Graph, hosted: set[Value]) -> list[tuple[Sequence[Op], Sequence[Op]]]:
    """The ops in runs, in order. A loop's run comes with its own ops, and repeats the cheap ones before."""
    from scipy.cluster.hierarchy import DisjointSet  # It is slow to import.

    stages, following = dict[Value, int](), set(hosted)
    by_stage, linked = defaultdict[int, list[Op]](list), DisjointSet()
    last_effect = 0
    for op in needed_ops(graph.ops, graph.outputs):
        stage = max([stages.get(value, 0) for value in op.inputs] + [last_effect * op.has_side_effects])
        shape = op.shapes[-1] if op.outputs else ()
        streams = [value for value in op.inputs if value in following and _shape(graph, value)]
        loops = bool(streams) and _is_sliceable(op, shape) and all(_shape(graph, v) == shape for v in streams)
        stage += stage % 2 != loops
        if not following.isdisjoint(op.inputs):
            following.update(op.outputs)
        if loops:
            for value in (*streams, *op.outputs):
                linked.add((stage, value))
                linked.merge((stage, value), (stage, streams[0]))
        last_effect = stage if op.has_side_effects else last_effect
        stages.update(dict.fromkeys(op.outputs, stage))
        by_stage[stage].append(op)

    runs: list[tuple[Sequence[Op], Sequence[Op]]] = []
    for stage, ops in sorted(by_stage.items()):
        groups = defaultdict[object, list[Op]](list)
        for op in ops:
            groups[stage % 2 and linked[stage, op.outputs[0]]].append(op)
        for group in groups.values():
            before = _made_again(graph, group, following) if stage % 2 else []
            runs.append(([*before, *group], group if stage % 2 else []))
    return runs


def _made_again(graph: Graph, ops: Sequence[Op], following: set[Value]) -> list[Op]:
    """The elementwise ops that lead to a loop, such as a gradient's cast. Outside it they would be whole."""
    shape, found = ops[0].shapes[-1], dict[Op, None]()

    def visit(value: Value) -> None:
        op = graph.producers.get(value)
        is_new = op not in found and value not in following
        if op and is_new and _is_sliceable(op, shape) and not is_differentiated_work(op):
            for operand in op.inputs:
                visit(operand)
            found[op] = None

    for value in free_values(ops):
        visit(value)
    return list(found)


def _is_sliceable(op: Op, shape: Shape) -> bool:
    fills = op.name == "broadcast_in_dim" and op.shapes[:-1] == [()]
    return (op.is_a(Kind.ELEMENTWISE) or fills) and not op.has_side_effects and op.shapes[-1] == shape


def _loop(
    graph: Graph,
    ops: Sequence[Op],
    env: Env,
    targets: Sequence[tuple[Value, Value | None]],
    in_one_piece: bool,
) -> list[Array]:
    """The values of `targets`, each written over the argument that comes with it, if one does."""
    shape, operands = ops[0].shapes[-1], {value: env[value] for value in free_values(ops)}
    size_bytes = max(graph.size_bytes(value) for op in ops for value in op.ports)
    count = 1 if in_one_piece else min(shape[0], _MOST_SLICES, size_bytes // _LEAST_SLICE_BYTES)
    to_host = [home is not None and is_in_host_memory(jax.typeof(env[home])) for _, home in targets]

    def results(parts: Env, rows: int) -> list[Array]:
        def apply(op: Op, xs: list[Array]) -> list[Array]:
            return op.bind(*xs, **({"shape": (rows, *shape[1:])} if op.name == "broadcast_in_dim" else {}))

        run(ops, inner := {value: _moved(x, to_host=False) for value, x in parts.items()}, apply)
        return [_moved(inner[value], to_host=host) for (value, _), host in zip(targets, to_host, strict=True)]

    if count < 2:  # The barrier keeps the transfers from starting before the gradient is there.
        return results(operands | lax.optimization_barrier(_of_shape(graph, operands, shape)), shape[0])

    def trip(rows: int, start: Array | int, arrays: list[Array]) -> list[Array]:
        # Rows that are still to be read are as they were, and only the carry can be updated in place.
        carried = {home: x for (_, home), x in zip(targets, arrays, strict=True) if home in operands}
        long = {v: x for v, x in (operands | carried).items() if _shape(graph, v)[:1] == shape[:1]}
        parts = {
            v: lax.dynamic_slice_in_dim(x, start, rows, allow_negative_indices=False) for v, x in long.items()
        }
        return [
            lax.dynamic_update_slice_in_dim(x, part, start, 0, allow_negative_indices=False)
            for x, part in zip(arrays, results(operands | parts, rows), strict=True)
        ]

    rows = shape[0] // count
    trips, rest = divmod(shape[0], rows)
    arrays = [zeros_like(graph.avals[value]) if home is None else env[home] for value, home in targets]
    done: list[Array] = lax.fori_loop(0, trips, lambda n, arrays: trip(rows, n * rows, arrays), arrays)
    return trip(rest, trips * rows, done) if rest else done


def _of_shape(graph: Graph, env: Env, shape: Shape) -> Env:
    return {value: x for value, x in env.items() if _shape(graph, value) == shape}


def _shape(graph: Graph, value: Value) -> Shape:
    return tuple(getattr(graph.avals[value], "shape", ()))


def _fetched(values: Sequence[Value], arrays: Sequence[Array], hosted: set[Value]) -> list[Array]:
    return [_moved(x, to_host=False) if v in hosted else x for v, x in zip(values, arrays, strict=True)]


def _moved(x: Array, *, to_host: bool) -> Array:
    if is_in_host_memory(jax.typeof(x)) == to_host:
        return x
    moved: Array = jax.device_put(x, jax.memory.Space.Host if to_host else jax.memory.Space.Device)
    return moved
