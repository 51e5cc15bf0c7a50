"""How much arithmetic an op does, with loops counted per trip.

>>> import jax
>>> jaxpr_cost(jax.make_jaxpr(lambda x: jax.numpy.tanh(x @ x))(jax.numpy.ones((4, 4)))).flops
144

An op with no rule in the table costs what its bodies do. One with no bodies either gets a high guess, which
shows in `Cost.guessed`.
"""

from __future__ import annotations

from jax.extend.core import Jaxpr, JaxprEqn

from remat.compat.jaxprs import inner_jaxprs
from remat.graph.primitives import traits_of
from remat.graph.primitives.prices.cost import Cost
from remat.graph.primitives.prices.guesses import guess


def jaxpr_cost(jaxpr: Jaxpr) -> Cost:
    return sum(map(eqn_cost, jaxpr.eqns), Cost())


def eqn_cost(eqn: JaxprEqn) -> Cost:
    if (traits := traits_of(eqn)).cost:
        return traits.cost(eqn)
    bodies = list(map(jaxpr_cost, inner_jaxprs(eqn)))
    if traits.cost_of_bodies:
        return traits.cost_of_bodies(eqn, bodies)
    return sum(bodies, Cost()) if bodies else guess(eqn)
