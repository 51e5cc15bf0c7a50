"""Flax Linen variables, which a module's methods write to a scope that they close over."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

Path = tuple[Any, ...]
Changes = list[tuple[Path, Any]]

_ABSENT = object()


@dataclass(frozen=True)
class Variables:
    """The mutable collections that a call can reach, with what they held before it.

    The modules run in their own scopes, with nothing lifted, so no parameter changes its name.
    """

    roots: list[Any]
    before: dict[Path, Any]

    @classmethod
    def of(cls, leaves: Iterable[Any]) -> Variables:
        """Those of the bound modules among `leaves`, and of the modules whose methods are running."""
        linen = sys.modules.get("flax.linen")
        if linen is None:
            return cls([], {})
        owners = (getattr(leaf, "__self__", leaf) if callable(leaf) else leaf for leaf in leaves)
        given = [owner for owner in owners if isinstance(owner, linen.Module) and owner.scope is not None]
        for module in given:
            module._try_setup()  # Linen would put it off until the trace, and keep that trace's values.
        running = [m for m in linen.module._context.module_stack if m is not None and m.scope is not None]
        roots = list({id(module.scope.root): module.scope.root for module in given + running}.values())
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
            node = self.roots[root]._variables
            for key in parents:
                node = node[key]
            if value is _ABSENT:
                del node[last]
            else:
                node[last] = value


def _entries(roots: list[Any]) -> Iterator[tuple[Path, Any]]:
    def walk(path: Path, node: Any) -> Iterator[tuple[Path, Any]]:
        if isinstance(node, dict):
            for key, child in node.items():
                yield from walk((*path, key), child)
        else:
            yield path, node

    for index, root in enumerate(roots):
        for name, collection in root._variables.items():
            if root.is_mutable_collection(name):
                yield from walk((index, name), collection)
