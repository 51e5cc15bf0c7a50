"""Flax NNX objects, which change in place, as values that go into a pure function and come out of it.

NNX refuses to change an object inside a trace that it was made outside of. So the trace gets copies:

    plain, objects = take_apart(tree)              outside: each object becomes its variables
    copies, inner = put_together(plain, objects)   inside: new objects, which the function may change
    changes = inner.changes()                      inside: the variables that now hold other arrays
    objects.write(changes)                         outside, with the trace's outputs as the values

Flax is never imported here. If the user has not imported it, there are no such objects.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from remat._types import PyTree
from remat.compat.flax_state import is_from_another_trace
from remat.trees.frozen_arrays import is_frozen, unmarked

AttributePath = tuple[Any, ...]  # the number of an object, and the way down from it
NewContents = list[tuple[int, PyTree]]

_ADVICE = (
    "remat carries the state of the NNX objects that it can see: the function, its arguments and the "
    "variables that it closes over, but not globals. Pass the object as an argument."
)


def is_imported() -> bool:
    return "flax.nnx" in sys.modules


def is_object(value: PyTree) -> bool:
    """Whether `value` is an NNX module, generator or variable. Never imports Flax."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def is_variable(value: PyTree) -> bool:
    return is_imported() and isinstance(value, sys.modules["flax.nnx"].Variable)


def is_state(value: PyTree) -> bool:
    """Whether `value` is an NNX variable other than a parameter."""
    return is_object(value) and not isinstance(value, sys.modules["flax.nnx"].Param)


def is_diff_state(argnum: PyTree) -> bool:
    """Whether `argnum` is an `nnx.DiffState`, which narrows one argument with a filter."""
    return is_imported() and isinstance(argnum, sys.modules["flax.nnx"].DiffState)


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class _Contents:
    """Stands in a tree for one object. What an earlier object shares with it is left out."""

    paths: tuple[AttributePath, ...]
    entries: Sequence[PyTree]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[str, PyTree]], tuple[AttributePath, ...]]:
        names = ("".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in p[1:]) for p in self.paths)
        return list(zip(names, self.entries, strict=True)), self.paths

    @classmethod
    def tree_unflatten(cls, paths: tuple[AttributePath, ...], entries: Sequence[PyTree]) -> _Contents:
        return cls(paths, entries)


@dataclass(frozen=True)
class Objects:
    """The NNX objects in a tree, split together so that what they share stays shared."""

    roots: list[PyTree]
    graphdef: Hashable
    paths: list[AttributePath]
    entries: list[PyTree]  # Variables, and arrays held without one.
    leaves: list[list[PyTree]]  # What each entry held at the split.

    @classmethod
    def of(cls, roots: list[PyTree]) -> Objects:
        if not roots:
            return cls([], None, [], [], [])
        nnx = sys.modules["flax.nnx"]
        graphdef, state = nnx.split(roots, graph=True)
        flat = nnx.to_flat_state(state)
        entries = [entry for _, entry in flat]
        held = [[*map(unmarked, jax.tree.leaves(entry, is_frozen))] for entry in entries]
        return cls(roots, graphdef, [path for path, _ in flat], entries, held)

    def changes(self) -> NewContents:
        """The position and the new content of each entry that changed since the split."""
        now = Objects.of(self.roots)
        if now.paths != self.paths or now.graphdef != self.graphdef:
            raise ValueError(_structure_error(self, now))
        return [
            (index, entry.get_raw_value() if is_object(entry) else entry)
            for index, entry in enumerate(now.entries)
            if list(map(id, now.leaves[index])) != list(map(id, self.leaves[index]))
        ]

    def rejected_by(self, which: PyTree) -> list[PyTree]:
        """The entries that an NNX filter does not match."""
        matches = sys.modules["flax.nnx"].filterlib.to_predicate(which)
        return [x for path, x in zip(self.paths, self.entries, strict=True) if not matches(path[1:], x)]

    def locate(self, tree: PyTree) -> dict[int, AttributePath]:
        """For each leaf of `tree` that is one of these objects, or a part of one, where it is among them."""
        leaves = jax.tree.leaves(tree, is_leaf=is_object_or_frozen) if self.roots else []
        if not any(map(is_object, leaves)):
            return {}
        paths = {id(node): path for path, node in self._nodes().items() if is_object(node)}
        return {index: paths[id(leaf)] for index, leaf in enumerate(leaves) if id(leaf) in paths}

    def substitute(self, tree: PyTree, located: dict[int, AttributePath]) -> PyTree:
        """`tree` with these objects in the places where `locate` found their twins."""
        if not located:
            return tree
        (leaves, treedef), nodes = jax.tree.flatten(tree, is_leaf=is_object_or_frozen), self._nodes()
        return jax.tree.unflatten(
            treedef, [nodes[located[i]] if i in located else x for i, x in enumerate(leaves)]
        )

    def _nodes(self) -> dict[AttributePath, PyTree]:
        return dict(sys.modules["flax.nnx"].iter_graph(self.roots, graph=True))

    def write(self, changes: NewContents) -> None:
        for index, content in changes:
            if is_object(entry := self.entries[index]):
                entry.set_raw_value(content)  # Unlike `nnx.update`, refuses to leak a tracer.
            else:
                _assign(self.roots, self.paths[index], content)


