"""Naming an op's results so that a checkpoint which saves the name runs the op once.

A plain `checkpoint_name(exp(x))` is not enough. The derivative of `exp` reads the result from before
the name, so the checkpoint keeps the named copy and still runs `exp` again. So a `custom_jvp` computes the
derivative from the named copy:

    y = name(exp(x))    dy = y * dx        and not        e = exp(x)    y = name(e)    dy = e * dx
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from remat._types import Array, Aval
from remat.compat.hijax import skipping_zero_cotangents
from remat.compat.versions import names_in_rules_are_saved
from remat.graph.derivatives import asks_what_varies
from remat.graph.ir import Env, Graph, Op, Value, flatten, is_inexact, run
from remat.graph.linearity import is_multilinear_op
from remat.graph.primitives import Derivative, Kind
from remat.graph.toolkit import free_values, makers, of_some, reached

Labels: TypeAlias = Sequence[str | None]


def bind_saved(
    op: Op, operands: Sequence[Array], label: str | Labels, *, residuals: bool = True
) -> list[Array]:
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
    results = replace(op, eqn=skipping_zero_cotangents(op.eqn)).bind(*operands)
    return _read_by_rule(op, operands, kept(op, results, labels))


def named(op: Op, results: Sequence[Array], labels: Labels) -> list[Array]:
    """Each of `results` under its label, if it has one."""
    with op.located():
        return [
            checkpoint_name(x, label) if label is not None and isinstance(x, jax.Array) else x
            for x, label in zip(results, labels, strict=True)
        ]


def kept(op: Op, results: Sequence[Array], labels: Labels) -> list[Array]:
    """`named`, but a complex result is named in its two parts, because JAX fails to save it whole."""

    def keep(x: Array, label: str | None) -> Array:
        if label is None or not is_complex(x):
            return named(op, [x], [label])[0]
        return jax.lax.complex(*named(op, [x.real, x.imag], [label, label]))

    return [keep(x, label) for x, label in zip(results, labels, strict=True)]


def is_complex(array: Array | Aval) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.complexfloating)


def is_differentiable(op: Op) -> bool:
    """Whether `op` takes a floating operand to a floating result."""
    floats = [*map(is_inexact, op.avals)]
    return any(floats[: len(op.inputs)]) and any(floats[len(op.inputs) :])


def _has_other_residuals(op: Op, operands: Sequence[Array]) -> bool:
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
    return not _shared(graph, makers(graph.ops, results)) <= set(results)


def _named_in_rule(op: Op, operands: Sequence[Array], labels: Labels) -> list[Array]:
    """The op, with a derivative rule that names its results and residuals as it computes them."""

    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        graph, env = _derivative(op, primals, tangents)
        results = graph.outputs[: len(op.outputs)]
        shared = _shared(graph, makers(graph.ops, results))
        pending: dict[Value, str | None] = dict.fromkeys(shared, next(filter(None, labels)))
        pending.update(zip(results, labels, strict=True))

        def apply(step: Op, operands: list[Array]) -> list[Array]:
            return kept(op, step.bind(*operands), [pending.pop(value, None) for value in step.outputs])

        run(graph.ops, env, apply)
        outputs = kept(op, [env[value] for value in results], [pending.get(value) for value in results])
        return outputs, _tangents(graph, env, outputs, len(primals))

    saved = jax.custom_jvp(lambda *xs: kept(op, op.bind(*xs), labels))
    saved.defjvp(rule, symbolic_zeros=True)
    return list(saved(*operands))


def _read_by_rule(op: Op, operands: Sequence[Array], results: list[Array]) -> list[Array]:
    """`results`, with the op's derivative computed from them. Their own serves only at higher orders."""

    def rule(
        primals: Sequence[list[Array]], tangents: Sequence[list[Array]]
    ) -> tuple[list[Array], list[Array]]:
        (inputs, outputs), (input_tangents, _) = primals, tangents
        graph, env = _derivative(op, inputs, input_tangents)
        given = dict(zip(graph.outputs, outputs, strict=False))
        run(makers(graph.ops, graph.outputs, given), env := given | env)
        return outputs, _tangents(graph, env, outputs, len(inputs))

    attached = jax.custom_jvp(lambda _, outputs: outputs)
    attached.defjvp(rule, symbolic_zeros=True)
    return list(attached(list(operands), results))


def _derivative(op: Op, primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Graph, Env]:
    """The op's results and then its floating results' tangents, as a graph with its inputs filled in."""
    moving = [
        i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero) and is_inexact(jax.typeof(t))
    ]

    def linearized(xs: Sequence[Array], dots: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        outputs, linear = jax.linearize(of_some(op.bind, xs, moving), *(xs[i] for i in moving))
        return outputs, [t for t in linear(*dots) if is_inexact(jax.typeof(t))]

    dots = [tangents[i] for i in moving]
    graph = flatten(jax.make_jaxpr(linearized)(primals, dots))
    return graph, graph.environment([*primals, *dots])


def _tangents(graph: Graph, env: Env, outputs: Sequence[Array], primal_count: int) -> list[Array]:
    """One tangent for each output. Zeros stay symbolic, or a later `0 * inf` could make a NaN."""
    moving = reached(graph.ops, graph.inputs[primal_count:])
    values = iter(graph.outputs[len(outputs) :])
    found = [next(values) if is_inexact(jax.typeof(output)) else -1 for output in outputs]
    return [
        env[value] if value in moving else zero_from_primal(output, symbolic_zeros=True)
        for value, output in zip(found, outputs, strict=True)
    ]


def _shared(graph: Graph, own: Collection[Op]) -> set[Value]:
    """What the ops in `own` compute and the others read."""
    made = {value for op in own for value in op.outputs}
    return made.intersection(free_values(op for op in graph.ops if made.isdisjoint(op.outputs)))
