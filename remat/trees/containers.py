"""What flattening a pytree forgets: the order of its dicts, and that its containers can change."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import jax

from remat.trees import nnx
from remat.trees.frozen_arrays import is_frozen

KeyOrders = Sequence[Sequence[Any]]


def key_orders(tree: Any) -> KeyOrders:
    """The keys of each dict in `tree`, as inserted."""
    return [list(node) for node in _nodes(tree, _is_dict)]


def reordered(tree: Any, orders: KeyOrders) -> Any:
    """Put the dicts of a freshly unflattened `tree`, which JAX sorted, back in their `key_orders`."""
    for node, keys in zip(_nodes(tree, _is_dict), orders, strict=False):
        if node.keys() == set(keys):
            for key in keys:
                node[key] = node.pop(key)
    return tree


@contextmanager
def unchanged(tree: Any, describe: Callable[[Sequence[Any]], str]) -> Iterator[None]:
    """Raise if the block changes a container in `tree`, which is a copy that the caller never sees."""
    watched: list[tuple[Any, Any, list[tuple[Any, int]], list[Any]]] = []

    def watch(path: Any, node: Any) -> bool:
        if nnx.is_object(node):  # Its changes are carried out.
            return True
        if (items := _items(node)) is not None:
            watched.append((path, node, _identities(items), items))  # `items` keeps the ids taken.
        return is_frozen(node)

    jax.tree.leaves_with_path(tree, watch, is_leaf_takes_path=True)
    yield
    for path, node, before, _ in watched:
        if _identities(_items(node) or []) != before:
            raise ValueError(
                f"The function mutated the {type(node).__name__} {describe(path)}. It works on a copy of "
                "its arguments, so the change would be lost. Return the new value instead, or copy the "
                f"{type(node).__name__} before changing it."
            )


def _is_dict(node: Any) -> bool:
    return isinstance(node, dict)


def _nodes(tree: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    found = []

    def visit(node: Any) -> bool:
        if wanted(node) and _is_node(node):
            found.append(node)
        return is_frozen(node)  # Flattening it would add an op to the trace.

    jax.tree.leaves(tree, is_leaf=visit)
    return found


def _is_node(value: Any) -> bool:
    return bool(jax.tree_util.is_tree_node(type(value)))


def _items(node: Any) -> list[tuple[Any, Any]] | None:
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


def _is_state(node: Any, name: str) -> bool:
    """Private attributes and cached properties change without the user meaning them to."""
    return not name.startswith("_") and not isinstance(getattr(type(node), name, None), cached_property)


def _identities(items: list[tuple[Any, Any]]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in items]
