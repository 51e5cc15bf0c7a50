"""The user's parameters and batches as plain trees, and what tracing needs to know of them.

A *plain* tree has data in place of NNX objects, so that any map over it keeps shared variables shared.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import jax
from jax import ShapeDtypeStruct
from jax.sharding import Mesh, NamedSharding

from remat._types import Array, PyTree
from remat.pipeline.compile.state import WithState, without_state
from remat.pipeline.devices import type_on
from remat.trees import nnx
from remat.trees.containers import KeyOrders, key_orders, reordered
from remat.trees.partition import Static, array_paths, partition

# An array, or its type when a step is only compiled.
ArrayOrType: TypeAlias = Array | ShapeDtypeStruct
# How many objects there were, their `graphdef`, and the paths of their variables.
_ObjectGraph: TypeAlias = tuple[int, Hashable, tuple[nnx.AttributePath, ...]]


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class UnpackedModules:
    """A tree that had NNX objects in it. It holds each variable once, however many modules share it."""

    contents: PyTree
    graph: _ObjectGraph

    def tree_flatten_with_keys(self) -> tuple[list[tuple[str, PyTree]], Hashable]:
        return [("", self.contents)], self.graph

    @classmethod
    def tree_unflatten(cls, graph: _ObjectGraph, children: Sequence[PyTree]) -> UnpackedModules:
        return cls(children[0], graph)


def as_plain(tree: PyTree) -> PyTree:
    contents, objects = nnx.take_apart(tree)
    graph = len(objects.roots), objects.graphdef, (*objects.paths,)
    return UnpackedModules(contents, graph) if objects.roots else tree


def from_plain(tree: PyTree) -> PyTree:
    if isinstance(tree, WithState):
        return WithState(from_plain(tree.params), tree.state)
    if not isinstance(tree, UnpackedModules):
        return tree
    roots, graphdef, paths = tree.graph
    return nnx.put_together(tree.contents, nnx.Objects([None] * roots, graphdef, list(paths), [], []))[0]


@dataclass(frozen=True)
class AbstractTree:
    """A plain tree without its arrays' contents. Equal ones trace alike."""

    static: Static
    avals: tuple[ShapeDtypeStruct, ...]
    orders: KeyOrders = field(compare=False)

    @classmethod
    def of(cls, tree: PyTree, mesh: Mesh, orders: KeyOrders | None = None) -> AbstractTree:
        arrays, static = partition(tree)
        return cls(static, tuple(abstract(array, mesh) for array in arrays), orders or key_orders(tree))

    @cached_property
    def paths(self) -> list[str]:
        return ["".join(map(str, path)) for path in array_paths(self.static.fill(self.avals))]

    def without_state(self) -> AbstractTree:
        params = without_state(self.static.fill(self.avals))
        avals, static = partition(params)
        return AbstractTree(static, self.avals[: len(avals)], self.orders[: len(key_orders(params))])

    def fill(self, arrays: Sequence[Array]) -> PyTree:
        """The user's tree, without frozen marks: they decide what is differentiated, not what is traced."""
        return from_plain(reordered(self.static.fill(arrays, marks=False), self.orders))


def abstract(array: ArrayOrType, mesh: Mesh) -> ShapeDtypeStruct:
    """The type of `array` on any stage whose mesh has the axes of `mesh`."""
    placed = type_on(array, mesh)
    sharding = NamedSharding(mesh.abstract_mesh, placed.sharding.spec) if mesh.axis_names else None
    return ShapeDtypeStruct(placed.shape, placed.dtype, sharding=sharding)
