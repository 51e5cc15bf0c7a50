"""The vocabulary of tiling: how a value is cut, which part a tile is, and how one op splits."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from remat.graph.ir import Op

Shape: TypeAlias = tuple[int, ...]


class Tile(NamedTuple):
    """Rows `start` to `start + size`. The first `repeated` of them belong to the tile before."""

    start: Any
    size: int
    repeated: Any = None


@dataclass(frozen=True)
class Cut:
    """Where the rows lie in a value: `axis` is `(outer, rows, inner)` flattened, and begins at row `offset`.

    After `logits[:, 1:].reshape(-1, V)` at batch 4, the tokens are `Cut(0, outer=4, offset=1)`.
    """

    axis: int
    outer: int = 1
    inner: int = 1
    offset: int = 0

    def rows(self, shape: Shape) -> range:
        return range(self.offset, self.offset + shape[self.axis] // (self.outer * self.inner))

    def tile_shape(self, shape: Shape, tile: Tile) -> Shape:
        return self._with(shape, self.outer * tile.size * self.inner)

    def take(self, whole: Any, tile: Tile) -> Any:
        """The part of `whole` that lies in the tile."""
        view, axis = self._view(whole)
        start = (tile.start - self.offset) * self.inner
        with _on_mesh_of(view):
            size = tile.size * self.inner
            part = lax.dynamic_slice_in_dim(view, start, size, axis, allow_negative_indices=False)
        return part.reshape(self.tile_shape(whole.shape, tile))

    def put(self, whole: Any, part: Any, tile: Tile) -> Any:
        """`whole`, with `part` written over the tile."""
        view, axis = self._view(whole)
        start = (tile.start - self.offset) * self.inner
        view = lax.dynamic_update_slice_in_dim(
            view, self._view(part)[0], start, axis, allow_negative_indices=False
        )
        return view.reshape(whole.shape)

    def filled(self, part: Any, shape: Shape) -> Any:
        """An array of the whole `shape` that begins with a tile's `part`, and repeats it."""
        view, axis = self._view(part)
        rows = np.arange(shape[self.axis] // self.outer) % view.shape[axis]
        return view[(*[slice(None)] * axis, rows)].reshape(shape)

    def without_repeats(self, part: Any, tile: Tile) -> Any:
        """`part`, with zeros in the rows that the tile before has counted."""
        if tile.repeated is None:
            return part
        rows = jnp.arange(part.shape[self.axis], dtype=jnp.int32) // self.inner % tile.size
        fresh = lax.expand_dims(rows >= tile.repeated, [a for a in range(part.ndim) if a != self.axis])
        return jnp.where(fresh, part, jnp.zeros((), part.dtype))

    def _view(self, array: Any) -> tuple[Any, int]:
        """The array with `outer` as an axis of its own, so that a tile is one slice."""
        if self.outer == 1:
            return jnp.asarray(array), self.axis
        shape = self._with(array.shape, self.outer, array.shape[self.axis] // self.outer)
        return jnp.reshape(array, shape), self.axis + 1

    def _with(self, shape: Shape, *sizes: int) -> Shape:
        return (*shape[: self.axis], *sizes, *shape[self.axis + 1 :])


class Summed(enum.Enum):
    """Marks a result that is the sum of what the tiles give."""

    SUMMED = enum.auto()


SUMMED = Summed.SUMMED


@dataclass(frozen=True, eq=False)
class Split:
    """A way to run one op tile by tile. None marks a value that every tile sees whole.

    Given these parts of its inputs, `apply` returns these parts of its outputs, and so does its derivative.
    Each tile runs the `repeated` ops of its bodies and rules whole, so their derivatives must add up.
    `enclosed` has all the ops of those, whole or not. With a `drawback`, which is a predicate whose subject
    is the op, the rows are proved apart but a loop over tiles must leave the op whole.
    """

    inputs: tuple[Cut | None, ...]
    outputs: tuple[Cut | Summed | None, ...]
    apply: Callable[[Tile, Sequence[Any]], Sequence[Any]]
    repeated: tuple[Op, ...] = ()
    enclosed: tuple[Op, ...] = ()
    drawback: str | None = None

    @property
    def ports(self) -> tuple[Cut | Summed | None, ...]:
        return (*self.inputs, *self.outputs)


def at_full_size(op: Op, inputs: Sequence[Cut | None], outputs: Sequence[Cut | None]) -> Split:
    """The split of an op that treats all rows alike, but whose parameters fix their number."""

    def apply(tile: Tile, operands: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(op.bind(*_filled(op, inputs, operands)), outputs, strict=True)
        return [cut.take(y, Tile(cut.offset, tile.size)) if cut else y for y, cut in pairs]

    return Split(tuple(inputs), tuple(outputs), apply, drawback="runs at one size only")


def side_by_side(op: Op, first: Split, second: Split) -> Split | None:
    """Two splits at once, if they share no port, as in `checkpoint(lambda x, y: (f(x), g(y)))`."""
    if any(a and b for a, b in zip(first.ports, second.ports, strict=True)):
        return None

    def apply(tile: Tile, operands: Sequence[Any]) -> Sequence[Any]:
        # Neither's results depend on the other's inputs, so any entries will do for those.
        ours = first.apply(tile, _filled(op, second.inputs, operands))
        theirs = second.apply(tile, _filled(op, first.inputs, operands))
        return [y if cut else x for x, y, cut in zip(ours, theirs, second.outputs, strict=True)]

    return Split(
        tuple(a or b for a, b in zip(first.inputs, second.inputs, strict=True)),
        tuple(a or b for a, b in zip(first.outputs, second.outputs, strict=True)),
        apply,
        tuple(inner for inner in first.repeated if inner in second.repeated),
        (*first.enclosed, *second.enclosed),
        drawback="works on several unrelated values that have the axis",
    )


def _filled(op: Op, cuts: Sequence[Cut | None], operands: Sequence[Any]) -> list[Any]:
    triples = zip(cuts, operands, port_shapes(op), strict=False)
    return [cut.filled(x, shape) if cut else x for cut, x, shape in triples]


def port_shapes(op: Op) -> list[Shape]:
    """The shapes of an op's ports: its inputs, then its outputs."""
    return [tuple(getattr(var.aval, "shape", ())) for var in (*op.eqn.invars, *op.eqn.outvars)]


def _on_mesh_of(array: Any) -> contextlib.AbstractContextManager[Any]:
    """Outside `jax.set_mesh`, transposing a slice of a replicated array makes zeros on no mesh, and fails."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()
