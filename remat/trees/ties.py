"""NNX variables and modules that a tree holds in several places, and keeping them one.

NNX ties weights by identity, which `jax.tree.map` forgets: it makes a new variable for each place. A tree is
*hollow* when its later places hold a `Tie` instead, which is part of the structure and so survives any map:

    tied     Model(embed=Param(w), head=<the same Param>)
    hollow   Model(embed=Param(w), head=Param(Tie to .embed))

A hollow tree has each array once, under the user's own path. Plain arrays have no identity, so one that is
given twice is two parameters.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import jax
from jax.tree_util import keystr

from remat._types import PyTree
from remat.trees import nnx
from remat.trees.frozen_arrays import is_frozen

KeyPath: TypeAlias = tuple[Any, ...]  # A node's keys may be of any type.


@jax.tree_util.register_static
@dataclass(frozen=True, repr=False)
class Tie:
    """Stands for a leaf of a repeated object. It is relative, so the tree can be put inside another.

    The object is `depth` keys above the leaf. From the nearest node that holds both, its place is `here`
    and its first place is `there`.
    """

    depth: int
    here: KeyPath
    there: KeyPath

    def __repr__(self) -> str:
        return f"<tied to {keystr(self.there)}>"

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"This NNX variable is shared with {keystr(self.there)}, which alone holds its value in a "
            "pipeline's parameters and gradients. Apply updates to what `place` returned, and `gather` all "
            "the stages together to get your model back."
        )

    __jax_array__ = __getitem__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __matmul__ = __rmatmul__ = _refuse


@dataclass(frozen=True)
class Ties:
    """For each later place of a shared object, its first. They apply to any tree of the same structure."""

    firsts: Mapping[KeyPath, KeyPath]

    @classmethod
    def of(cls, tree: PyTree) -> Ties:
        """Those that the identities of the objects in `tree` make."""
        seen: dict[int, tuple[KeyPath, PyTree]] = {}  # It holds each object, so that its id stays taken.
        firsts: dict[KeyPath, KeyPath] = {}

        def stops(path: KeyPath, node: PyTree) -> bool:
            if nnx.is_object(node) and (first := seen.setdefault(id(node), (path, node))[0]) != path:
                firsts[path] = first
                return True
            return is_frozen(node)

        if nnx.is_imported():
            jax.tree.leaves_with_path(tree, stops, is_leaf_takes_path=True)
        return cls(firsts)

    @classmethod
    def marked_in(cls, hollow: PyTree) -> Ties:
        """Those of a hollow tree, but for any that lead out of it."""
        firsts = {}
        for path, tie in jax.tree.leaves_with_path(hollow, _is_end) if nnx.is_imported() else ():
            if isinstance(tie, Tie) and tie.depth < len(path):
                place = path[: len(path) - tie.depth]
                if place[-len(tie.here) :] == tie.here:
                    firsts[place] = (*place[: -len(tie.here)], *tie.there)
        return cls(firsts)

    def __bool__(self) -> bool:
        return bool(self.firsts)

    def origin(self, path: KeyPath) -> KeyPath:
        """The first place of the leaf at `path`."""
        place = self._repeat_above(path)
        return path if place is None else self.origin((*self.firsts[place], *path[len(place) :]))

    def hollowed(self, tree: PyTree) -> PyTree:
        def mark(path: KeyPath, leaf: PyTree) -> PyTree:
            if (place := self._repeat_above(path)) is None:
                return leaf
            first = self.firsts[place]
            common = next(i for i, (a, b) in enumerate(zip(place, first, strict=False)) if a != b)
            return Tie(len(path) - len(place), place[common:], first[common:])

        return jax.tree.map_with_path(mark, tree, is_leaf=is_frozen) if self else tree

    def restored(self, tree: PyTree) -> PyTree:
        """`tree` with new objects, and with the one of its first place in each later place."""
        made: dict[KeyPath, PyTree] = {}

        def rebuilt(path: KeyPath, node: PyTree) -> PyTree:
            def child(below: KeyPath, leaf: PyTree) -> PyTree:
                return rebuilt((*path, *below), leaf) if below and nnx.is_object(leaf) else leaf

            def is_child(other: PyTree) -> bool:
                return is_frozen(other) or (other is not node and nnx.is_object(other))

            if self.firsts.get(path) in made:
                return made[self.firsts[path]]
            made[path] = jax.tree.map_with_path(child, node, is_leaf=is_child)
            return made[path]

        return rebuilt((), tree) if self else tree

    def _repeat_above(self, path: KeyPath) -> KeyPath | None:
        return next((path[:end] for end in range(len(path) + 1) if path[:end] in self.firsts), None)


def hollowed(tree: PyTree) -> PyTree:
    """`tree` with each shared variable once. It is `tree` itself if nothing is shared."""
    return Ties.of(tree).hollowed(tree)


def tied(tree: PyTree) -> PyTree:
    """The inverse of `hollowed`."""
    return Ties.marked_in(tree).restored(tree)


def _is_end(node: PyTree) -> bool:
    return isinstance(node, Tie) or is_frozen(node)
