"""The largest trace that remat analyses. A larger one is refused at once, rather than after minutes."""

from __future__ import annotations

import itertools

from jax.extend.core import Jaxpr

from remat.compat.jaxprs import all_eqns

MOST_OPS = 250_000


def check_op_count(jaxpr: Jaxpr) -> None:
    """Calls are shared, so a small jaxpr can flatten to billions of ops. Counting stops at the limit."""
    if next(itertools.islice(all_eqns(jaxpr), MOST_OPS, None), None) is not None:
        raise ValueError(
            f"The function traces to more than {MOST_OPS:,} ops, which is the most that remat analyses. "
            "Write its repeated layers or steps with lax.scan, whose body counts once."
        )
