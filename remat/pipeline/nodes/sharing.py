"""NNX variables that are shared, within a node's parameters or between nodes, when new ones are assigned.

NNX ties weights by identity, and an update by `jax.tree.map` makes a new variable for each place. Within one
node we tie them again. Between nodes, the variables that replaced a shared one must agree:

    a, b = ScheduleNode(f, params=embed), ScheduleNode(g, params=head)    # one kernel, at version 0
    a.params = update(a.params)    # version 1; `b` cannot run forward until it has caught up
    b.params = update(b.params)    # version 1 again, so it must have the same value
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from remat._types import PyTree
from remat.trees import nnx
from remat.trees.containers import same_structure
from remat.trees.marks import is_frozen, is_inexact
from remat.trees.ties import KeyPath, Ties


@dataclass(frozen=True, eq=False)
class _Version:
    """A variable after `number` assignments. It stays in its `lineage` while any node holds it."""

    variable: PyTree
    name: str
    number: int
    lineage: weakref.WeakSet[_Version]

    def check(self, name: str, newest: float) -> None:
        for other in self.lineage:
            is_due = other is not self and self.number <= other.number <= newest
            if is_due and _differ(self.variable, other.variable):
                raise ValueError(
                    f"{name} and {other.name} were one shared NNX variable, but the nodes' params now give "
                    "them different values. Its gradient is the sum of the nodes', so assign each node the "
                    "same update, or use a Pipeline, which does that. To untie them, give one node an "
                    "nnx.clone of the module when you make it."
                )


# By the variable's id, which stays taken since the version holds it.
_versions: weakref.WeakValueDictionary[int, _Version] = weakref.WeakValueDictionary()


class NodeParams:
    """The parameters of the node called `owner`. If they are an update of `old`, they keep its ties."""

    def __init__(self, tree: PyTree, owner: str, old: NodeParams | None = None) -> None:
        if old is not None and (not old._versions or not same_structure(old.tree, tree)):
            old = None
        self.tree: PyTree = tree if old is None else _with_ties_of(old.tree, tree, owner)
        self._owner = owner
        self._versions: dict[KeyPath, _Version] = {}
        for path, variable in _variables(self.tree).items():
            name, before = self._name(path), old._versions.get(path) if old else None
            number, lineage = (before.number + 1, before.lineage) if before else (0, weakref.WeakSet())
            version = _versions.get(id(variable)) or _Version(variable, name, number, lineage)
            if before and version is not before:
                version.check(name, newest=version.number)
            self._versions[path] = version
        for path, version in self._versions.items():  # Only now, so that a refusal leaves no trace.
            self._versions[path] = version = _versions.setdefault(id(version.variable), version)
            version.lineage.add(version)

    def checked(self) -> PyTree:
        """The tree, unless another node has left it behind."""
        for path, version in self._versions.items():
            if len(version.lineage) > 1:
                version.check(self._name(path), newest=np.inf)
        return self.tree

    def _name(self, path: KeyPath) -> str:
        return f"{self._owner}.params{keystr(path)}"


def _variables(tree: PyTree) -> dict[KeyPath, PyTree]:
    if not nnx.is_imported():
        return {}
    from flax.nnx import Variable

    leaves = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, Variable) or is_frozen(node))
    return {path: leaf for path, leaf in leaves if isinstance(leaf, Variable)}


def _with_ties_of(old: PyTree, new: PyTree, owner: str) -> PyTree:
    ties = Ties.of(old)
    if not ties or ties == Ties.of(new):
        return new
    leaves = dict(jax.tree.leaves_with_path(new))
    for path, leaf in leaves.items():
        if (origin := ties.origin(path)) != path and _differ(leaf, leaves[origin]):
            raise ValueError(
                f"In {owner}, params{keystr(origin)} and params{keystr(path)} are one shared variable, but "
                "the new params give them different values. Update the model in place, as nnx.Optimizer "
                "does, or make a new node to untie them."
            )
    return ties.restored(new)


def _differ(first: PyTree, second: PyTree) -> bool:
    """Whether their floating arrays are known to differ. They may be on different devices."""
    for a, b in zip(jax.tree.leaves(first, is_frozen), jax.tree.leaves(second, is_frozen), strict=False):
        if all(is_inexact(x) and not isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in (a, b)):
            a, b = (np.asarray(x) if getattr(x, "is_fully_addressable", True) else x for x in (a, b))
            if not jnp.array_equal(a, b, equal_nan=True):
                return True
    return False
