"""The check that a function's slices make the result of the whole, for `chunked`.

It is the proof of `graph.microbatches`, but nothing may run after the slices except a sum or a join.

    sum(x @ w)     reduce="sum"    exact
    mean(x @ w)    reduce="sum"    refused, since each slice would divide by its own rows
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from remat._types import Array, Aval
from remat.compat.jaxprs import inner_eqns, inner_jaxprs, open_jaxpr
from remat.graph.ir import Graph, Value, flatten, is_inexact, is_plain_call
from remat.graph.microbatches import Claim, Refusal, prove
from remat.graph.toolkit import free_values, makers
from remat.loops.body import Arrays, LoopBody
from remat.trees.marks import is_key


def drawn_keys(
    whole: Graph, slices: Mapping[int, Graph], axes: Mapping[int, int], joined: Sequence[int] | None
) -> set[Value]:
    """Prove the slices right, or raise. Returns the keys that each slice must have its own of.

    `axes` has the sliced inputs by position. The results are `joined` along these axes, or else added.
    """
    sliced = {whole.inputs[position]: axis for position, axis in axes.items()}
    rows = next(whole.avals[value].shape[axis] for value, axis in sliced.items())
    if joined is None:
        kept = [p for p in range(len(whole.outputs)) if not _is_count({rows: whole, **slices}, p)]
        whole = replace(whole, outputs=tuple(whole.outputs[p] for p in kept))
        slices = {size: replace(g, outputs=tuple(g.outputs[p] for p in kept)) for size, g in slices.items()}
    traced = [value for value, constant in whole.constants.items() if isinstance(constant, jax.core.Tracer)]
    claim = Claim(
        rows=rows,
        axes=sliced,
        trained=[value for value in (*whole.inputs, *traced) if is_inexact(whole.avals[value])],
        keys=[
            v for v in (*whole.inputs, *whole.constants) if v not in sliced and _may_be_key(whole.avals[v])
        ],
        known=None,
        losses=len(whole.outputs),
        assumes=True,
        assumes_sums=joined is None,
        joined={} if joined is None else dict(zip(whole.outputs, joined, strict=True)),
    )
    proof = prove(whole, slices, claim)
    if refusal := proof if isinstance(proof, Refusal) else proof.swap_in_rows():
        raise refusal.error(part="slice", parts="slices", row="row")
    assert not isinstance(proof, Refusal)
    cuts = {report.value: report.cut for report in proof.reports}
    for position, value in enumerate(whole.outputs):
        if joined is None:
            if not proof.adds_up(value):
                raise _error(whole, value, "is not a plain sum over the rows, so reduce='sum' contradicts it")
        elif value in whole.inputs and value not in sliced:
            raise ValueError(
                "The function returns an argument that is not sliced, so joining the results would repeat it "
                "for each slice. Slice it with in_axes, or leave it out of the result."
            )
        elif (cut := cuts.get(value)) is None or (cut.axis, cut.outer) != (joined[position], 1):
            raise _error(whole, value, f"does not have the rows in order along axis {joined[position]}")
    return set(proof.drawn)


def hides_key(eqn: JaxprEqn) -> bool:
    """Whether this is a `jit` with a key among its own constants, which must be opened to fold that."""
    return is_plain_call(eqn) and any(map(_may_be_key, _inner_constants(eqn)))


def check_foldable(body: LoopBody, keys: Sequence[Array]) -> None:
    for op in body.graph.ops:
        if any(const is key for const in _inner_constants(op.eqn) for key in keys):
            raise ValueError(
                f"`{op.name}` at {op.source} holds a jitted function that closes over a key, which would "
                "draw the same random numbers in every slice. Pass the key to that function as an argument."
            )


def _inner_constants(eqn: JaxprEqn) -> Iterator[Array]:
    for each in (eqn, *inner_eqns(eqn)):
        for body in inner_jaxprs(each):
            yield from open_jaxpr(body)[2]


def with_folded_keys(body: LoopBody, own: Sequence[bool], size: int) -> LoopBody:
    """`body` with a last sliced array of positions, the first of which is folded into its `own` keys."""

    def folded(*arrays: Array) -> Arrays:
        consts = [_folded(x, arrays[-1][0]) if flag else x for x, flag in zip(arrays, own, strict=False)]
        return body.graph(*consts, *arrays[len(own) : -1])

    avals = [body.graph.avals[value] for value in body.graph.inputs]
    jaxpr = jax.make_jaxpr(folded)(*avals, jax.ShapeDtypeStruct((size,), jnp.uint32))
    return LoopBody(flatten(jaxpr, lambda _: False), 0, body.x_count + 1)


def _folded(keys: Array, number: Array) -> Array:
    if keys.ndim > (keys.dtype == jnp.uint32):
        return jax.vmap(_folded, (0, None))(keys, number)
    return jax.random.fold_in(keys, number)


def _may_be_key(aval: Aval | Array) -> bool:
    """Whether an array is random keys, or has the form of old-style ones."""
    if not hasattr(aval, "dtype") or isinstance(aval, jax.ref.AbstractRef):
        return False
    return is_key(aval) or (aval.dtype == jnp.uint32 and aval.shape[-1:] == (2,))


def _is_count(graphs: Mapping[int, Graph], position: int) -> bool:
    """Whether an output is a constant in proportion to the rows, as `x.size` is. That adds up too."""
    rates = []
    for rows, graph in graphs.items():
        value = graph.outputs[position]
        ops = makers(graph.ops, [value])
        read = [graph.constants.get(v) for v in (free_values(ops) if ops else [value])]
        is_known = all(x is not None and not isinstance(x, jax.core.Tracer) for x in read)
        if graph.avals[value].shape or len(ops) > 4 or not is_known:
            return False
        with jax.ensure_compile_time_eval():
            (count,) = replace(graph, inputs=(), outputs=(value,), ops=ops)()
        rates.append(np.asarray(count, complex) / rows)
    return bool(np.allclose(rates, rates[0], rtol=1e-6, atol=0))


def _error(whole: Graph, value: Value, problem: str) -> ValueError:
    op = whole.producers.get(value)
    where = f"The result of `{op.name}` at {op.source}" if op else "A result"
    return ValueError(
        f"{where} {problem}, and running in slices would change it. Return a sum, or an entry for each row "
        "along out_axes, and do the rest outside chunked; or pass exact=False to compute each slice as if it "
        "stood alone."
    )
