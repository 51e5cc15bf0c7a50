"""Calls that `jax.jit` would refuse or get wrong, as calls of a flat function that it takes.

An Equinox module holds functions and flags, and an NNX object changes in place. `trees.calls.lift` makes
either a function of arrays. Here `jax.jit`'s options, which speak of arguments, are put in terms of those.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from remat._types import Array, Function, PyTree
from remat.placement.signature import Arguments, StaticArguments
from remat.planner.enclosing import without_plans
from remat.planner.trace.operands import struct_of
from remat.steps.shardings import by_prefix
from remat.steps.whole import named
from remat.trees import nnx
from remat.trees.callables import as_tree
from remat.trees.calls import Call, Outcome, lift
from remat.trees.containers import reordered
from remat.trees.marks import is_array
from remat.trees.partition import array_paths, partition

_NUMBERS = (bool, int, float, complex)
_OF_ARGUMENTS = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")


def needs_lifting(fun: Function, dynamic: Arguments) -> bool:
    """Whether the call has an NNX object, or a leaf that cannot be traced or is a module's setting."""
    if _holds_objects(fun):
        return True
    nodes = jax.tree.leaves(dynamic, _is_module)
    settings = (leaf for node in filter(_is_module, nodes) for leaf in jax.tree.leaves(node))
    others = (node for node in nodes if not (is_array(node) or _is_module(node) or _is_traceable(node)))
    return any(map(nnx.is_object, nodes)) or not all(map(is_array, settings)) or any(True for _ in others)


def traced_leaves(dynamic: Arguments) -> list[bool]:
    """For each leaf of a call with no NNX object, whether it is traced."""
    return [
        is_array(leaf) or (not _is_module(node) and _is_traceable(leaf))
        for node in jax.tree.leaves(dynamic, _is_module)
        for leaf in jax.tree.leaves(node)
    ]


def as_lifted(leaves: Sequence[PyTree]) -> list[Array]:
    """Traced leaves, as a lifted call has them."""
    return [jnp.asarray(x) if isinstance(x, _NUMBERS) else x for x in leaves]


def is_function_of(fun: Function, call: Call, leaves: Sequence[PyTree]) -> bool:
    """Whether a finished call has no state, and no arrays but these traced leaves."""
    has_state = _holds_objects(fun) or call.mutates_state or call.places_in_objects()
    if has_state or len(leaves) != len(call.arrays):
        return False
    return all(x is y or isinstance(x, _NUMBERS) for x, y in zip(leaves, call.arrays, strict=True))


def lifted(fun: Function, static: StaticArguments, arguments: Arguments) -> Call:
    """Python numbers are traced, as by `jax.jit`, but for those in modules."""
    rest, dynamic = static.split(*arguments)
    traced = jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, _NUMBERS) else x,
        dynamic,
        is_leaf=lambda x: _is_module(x) or nnx.is_object_or_frozen(x),
    )
    args, kwargs = static.joined(rest, traced)
    numbers = [where for where, *_ in rest if isinstance(where, int)]
    return lift(fun, args, kwargs, static_argnums=numbers, static_argnames=static.names)


@dataclass(frozen=True)
class Flattened:
    """A lifted call's function of arrays, with its options for `jax.jit` and the paths of what it passes."""

    fun: Function
    options: Mapping[str, Any]
    paths: tuple[Sequence[str], Sequence[str]]
    outcome: Outcome

    def result(self, outputs: Sequence[Array]) -> PyTree:
        """That of a call with no state."""
        return reordered(self.outcome.result.fill(outputs), self.outcome.orders)

    @classmethod
    def of(
        cls,
        fun: Function,
        call: Call,
        static: StaticArguments,
        arguments: Arguments,
        options: Mapping[str, Any],
    ) -> Flattened:
        bare = call.without_arrays()

        @functools.wraps(fun, updated=(), assigned=("__name__", "__qualname__"))
        def flat(*arrays: Array) -> list[Array]:
            return bare.pure(*arrays)

        del flat.__wrapped__  # Its signature is its own.
        with without_plans():
            outputs = jax.eval_shape(lambda *arrays: flat(*arrays), *map(_on_device, call.arrays))
        assert bare.outcome is not None
        result, places = bare.result(outputs), call.places_in_objects()
        changed = [index for place in bare.outcome.nnx_places for index in places[place]]
        # The caller's objects still hold what did not change.
        unchanged = {index for place in places for index in place} - set(changed)
        donates = StaticArguments.of(fun, options.get("donate_argnums"), options.get("donate_argnames"))
        count = len(arguments[0])
        given = {*(f"args[{n % count}]" for n in donates.positions if -count <= n < count)}
        given |= {f"kwargs[{name!r}]" for name in donates.names}
        own = {key: value for key, value in options.items() if key not in _OF_ARGUMENTS}
        owners = (path.partition("]")[0] + "]" for path in call.paths)
        own["donate_argnums"] = [n for n, owner in enumerate(owners) if owner in given and n not in unchanged]

        asked = [None] * len(call.arrays)
        if (entries := options.get("in_shardings")) is not None:
            rest, (args, _) = static.split(*arguments)
            positions = [n for n in range(count) if n not in {where for where, *_ in rest}]
            entries = entries if isinstance(entries, tuple | list) else [entries] * len(args)
            for position, entry, arg in zip(positions, entries, args, strict=True):
                indices = [n for n, owner in enumerate(call.owners) if owner == position]
                # What an NNX object shares with an earlier one is not among its arrays, so only count those.
                is_one = len(pairs := by_prefix(entry, arg)) == 1
                shardings = [pairs[0][0]] * len(indices) if is_one else _each_array(entry, arg)
                for index, sharding in zip(indices, shardings, strict=True):
                    asked[index] = sharding
            own["in_shardings"] = tuple(asked)
        if entries is not None or options.get("out_shardings") is not None:
            of_result = _each_array(options.get("out_shardings"), result)
            own["out_shardings"] = [*of_result, *(asked[index] for index in changed), *[None] * len(outputs)][
                : len(outputs)
            ]

        paths = [named(fun, path) for path in call.paths]
        results = [*map(jax.tree_util.keystr, array_paths(result)), *(paths[index] for index in changed)]
        return cls(flat, own, (paths, [*results, *[""] * len(outputs)][: len(outputs)]), bare.outcome)


def _each_array(option: PyTree, tree: PyTree) -> list[PyTree]:
    """The entry of a prefix of shardings for each of a tree's arrays."""
    return [entry for entry, part in by_prefix(option, tree) for _ in partition(part)[0]]


def _on_device(array: Array) -> PyTree:
    struct = struct_of(array)
    return struct if struct.is_ref else jax.typeof(struct).update(memory_space=jax.memory.Space.Device)


def _holds_objects(fun: Function) -> bool:
    """Whether it is an NNX object, a method of one, or closes over one."""
    nodes = jax.tree.leaves(as_tree(fun), nnx.is_object_or_frozen) if nnx.is_imported() else []
    return any(map(nnx.is_object, nodes))


def _is_module(node: PyTree) -> bool:
    equinox = sys.modules.get("equinox")
    return nnx.is_object(node) or (equinox is not None and isinstance(node, equinox.Module))


def _is_traceable(leaf: PyTree) -> bool:
    return isinstance(leaf, (*_NUMBERS, jax.Ref)) or hasattr(leaf, "dtype")
