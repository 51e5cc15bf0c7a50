"""The price of an op that says nothing about its work: an FFI call, a callback, an unknown primitive.

People write kernels for costly ops. A low guess would have the planner replay such a kernel before anything
else, while a high one only keeps a result that was cheap. So each element read or written is charged one FLOP
for each step along the op's longest axis. That is what self-attention costs, and more than any one matmul of
the same arrays. It counts as matmul work, so the op ends a fusion and runs at a matmul's rate.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from remat.compat.jaxprs import op_name
from remat.graph.primitives.prices.cost import Cost, dtype, elements, shape
from remat.graph.primitives.prices.formats import product_cost

# An accelerator does about this many FLOPs while it moves one element.
_LEAST_DEPTH = 1024
# A longer axis is likely a flattened batch or a vocabulary, and its square would swamp every other cost.
_MOST_DEPTH = 8192


def guess(eqn: JaxprEqn) -> Cost:
    mark = Cost(guessed=frozenset({op_name(eqn)}))
    atoms = [*eqn.invars, *eqn.outvars]
    if not eqn.outvars:
        return Cost(elements(atoms)) + mark  # such as a print, which leaves nothing to recompute
    longest = max((size for atom in atoms for size in shape(atom)), default=1)
    return kernel_products(eqn, elements(atoms) * min(max(longest, _LEAST_DEPTH), _MOST_DEPTH)) + mark


def kernel_products(eqn: JaxprEqn, flops: int) -> Cost:
    """`flops` of matmuls in the format of the op's largest float array, since small ones are often scales."""
    arrays = (atom for atom in (*eqn.invars, *eqn.outvars) if hasattr(atom.aval, "dtype"))
    floats = [atom for atom in arrays if jnp.issubdtype(dtype(atom), jnp.floating)]
    largest = max(floats, key=lambda atom: math.prod(shape(atom)), default=None)
    return product_cost(flops, (jnp.dtype("float32") if largest is None else dtype(largest),))
