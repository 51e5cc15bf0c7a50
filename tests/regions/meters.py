"""What a gradient keeps and what it runs."""

import collections

import jax

from remat.compat.jaxprs import inner_jaxprs, op_name
from remat.graph.cpu import unfenced


def live_jaxpr(fun, *args):
    return jax.interpreters.partial_eval.dce_jaxpr(_open(jax.make_jaxpr(fun)(*args)), True)[0]


def _open(closed):
    jaxpr = closed.jaxpr
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]) if closed.consts else jaxpr


def runs(fun, *args, argnums=0):
    """How often each op appears in the gradient, counting one branch of each fence."""

    def count(jaxpr):
        found = collections.Counter()
        for eqn in jaxpr.eqns:
            found[op_name(eqn)] += 1
            for inner in inner_jaxprs(eqn) if unfenced(eqn) is None else [unfenced(eqn)]:
                found += count(inner)
        return found

    return count(live_jaxpr(jax.value_and_grad(fun, argnums), *args))


def kept(fun, *args):
    """The shapes of the residuals that are not arguments, sorted."""
    residuals = jax.tree.leaves(jax.vjp(fun, *args)[1])
    given = {id(leaf) for leaf in jax.tree.leaves(args)}
    return sorted(r.shape for r in residuals if id(r) not in given and getattr(r, "shape", ()))
