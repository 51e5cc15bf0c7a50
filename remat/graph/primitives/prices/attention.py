"""cuDNN's fused attention, by the query-key pairs that its mask leaves.

The forward pass takes two products for each pair, `Q K` and `P V`. The backward pass takes five: `Q K` again,
and the gradients of `P`, `V`, `Q` and `K`. Padding and mask arrays are data, so they count as unmasked.
"""

from __future__ import annotations

import functools
import math

from jax.extend.core import JaxprEqn

from remat.compat.kernels import CUDNN_HEADS_FIRST, CUDNN_PAGE_TABLES
from remat.graph.primitives.prices.cost import Cost, dtype, shape
from remat.graph.primitives.prices.formats import product_cost

_FLOPS_PER_SCORE = 5  # the softmax: a scale, a maximum, a difference, an exponential and a sum


def _attention(eqn: JaxprEqn, *, key_products: int, value_products: int) -> Cost:
    query, key, value = map(shape, eqn.invars[:3])
    time, heads = (-2, -3) if eqn.params["layout"] == CUDNN_HEADS_FIRST else (-3, -2)
    # Heads that share their keys still each do their own products.
    scores = math.prod(query[:-3]) * query[heads] * _pairs(eqn, query[time], key[time] * _pages(eqn))
    flops = 2 * scores * (key_products * query[-1] + value_products * value[-1])
    return product_cost(flops, (dtype(eqn.invars[0]),)) + Cost(_FLOPS_PER_SCORE * scores)


def _pages(eqn: JaxprEqn) -> int:
    """In paged attention, the keys' time axis is one page long."""
    table = shape(eqn.invars[CUDNN_PAGE_TABLES.start]) if "mask_type" in eqn.params else ()
    return table[-2] if len(table) >= 4 else 1


def _pairs(eqn: JaxprEqn, queries: int, keys: int) -> int:
    params = eqn.params
    if window := params.get("sliding_window_length"):
        return _triangle(queries, keys) - _triangle(max(queries - window, 0), keys)
    is_causal = "CAUSAL" in params["mask_type"].name if "mask_type" in params else params["use_causal_mask"]
    return _triangle(queries, keys) if is_causal else queries * keys


def _triangle(queries: int, keys: int) -> int:
    """The pairs whose key is no later than their query.

    >>> _triangle(4, 4), _triangle(4, 2)
    (10, 7)
    """
    side = min(queries, keys)
    return side * (side + 1) // 2 + (queries - side) * keys


forward = functools.partial(_attention, key_products=1, value_products=1)
backward = functools.partial(_attention, key_products=3, value_products=2)
