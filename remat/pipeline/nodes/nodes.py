"""Schedule nodes: a function whose forward and backward passes are separate calls."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from remat.pipeline.compile.passes import Passes, call_stateless, differentiate, run_with_zeros
from remat.pipeline.nodes.weights import Sums, with_ties_of
from remat.pipeline.runtime.cotangents import cotangents_for, is_entry, scale_of
from remat.pipeline.runtime.gradients import wants_gradient
from remat.placement import jit
from remat.trees.copies import map_arrays
from remat.trees.marks import is_inexact
from remat.trees.partition import Static, Whole, partition
from remat.trees.ties import Ties, hollowed, tied


class ScheduleNode:
    """A function with a `forward` and a `backward`, to be called in whatever order a schedule needs.

    Both compile once per shape, so what the function closes over is read only then, as under `jax.jit`.
    Between them the node holds the residuals that depend on its inputs, and no copy of the weights.
    With `params`, the function takes those first, and their gradients add up in `param_grads`: in at
    least float32, and then rounded to each parameter's dtype.

    >>> node = ScheduleNode(lambda x: 2 * x, name="double")
    >>> node.forward(jnp.ones(2))
    Array([2., 2.], dtype=float32)
    >>> node.backward(jnp.array([10.0, 20.0]))
    (Array([20., 40.], dtype=float32),)
    """

    def __init__(self, fwd_func: Callable[..., Any], name: str = "", *, params: Any = None) -> None:
        if not callable(fwd_func):
            raise TypeError(f"fwd_func must be callable, but it is a {type(fwd_func).__name__}.")
        self.fwd_func = fwd_func
        self.name = name
        self._params = params
        self._compiled = _Compiled.shared_by(fwd_func)
        self.clear_grads()
        self.reset()

    @property
    def params(self) -> Any:
        """NNX variables that were shared stay so when an update, which copies them apart, is assigned."""
        return self._params

    @params.setter
    def params(self, params: Any) -> None:
        self._params = with_ties_of(self._params, params, repr(self))

    def reset(self) -> None:
        """Free the residuals, and forget the inputs, outputs, labels and loss factor."""
        self.inputs: Any = None
        self.outputs: Any = None
        self.labels: Any = None
        self.scale_loss_factor: Any = None
        self._pending: _Pending | None = None

    def clear_grads(self) -> None:
        """Start `param_grads` again from zero."""
        self.param_grads: Any = None
        self._sums = Sums()

    def forward(self, inputs: Any = (), **kwargs: Any) -> Any:
        """`fwd_func(inputs, **kwargs)`, with any `params` first and `labels` last, over the loss factor."""
        self.inputs = self.outputs = self._pending = None
        params, given = hollowed(self.params), hollowed(inputs)
        fixed, shared = partition((params, _as_pytree(self.fwd_func)))
        varying, own = partition((given, self.labels, kwargs, self._divisor()), ordered=True)
        trained, differentiated = wants_gradient(params), wants_gradient(given)
        wanted = (*_padded(trained, len(fixed)), *_padded(differentiated, len(varying)))
        # The caller may refill a NumPy buffer before the backward pass reads it.
        varying = [array.copy() if isinstance(array, np.ndarray) else array for array in varying]
        outputs, made, trace = self._compiled.forward(_Signature(shared, own, wanted), fixed, varying)
        passes = trace.passes
        known = dict(zip((*passes.fixed, *passes.varying), (*fixed, *varying), strict=True)) | made
        reads = {value: known[value] for value in passes.backward["B"].program.reads if value in known}
        self._pending = _Pending(trace, reads, self.params, _gradient_positions(inputs))
        self.inputs = inputs
        self.outputs = trace.result.fill(map(_shape_of, outputs))
        return trace.result.fill(outputs)

    def backward(self, output_grad: Any = None, scaler: Any = None) -> tuple[Any, ...]:
        """The gradient of each leaf of the inputs, None where none is wanted. Then resets the node.

        `output_grad` has the output's structure or is its flat tuple, and None in it means zero.
        Without it the cotangent is ones, times `scaler`: a number, or an object with a `scale`.
        """
        if (pending := self._pending) is None:
            raise RuntimeError(f"{self!r} has no forward pass to go back through. Call forward first.")
        trace = pending.trace
        if output_grad is None:
            cotangents = [scale_of(scaler, "scaler")] * len(trace.shapes)
        else:
            cotangents = cotangents_for(trace.result.fill(trace.shapes), output_grad, repr(self))
        totals = self._sums.behind(self.param_grads, pending.params, repr(self))
        totals, rounded, gradients = self._compiled.backward(trace, pending.reads, cotangents, totals)
        if pending.params is not None:
            self._sums = Sums(totals, rounded)
            self.param_grads = self._sums.shown_as(pending.params)
        self.reset()
        return tuple(None if position is None else gradients[position] for position in pending.positions)

    def cache_info(self) -> tuple[Any, Any]:
        """The compile guard's counts, forward and backward. Nodes of one function share them."""
        return self._compiled.forward.cache_info(), self._compiled.backward.cache_info()

    def __repr__(self) -> str:
        return f"ScheduleNode({self.name or getattr(self.fwd_func, '__name__', '')!r})"

    def _divisor(self) -> Any:
        if (factor := self.scale_loss_factor) is None or isinstance(factor, jax.Array):
            return factor
        if np.ndim(factor) or np.asarray(factor).dtype.kind not in "iuf" or factor == 0:
            raise ValueError(f"{self!r} has scale_loss_factor={factor!r}. Give a non-zero number, or None.")
        return np.asarray(factor, float)  # An array, so that a new factor needs no new program.


