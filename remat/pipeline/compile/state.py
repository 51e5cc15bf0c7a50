"""The state of a model: arrays that a stage changes, and that nothing trains.

State travels among the parameters, frozen. NNX changes it in place, in variables other than `Param`s. Linen
and Equinox take it and return it as a value, which `WithState` puts beside the parameters. Either way, a
trace gives *changes*: the new arrays, by their position among the parameters' arrays.

What becomes of the changes depends on what a step promises:

    exact=True     Every microbatch starts from the step's state, with its own fold of the random keys. The
                   changes are *reported* as metrics are, so the proof makes them those of the whole batch.
    exact=False    The changes are *carried* from each forward action of a stage to its next.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.sharding import Mesh

from remat._types import Array, Function, PyTree
from remat.graph.ir import flatten
from remat.pipeline.compile.forwarding import forwarded
from remat.pipeline.devices import put, type_on
from remat.trees import nnx
from remat.trees.calls import Call, lift
from remat.trees.containers import map_leaves
from remat.trees.marks import frozen, is_array, is_frozen, is_key, thaw, unmarked
from remat.trees.partition import Static, array_paths, partition
from remat.trees.ties import KeyPath

StateChanges: TypeAlias = dict[int, Array]


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class WithState:
    """Parameters, and the state that their function takes as a value. The parameters' arrays come first."""

    params: PyTree
    state: PyTree

    @classmethod
    def of(cls, params: PyTree, state: PyTree) -> PyTree:
        return params if state is None else cls(params, frozen(as_state(state)))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[str, PyTree]], Hashable]:
        return [("", self.params), ("<state>", self.state)], None

    @classmethod
    def tree_unflatten(cls, _: Hashable, children: Sequence[PyTree]) -> WithState:
        return cls(*children)


def as_state(tree: PyTree) -> PyTree:
    """`tree` with arrays in place of its Python numbers, which may then change, as under `jax.jit`."""
    return map_leaves(lambda _, x: jnp.asarray(x) if type(x) in (int, float, complex) else x, tree, is_frozen)


def without_state(tree: PyTree) -> PyTree:
    return tree.params if isinstance(tree, WithState) else tree


def variables_frozen(tree: PyTree) -> PyTree:
    """`tree` with its NNX state frozen, so that it gets no gradient and no update moves it."""
    return _map_state(lambda variable: frozen(as_state(variable)), tree)


def variables_thawed(tree: PyTree) -> PyTree:
    def plain(leaf: PyTree) -> PyTree:
        return unmarked(leaf) if is_array(unmarked(leaf)) else leaf

    return _map_state(lambda variable: jax.tree.map(plain, variable, is_leaf=is_frozen), tree)


def _map_state(fun: Function, tree: PyTree) -> PyTree:
    if not nnx.is_imported() or not any(map(_is_state, jax.tree.leaves(tree, _is_variable_or_frozen))):
        return tree
    return map_leaves(lambda _, node: fun(node) if _is_state(node) else node, tree, _is_variable_or_frozen)


def _is_state(node: PyTree) -> bool:
    return nnx.is_variable(node) and nnx.is_state(node)


def _is_variable_or_frozen(node: PyTree) -> bool:
    return nnx.is_variable(node) or is_frozen(node)


