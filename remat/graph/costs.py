"""How much arithmetic an op does, with loops counted per trip."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn

from remat._compat import op_name
from remat.graph import kinds
from remat.graph.ir import Graph, Op, aval_bytes, inner_jaxprs

_ROUNDS_PER_RANDOM_WORD = 60


@dataclass(frozen=True)
class Cost:
    """`flops` includes `matmul_flops`. `guessed` names the primitives whose cost is only a fallback."""

    flops: int = 0
    matmul_flops: int = 0
    collective_bytes: int = 0
    guessed: frozenset[str] = frozenset()

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.flops + other.flops,
            self.matmul_flops + other.matmul_flops,
            self.collective_bytes + other.collective_bytes,
            self.guessed | other.guessed,
        )

    def __mul__(self, times: int) -> Cost:
        return Cost(
            self.flops * times, self.matmul_flops * times, self.collective_bytes * times, self.guessed
        )


def cost_of(graph: Graph, op: Op) -> Cost:
    """The cost of running one op of `graph` once."""
    return eqn_cost(op.eqn)


def jaxpr_cost(jaxpr: Any) -> Cost:
    return sum(map(eqn_cost, jaxpr.eqns), Cost())


def eqn_cost(eqn: JaxprEqn) -> Cost:
    name = op_name(eqn)
    if rule := _COST_RULES.get(name):
        return rule(eqn)
    if name != "pallas_call" and (bodies := list(inner_jaxprs(eqn))):
        return sum(map(jaxpr_cost, bodies), Cost())
    return Cost(_elements(eqn.invars) + _elements(eqn.outvars), guessed=frozenset({name}))


def _shape(atom: Any) -> tuple[int, ...]:
    return tuple(getattr(atom.aval, "shape", ()))


def _elements(atoms: Any) -> int:
    return sum(math.prod(_shape(atom)) for atom in atoms)


def _matmul(eqn: JaxprEqn, depth: int) -> Cost:
    flops = 2 * _elements(eqn.outvars) * depth
    return Cost(flops, flops)


def _dot(eqn: JaxprEqn) -> Cost:
    numbers = eqn.params.get("dimension_numbers")
    (contracted, _), _ = numbers or eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return _matmul(eqn, math.prod(_shape(eqn.invars[0])[axis] for axis in contracted))


def _convolution(eqn: JaxprEqn) -> Cost:
    kernel = _shape(eqn.invars[1])
    features = kernel[eqn.params["dimension_numbers"].rhs_spec[0]]
    return _matmul(eqn, math.prod(kernel) // max(features, 1))


def _sort(eqn: JaxprEqn) -> Cost:
    longest = max(_shape(eqn.invars[0]), default=1)
    return Cost(5 * _elements(eqn.invars) * max(longest, 1).bit_length())


def _while(eqn: JaxprEqn) -> Cost:
    one_trip = sum(map(jaxpr_cost, inner_jaxprs(eqn)), Cost())
    return one_trip + Cost(guessed=frozenset({"while"}))


def _for_each(
    names: frozenset[str], rule: Callable[[JaxprEqn], Cost]
) -> dict[str, Callable[[JaxprEqn], Cost]]:
    return dict.fromkeys(names, rule)


_COST_RULES: dict[str, Callable[[JaxprEqn], Cost]] = {
    **_for_each(kinds.ALIASES | kinds.MOVES | kinds.ROUTES | {"platform_index"}, lambda eqn: Cost()),
    **_for_each(kinds.ARITHMETIC | kinds.TRANSCENDENTALS, lambda eqn: Cost(_elements(eqn.outvars))),
    **_for_each(kinds.REDUCTIONS, lambda eqn: Cost(_elements(eqn.invars))),
    **_for_each(kinds.INDEXING, lambda eqn: Cost(_elements(eqn.outvars))),
    **_for_each(kinds.RANDOM, lambda eqn: Cost(_ROUNDS_PER_RANDOM_WORD * _elements(eqn.outvars))),
    **_for_each(kinds.SORTS, _sort),
    **_for_each(kinds.FACTORISATIONS, lambda eqn: Cost(_elements(eqn.outvars) * _shape(eqn.invars[0])[-1])),
    **_for_each(kinds.COLLECTIVES, lambda eqn: Cost(0, 0, sum(aval_bytes(v.aval) for v in eqn.outvars))),
    **dict.fromkeys(("dynamic_update_slice", "remat_store"), lambda eqn: Cost(_elements(eqn.invars[1:2]))),
    "dot_general": _dot,
    "ragged_dot_general": _dot,
    "conv_general_dilated": _convolution,
    "scan": lambda eqn: jaxpr_cost(eqn.params["jaxpr"]) * eqn.params["length"],
    "cond": lambda eqn: max(map(jaxpr_cost, eqn.params["branches"]), key=lambda cost: cost.flops),
    "while": _while,
}
