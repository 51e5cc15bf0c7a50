"""What flattening a pytree forgets: the order of its dicts, and that its containers can change.

JAX sorts keys, so a function that loops over `{"z": 1, "a": 2}` would meet "a" first under a wrapper, and one
that appends to a list would append to a copy. We put the order back, and refuse the change.

>>> tree = {"z": 1, "a": 2}
>>> jax.tree.map(str, tree), map_leaves(lambda _, leaf: str(leaf), tree)
({'a': '2', 'z': '1'}, {'z': '1', 'a': '2'})
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import jax

from remat._types import PyTree
from remat.trees import nnx
from remat.trees.frozen_arrays import is_frozen
from remat.trees.ties import KeyPath, Ties

KeyOrders = Sequence[Sequence[Hashable]]
_Items = list[tuple[Hashable, PyTree]]


def key_orders(tree: PyTree) -> KeyOrders:
    """The keys of each dict in `tree`, as inserted."""
    return [list(node) for node in _dicts(tree)]


def reordered(tree: PyTree, orders: KeyOrders) -> PyTree:
    """Put the dicts of a freshly unflattened `tree`, which JAX sorted, back in their `key_orders`."""
    for node, keys in zip(_dicts(tree), orders, strict=False):
        if node.keys() == set(keys):
            for key in keys:
                node[key] = node.pop(key)
    return tree


def map_leaves(
    change: Callable[[KeyPath, PyTree], PyTree], tree: PyTree, is_leaf: Callable[[PyTree], bool] | None = None
) -> PyTree:
    """`jax.tree.map_with_path` that keeps the order of dicts, and meets a shared NNX variable once."""
    ties = Ties.of(tree)
    changed = jax.tree.map_with_path(change, ties.hollowed(tree), is_leaf=is_leaf)
    return reordered(ties.restored(changed), key_orders(tree))


def same_structure(first: PyTree, second: PyTree, is_leaf: Callable[[PyTree], bool] | None = None) -> bool:
    structure: object = jax.tree.structure(first, is_leaf)
    return bool(structure == jax.tree.structure(second, is_leaf))


@contextmanager
def unchanged(tree: PyTree, describe: Callable[[KeyPath], str]) -> Iterator[None]:
    """Raise if the block changes a container in `tree`, which is a copy that the caller never sees."""
    watched: list[tuple[KeyPath, PyTree, _Items]] = []

    def watch(path: KeyPath, node: PyTree) -> bool:
        if nnx.is_object(node):  # Its changes are carried out.
            return True
        if (items := _items(node)) is not None:
            watched.append((path, node, items))
        return is_frozen(node)

    jax.tree.leaves_with_path(tree, watch, is_leaf_takes_path=True)
    yield
    for path, node, before in watched:
        if _identities(_items(node) or []) != _identities(before):
            raise ValueError(
                f"The function mutated the {type(node).__name__} {describe(path)}. It works on a copy of "
                "its arguments, so the change would be lost. Return the new value instead, or copy the "
                f"{type(node).__name__} before changing it."
            )


def _dicts(tree: PyTree) -> list[dict[Hashable, PyTree]]:
    found = []

    def visit(node: PyTree) -> bool:
        if isinstance(node, dict) and _is_node(node):
            found.append(node)
        return is_frozen(node)  # Flattening it would add an op to the trace.

    jax.tree.leaves(tree, is_leaf=visit)
    return found


def _is_node(value: PyTree) -> bool:
    return bool(jax.tree_util.is_tree_node(type(value)))


def _items(node: PyTree) -> _Items | None:
    """What a container holds. None for a leaf, which is not copied."""
    if not _is_node(node):
        return None
    if isinstance(node, list):
        return list(enumerate(node))
    if isinstance(node, dict):
        return list(node.items())
    if dataclasses.is_dataclass(node):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return [(name, value) for name, value in getattr(node, "__dict__", {}).items() if _is_state(node, name)]


def _is_state(node: PyTree, name: str) -> bool:
    """Private attributes and cached properties change without the user meaning them to."""
    return not name.startswith("_") and not isinstance(getattr(type(node), name, None), cached_property)


def _identities(items: _Items) -> list[tuple[Hashable, int]]:
    return [(key, id(value)) for key, value in items]
