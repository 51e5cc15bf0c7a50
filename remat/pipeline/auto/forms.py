"""The user's parameters and batches as plain trees, and what tracing needs to know of them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from remat.pipeline.devices import type_on
from remat.trees import nnx
from remat.trees.containers import KeyOrders, key_orders, reordered
from remat.trees.partition import Static, array_paths, partition


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class Variables:
    """A tree that had NNX objects in it. It holds each variable once, however many modules share it."""

    contents: Any
    graph: tuple[int, Hashable, tuple[nnx.Path, ...]]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[str, Any]], Hashable]:
        return [("", self.contents)], self.graph

    @classmethod
    def tree_unflatten(cls, graph: Any, children: Sequence[Any]) -> Variables:
        return cls(children[0], graph)


def as_plain(tree: Any) -> Any:
    contents, objects = nnx.take_apart(tree)
    return (
        Variables(contents, (len(objects.roots), objects.graphdef, (*objects.paths,)))
        if objects.roots
        else tree
    )


def from_plain(tree: Any) -> Any:
    if not isinstance(tree, Variables):
        return tree
    roots, graphdef, paths = tree.graph
    return nnx.put_together(tree.contents, nnx.Objects([None] * roots, graphdef, list(paths), [], []))[0]


@dataclass(frozen=True)
class Form:
    """A plain tree without its arrays' contents. Equal forms trace alike."""

    static: Static
    avals: tuple[Any, ...]
    orders: KeyOrders = field(compare=False)

    @classmethod
    def of(cls, tree: Any, mesh: Mesh, orders: KeyOrders | None = None) -> Form:
        arrays, static = partition(tree)
        return cls(static, tuple(abstract(array, mesh) for array in arrays), orders or key_orders(tree))

    @cached_property
    def paths(self) -> list[str]:
        return ["".join(map(str, path)) for path in array_paths(self.static.fill(self.avals))]

    def fill(self, arrays: Sequence[Any]) -> Any:
        """The user's tree, without frozen marks: they decide what is differentiated, not what is traced."""
        return from_plain(reordered(self.static.fill(arrays, marks=False), self.orders))


def abstract(array: Any, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """The type of `array` on any stage whose mesh has the axes of `mesh`."""
    placed = type_on(array, mesh)
    sharding = NamedSharding(mesh.abstract_mesh, placed.sharding.spec) if mesh.axis_names else None
    return jax.ShapeDtypeStruct(placed.shape, placed.dtype, sharding=sharding)
