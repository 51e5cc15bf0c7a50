"""Whether a backward rule is linear in its cotangents, as one that clips them is not.

A loop over tiles counts on that: it pulls zeros back through the rows that it repeats, pulls a cotangent back
in parts, and scales a gradient after making it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from remat.compat.jaxprs import scan_arity
from remat.graph.axes.kernels import cotangent_ports
from remat.graph.ir import Graph, Op, Value, body_of, flatten

# In other types, rounding or underflow would depend on the scale.
WIDE_RANGED = jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64, jnp.complex128

# Ops that are linear in all their inputs at once. Tiling also runs the first set after a loop.
LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate convert_element_type copy name neg pad reduce_sum reshape
    reshard select_n sharding_constraint slice squeeze stack sub transpose""".split()  # noqa: SIM905
)
_ALSO_LINEAR = frozenset(
    "complex conj cumsum fft imag pvary real reduce_window_sum rev split tile unstack".split()  # noqa: SIM905
)
# Ops that are linear in any one of the listed groups of inputs, while the others stay fixed.
_LINEAR_IN: dict[str, list[tuple[int, ...]]] = {
    **{name: [(0,), (1,)] for name in ("conv_general_dilated", "dot_general", "mul")},
    **{name: [(0,)] for name in ("div", "dynamic_slice", "select_and_gather_add", "select_and_scatter_add")},
    **{name: [(0, 2)] for name in ("scatter-add", "scatter-sub")},
    "dynamic_update_slice": [(0, 1)],
    "triangular_solve": [(1,)],
    "tridiagonal_solve": [(3,)],
}


class _Role(NamedTuple):
    """How a value depends on the sources. A zero is linear in them without being reached by them."""

    linear: bool = False
    reached: bool = False


def is_linear(
    graph: Graph, sources: Iterable[Value], results: Iterable[Value], types: Collection[Any] = WIDE_RANGED
) -> bool:
    """Whether `results` are proved linear in `sources`, by way of values of these types.

    A constant term is allowed only if it is zero.
    """
    roles = _roles(graph, dict.fromkeys(sources, _Role(linear=True, reached=True)), types)
    return all(roles.get(value, _Role()).linear for value in results)


def reached_from(graph: Graph, sources: Iterable[Value]) -> set[Value]:
    roles = _roles(graph, dict.fromkeys(sources, _Role(reached=True)), ())
    return {value for value, role in roles.items() if role.reached}


def _roles(graph: Graph, given: dict[Value, _Role], types: Collection[Any]) -> dict[Value, _Role]:
    roles = {value: _Role(linear=_is_scalar_zero(x)) for value, x in graph.constants.items()} | given
    for op in graph.ops:
        found = _of_results(op, [roles.get(value, _Role()) for value in op.inputs], types)
        for value, role in zip(op.outputs, found, strict=True):
            is_wide = hasattr(aval := graph.avals[value], "dtype") and aval.dtype in types
            roles[value] = role._replace(linear=role.linear and is_wide)
    return roles


def _of_results(op: Op, inputs: list[_Role], types: Collection[Any]) -> list[_Role]:
    if op.name == "checkpoint":
        return _of_body(flatten(body_of(op.eqn)), inputs, types)
    if op.name == "cond" and not inputs[0].reached:
        branches = [_of_body(flatten(branch), inputs[1:], types) for branch in op.params["branches"]]
        return list(map(_either, *branches))
    if op.name == "scan":
        (consts, carries), body = scan_arity(op.eqn), flatten(body_of(op.eqn))
        while True:
            results, before = _of_body(body, inputs, types), inputs[consts : consts + carries]
            if (after := list(map(_either, before, results))) == before:
                return [*after, *results[carries:]]
            inputs = [*inputs[:consts], *after, *inputs[consts + carries :]]
    linear = any(
        all(role.linear if port in group else not role.reached for port, role in enumerate(inputs))
        for group in _linear_groups(op)
        if group
    )
    return [_Role(linear, any(role.reached for role in inputs))] * len(op.outputs)


def _of_body(body: Graph, inputs: Sequence[_Role], types: Collection[Any]) -> list[_Role]:
    roles = _roles(body, dict(zip(body.inputs, inputs, strict=True)), types)
    return [roles[value] for value in body.outputs]


def _either(*roles: _Role) -> _Role:
    return _Role(all(role.linear for role in roles), any(role.reached for role in roles))


def _linear_groups(op: Op) -> Iterator[Collection[int]]:
    ports = range(len(op.inputs))
    if op.name in LINEAR or op.name in _ALSO_LINEAR:
        yield ports[1:] if op.name == "select_n" else ports
    elif op.name == "gather" and _fills_in_no_number(op):
        yield (0,)
    elif op.name == "scatter" and op.params["update_jaxpr"] is None:
        yield 0, 2
    elif op.name == "custom_linear_solve":
        sides, solver = ports[sum(op.params["const_lengths"]) :], flatten(op.params["jaxprs"].solve)
        if is_linear(solver, solver.inputs[-len(sides) :], solver.outputs):
            yield sides
    else:
        yield from _LINEAR_IN.get(op.name, [cotangent_ports(op)])


def _fills_in_no_number(gather: Op) -> bool:
    """Whether an index out of range adds no constant term. The default fill, NaN, only marks a mistake."""
    fill = gather.params["fill_value"]
    return gather.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or not fill or bool(fill != fill)


def _is_scalar_zero(constant: Any) -> bool:
    if isinstance(constant, jax.core.Tracer) or np.ndim(constant):
        return False
    return jnp.issubdtype(jnp.result_type(constant), jnp.number) and not constant
