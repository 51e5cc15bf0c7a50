"""Derivative rules as graphs, and whether a backward rule may be given its cotangent in parts."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from remat.compat.bodies import ports_of
from remat.compat.jaxprs import inner_eqns, op_name
from remat.graph.derivatives import traced_rule
from remat.graph.ir import Graph, Op, flatten, is_inexact
from remat.graph.linearity import WIDE_RANGED, is_linear
from remat.graph.toolkit import bodies_of, pruned

# A rule may call its own function, so there is no last derivative to prove.
ORDERS_PROVED_AHEAD = 2


def float_ports(op: Op) -> tuple[list[int], list[int]]:
    """The inputs and the outputs that have derivatives."""
    inputs, outputs = ([port for port in ports if is_inexact(op.avals[port])] for ports in ports_of(op.eqn))
    return inputs, outputs


def rule_graph(op: Op) -> Graph | None:
    """`traced_rule` for all the floats, if that can stand in for the rule.

    A `custom_vjp`'s first operands are what it closes over, and those get no cotangent.
    """
    # Such a rule is told which inputs vary, which only the real derivative knows. Asked with other flags, it
    # may raise or answer differently, so it is not asked.
    if op.params.get("symbolic_zeros"):
        return None
    floats, _ = float_ports(op)
    for closed_over in range(len(floats) or 1):  # After a `vmap`, only the error tells how many there are.
        try:
            graph = pruned(flatten(traced_rule(op, floats[closed_over:]).jaxpr))
        except Exception as error:  # The user's rule may raise anything; what cannot be traced is not proved.
            if type(error).__name__ == "CustomVJPException" and op.name == "custom_vjp_call":
                continue
            return None
        has_tracer = any(isinstance(constant, jax.core.Tracer) for constant in graph.constants.values())
        return None if has_tracer or any(step.has_side_effects for step in graph.ops) else graph
    return None


def is_linear_rule(op: Op, rule: Graph) -> bool:
    """Whether the backward rule of a `custom_vjp` is linear in the cotangents."""
    half = np.dtype(jnp.float16)
    # A function that takes or gives float16 rounds its cotangents in any case, and tiling checks for that.
    types = WIDE_RANGED + (half,) * any(getattr(aval, "dtype", None) == half for aval in op.avals)
    return is_linear(rule, rule.inputs[len(op.inputs) :], rule.outputs[len(op.outputs) :], types)


def is_additive(op: Op, orders: int = ORDERS_PROVED_AHEAD) -> bool:
    """Whether each `custom_vjp` in `op` has a linear rule, so that every tile may run all of `op`."""
    if not orders or all(op_name(eqn) != "custom_vjp_call" for eqn in (op.eqn, *inner_eqns(op.eqn))):
        return True
    if op.name != "custom_vjp_call":
        return all(is_additive(each, orders) for body in bodies_of(op) for each in flatten(body.jaxpr).ops)
    rule = rule_graph(op)
    return rule is not None and is_linear_rule(op, rule) and all(is_additive(o, orders - 1) for o in rule.ops)
