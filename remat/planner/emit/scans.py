"""The ways in which a plan runs a scan other than as it was written."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from remat._types import Array, FlatFunction, PyTree
from remat.compat.bodies import body_of, scan_arity
from remat.compat.traces import zeros_like
from remat.graph.axes.folding import is_zero
from remat.graph.ir import Op, Value, flatten, is_inexact
from remat.graph.toolkit import free_values, makers, of_some, reached, with_bodies
from remat.loops import scan
from remat.planner.options.tiled import TiledBlock
from remat.planner.tiling.loop import inner_product, scales_safely, wide_type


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
        carry, ys = lax.scan(step, operands[consts : consts + carries], xs, **options)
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
        ys |= {position: lax.broadcast(row, (length,)) for position, row in last.items()}
    return [*carry, *(ys[position] for position in sorted(ys))]


def accumulating(op: Op, body: FlatFunction, operands: Sequence[Array], total: int) -> list[Array]:
    """A scan that adds up a loss, under a rule that makes the gradient in the same loop, with no replay.

    All results but number `total` get their derivatives from a loop that is dead if unread.
    """

    def plain(*xs: Array) -> list[Array]:
        return with_bodies(op, [jax.checkpoint(body, prevent_cse=False)], xs)

    def pushed(primals: Sequence[Array], dots: dict[int, Array]) -> list[Array]:
        return list(jax.jvp(of_some(plain, primals, dots), [primals[p] for p in dots], [*dots.values()])[1])

    def rule(primals: Sequence[Array], tangents: PyTree) -> tuple[list[Array], PyTree]:
        dots = _perturbed(tangents)
        found = _with_slope(op, body, total, primals, dots)
        outs, slope = found or (plain(*primals), pushed(primals, dots)[total])
        still = [SymbolicZero(jax.typeof(out).to_tangent_aval()) for out in outs]
        return outs, [*still[:total], slope, *still[total + 1 :]]

    def attach_rule(primals: PyTree, tangents: PyTree) -> tuple[list[Array], list[Array]]:
        dots = pushed(primals[0], _perturbed(tangents[0]))
        return attach(*primals), [dots[number] for number in others]

    function = jax.custom_jvp(plain)
    function.defjvp(rule, symbolic_zeros=True)
    attach: jax.custom_jvp[list[Array]] = jax.custom_jvp(lambda operands, known: known)
    attach.defjvp(attach_rule, symbolic_zeros=True)
    operands = [jnp.asarray(x) for x in operands]
    results = dict(enumerate(function(*operands)))
    if others := [number for number, x in results.items() if number != total and is_inexact(x)]:
        results.update(zip(others, attach(operands, [results[number] for number in others]), strict=True))
    return list(results.values())


def _perturbed(tangents: PyTree) -> dict[int, Array]:
    return {port: dot for port, dot in enumerate(tangents) if type(dot) is not SymbolicZero}


def _with_slope(
    op: Op, body: FlatFunction, total: int, primals: Sequence[Array], dots: dict[int, Array]
) -> tuple[list[Array], Array] | None:
    """The results and the total's tangent, unless a derivative rule works in too narrow a type."""
    (consts, carries), types = scan_arity(op.eqn), body_of(op.eqn).in_avals
    moving = [port for port in dots if not consts <= port < consts + carries]

    def with_gradients(*xs: Array) -> tuple[list[Array], list[Array]]:
        def summed(some: list[Array]) -> tuple[Array, list[Array]]:
            outs = of_some(body, xs, moving)(*some)
            return outs[total].sum(), outs

        found: tuple[list[Array], list[Array]] = jax.grad(summed, has_aux=True)([xs[port] for port in moving])
        return found

    graph = flatten(jax.make_jaxpr(with_gradients)(*types))
    if not scales_safely(graph.ops):
        return None
    # An operand that only lends its value has no gradient, and needs no buffer for one.
    live = [port for port, value in zip(moving, graph.outputs, strict=False) if not is_zero(graph, value)]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def trip(state: PyTree, xs: list[Array]) -> PyTree:
        results = graph(*primals[:consts], *state[0], *xs)
        grads, outs = dict(zip(moving, results, strict=False)), results[len(moving) :]
        sums = {port: so_far + grads[port].astype(so_far.dtype) for port, so_far in state[1].items()}
        return (outs[:carries], sums), (
            outs[carries:],
            {port: grads[port] for port in live if port >= consts},
        )

    wide = {port: types[port].update(dtype=wide_type(types[port].dtype)) for port in live if port < consts}
    start = list(primals[consts : consts + carries]), {port: zeros_like(aval) for port, aval in wide.items()}
    with op.context():
        (carry, sums), (ys, stacks) = lax.scan(
            trip, start, list(primals[consts + carries :]), op.params["length"], op.params["reverse"]
        )
    out = carry[total]
    slope = sum(inner_product(grad, dots[port]) for port, grad in (sums | stacks).items())
    # Entries that are only summed may share the tangent in any way.
    return [*carry, *ys], (
        zeros_like(jax.typeof(out)) + dots.get(consts + total, 0) + slope / out.size
    ).astype(out.dtype)
