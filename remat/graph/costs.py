"""How much arithmetic an op does, with loops counted per trip.

Cheap ops are priced here by their kind, and the rest by the formulas in `remat.graph.prices`. An op with no
rule costs what its bodies do. One with no bodies either gets a high guess, which shows in `Cost.guessed`.
"""

from __future__ import annotations

from typing import Any

from jax.extend.core import JaxprEqn

from remat.compat.jaxprs import op_name
from remat.graph import kinds
from remat.graph.ir import Graph, Op, aval_bytes, inner_jaxprs
from remat.graph.prices import attention, linalg, pallas, products
from remat.graph.prices.cost import Cost, Rule, elements, shape
from remat.graph.prices.guesses import guess

__all__ = ["Cost", "cost_of", "eqn_cost", "jaxpr_cost"]

_ROUNDS_PER_RANDOM_WORD = 60
_FLOPS_PER_ITERATED_ELEMENT = 300  # a few trips, each with some random words or transcendentals
_FREE = Cost()


def cost_of(graph: Graph, op: Op) -> Cost:
    """The cost of running one op of `graph` once."""
    return eqn_cost(op.eqn)


def jaxpr_cost(jaxpr: Any) -> Cost:
    return sum(map(eqn_cost, jaxpr.eqns), _FREE)


def eqn_cost(eqn: JaxprEqn) -> Cost:
    if rule := _COST_RULES.get(op_name(eqn)):
        return rule(eqn)
    if bodies := list(inner_jaxprs(eqn)):
        return sum(map(jaxpr_cost, bodies), _FREE)
    return guess(eqn)


def _per_result(flops: int) -> Rule:
    return lambda eqn: Cost(flops * elements(eqn.outvars))


def _sort(eqn: JaxprEqn) -> Cost:
    longest = max(shape(eqn.invars[0]), default=1)
    return Cost(5 * elements(eqn.invars) * max(longest, 1).bit_length())


def _search(eqn: JaxprEqn) -> Cost:
    return Cost(5 * elements(eqn.outvars) * max(shape(eqn.invars[0])).bit_length())


def _collective(eqn: JaxprEqn) -> Cost:
    return Cost(collective_bytes=sum(aval_bytes(var.aval) for var in eqn.outvars))


def _while(eqn: JaxprEqn) -> Cost:
    one_trip = sum(map(jaxpr_cost, inner_jaxprs(eqn)), _FREE)
    return one_trip + Cost(guessed=frozenset({"while"}))


_COST_RULES: dict[str, Rule] = {
    **dict.fromkeys(kinds.ALIASES | kinds.MOVES | kinds.ROUTES | kinds.BOOKKEEPING, lambda eqn: _FREE),
    **dict.fromkeys(kinds.ARITHMETIC | kinds.TRANSCENDENTALS | kinds.INDEXING, _per_result(1)),
    **dict.fromkeys(kinds.REDUCTIONS, lambda eqn: Cost(elements(eqn.invars))),
    **dict.fromkeys(kinds.SINGLE_PASSES, lambda eqn: Cost(elements(eqn.invars) + elements(eqn.outvars))),
    **dict.fromkeys(kinds.RANDOM, _per_result(_ROUNDS_PER_RANDOM_WORD)),
    **dict.fromkeys(kinds.ITERATED, _per_result(_FLOPS_PER_ITERATED_ELEMENT)),
    **dict.fromkeys(kinds.SORTS, _sort),
    **dict.fromkeys(kinds.COLLECTIVES | kinds.OTHER_COLLECTIVES, _collective),
    **dict.fromkeys(kinds.PALLAS_CALLS, lambda eqn: pallas.kernel_cost(eqn, jaxpr_cost)),
    **dict.fromkeys(("dynamic_update_slice", "remat_store"), lambda eqn: Cost(elements(eqn.invars[1:2]))),
    **products.RULES,
    **attention.RULES,
    **linalg.RULES,
    "SearchSorted": _search,
    # Its other bodies serve only its derivatives.
    "custom_linear_solve": lambda eqn: jaxpr_cost(eqn.params["jaxprs"].solve),
    "scan": lambda eqn: jaxpr_cost(eqn.params["jaxpr"]) * eqn.params["length"],
    "cond": lambda eqn: max(map(jaxpr_cost, eqn.params["branches"]), key=lambda cost: cost.flops),
    "while": _while,
}
