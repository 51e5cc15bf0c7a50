"""Pallas kernels, by their author's `cost_estimate`.

A kernel's body does not give its work in general: it may loop to a bound that it reads, or run a pipeline of
its own. Splash attention has no estimate, but each step of its grid runs its body at most once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from remat.compat.jaxprs import inner_eqns
from remat.compat.kernels import is_splash
from remat.graph.primitives.prices import products
from remat.graph.primitives.prices.cost import Cost, elements, matmul_cost
from remat.graph.primitives.prices.guesses import guess, kernel_products

_MATRIX_INSTRUCTIONS = frozenset({"mma", "wgmma", "wgmma_ref", "tcgen05_mma", "matmul_push_rhs"})


def kernel(eqn: JaxprEqn, bodies: Sequence[Cost]) -> Cost:
    if eqn.params.get("cost_estimate") is not None:
        return _estimated(eqn)
    if is_splash(eqn):
        # The grid is as wide as the block mask's fullest row. Which blocks of other rows are skipped is data.
        grid = eqn.params["grid_mapping"].grid
        if all(isinstance(size, int) for size in grid):
            return bodies[0] * math.prod(grid)
    return guess(eqn)


def _estimated(eqn: JaxprEqn) -> Cost:
    """JAX scales the estimate under `vmap`. One of no FLOPs still pays for writing the results."""
    estimate = eqn.params["cost_estimate"]
    others = max(estimate.transcendentals, elements(eqn.outvars) - estimate.flops)
    return _arithmetic(eqn, estimate.flops) + Cost(others, collective_bytes=estimate.remote_bytes_transferred)


def _arithmetic(eqn: JaxprEqn, flops: int) -> Cost:
    """An estimate does not say what its FLOPs are. They are a matmul's if the body has one."""
    for inner in inner_eqns(eqn):
        name = inner.primitive.name
        if name == "dot_general":
            (number_format,) = products.dot(inner).matmul_flops_by_format
            return matmul_cost(flops, number_format)
        if name in _MATRIX_INSTRUCTIONS:
            return kernel_products(eqn, flops)
    return Cost(flops)
