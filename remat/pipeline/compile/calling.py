"""Calling a user's function, with what it asks to be given."""

from __future__ import annotations

from remat._types import Array, Function, PyTree
from remat.trees.calls import lift, parameters_of


def call_stateless(fun: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """`fun(*args, **kwargs)` with plain arrays in place of frozen ones. Raises if it changes module state."""
    call = lift(fun, args, kwargs)
    outputs = call.pure(*call.arrays)
    if call.mutates_state:
        raise ValueError(
            "The function mutates module state, such as batch statistics or a random stream's counter. "
            "A node, or the loss of a Pipeline, is stateless, so the change would be lost. Put the module in "
            "evaluation mode, draw random numbers from a `key` keyword, or make it a pipeline stage's params."
        )
    return call.result(outputs)


def key_for(fun: Function, key: Array | None) -> dict[str, Array]:
    """The keyword that passes `key` to `fun`, if `fun` has a parameter of that name."""
    if key is None and needs_key(fun):
        raise TypeError("The function needs a `key`, but the step has none. Pass key=jax.random.key(...).")
    return {"key": key} if key is not None and any(p.name == "key" for p in parameters_of(fun)) else {}


def needs_key(fun: Function) -> bool:
    return any(p.name == "key" and p.default is p.empty for p in parameters_of(fun))


def required_positions(fun: Function) -> int:
    """How many positional arguments `fun` needs, not counting a `key`."""
    return sum(
        p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.default is p.empty and p.name != "key"
        for p in parameters_of(fun)
    )