class StateWatcher:
    """Calls functions inside a trace, and notes their `changes` to `arrays`, which are the parameters'."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays, self._positions = arrays, {id(array): index for index, array in enumerate(arrays)}
        self._seen: dict[int, list[int]] = {}  # By variable, since a second call finds new arrays in it.
        self.changes: StateChanges = {}

    def apply(self, fun: Function, params: PyTree, x: PyTree, /, **kwargs: PyTree) -> PyTree:
        """`fun(params, x)`, or the result of `fun(params, x, state)` without the state that it returns."""
        if not isinstance(params, WithState):
            return self.call(fun, params, x, **kwargs)
        positions = [self._positions[id(array)] for array in partition(params.state)[0]]
        expected: object = jax.tree.structure(thaw(params.state))
        result = self.call(fun, params.params, x, params.state, **kwargs)
        if not isinstance(result, tuple) or len(result) != 2 or expected != jax.tree.structure(result[1]):
            raise TypeError(
                f"A function that is given state must return (result, state), with a state like {expected}, "
                f"but it returned {jax.tree.structure(result)}."
            )
        self._note(positions, result[1])
        if partition(result[1])[1] != partition(thaw(params.state))[1]:
            raise TypeError(
                "The function changes a part of its state that is no array or number, such as a flag or a "
                "string. Only arrays can come out of a compiled step, so make it one."
            )
        return result[0]

    def call(self, fun: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        call = lift(fun, args, kwargs)
        outputs = call.pure(*call.arrays)
        untouched = _untouched(call)
        changed = [holder for holder in call.changed if id(holder) not in untouched]
        for holder in changed:
            if id(holder) not in self._seen:
                self._seen[id(holder)] = self._positions_of(holder)
        before = [(holder, holder.get_raw_value()) for holder in call.changed if id(holder) in untouched]
        result = call.finish(outputs)
        for holder, value in before:
            holder.set_raw_value(value)
        for holder in changed:
            self._note(self._seen[id(holder)], holder)
        return result

    def _positions_of(self, holder: PyTree) -> list[int]:
        arrays = partition(holder)[0]
        if nnx.is_variable(holder) and not nnx.is_state(holder):
            problem = "a parameter, which only the optimizer may change. Compute the new value, and use that"
        elif not nnx.is_variable(holder):
            problem = "state outside an nnx.Variable. Hold it in one, or pass it as state= and return it"
        elif not arrays or any(id(array) not in self._positions for array in arrays):
            problem = f"a {type(holder).__name__} that is no array of its params. Pass the module as params"
        else:
            return [self._positions[id(array)] for array in arrays]
        raise ValueError(f"The function mutates {problem}.")

    def _note(self, positions: Sequence[int], tree: PyTree) -> None:
        old, new = [self._arrays[position] for position in positions], partition(tree)[0]
        before, after = ([f"{x.dtype}{list(x.shape)}" for x in arrays] for arrays in (old, new))
        if before != after:
            raise TypeError(
                f"The function changes state from {', '.join(before)} to {', '.join(after) or 'no array'}. "
                "State must keep its shapes and dtypes, so create it with those that it will have."
            )
        self.changes = dict(sorted((self.changes | dict(zip(positions, new, strict=True))).items()))


def _untouched(call: Call) -> set[int]:
    """The ids of the variables that a traced call gave new arrays with their old values."""
    # State may be written back as it was at no harm, so only a parameter is worth another trace.
    if not any(nnx.is_variable(holder) and not nnx.is_state(holder) for holder in call.changed):
        return set()
    sources = forwarded(flatten(jax.make_jaxpr(call.pure)(*call.arrays)))[call.result_count :]
    assert call.outcome is not None
    contents, _ = call.outcome.state.fill([-1 if at is None else at for at in sources], marks=False)
    places = call.places_in_objects()
    return {
        id(holder)
        for holder, place, new in zip(call.changed, call.outcome.nnx_places, contents, strict=False)
        if nnx.is_variable(holder) and jax.tree.leaves(new) == places[place]
    }


def as_report(changes: StateChanges) -> StateChanges:
    """The changes as plain arrays, which can be merged and sent to other hosts as metrics are."""
    return {at: jax.random.key_data(x) if is_key(x) else lax.stop_gradient(x) for at, x in changes.items()}


def from_report(array: Array, like: PyTree) -> Array:
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array


def own_keys(keys: Array, number: Array) -> Array:
    """Microbatch `number`'s fold of an array of keys."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), number).reshape(keys.shape)


def placed_changes(params: PyTree, reported: StateChanges, mesh: Mesh) -> StateChanges:
    """What was reported of a stage's arrays, on its devices. Every process must make this call."""
    old = partition(params)[0] if reported else []
    return {at: put(from_report(x, old[at]), type_on(old[at], mesh).sharding) for at, x in reported.items()}


def write_variables(params: PyTree, changes: Mapping[KeyPath, Array]) -> None:
    """Put new arrays in the NNX variables of `params`, in place."""
    for above, node in jax.tree.leaves_with_path(params, _is_variable_or_frozen) if changes else ():
        if (
            nnx.is_variable(node)
            and (paths := [(*above, *p) for p in array_paths(node)])
            and paths[0] in changes
        ):
            node.set_raw_value(partition(node.get_raw_value())[1].fill(changes[path] for path in paths))


def streams_in(arrays: Sequence[ShapeDtypeStruct], static: Static) -> list[int]:
    """The positions of the random keys among a tree's frozen arrays."""
    return [index for index, mark in enumerate(static.frozen) if mark and is_key(arrays[index])]
