"""Whether a function of sums is itself a sum, so that each part can apply it to its own terms."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from remat.graph import kinds
from remat.graph.axes.linearity import is_linear
from remat.graph.derivatives import is_inexact
from remat.graph.ir import Graph, Op, Value
from remat.graph.microbatches.reach import reached

_COPIES = (kinds.ALIASES | kinds.COLLECTIVES | {"device_put"}) - {"bitcast_convert_type", "pmax", "pmin"}
_SUMS = frozenset({"add", "add_any", "sub", "neg", "reduce_sum", "cumsum"})
_AFFINE = (_COPIES | kinds.MOVES | _SUMS) - {"dynamic_slice"}


def adds_up(
    graph: Graph,
    terms: Iterable[Value],
    results: Iterable[Value],
    trusts: Callable[[Op], bool] = lambda op: False,
) -> bool:
    """Whether `results` are linear in `terms`, with no constant. An op that this `trusts` is taken to be."""
    sources, wanted = set(terms), list(results)
    moving = reached(graph.ops, sources)
    ops = []
    for op in graph.ops:
        if not moving.isdisjoint(op.inputs) and (op.name in _COPIES or trusts(op)):
            wanted += moving.intersection(op.inputs)
            sources.update(op.outputs)
        elif sources.isdisjoint(op.outputs):
            ops.append(op)
    # A cast to integers would round each term apart.
    floats = reached(graph.ops, (value for value in sources if is_inexact(graph.avals[value])))
    if any(not is_inexact(graph.avals[value]) for value in floats.intersection(wanted)):
        return False
    types = {aval.dtype for aval in graph.avals if hasattr(aval, "dtype") and aval.dtype != bool}
    return is_linear(replace(graph, ops=tuple(ops)), sources, wanted, types)


def is_affine(ops: Sequence[Op], sums: Collection[Value]) -> bool:
    """Whether all that `ops` make of `sums` is a constant plus multiples of them."""
    moving = set(sums)
    for op in ops:
        if ports := [port for port, value in enumerate(op.inputs) if value in moving]:
            keeps = (
                op.name in _AFFINE
                or (op.name in ("mul", "dot_general") and len(ports) == 1)
                or (op.name in ("div", "gather") and ports == [0])
                or (op.name == "select_n" and 0 not in ports)
            )
            atoms = (*(op.eqn.invars[port] for port in ports), *op.eqn.outvars)
            if not keeps or not all(is_inexact(atom.aval) for atom in atoms):
                return False
            moving.update(op.outputs)
    return True
