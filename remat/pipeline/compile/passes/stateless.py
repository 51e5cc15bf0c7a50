"""Calling a user's function where no module state can be carried."""

from __future__ import annotations

from remat._types import Function, PyTree
from remat.trees.calls import lift


def call_stateless(fun: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """`fun(*args, **kwargs)` with plain arrays in place of frozen ones. Raises if it changes module state."""
    call = lift(fun, args, kwargs)
    outputs = call.pure(*call.arrays)
    if call.mutates_state:
        raise ValueError(
            "The function mutates module state, such as batch statistics or a random stream's counter. "
            "Nodes and pipeline stages are stateless, so the change would be lost. Put the module in "
            "evaluation mode, or draw random numbers from a `key` keyword."
        )
    return call.result(outputs)
