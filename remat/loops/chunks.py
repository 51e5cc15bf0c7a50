"""`chunked`: a function run on slices of its arguments, one after another."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from remat._types import Array, Aval, DType, Function, PyTree
from remat.graph.ir import Graph, flatten, is_call_or_checkpoint
from remat.graph.microbatches import equal_to, tracing_for_proof
from remat.loops.axes import Marked, marked
from remat.loops.body import Arrays, LoopBody, trace
from remat.loops.carries import as_arrays
from remat.loops.checks import checked_count, one_length
from remat.loops.exactness import check_foldable, drawn_keys, hides_key, with_folded_keys
from remat.loops.runs import SliceRun, run_slices
from remat.loops.shardings import sharded_along, sharded_as, slice_type, unsharded
from remat.regions.wrapping import wrapping
from remat.trees.callables import as_tree
from remat.trees.calls import Call, lift
from remat.trees.marks import is_key


def chunked(
    fun: Function,
    *,
    size: int,
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    reduce: Literal["sum"] | None = None,
    exact: bool = True,
) -> Function:
    """Run `fun` on slices of `size` along `in_axes`, and join the results along `out_axes` or add them.

    The axes are given as for `jax.vmap`; None, and any keyword argument, goes whole to every slice. The
    last slice may be short. The backward pass holds one slice's intermediates, for one more forward pass.
    Sums over slices, those in the gradient included, accumulate in float32 or wider.

    A function whose result slices would change is refused, unless `exact` is False: then each slice is
    computed as if it stood alone. Ops with no rule, such as kernels, are taken to keep the rows apart.
    A key from which numbers are drawn for each row is folded with the position of each slice.

    >>> chunked(lambda w, x: jnp.sum(w * x), size=2, in_axes=(None, 0), reduce="sum")(10, jnp.arange(5))
    Array(100, dtype=int32)
    """
    size = checked_count(size, "size", at_least=1)
    if reduce not in (None, "sum"):
        raise ValueError(f"reduce must be None, to join the results, or 'sum', to add them; got {reduce!r}.")
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be True or False, but it is {exact!r}.")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    return wrapping(fun, _Chunking(size, in_axes, out_axes, bool(reduce), exact))


@dataclass(frozen=True, eq=False)
class _Chunking:
    """The options of `chunked`."""

    size: int
    in_axes: PyTree
    out_axes: PyTree
    summed: bool
    exact: bool

    def __call__(self, fun: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        sliced = _Sliced.of(fun, args, kwargs, self.in_axes)
        if sliced.length == 0:
            return fun(*args, **kwargs)
        call, (count, rest) = sliced.call, divmod(sliced.length, self.size)
        both = range(0, count * self.size, self.size), range(count * self.size, sliced.length, rest or 1)
        spans = [starts for starts in both if starts]  # Where the full slices start, and the short one.
        traces = [sliced.traced(starts.step) for starts in spans]
        types = traces[0][0].y_types
        axes = None if self.summed else _result_axes(call, types, self.out_axes)
        if self.size >= sliced.length:
            keys = []
        elif self.exact:
            keys = sliced.drawn_keys([starts.step for starts in spans], axes)
        else:
            keys = [c for _, consts in traces for c in consts if is_key(c) and not isinstance(c, jax.Ref)]
        runs = (
            sliced.over(*each, keys, starts, self.summed) for each, starts in zip(traces, spans, strict=True)
        )
        outputs = list(zip(*runs, strict=True))
        if axes is None:
            results = [_added(totals, aval.dtype) for totals, aval in zip(outputs, types, strict=True)]
        else:
            results = sliced.placed([*map(_joined, outputs, axes)], axes)
        return call.result(equal_to(results, call.pure, sliced.arrays) if self.exact else results)


@dataclass(frozen=True)
class _Sliced:
    """A call, and which of its arrays are sliced."""

    call: Call
    marks: dict[int, Marked]
    length: int

    @classmethod
    def of(cls, fun: Function, args: PyTree, kwargs: PyTree, in_axes: PyTree) -> _Sliced:
        stand_ins, marks = marked(args, in_axes, "in_axes", "args")
        call = lift(functools.partial(_array_results, as_tree(fun)), stand_ins, kwargs)
        if not marks:
            raise ValueError(f"in_axes={in_axes!r} selects no array of the positional arguments to slice.")
        lengths = {mark.where: mark.array.shape[mark.axis] for mark in marks.values()}
        fix = " Give None in in_axes for what is not sliced."
        length = one_length(lengths, "Sliced axes must have one length", fix)
        return cls(call, {i: marks[id(a)] for i, a in enumerate(call.arrays) if id(a) in marks}, length)

    @property
    def arrays(self) -> Arrays:
        """The call's arrays, whole. The call itself has stand-ins for the sliced ones."""
        return [self.marks[i].array if i in self.marks else array for i, array in enumerate(self.call.arrays)]

    def drawn_keys(self, sizes: Sequence[int], joined: Sequence[int] | None) -> Arrays:
        """The keys from which numbers are drawn for each row. Raises if slices would change the result."""
        slices = {size: self._graph(size) for size in sizes}
        try:
            whole = self._graph(self.length)
        except Exception as error:
            error.add_note(
                f"The function works on a slice of {sizes[0]} rows, but not on all {self.length}, whose "
                "result chunked gives. Take the size from the arrays' shapes, or pass exact=False to compute "
                "each slice as if it stood alone."
            )
            raise
        arrays = whole.environment(self.arrays)
        axes = {i: mark.axis for i, mark in self.marks.items()}
        return [arrays[value] for value in drawn_keys(whole, slices, axes, joined)]

    def over(self, body: LoopBody, consts: Arrays, keys: Arrays, starts: range, summed: bool) -> Arrays:
        """Run the slices that begin at `starts`, each with its own of these `keys`."""
        arrays, axes = zip(*((mark.array, mark.axis) for mark in self.marks.values()), strict=True)
        check_foldable(body, keys)
        if any(own := [any(const is key for key in keys) for const in consts]):
            # A slice learns where it is from one more sliced array.
            body = with_folded_keys(body, own, starts.step)
            arrays, axes = (*arrays, jnp.arange(self.length, dtype=jnp.uint32)), (*axes, 0)
        run = SliceRun(body, axes, starts.start, len(starts), starts.step, summed, body.can_repeat("chunked"))
        return run_slices(run, consts, list(arrays))

    def placed(self, results: Arrays, axes: list[int]) -> Arrays:
        """Shard joined results over Explicit axes as the function would have, had it run whole."""
        if not any(jax.typeof(mark.array).sharding.spec[mark.axis] for mark in self.marks.values()):
            first = next(iter(self.marks.values()))
            return [sharded_along(x, a, first.array, first.axis) for x, a in zip(results, axes, strict=True)]
        return [*map(sharded_as, results, self.traced(self.length)[0].y_types)]

    def _avals(self, size: int) -> list[Aval]:
        slices = {i: slice_type(mark.array, mark.axis, size) for i, mark in self.marks.items()}
        return [slices.get(i) or jax.typeof(array) for i, array in enumerate(self.call.arrays)]

    def _graph(self, size: int) -> Graph:
        with tracing_for_proof():
            return flatten(jax.make_jaxpr(self.call.pure)(*self._avals(size)), is_call_or_checkpoint)

    def traced(self, size: int) -> tuple[LoopBody, Arrays]:
        arrays = self.call.arrays
        graph, closed = trace(self.call.pure, self._avals(size), hides_key)
        if self.call.mutates_state:
            raise ValueError(
                "chunked cannot carry a model's state, and this function changes some, which would then be "
                "updated once per slice. Run that part outside chunked, or loop with remat.scan."
            )
        consts = closed | {graph.inputs[i]: array for i, array in enumerate(arrays) if i not in self.marks}
        x = tuple(graph.inputs[i] for i in self.marks)
        return LoopBody.of(graph, consts, (), x), list(consts.values())


def _array_results(fun: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    return as_arrays(fun(*args, **kwargs))


def _result_axes(call: Call, types: list[Aval], out_axes: PyTree) -> list[int]:
    slices = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in types]
    _, marks = marked(call.result(slices), out_axes, "out_axes", "result")
    axes = {id(mark.array): mark.axis for mark in marks.values()}
    if len(axes) < len(slices):
        raise ValueError(
            f"out_axes={out_axes!r} gives an array None, but results can only be joined or added."
        )
    return [axes[id(each)] for each in slices]


def _joined(stacks: Sequence[Array], axis: int) -> Array:
    merged = (lax.collapse(jnp.moveaxis(unsharded(s, axis + 1), 0, axis), axis, axis + 2) for s in stacks)
    return lax.concatenate(list(merged), axis)


def _added(totals: Sequence[Array], dtype: DType) -> Array:
    total = functools.reduce(jnp.add, totals)
    return total if dtype == jnp.bool_ else total.astype(dtype)
