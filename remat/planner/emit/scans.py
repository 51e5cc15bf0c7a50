"""The ways in which a plan runs a scan other than as it was written."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from remat._types import Array, FlatFunction, PyTree
from remat.compat.bodies import body_of, scan_arity
from remat.compat.traces import zeros_like
from remat.graph.ir import Op, Value, is_inexact
from remat.graph.toolkit import free_values, makers, reached
from remat.loops import scan
from remat.planner.options.tiled import TiledBlock


def hoistable(block: TiledBlock, index: int) -> list[int]:
    """The small constants of a scan from which a nest in its body makes the same tiles on every trip."""
    if (op := block.graph.ops[index]).name != "scan" or op.has_side_effects or not block.lines:
        return []
    body, found = block.bodies(index)[0], set[Value]()
    for number in (number for number, each in enumerate(body.graph.ops) if each.name == "scan"):
        rows = _repeated_rows(body, number)
        found.update(rows, free_values(makers(body.graph.ops, rows)))
    most_bytes = block.limit_bytes // body.boundary.trips  # since each trip will keep a copy
    consts = enumerate(body.graph.inputs[: scan_arity(op.eqn)[0]])
    small = (port for port, value in consts if value in found and body.size_bytes(value) <= most_bytes)
    return [port for port in small if is_inexact(op.avals[port])]


def _repeated_rows(body: TiledBlock, index: int) -> list[Value]:
    """A scan's `xs` that never change in the loop round it, if larger tiles follow from such values alone."""
    op, inner = body.graph.ops[index], body.bodies(index)[0].graph
    consts, carries = scan_arity(op.eqn)
    ports = [p for p, v in enumerate(op.inputs) if v in body.invariant and not consts <= p < consts + carries]
    given = {inner.inputs[port] for port in ports}
    made = reached(inner.ops, {*given, *inner.constants}, alone=True) - given
    grows = max(map(inner.size_bytes, made), default=0) > sum(map(inner.size_bytes, given))
    return [op.inputs[port] for port in ports if port >= consts and grows]


def unhoisted_scan(op: Op, body: FlatFunction, operands: list[Array], ports: Sequence[int]) -> list[Array]:
    """These constants seem to change with each trip, or JAX would make all their tiles once and keep them."""
    consts, carries = scan_arity(op.eqn)

    def step(carry: list[Array], xs: PyTree) -> PyTree:
        tied = (jnp.where(xs[0], x, x) if port in ports else x for port, x in enumerate(operands[:consts]))
        results = body(*tied, *carry, *xs[1])
        return results[:carries], results[carries:]

    options = {key: op.params[key] for key in ("length", "reverse", "unroll")}
    with op.context():
        xs = jnp.ones(options["length"], bool), operands[consts + carries :]
        carry, ys = jax.lax.scan(step, operands[consts : consts + carries], xs, **options)
    return [*carry, *ys]


def read_last(block: TiledBlock, scan_op: Op) -> list[int]:
    """The positions of a scan's `ys` of which only the last step's row is read, as in `ys[-1]`."""
    graph, ys = block.graph, scan_op.outputs[scan_arity(scan_op.eqn)[1] :]
    row = 0 if scan_op.params["reverse"] else scan_op.params["length"] - 1

    def takes_row(op: Op) -> bool:
        return op.name == "slice" and (op.params["start_indices"][0], op.shapes[-1][0]) == (row, 1)

    wanted_whole = {*graph.outputs, *(value for op in graph.ops if not takes_row(op) for value in op.inputs)}
    return [position for position, y in enumerate(ys) if y not in wanted_whole and y in block.last_use]


def nested_scan(
    op: Op, body: FlatFunction, operands: list[Array], checkpoints: int, last_only: Sequence[int]
) -> list[Array]:
    """The `ys` in `last_only` ride in the carry, so that neither they nor their cotangents are stacked."""
    (consts, carries), length = scan_arity(op.eqn), op.params["length"]

    def step(state: PyTree, x: list[Array]) -> PyTree:
        results = body(*operands[:consts], *state[0], *x)
        ys = dict(enumerate(results[carries:]))
        return (results[:carries], {position: ys.pop(position) for position in last_only}), ys

    init, xs = operands[consts : consts + carries], operands[consts + carries :]
    types = body_of(op.eqn).out_avals[carries:]
    with op.context():
        start = init, {position: zeros_like(types[position]) for position in last_only}
        (carry, last), ys = scan(step, start, xs, length, op.params["reverse"], checkpoints=checkpoints)
        ys |= {position: jax.lax.broadcast(row, (length,)) for position, row in last.items()}
    return [*carry, *(ys[position] for position in sorted(ys))]