class ScheduleChunk:
    """Nodes or chunks that run one after another, and in reverse on the way back.

    >>> chunk = ScheduleChunk([ScheduleNode(lambda x: 2 * x), ScheduleNode(lambda x: x * x)])
    >>> chunk.forward(jnp.float32(3)), chunk.backward()
    (Array(36., dtype=float32), (Array(24., dtype=float32),))
    """

    def __init__(self, nodes: Iterable[ScheduleNode | ScheduleChunk]) -> None:
        self.nodes = list(nodes)
        if not self.nodes:
            raise ValueError("A ScheduleChunk needs at least one node.")
        for index, node in enumerate(self.nodes):
            if not isinstance(node, ScheduleNode | ScheduleChunk):
                raise TypeError(f"nodes[{index}] is a {type(node).__name__}. Wrap it in a ScheduleNode.")
        members = self._members()
        if repeated := [node for index, node in enumerate(members) if node in members[:index]]:
            raise ValueError(
                f"{repeated[0]!r} is in the chunk twice, but a node holds only one forward pass. "
                "Make a second node of the same function."
            )

    def forward(self, inputs: Any = (), **kwargs: Any) -> Any:
        """Feed each node's result to the next. Every node gets `kwargs`."""
        for node in self.nodes:
            inputs = node.forward(inputs, **kwargs)
        return inputs

    def backward(self, output_grad: Any = None, scaler: Any = None) -> tuple[Any, ...]:
        """As for a node: the arguments go to the last one, and the result is the first one's."""
        gradients = self.nodes[-1].backward(output_grad, scaler)
        for node in reversed(self.nodes[:-1]):
            gradients = node.backward(gradients)
        return gradients

    def reset(self) -> None:
        for node in self.nodes:
            node.reset()

    def __repr__(self) -> str:
        return f"ScheduleChunk({self.nodes!r})"

    def _members(self) -> list[ScheduleNode]:
        groups = (node._members() if isinstance(node, ScheduleChunk) else [node] for node in self.nodes)
        return [node for group in groups for node in group]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Signature:
    """All of a call but its arrays."""

    shared: Static
    own: Static
    wanted: tuple[bool, ...]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Trace:
    passes: Passes
    result: Static
    shapes: list[Any]


@dataclass(frozen=True)
class _Pending:
    """A forward pass that waits for its backward pass."""

    trace: _Trace
    reads: dict[int, Any]
    params: Any
    positions: list[int | None]


