"""Schedule nodes: a function whose forward and backward passes are separate calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from remat._types import Array, Function, PyTree
from remat.graph.ir import Env
from remat.pipeline.nodes.programs import NodePrograms, NodeSignature, NodeTrace, shape_of
from remat.pipeline.nodes.sharing import NodeParams
from remat.pipeline.nodes.sums import Sums
from remat.pipeline.runtime.cotangents import Scaler, cotangents_for, is_entry, scale_of
from remat.placement.guard import CacheInfo
from remat.trees.callables import as_tree
from remat.trees.marks import is_inexact
from remat.trees.partition import partition, wants_gradient
from remat.trees.ties import Ties, hollowed


class ScheduleNode:
    """A function with a `forward` and a `backward`, to be called in whatever order a schedule needs.

    Both compile once per shape, so what the function closes over is read only then, as under `jax.jit`.
    Between them the node holds the residuals that depend on its inputs, and no copy of the weights.
    With `params`, the function takes those first, and their gradients add up in `param_grads`: in at
    least float32, and then rounded to each parameter's dtype.

    >>> import jax.numpy as jnp
    >>> node = ScheduleNode(lambda x: 2 * x, name="double")
    >>> node.forward(jnp.ones(2))
    Array([2., 2.], dtype=float32)
    >>> node.backward(jnp.array([10.0, 20.0]))
    (Array([20., 40.], dtype=float32),)
    """

    def __init__(self, fwd_func: Function, name: str = "", *, params: PyTree = None) -> None:
        if not callable(fwd_func):
            raise TypeError(f"fwd_func must be callable, but it is a {type(fwd_func).__name__}.")
        self.fwd_func = fwd_func
        self.name = name
        self._params = NodeParams(params, repr(self))
        self._compiled = NodePrograms.shared_by(fwd_func)
        self.clear_grads()
        self.reset()

    @property
    def params(self) -> PyTree:
        """NNX variables that were shared stay so when an update, which copies them apart, is assigned."""
        return self._params.tree

    @params.setter
    def params(self, params: PyTree) -> None:
        self._params = NodeParams(params, repr(self), self._params)

    def reset(self) -> None:
        """Free the residuals, and forget the inputs, outputs, labels and loss factor."""
        self.inputs: PyTree = None
        self.outputs: PyTree = None
        self.labels: PyTree = None
        self.scale_loss_factor: Array | float | None = None
        self._pending: _Pending | None = None

    def clear_grads(self) -> None:
        """Start `param_grads` again from zero."""
        self.param_grads: PyTree = None
        self._sums = Sums()

    @jax.disable_jit(False)
    def forward(self, inputs: PyTree = (), **kwargs: PyTree) -> PyTree:
        """`fwd_func(inputs, **kwargs)`, with any `params` first and `labels` last, over the loss factor."""
        self.inputs = self.outputs = self._pending = None
        params, given = hollowed(self._params.checked()), hollowed(inputs)
        fixed, shared = partition((params, as_tree(self.fwd_func)))
        varying, own = partition((given, self.labels, kwargs, self._divisor()), ordered=True)
        wanted = (*_wanted(params, len(fixed)), *_wanted(given, len(varying)))
        # The caller may refill a NumPy buffer before the backward pass reads it.
        varying = [array.copy() if isinstance(array, np.ndarray) else array for array in varying]
        outputs, made, trace = self._compiled.forward(NodeSignature(shared, own, wanted), fixed, varying)
        passes = trace.passes
        known = dict(zip((*passes.fixed, *passes.varying), (*fixed, *varying), strict=True)) | made
        reads = {value: known[value] for value in passes.backward["B"].program.inputs if value in known}
        self._pending = _Pending(trace, reads, self.params, _gradient_positions(inputs))
        self.inputs, self.outputs = inputs, trace.result.static.fill(map(shape_of, outputs))
        return trace.result.static.fill(outputs)

    @jax.disable_jit(False)
    def backward(self, output_grad: PyTree = None, scaler: Scaler = None) -> tuple[Array | None, ...]:
        """The gradient of each leaf of the inputs, None where none is wanted. Then resets the node.

        `output_grad` has the output's structure or is its flat tuple, and None in it means zero.
        Without it the cotangent is ones, times `scaler`: a number, or an object with a `scale`.
        """
        if (pending := self._pending) is None:
            raise RuntimeError(f"{self!r} has no forward pass to go back through. Call forward first.")
        trace = pending.trace
        cotangents: Sequence[Array | np.ndarray | None]
        if output_grad is None:
            cotangents = [scale_of(scaler, "scaler")] * len(trace.result.shapes)
        else:
            cotangents = cotangents_for(trace.result.types, output_grad, repr(self))
        totals = self._sums.behind(self.param_grads, pending.params, repr(self))
        sums, gradients = self._compiled.backward(trace, pending.reads, cotangents, totals)
        if pending.params is not None:
            self._sums = Sums(sums)
            self.param_grads = self._sums.shown_as(pending.params)
        self.reset()
        return tuple(None if position is None else gradients[position] for position in pending.positions)

    def cache_info(self) -> tuple[CacheInfo, CacheInfo]:
        """The compile guard's counts, forward and backward. Nodes of one function share them."""
        return self._compiled.forward.cache_info(), self._compiled.backward.cache_info()

    def __repr__(self) -> str:
        return f"ScheduleNode({self.name or getattr(self.fwd_func, '__name__', '')!r})"

    def _divisor(self) -> Array | np.ndarray | None:
        if (factor := self.scale_loss_factor) is None or isinstance(factor, jax.Array):
            return factor
        if np.ndim(factor) or np.asarray(factor).dtype.kind not in "iuf" or factor == 0:
            raise ValueError(f"{self!r} has scale_loss_factor={factor!r}. Give a non-zero number, or None.")
        return np.asarray(factor, float)  # An array, so that a new factor needs no new program.


