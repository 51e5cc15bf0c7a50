"""Naming an op's results so that a checkpoint which saves the name runs the op once.

A plain `checkpoint_name(exp(x))` is not enough. The derivative of `exp` reads the result from before
the name, so the checkpoint keeps the named copy and still runs `exp` again.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from remat.compat.versions import names_in_rules_are_saved
from remat.graph.derivatives import asks_what_varies
from remat.graph.ir import Env, Graph, Op, Value, flatten, run
from remat.graph.linearity import is_multilinear_op
from remat.graph.primitives import Derivative, Kind
from remat.graph.toolkit import (
    free_values,
)

Labels: TypeAlias = Sequence[str | None]


def bind_saved(op: Op, operands: Sequence[Any], label: str | Labels, *, residuals: bool = True) -> list[Any]:
    """Apply `op` and name its results, in such a way that its derivative reads the named ones.

    `label` is one for all the results, or a label or None for each. With `residuals`, whatever else
    the derivative takes from the op's own work is named too, such as the row sums of a fused
    attention. Under `JAX_REMAT3=1` those are always recomputed.
    """
    labels = [label] * len(op.outputs) if isinstance(label, str) else label
    # A replayed operand may be rounded otherwise than the one that made a saved maximum, and match nothing.
    reads_no_saved_result = is_multilinear_op(op) or op.traits.derivative is not Derivative.UNKNOWN
    if reads_no_saved_result or op.has_side_effects or not is_differentiable(op):
        return kept(op, op.bind(*operands), labels)
    if residuals and names_in_rules_are_saved() and _has_other_residuals(op, operands):
        return _named_in_rule(op, operands, labels)
    return _read_by_rule(op, operands, kept(op, op.bind(*operands), labels))


def named(op: Op, results: Sequence[Any], labels: Labels) -> list[Any]:
    """Each of `results` under its label, if it has one."""
    with op.located():
        return [
            checkpoint_name(x, label) if label is not None and isinstance(x, jax.Array) else x
            for x, label in zip(results, labels, strict=True)
        ]


def kept(op: Op, results: Sequence[Any], labels: Labels) -> list[Any]:
    """`named`, but a complex result is named in its two parts, because JAX fails to save it whole."""

    def keep(x: Any, label: str | None) -> Any:
        if label is None or not is_complex(x):
            return named(op, [x], [label])[0]
        return jax.lax.complex(*named(op, [x.real, x.imag], [label, label]))

    return [keep(x, label) for x, label in zip(results, labels, strict=True)]


def is_complex(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.complexfloating)


def is_differentiable(op: Op) -> bool:
    """Whether `op` takes a floating operand to a floating result."""
    return _has_inexact(op.eqn.invars) and _has_inexact(op.eqn.outvars)


def _has_other_residuals(op: Op, operands: Sequence[Any]) -> bool:
    """Whether the op's derivative reads something that the op computes but does not return."""
    if op.is_a(Kind.FUSIBLE | Kind.REDUCTION):
        return False
    if asks_what_varies(op):  # Which operands are perturbed is not known yet, and the rule may depend on it.
        return True
    try:
        graph, _ = _derivative(op, operands, operands)
    except Exception:  # The op need not be differentiable. If it must be, JAX will say so.
        return False
    results = graph.outputs[: len(op.outputs)]
    return not _shared(graph, _ancestors(graph, results)) <= set(results)


def _named_in_rule(op: Op, operands: Sequence[Any], labels: Labels) -> list[Any]:
    """The op, with a derivative rule that names its results and residuals as it computes them."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        graph, env = _derivative(op, primals, tangents)
        results = graph.outputs[: len(op.outputs)]
        own = _ancestors(graph, results)
        pending: dict[Value, str | None] = dict.fromkeys(_shared(graph, own), next(filter(None, labels)))
        pending.update(zip(results, labels, strict=True))
        for step in graph.ops:
            values = step.bind(*(env[value] for value in step.inputs))
            if step in own:
                values = kept(op, values, [pending.pop(value, None) for value in step.outputs])
            env.update(zip(step.outputs, values, strict=True))
        outputs = kept(op, [env[value] for value in results], [pending.get(value) for value in results])
        return outputs, _tangents(graph, env, outputs, len(primals))

    saved = jax.custom_jvp(lambda *xs: kept(op, op.bind(*xs), labels))
    saved.defjvp(rule, symbolic_zeros=True)
    return list(saved(*operands))


def _read_by_rule(op: Op, operands: Sequence[Any], results: list[Any]) -> list[Any]:
    """`results`, with the op's derivative computed from them. Their own serves only at higher orders."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        (inputs, outputs), (input_tangents, _) = primals, tangents
        graph, env = _derivative(op, inputs, input_tangents)
        given = dict(zip(graph.outputs, outputs, strict=False))
        env = given | env
        needed = _ancestors(graph, graph.outputs, given)
        run((step for step in graph.ops if step in needed), env)
        return outputs, _tangents(graph, env, outputs, len(inputs))

    attached = jax.custom_jvp(lambda _, outputs: outputs)
    attached.defjvp(rule, symbolic_zeros=True)
    return list(attached(list(operands), results))


def _derivative(op: Op, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Graph, Env]:
    """The op's results and then its floating results' tangents, as a graph with its inputs filled in."""
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero) and _is_inexact(t)]

    def linearized(xs: Sequence[Any], dots: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        def of_moving(*moved: Any) -> list[Any]:
            return op.bind(*(dict(enumerate(xs)) | dict(zip(moving, moved, strict=True))).values())

        outputs, linear = jax.linearize(of_moving, *(xs[i] for i in moving))
        return outputs, [t for t in linear(*dots) if _is_inexact(t)]

    dots = [tangents[i] for i in moving]
    graph = flatten(jax.make_jaxpr(linearized)(primals, dots))
    return graph, graph.environment([*primals, *dots])


def _tangents(graph: Graph, env: Env, outputs: Sequence[Any], primal_count: int) -> list[Any]:
    """One tangent for each output. Zeros stay symbolic, or a later `0 * inf` could make a NaN."""
    moving = set(graph.inputs[primal_count:])
    for op in graph.ops:
        if not moving.isdisjoint(op.inputs):
            moving.update(op.outputs)
    values = iter(graph.outputs[len(outputs) :])
    found = [next(values) if _is_inexact(output) else -1 for output in outputs]
    return [
        env[value] if value in moving else zero_from_primal(output, symbolic_zeros=True)
        for value, output in zip(found, outputs, strict=True)
    ]


def _ancestors(graph: Graph, wanted: Collection[Value], given: Collection[Value] = ()) -> set[Op]:
    live, found = set(wanted), set()
    for op in reversed(graph.ops):
        if any(value in live and value not in given for value in op.outputs):
            found.add(op)
            live.update(op.inputs)
    return found


def _shared(graph: Graph, own: set[Op]) -> set[Value]:
    """What the ops in `own` compute and the others read."""
    made = {value for op in own for value in op.outputs}
    return made.intersection(free_values(op for op in graph.ops if op not in own))


def _has_inexact(atoms: Sequence[Any]) -> bool:
    return any(hasattr(atom.aval, "dtype") and _is_inexact(atom.aval) for atom in atoms)


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype if hasattr(array, "dtype") else type(array), jnp.inexact))
