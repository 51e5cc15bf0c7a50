"""One op in a loop over tiles, and how the tiles' results make the whole.

The prover's splits keep the rows apart or add them. Two more ways need something carried from tile to tile:
an extreme along the axis, and a scan whose steps are the rows.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from remat._types import Array, Aval, DType, PyTree
from remat.compat.bodies import scan_arity
from remat.compat.traces import zeros_like
from remat.graph.axes import Cut, Split, Tile
from remat.graph.ir import Op, Value
from remat.graph.primitives.axis_maps import SUMMED, Summed
from remat.graph.toolkit import bodies_of
from remat.planner.tiling.loop import wide_type

_PAIRWISE = {
    "reduce_and": jnp.bitwise_and,
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
    "reduce_or": jnp.bitwise_or,
}


class Fold:
    """A sum in at least float32. A *state* stands for some of the tiles."""

    def start(self, aval: Aval) -> PyTree:
        return zeros_like(aval.update(dtype=wide_type(aval.dtype), weak_type=False))

    def add(self, state: PyTree, part: PyTree) -> PyTree:
        return state + part.astype(state.dtype)

    def merge(self, states: PyTree) -> PyTree:
        """The state for all of several, which are stacked."""
        return states.sum(0, dtype=wide_type(states.dtype))

    def finish(self, state: PyTree, aval: Aval) -> Array:
        return lax.convert_element_type(state, aval.dtype)


class Last(Fold):
    """A result that is the same for every tile, or a carry that each tile hands to the next."""

    def start(self, aval: Aval) -> PyTree:
        return zeros_like(aval.update(weak_type=False))

    def add(self, state: PyTree, part: PyTree) -> PyTree:
        return part

    def merge(self, states: PyTree) -> PyTree:
        return states[0]

    def finish(self, state: PyTree, aval: Aval) -> Array:
        last: Array = state
        return last


@dataclass(frozen=True)
class Extreme(Fold):
    """JAX shares an extreme's derivative equally among its ties.

    So a state is the extreme, the number of its ties, and a zero that has the sum of their derivatives.
    """

    name: str

    def of(self, x: Array, axes: Sequence[int], counted: Array) -> PyTree:
        """The state of one tile. Only the `counted` entries can be ties."""
        wide = _slope_type(x.dtype)
        slopes = _slope(x).astype(wide) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.zeros(x.shape, wide)
        return self._over((lax.stop_gradient(x), counted.astype(wide), jnp.where(counted, slopes, 0)), axes)

    def start(self, aval: Aval) -> PyTree:
        zeros = zeros_like(aval.update(dtype=_slope_type(aval.dtype), weak_type=False))
        return zeros.astype(aval.dtype), zeros, zeros

    def add(self, state: PyTree, part: PyTree) -> PyTree:
        # Before the first tile there are no ties, and the extreme means nothing.
        old = jnp.where(state[1] == 0, part[0], state[0])
        extreme = _PAIRWISE[self.name](old, part[0])
        ours, theirs = _ties(old, extreme), _ties(part[0], extreme)
        return extreme, *(ours * a + theirs * b for a, b in zip(state[1:], part[1:], strict=True))

    def merge(self, states: PyTree) -> PyTree:
        return self._over(states, (0,))

    def finish(self, state: PyTree, aval: Aval) -> Array:
        extreme: Array = state[0]
        ties, slopes = state[1:]
        if not jnp.issubdtype(aval.dtype, jnp.floating):
            return extreme
        # To JAX, a NaN has no ties.
        return extreme + jnp.divide(slopes, jnp.where(jnp.isnan(extreme), 0, ties)).astype(aval.dtype)

    def _over(self, states: PyTree, axes: Sequence[int]) -> PyTree:
        x, *rest = states
        extreme = getattr(lax, self.name)(x, axes)
        is_tie = _ties(x, lax.expand_dims(extreme, axes))
        return extreme, *((is_tie * each).sum(axes) for each in rest)


def _ties(x: Array, extreme: Array) -> Array:
    """A state with no ties is taken for the start, but neither a NaN nor a bitwise `or` equals an entry."""
    return (x == extreme) | (x != x) | (not jnp.issubdtype(x.dtype, jnp.floating))


def _slope_type(dtype: DType) -> DType:
    return wide_type(dtype) if jnp.issubdtype(dtype, jnp.floating) else np.dtype("float32")


@jax.custom_jvp
def _slope(x: Array) -> Array:
    """Zeros with the derivative of `x`. Unlike `x - stop_gradient(x)`, it holds for infinities."""
    return jnp.where(x == x, 0, 0).astype(x.dtype)  # made from `x`, so that it is tiled as `x` is


_slope.defjvp(lambda primals, tangents: (_slope(*primals), tangents[0]))


@dataclass(frozen=True, eq=False)
class Step:
    """`fold` joins what `split` calls sums. `carries` are the operands that its results replace."""

    op: Op
    split: Split
    fold: Fold = field(default_factory=Fold)
    carries: range = range(0)

    @property
    def is_sequential(self) -> bool:
        return bool(self.carries)

    def reads(self) -> Iterator[tuple[Value, Cut | None]]:
        return zip(self.op.inputs, self.split.inputs, strict=True)

    def makes(self) -> Iterator[tuple[Value, Cut | Summed | None]]:
        return zip(self.op.outputs, self.split.outputs, strict=True)

    def rows(self, wanted: Collection[Value]) -> range | None:
        """The rows of a loop that makes all of these results, if one can."""
        ports = zip(self.op.ports, self.split.ports, self.op.shapes, strict=True)
        rows = [(value, cut.rows(shape)) for value, cut, shape in ports if isinstance(cut, Cut)]
        found = {each for value, each in rows if value in wanted}
        if not found or any(value in wanted and cut is SUMMED for value, cut in self.makes()):
            found.update(each for _, each in rows)
        return found.pop() if len(found) == 1 else None


def whole_step(op: Op) -> Step:
    nothing = (None,) * len(op.inputs), (None,) * len(op.outputs)
    return Step(op, Split(*nothing, lambda tile, operands: op.bind(*operands)))


def extreme_step(op: Op, port: int, cut: Cut) -> Step | None:
    """A maximum, minimum, `any` or `all` along the rows."""
    if op.name not in _PAIRWISE or port:
        return None
    if cut.axis not in op.params["axes"] or op.avals[0].dtype.kind == "c":
        return None
    extreme = Extreme(op.name)

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        with op.context():
            fresh = cut.without_repeats(jnp.ones_like(operands[0], bool), tile)
            return [extreme.of(operands[0], op.params["axes"], fresh)]

    return Step(op, Split((cut,), (SUMMED,), apply), extreme)


def time_step(op: Op, port: int, cut: Cut) -> Step | None:
    """A scan, a few steps at a time, so that what reads its outputs never needs them stacked."""
    if op.name != "scan" or cut != Cut(0) or port not in (stacked := bodies_of(op)[0].stacked):
        return None
    consts, carries = scan_arity(op.eqn)
    cuts = tuple(cut if each in stacked else None for each in range(len(op.ports)))

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        return op.bind(*operands, length=tile.size, unroll=min(op.params["unroll"], tile.size))

    split = Split(cuts[: len(op.inputs)], cuts[len(op.inputs) :], apply)
    return Step(op, split, carries=range(consts, consts + carries))
