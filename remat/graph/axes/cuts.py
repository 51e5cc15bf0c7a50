"""The vocabulary of tiling: how a value is cut, which part a tile is, and how one op splits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from remat._types import Array, Shape
from remat.graph.ir import Op
from remat.graph.primitives.axis_maps import Summed

# A position along an axis, which inside a loop is traced.
Index: TypeAlias = int | Array


class Tile(NamedTuple):
    """Rows `start` to `start + size`. The first `repeated` of them belong to the tile before."""

    start: Index
    size: int
    repeated: Array | None = None

    @property
    def place(self) -> list[Index]:
        """What may be traced. A body or a rule that runs later must be given these as operands."""
        return [self.start] if self.repeated is None else [self.start, self.repeated]

    @classmethod
    def at(cls, place: Sequence[Array], size: int) -> Tile:
        return cls(place[0], size, *place[1:])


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

    def positions(self, shape: Shape, tile: Tile, dtype: DTypeLike = np.int32) -> Array:
        """Where along the whole axis each of the tile's entries lies."""
        first = jnp.asarray(tile.start - self.offset).astype(dtype) * jnp.asarray(self.inner, dtype)
        run = lax.iota(dtype, tile.size * self.inner) + first
        if self.outer == 1:
            return run
        blocks = lax.iota(dtype, self.outer) * jnp.asarray(shape[self.axis] // self.outer, dtype)
        return (blocks[:, None] + run[None]).ravel()

    def take(self, whole: Array, tile: Tile) -> Array:
        """The part of `whole` that lies in the tile."""
        view, axis = self._view(whole)
        start = (tile.start - self.offset) * self.inner
        with _on_mesh_of(view):
            size = tile.size * self.inner
            part = lax.dynamic_slice_in_dim(view, start, size, axis, allow_negative_indices=False)
        return part.reshape(self.tile_shape(whole.shape, tile))

    def put(self, whole: Array, part: Array, tile: Tile) -> Array:
        """`whole`, with `part` written over the tile."""
        view, axis = self._view(whole)
        start = (tile.start - self.offset) * self.inner
        view = lax.dynamic_update_slice_in_dim(
            view, self._view(part)[0], start, axis, allow_negative_indices=False
        )
        return view.reshape(whole.shape)

    def filled(self, part: Array, shape: Shape) -> Array:
        """An array of the whole `shape` that begins with a tile's `part`, and repeats it."""
        view, axis = self._view(part)
        rows = np.arange(shape[self.axis] // self.outer) % view.shape[axis]
        return view[(*[slice(None)] * axis, rows)].reshape(shape)

    def without_repeats(self, part: Array, tile: Tile) -> Array:
        """`part`, with zeros in the rows that the tile before has counted."""
        if tile.repeated is None:
            return part
        rows = jnp.arange(part.shape[self.axis], dtype=jnp.int32) // self.inner % tile.size
        fresh = lax.expand_dims(rows >= tile.repeated, [a for a in range(part.ndim) if a != self.axis])
        return jnp.where(fresh, part, jnp.zeros((), part.dtype))

    def _view(self, array: Array) -> tuple[Array, int]:
        """The array with `outer` as an axis of its own, so that a tile is one slice."""
        if self.outer == 1:
            return jnp.asarray(array), self.axis
        shape = self._with(array.shape, self.outer, array.shape[self.axis] // self.outer)
        return jnp.reshape(array, shape), self.axis + 1

    def _with(self, shape: Shape, *sizes: int) -> Shape:
        return (*shape[: self.axis], *sizes, *shape[self.axis + 1 :])


@dataclass(frozen=True, eq=False)
class Split:
    """A way to run one op tile by tile. None marks a value that every tile sees whole.

    Given these parts of its inputs, `apply` returns these parts of its outputs, and so does its derivative.
    Each tile runs the `repeated` ops of its bodies and rules whole, so their derivatives must add up.
    `enclosed` has all the ops of those, whole or not. With a `drawback`, which is a predicate whose subject
    is the op, the rows are proved apart but a loop over tiles must leave the op whole.

    `nonlinear` is such a predicate too. It says that the op's backward pass keeps the rows apart, but is not
    proved linear in the cotangent, as when it iterates to a tolerance or clips each row. A loop may then tile
    the op only if each row's cotangent reaches it once, complete and at its true scale: not in one part for
    each pass or result, and not as 1 to be scaled later. The op drops what repeated rows are given.
    Like any `custom_vjp`, the tile may have no jvp, and only its forward rule has a second derivative.
    """

    inputs: tuple[Cut | None, ...]
    outputs: tuple[Cut | Summed | None, ...]
    apply: Callable[[Tile, Sequence[Array]], Sequence[Array]]
    repeated: tuple[Op, ...] = ()
    enclosed: tuple[Op, ...] = ()
    drawback: str | None = None
    nonlinear: str | None = None

    @property
    def ports(self) -> tuple[Cut | Summed | None, ...]:
        return (*self.inputs, *self.outputs)


def at_full_size(op: Op, inputs: Sequence[Cut | None], outputs: Sequence[Cut | None]) -> Split:
    """The split of an op that treats all rows alike, but whose parameters fix their number."""

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
        pairs = zip(op.bind(*_filled(op, inputs, operands)), outputs, strict=True)
        return [cut.take(y, Tile(cut.offset, tile.size)) if cut else y for y, cut in pairs]

    return Split(tuple(inputs), tuple(outputs), apply, drawback="runs at one size only")


def side_by_side(op: Op, first: Split, second: Split) -> Split | None:
    """Two splits at once, if they share no port, as in `checkpoint(lambda x, y: (f(x), g(y)))`."""
    if any(a and b for a, b in zip(first.ports, second.ports, strict=True)):
        return None

    def apply(tile: Tile, operands: Sequence[Array]) -> Sequence[Array]:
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


def _filled(op: Op, cuts: Sequence[Cut | None], operands: Sequence[Array]) -> list[Array]:
    triples = zip(cuts, operands, op.shapes, strict=False)
    return [cut.filled(x, shape) if cut else x for cut, x, shape in triples]


def _on_mesh_of(array: Array) -> contextlib.AbstractContextManager[None]:
    """Outside `jax.set_mesh`, transposing a slice of a replicated array makes zeros on no mesh, and fails."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()
