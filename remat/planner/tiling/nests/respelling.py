"""Equal spellings of a graph, in which loops reach more.

opened      JAX's own softmax and logsumexp show their maximum and their sum, so that passes can make those
sunk        a large value that a scan or a cond only reads is made inside it, where its tiles are needed
aligned     a large batched matmul's small operands are transposed once, and not on every trip
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

import jax
from jax import lax

from remat._types import Array
from remat.compat.bodies import body_of, scan_arity
from remat.compat.jaxprs import open_jaxpr
from remat.graph.ir import Graph, Op, Value, flatten, run
from remat.graph.toolkit import Replacement, bodies_of, free_values, makers, pruned, rewritten
from remat.planner.tiling.nests.choosing.survey import Survey

_MOST_SUNK_OPS = 64
_OPENED = {("_softmax", 1), ("_softmax", 2), ("_logsumexp_impl", 1)}  # with their numbers of operands


def opened(survey: Survey) -> Graph:
    def replacement(op: Op) -> Replacement | None:
        if op.name != "custom_jvp_call" or not survey.is_large(op) or not survey.step(op, 0, None):
            return None
        origin = open_jaxpr(body_of(op.eqn))[0].debug_info
        is_jaxs = Path(origin.func_filename or "").is_relative_to(Path(jax.__file__).parent)
        # Given `where`, logsumexp's rule has a finite derivative for an empty row, and its body has none.
        if not is_jaxs or (origin.func_name, len(op.inputs)) not in _OPENED:
            return None
        return Replacement(functools.partial(flatten(body_of(op.eqn)), apply=_with_fixed_shift), op.inputs)

    return rewritten(survey.graph, replacement)


def _with_fixed_shift(op: Op, operands: list[Array]) -> list[Array]:
    """The result does not depend on the shift, which is why their rules leave it out."""
    return op.bind(*(map(lax.stop_gradient, operands) if op.name == "reduce_max" else operands))


def sunk(survey: Survey) -> Graph:
    graph = survey.graph
    grown = survey.grown(lambda op: True)

    def replacement(op: Op) -> Replacement | None:
        if op.name not in ("scan", "cond") or not survey.step(op, 0, None):
            return None
        ports = range(scan_arity(op.eqn)[0]) if op.name == "scan" else range(1, len(op.inputs))
        inside = [port for port in ports if op.inputs[port] in grown]
        recipe = makers(graph.ops, [op.inputs[port] for port in inside], set(range(len(graph.avals))) - grown)
        if not 0 < len(recipe) <= _MOST_SUNK_OPS or op.params.get("branches_platforms"):
            return None
        others = (value for port, value in enumerate(op.inputs) if port not in inside)
        inputs = list(dict.fromkeys([*free_values(recipe), *others]))
        return Replacement(functools.partial(_remaking, op, recipe, inputs), inputs)

    return pruned(rewritten(graph, replacement))


def aligned(survey: Survey) -> Graph:
    """To the order (batch, free, summed), which is also the one in which their gradients are made."""

    def replacement(op: Op) -> Replacement | None:
        if op.name != "dot_general" or not survey.is_large(op):
            return None
        summed, batch = op.params["dimension_numbers"]
        if all(op.shapes[0][axis] == 1 for axis in batch[0]):
            return None
        orders = [list(range(len(shape))) for shape in op.shapes[:2]]
        for side, value in enumerate(op.inputs):
            if survey.size(value) <= survey.limit:
                free = (axis for axis in orders[side] if axis not in (*batch[side], *summed[side]))
                orders[side] = [*batch[side], *free, *summed[side]]
        if all(order == sorted(order) for order in orders):
            return None
        numbers = tuple(
            tuple(tuple(map(order.index, axes)) for order, axes in zip(orders, pair, strict=True))
            for pair in (summed, batch)
        )

        def function(*operands: Array) -> list[Array]:
            with op.context():
                moved = list(map(lax.transpose, operands, orders))
            return op.bind(*moved, dimension_numbers=numbers)

        return Replacement(function, op.inputs)

    return rewritten(survey.graph, replacement)


def _remaking(op: Op, recipe: Sequence[Op], inputs: Sequence[Value], *operands: Array) -> list[Array]:
    env = dict(zip(inputs, operands, strict=True))
    bodies = [flatten(body.jaxpr) for body in bodies_of(op)]

    def remade(values: Sequence[Value]) -> list[Array]:
        run(recipe, known := dict(env))
        return [known[value] for value in values]

    if op.name == "cond":
        branches = [lambda body=body: body(*remade(op.inputs[1:])) for body in bodies]
        return list(lax.switch(env[op.inputs[0]], branches))
    consts, carries = scan_arity(op.eqn)

    def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results = bodies[0](*remade(op.inputs[:consts]), *carry, *xs)
        return results[:carries], results[carries:]

    rest = [env[value] for value in op.inputs[consts:]]
    options = {key: op.params[key] for key in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, rest[:carries], rest[carries:], **options)
    return [*carry, *ys]
