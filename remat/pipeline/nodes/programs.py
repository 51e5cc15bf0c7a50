"""The two compiled programs behind the nodes of one function.

The forward program returns its trace as a static value, beside its arrays. The backward program is keyed by
that trace, so the function is traced and differentiated once per shape.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from remat._types import Array, Function, PyTree
from remat.graph.ir import Env, run
from remat.pipeline.compile.calling import call_stateless
from remat.pipeline.compile.passes import Passes, differentiate, run_with_zeros
from remat.pipeline.compile.stages import Tree, flattened
from remat.placement import jit
from remat.trees.copies import map_arrays
from remat.trees.marks import is_inexact
from remat.trees.partition import Static, Whole, partition
from remat.trees.ties import tied


@jax.tree_util.register_static
@dataclass(frozen=True)
class NodeSignature:
    """All of a call but its arrays."""

    shared: Static
    own: Static
    wanted: tuple[bool, ...]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class NodeTrace:
    passes: Passes
    result: Tree


class NodePrograms:
    """The compile guards of one function, which last as long as any node of that function does."""

    _alive: ClassVar[weakref.WeakValueDictionary[Static, NodePrograms]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        # JAX's caches last as long as the function that they traced, so each guard gets its own.
        self.forward = jit(functools.partial(_forward))
        self.backward = jit(functools.partial(_backward))

    @classmethod
    def shared_by(cls, fun: Function) -> NodePrograms:
        return cls._alive.setdefault(partition(Whole(fun))[1], cls())


def _forward(
    signature: NodeSignature, fixed: list[Array], varying: list[Array]
) -> tuple[list[Array], Env, NodeTrace]:
    results: list[Static] = []

    def flat(*arrays: Array) -> list[Array]:
        params, fun = signature.shared.fill(arrays[: len(fixed)])
        inputs, labels, kwargs, divisor = signature.own.fill(arrays[len(fixed) :])
        args = [tied(inputs)] if params is None else [tied(params), tied(inputs)]
        args += [] if labels is None else [labels]
        result = call_stateless(fun, *args, **kwargs)
        outputs, static = flattened(result if divisor is None else _divided(result, divisor))
        results.append(static)
        return outputs

    passes = differentiate(flat, fixed, varying, signature.wanted)
    given = dict(zip((*passes.fixed, *passes.varying), (*fixed, *varying), strict=True))
    run(passes.forward.ops, env := {**passes.forward.constants, **given})
    outputs = [jnp.asarray(env[value]) for value in passes.outputs]
    made = {value: env[value] for value in passes.kept if value not in passes.varying}
    return outputs, made, NodeTrace(passes, Tree(tuple(map(shape_of, outputs)), results[-1]))


def _backward(
    trace: NodeTrace, reads: Env, cotangents: list[Array | None], totals: list[Array]
) -> tuple[list[tuple[Array, Array | None]], list[Array]]:
    passes = trace.passes
    given, backward = dict(zip(passes.seeds, cotangents, strict=True)), passes.backward["B"]
    shapes = zip(passes.seeds, trace.result.shapes, strict=True)
    seeds = {seed: _like(shape, given[seed]) for seed, shape in shapes if seed is not None}
    env = run_with_zeros(backward.program, reads | seeds, [seed for seed in seeds if given[seed] is None])
    gradients = [jnp.asarray(env[value]) for value in backward.gradients.values()]
    own, others = gradients[: len(totals)], gradients[len(totals) :]
    sums = [total + gradient.astype(total.dtype) for total, gradient in zip(totals, own, strict=True)]
    rounded = [None if s.dtype == g.dtype else s.astype(g.dtype) for s, g in zip(sums, own, strict=True)]
    return list(zip(sums, rounded, strict=True)), others


def _like(shape: ShapeDtypeStruct, value: Array | None) -> Array:
    """`value` or zero, broadcast and cast to the type of an output, explicit sharding included."""
    explicit = shape.sharding if shape.sharding is not None and any(shape.sharding.spec) else None
    cast = jnp.asarray(0 if value is None else value).astype(shape.dtype)
    return jnp.broadcast_to(cast, shape.shape, out_sharding=explicit)


def _divided(result: PyTree, divisor: Array) -> PyTree:
    return map_arrays(lambda y: (y / divisor).astype(y.dtype) if is_inexact(y) else y, result)


def shape_of(array: Array) -> ShapeDtypeStruct:
    if not isinstance(array, jax.core.Tracer):
        return ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
    sharding = jax.typeof(array).sharding
    return ShapeDtypeStruct(array.shape, array.dtype, sharding=None if sharding.mesh.empty else sharding)