class _Compiled:
    """The compile guards of one function, which last as long as any node of that function does."""

    _alive: ClassVar[weakref.WeakValueDictionary[Static, _Compiled]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        # JAX's caches last as long as the function that they traced, so each guard gets its own.
        self.forward = jit(functools.partial(_forward))
        self.backward = jit(functools.partial(_backward))

    @classmethod
    def shared_by(cls, fun: Callable[..., Any]) -> _Compiled:
        return cls._alive.setdefault(partition(Whole(fun))[1], cls())


def _forward(signature: _Signature, fixed: list[Any], varying: list[Any]) -> Any:
    results: list[Static] = []

    def flat(*arrays: Any) -> list[Any]:
        params, fun = signature.shared.fill(arrays[: len(fixed)])
        inputs, labels, kwargs, divisor = signature.own.fill(arrays[len(fixed) :])
        args = [
            *([] if params is None else [tied(params)]),
            tied(inputs),
            *([] if labels is None else [labels]),
        ]
        result = call_stateless(fun, *args, **kwargs)
        outputs, static = partition(result if divisor is None else _divided(result, divisor), ordered=True)
        results.append(static)
        return [
            jax.lax.stop_gradient(y) if mark else y for y, mark in zip(outputs, static.frozen, strict=True)
        ]

    passes = differentiate(flat, fixed, varying, signature.wanted)
    env = passes.forward(dict(zip((*passes.fixed, *passes.varying), (*fixed, *varying), strict=True)))
    outputs = [jnp.asarray(env[value]) for value in passes.outputs]
    made = {value: env[value] for value in passes.kept if value not in passes.varying}
    return outputs, made, _Trace(passes, results[-1], [_shape_of(output) for output in outputs])


def _backward(trace: _Trace, reads: dict[int, Any], cotangents: list[Any], totals: list[Any]) -> Any:
    passes = trace.passes
    seeds = {
        seed: _like(shape, 0 if cotangent is None else cotangent)
        for seed, shape, cotangent in zip(passes.seeds, trace.shapes, cotangents, strict=True)
        if seed is not None
    }
    backward = passes.backward["B"]
    given = dict(zip(passes.seeds, cotangents, strict=True))
    env = run_with_zeros(backward.program, reads | seeds, [seed for seed in seeds if given[seed] is None])
    gradients = [jnp.asarray(env[value]) for value in backward.gradients.values()]
    sums = [total + gradient.astype(total.dtype) for total, gradient in zip(totals, gradients, strict=False)]
    rounded = [
        None if s.dtype == g.dtype else s.astype(g.dtype) for s, g in zip(sums, gradients, strict=False)
    ]
    return sums, rounded, gradients[len(totals) :]


def _like(shape: Any, value: Any) -> Any:
    """`value`, broadcast and cast to the type of an output, explicit sharding included."""
    explicit = shape.sharding if shape.sharding is not None and any(shape.sharding.spec) else None
    return jnp.broadcast_to(jnp.asarray(value).astype(shape.dtype), shape.shape, out_sharding=explicit)


def _divided(result: Any, divisor: Any) -> Any:
    def divide(leaf: Any) -> Any:
        return (leaf / divisor).astype(leaf.dtype) if is_inexact(leaf) else leaf

    return map_arrays(divide, result)


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    if not isinstance(array, jax.core.Tracer):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
    sharding = jax.typeof(array).sharding
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=None if sharding.mesh.empty else sharding)


def _as_pytree(fun: Any) -> Any:
    """`fun` with its arrays as leaves, so that a module's weights are arguments rather than constants."""
    if isinstance(fun, types.MethodType):
        return jax.tree_util.Partial(fun.__func__, fun.__self__)
    if type(fun) is functools.partial:
        return jax.tree_util.Partial(_apply, _as_pytree(fun.func), *fun.args, **fun.keywords)
    return fun


def _apply(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fun(*args, **kwargs)


def _gradient_positions(inputs: Any) -> list[int | None]:
    """For each entry of `inputs`, which of the gradients is its own. A shared variable's places have one."""
    ties, entries = Ties.of(inputs), jax.tree.leaves_with_path(inputs, is_entry)
    origins = [ties.origin(path) if is_inexact(leaf) else None for path, leaf in entries]
    distinct = dict.fromkeys(origin for origin in origins if origin is not None)
    positions = {origin: position for position, origin in enumerate(distinct)}
    return [None if origin is None else positions[origin] for origin in origins]


def _padded(flags: Sequence[bool], length: int) -> list[bool]:
    return [*flags, *[False] * (length - len(flags))]
