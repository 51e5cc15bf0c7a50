"""Flax Linen variables, which a module's methods write to a scope that they close over.

A `BatchNorm` that runs inside a trace leaves a tracer in its scope's dicts, where it would outlive the trace.
So we note what the dicts hold beforehand, take back what the trace wrote, and return that from the trace:

    variables = Variables.of(leaves)
    changes = variables.undo()       inside the trace, at its end
    variables.write(changes)         outside, with the trace's outputs as the values
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from remat._types import PyTree
from remat.compat.flax_state import LinenScope, linen_scopes, live_collections

Path = tuple[Any, ...]  # the number of a scope, a collection, and the names below it
Changes = list[tuple[Path, PyTree]]

_ABSENT = object()


@dataclass(frozen=True)
class Variables:
    """The mutable collections that a call can reach, with what they held before it.

    The modules run in their own scopes, with nothing lifted, so no parameter changes its name.
    """

    roots: list[LinenScope]
    before: dict[Path, PyTree]

    @classmethod
    def of(cls, leaves: Iterable[PyTree]) -> Variables:
        """Those of the bound modules among `leaves`, and of the modules whose methods are running."""
        roots = linen_scopes(getattr(leaf, "__self__", leaf) if callable(leaf) else leaf for leaf in leaves)
        return cls(roots, dict(_entries(roots)))

    @property
    def initializing(self) -> bool:
        return any(root.get_flag("initializing", False) for root in self.roots)

    def explain(self, error: Exception) -> None:
        if self.roots and isinstance(error, jax.errors.UnexpectedTracerError):
            error.add_note(
                "If a Linen submodule computes an array in setup() and several regions call it, "
                "compute that array in the method that uses it."
            )

    def undo(self) -> Changes:
        """Take back what was written since, which belongs to a trace that is ending, and return it."""
        now = _entries(self.roots)
        changes = [(path, value) for path, value in now if self.before.get(path, _ABSENT) is not value]
        self.write([(path, self.before.get(path, _ABSENT)) for path, _ in changes])
        return changes

    def write(self, changes: Changes) -> None:
        for (root, *parents, last), value in changes:
            node = functools.reduce(operator.getitem, parents, live_collections(self.roots[root]))
            if value is _ABSENT:
                del node[last]
            else:
                node[last] = value


def _entries(roots: list[LinenScope]) -> Iterator[tuple[Path, PyTree]]:
    def walk(path: Path, node: PyTree) -> Iterator[tuple[Path, PyTree]]:
        if isinstance(node, dict):
            for key, child in node.items():
                yield from walk((*path, key), child)
        else:
            yield path, node

    for index, root in enumerate(roots):
        for name, collection in live_collections(root).items():
            if root.is_mutable_collection(name):
                yield from walk((index, name), collection)
