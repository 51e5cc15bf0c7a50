"""The cost of cheap ops, by how many entries they touch, and of ops that only run their bodies."""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from remat.compat.bodies import named_solve_bodies
from remat.graph.primitives.prices.cost import Cost, CostRule, dtype, elements, shape


def free(eqn: JaxprEqn) -> Cost:
    return Cost()


def per_result(flops: int) -> CostRule:
    return lambda eqn: Cost(flops * elements(eqn.outvars))


random_words = per_result(60)  # the rounds of a hash
iterated = per_result(300)  # a few trips, each with some random words or transcendentals


def per_operand(eqn: JaxprEqn) -> Cost:
    return Cost(elements(eqn.invars))


def per_update(eqn: JaxprEqn) -> Cost:
    return Cost(elements(eqn.invars[1:2]))


def one_pass(eqn: JaxprEqn) -> Cost:
    return Cost(elements(eqn.invars) + elements(eqn.outvars))


def sort(eqn: JaxprEqn) -> Cost:
    longest = max(shape(eqn.invars[0]), default=1)
    return Cost(5 * elements(eqn.invars) * max(longest, 1).bit_length())


def search(eqn: JaxprEqn) -> Cost:
    return Cost(5 * elements(eqn.outvars) * max(shape(eqn.invars[0])).bit_length())


def collective(eqn: JaxprEqn) -> Cost:
    arrays = (var for var in eqn.outvars if hasattr(var.aval, "dtype"))
    return Cost(collective_bytes=sum(elements([var]) * dtype(var).itemsize for var in arrays))


def dearest_branch(eqn: JaxprEqn, bodies: Sequence[Cost]) -> Cost:
    return max(bodies, key=lambda cost: cost.flops)


def every_trip(eqn: JaxprEqn, bodies: Sequence[Cost]) -> Cost:
    length: int = eqn.params["length"]
    return bodies[0] * length


def one_trip(eqn: JaxprEqn, bodies: Sequence[Cost]) -> Cost:
    return sum(bodies, Cost(guessed=frozenset({"while"})))


def solver(eqn: JaxprEqn, bodies: Sequence[Cost]) -> Cost:
    """A solve's other bodies serve only its derivatives."""
    return bodies[list(named_solve_bodies(eqn)).index("solve")]
