"""The vocabulary of tiling: how a value is cut, which part a tile is, and how one op splits."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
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
    """

    inputs: tuple[Cut | None, ...]
    outputs: tuple[Cut | Summed | None, ...]
    apply: Callable[[Tile, Sequence[Any]], Sequence[Any]]
    repeated: tuple[Op, ...] = ()


def port_shapes(op: Op) -> list[Shape]:
    """The shapes of an op's ports: its inputs, then its outputs."""
    return [tuple(getattr(var.aval, "shape", ())) for var in (*op.eqn.invars, *op.eqn.outvars)]


def _on_mesh_of(array: Any) -> contextlib.AbstractContextManager[Any]:
    """Outside `jax.set_mesh`, transposing a slice of a replicated array makes zeros on no mesh, and fails."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()
