"""Which results of a function are its own arguments, handed back.

NNX's transforms return every variable that they were given, changed or not. So a `Param` that went through
`nnx.remat` or `nnx.scan` holds a new array, and only the ops tell whether it has a new value.
"""

from __future__ import annotations

from typing import NamedTuple

from remat.graph.ir import Graph, Op, flatten, is_call_or_checkpoint
from remat.graph.toolkit import bodies_of

_IDENTITIES = frozenset({"stop_gradient", "copy", "sharding_constraint", "reshard", "name"})
_TRANSPARENT = frozenset({"jit", "cond", "scan", "while", "custom_jvp_call", "custom_vjp_call"})


class _Source(NamedTuple):
    """An input by its position, with its axes in this order."""

    position: int
    axes: tuple[int, ...]


def forwarded(graph: Graph) -> list[int | None]:
    """For each output, the position of the input that it is proved to equal.

    >>> import jax, jax.numpy as jnp
    >>> f = jax.checkpoint(lambda x, y: (y.T.T, y.T, 2 * x))
    >>> forwarded(flatten(jax.make_jaxpr(f)(1.0, jnp.eye(2))))
    [1, None, None]
    """

    def whole(position: int, value: int) -> _Source:
        return _Source(position, tuple(range(len(getattr(graph.avals[value], "shape", ())))))

    sources = {value: whole(position, value) for position, value in enumerate(graph.inputs)}
    for op in graph.ops:
        for value, port in zip(op.outputs, _operands_returned(op), strict=True):
            if port is not None and (source := sources.get(op.inputs[port])):
                order = op.params["permutation"] if op.name == "transpose" else range(len(source.axes))
                sources[value] = _Source(source.position, tuple(source.axes[axis] for axis in order))
    found = [(value, sources.get(value)) for value in graph.outputs]
    return [s.position if s and s == whole(s.position, value) else None for value, s in found]


def _operands_returned(op: Op) -> list[int | None]:
    if op.name in _IDENTITIES or op.name == "transpose":
        return [0]
    is_open = op.name in _TRANSPARENT or is_call_or_checkpoint(op.eqn)
    seen: dict[int, set[int | None]] = {}  # By the result's port, what each body returns there.
    for body in bodies_of(op) if is_open else ():
        for result, position in zip(body.outputs, forwarded(flatten(body.jaxpr)), strict=True):
            port = None if position is None else body.inputs[position]
            # A carry must stay in its own place, and only a slice of what is scanned stacks up to the whole.
            holds = body.carries.get(result, port) == port and (result in body.stacked) == (
                port in body.stacked
            )
            seen.setdefault(result, set()).add(port if holds else None)
    ports = (seen.get(len(op.inputs) + index, set()) for index in range(len(op.outputs)))
    return [each.pop() if len(each) == 1 else None for each in ports]