def take_apart(tree: PyTree) -> tuple[PyTree, Objects]:
    """`tree` with plain data in place of its NNX objects, and those objects."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf=is_object_or_frozen)
    places = [index for index, leaf in enumerate(leaves) if is_object(leaf)]
    objects = Objects.of([leaves[place] for place in places])
    if not places:
        return tree, objects
    owned: list[dict[AttributePath, PyTree]] = [{} for _ in places]
    for path, entry in zip(objects.paths, objects.entries, strict=True):
        owned[path[0]][path] = entry
    for place, own in zip(places, owned, strict=True):
        leaves[place] = _Contents((*own,), [*own.values()])
    return jax.tree.unflatten(treedef, leaves), objects


def put_together(tree: PyTree, like: Objects) -> tuple[PyTree, Objects]:
    """The inverse of `take_apart`. The objects are new, and may be changed in the current trace."""
    if not like.roots:
        return tree, like
    nnx = sys.modules["flax.nnx"]
    leaves, treedef = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, _Contents) or is_frozen(x))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, _Contents)]
    entries = [entry for place in places for entry in leaves[place].entries]
    roots = nnx.merge(like.graphdef, nnx.from_flat_state(zip(like.paths, entries, strict=True)))
    for place, root in zip(places, roots, strict=True):
        leaves[place] = root
    return jax.tree.unflatten(treedef, leaves), Objects.of(roots)


def explain(error: Exception) -> None:
    """Add the way out to Flax's refusal to change an object from another trace."""
    if is_from_another_trace(error) and _ADVICE not in getattr(error, "__notes__", ()):
        error.add_note(_ADVICE)


def is_object_or_frozen(node: PyTree) -> bool:
    """Where a search for objects stops. Flattening a frozen array would add an op to the trace."""
    return is_object(node) or is_frozen(node)


def _assign(node: PyTree, path: AttributePath, content: PyTree) -> None:
    *parents, last = path
    for key in parents:
        node = getattr(node, key) if is_object(node) and isinstance(key, str) else node[key]
    if is_object(node) and isinstance(last, str):
        setattr(node, last, content)
    else:
        node[last] = content


def _structure_error(before: Objects, after: Objects) -> str:
    moved = sorted(".".join(map(str, path[1:])) for path in set(before.paths) ^ set(after.paths))
    what = f"added or removed {', '.join(moved)}" if moved else "changed an attribute that is not an array"
    kinds = ", ".join(dict.fromkeys(type(root).__name__ for root in before.roots))
    return (
        f"The function {what} in an NNX object ({kinds}). Only new values of existing variables can be "
        "carried out of it. Create the variable, or set the attribute, before the call."
    )