class ScheduleChunk:
    """Nodes or chunks that run one after another, and in reverse on the way back.

    >>> import jax.numpy as jnp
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
        groups = (node._members if isinstance(node, ScheduleChunk) else [node] for node in self.nodes)
        members = [node for group in groups for node in group]
        self._members: list[ScheduleNode] = members
        if repeated := [node for index, node in enumerate(members) if node in members[:index]]:
            raise ValueError(
                f"{repeated[0]!r} is in the chunk twice, but a node holds only one forward pass. "
                "Make a second node of the same function."
            )

    def forward(self, inputs: PyTree = (), **kwargs: PyTree) -> PyTree:
        """Feed each node's result to the next. Every node gets `kwargs`."""
        for node in self.nodes:
            inputs = node.forward(inputs, **kwargs)
        return inputs

    def backward(self, output_grad: PyTree = None, scaler: Scaler = None) -> tuple[Array | None, ...]:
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


@dataclass(frozen=True)
class _Pending:
    """A forward pass that waits for its backward pass."""

    trace: NodeTrace
    reads: Env
    params: PyTree
    positions: list[int | None]


def _gradient_positions(inputs: PyTree) -> list[int | None]:
    """For each entry of `inputs`, which of the gradients is its own. A shared variable's places have one."""
    ties, entries = Ties.of(inputs), jax.tree.leaves_with_path(inputs, is_entry)
    origins = [ties.origin(path) if is_inexact(leaf) else None for path, leaf in entries]
    positions = {origin: i for i, origin in enumerate(dict.fromkeys(o for o in origins if o is not None))}
    return [None if origin is None else positions[origin] for origin in origins]


def _wanted(tree: PyTree, length: int) -> list[bool]:
    """Which of `length` arrays want a gradient. The first are those of `tree`, and no other does."""
    flags = wants_gradient(*partition(tree))
    return flags + [False] * (length - len(flags))
