"""Fingerprints of traced programs that are the same in every process.

They cover ops, types and wiring, which decide memory. They leave out the values of constants, which do not.

>>> def of(fun):
...     return digest(flatten(jax.make_jaxpr(fun)(1.0)))
>>> of(lambda x: x * 2) == of(lambda y: y * 3), of(lambda x: x * 2) == of(lambda x: x + 2)
(True, False)
"""

from __future__ import annotations

import enum
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

from remat._types import Array, Aval
from remat.compat.bodies import scan_arity
from remat.compat.jaxprs import UNSTABLE_PARAMS, all_eqns, inner_jaxprs
from remat.graph.ir import Graph, Op, Value, flatten

# Other ops get their shardings from the arguments, which are no part of a program.
_PLACING_OPS = frozenset({"sharding_constraint", "reshard", "shard_map", "jit"})


def type_text(aval: Aval | jax.ShapeDtypeStruct) -> str:
    """A type as in `float32[8,64]`."""
    return f"{aval.dtype}[{','.join(map(str, aval.shape))}]" if hasattr(aval, "dtype") else "token"


def outline(graph: Graph, op: Op) -> str:
    """An op as people can compare it: `tanh -> float32[8,64]`."""
    return f"{op.name} -> {', '.join(type_text(graph.avals[value]) for value in op.outputs)}"


def signature(graph: Graph, op: Op) -> str:
    """Everything about an op but its place in the graph."""
    operands = [type_text(graph.avals[value]) for value in op.inputs]
    placing = op.name in _PLACING_OPS
    params = {
        key: _text(param, placing) for key, param in sorted(op.params.items()) if key not in UNSTABLE_PARAMS
    }
    bodies = [digest(flatten(body)) for body in inner_jaxprs(op.eqn)]
    arity = scan_arity(op.eqn) if op.name == "scan" else ()
    shown = {key: text for key, text in params.items() if text}
    return repr((outline(graph, op), operands, shown, bodies, arity))


def digest(graph: Graph, extra: object = None) -> str:
    numbers: dict[Value, int] = {value: number for number, value in enumerate(graph.inputs)}
    state = hashlib.sha256(repr([type_text(graph.avals[value]) for value in graph.inputs]).encode())
    for op in graph.ops:
        state.update(f"{signature(graph, op)}{[numbers.get(value) for value in op.inputs]}".encode())
        for value in op.outputs:
            numbers[value] = len(numbers)
    state.update(repr(([numbers.get(value) for value in graph.outputs], extra)).encode())
    return state.hexdigest()


def is_same_trace(first: Jaxpr, second: Jaxpr) -> bool:
    """Whether two traces have the same ops and constants."""

    def constants(jaxpr: Jaxpr) -> list[Array]:
        atoms = (atom for eqn in all_eqns(jaxpr) for atom in eqn.invars)
        return [*jaxpr.consts, *(atom.val for atom in atoms if isinstance(atom, Literal))]

    def is_same(x: Array, y: Array) -> bool:
        if x is y or isinstance(x, jax.core.Tracer) or isinstance(y, jax.core.Tracer):
            return x is y
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                x, y = jax.random.key_data(x), jax.random.key_data(y)
        return np.asarray(x).tobytes() == np.asarray(y).tobytes()

    pairs = zip(constants(first), constants(second), strict=False)
    return digest(flatten(first)) == digest(flatten(second)) and all(is_same(*pair) for pair in pairs)


def _text(param: object, shardings: bool) -> str:
    """A parameter's plain data. Objects such as functions have no stable spelling, and give none."""
    if isinstance(param, tuple | list):
        parts = [_text(part, shardings) for part in param]
        return f"({','.join(parts)})" if any(parts) else ""
    if isinstance(param, enum.Enum):
        return param.name
    if isinstance(param, jax.NamedSharding):
        param = param.spec
    if isinstance(param, jax.P) and shardings:
        return repr(param.partitions) if any(param.partitions) else ""
    return str(param) if isinstance(param, int | float | str | np.dtype | np.integer) else ""
