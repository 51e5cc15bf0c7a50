"""Running a function for everything that another could differ in, and how precise each leaf is.

Leaves go by the names that a failure shows. For `loss(params, x)` they are "the result", "the gradient of
args[0]['w']" and "the gradient of args[1]", and an NNX model adds "the new state of ..." for each variable.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from remat._types import Array, Function, PyTree
from remat.compat.jaxprs import inner_eqns
from remat.graph.ir import flatten
from remat.loops.carries import as_arrays
from remat.trees import nnx
from remat.trees.callables import as_tree
from remat.trees.calls import lift
from remat.trees.marks import is_array, is_inexact, is_key

OWN = "the function's own "  # in the name of a leaf that belongs to a model given as the function


class Observation:
    """A function's values, gradients and new module state, as one jitted program."""

    def __init__(
        self,
        fun: Function,
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree],
        selected: list[int] | None,
        has_aux: bool,
    ) -> None:
        numbers = [0] if selected is None else selected  # other Python floats stay static, as settings
        args = [
            as_arrays(arg) if n in numbers and _has_only_floats(arg) else arg for n, arg in enumerate(args)
        ]
        self._call = call = lift(functools.partial(_observed, as_tree(fun), has_aux), args, kwargs)
        is_selected = [selected is None or owner in selected for owner in call.owners]
        self._wanted = [i for i, x in enumerate(call.arrays) if is_selected[i] and is_inexact(x)]
        self._own = [i for i, path in enumerate(call.paths) if path.startswith("fun")]
        self._program = jax.jit(self._evaluate)
        self._jaxpr = self._program.trace(call.arrays).jaxpr

    def _evaluate(self, arrays: list[Array]) -> dict[str, Array]:
        def forward(chosen: dict[int, Array]) -> tuple[list[Array], dict[str, Array]]:
            outputs = self._call.pure(*(chosen.get(i, array) for i, array in enumerate(arrays)))
            primary, result, state = self._call.result(outputs)
            self.structure: Hashable = jax.tree.structure(result)
            leaves = _named("the result", result) | state
            self._static = {name: leaf for name, leaf in leaves.items() if not is_array(leaf)}
            arrays_only = {name: leaf for name, leaf in leaves.items() if is_array(leaf)}
            return [*filter(is_inexact, jax.tree.leaves(primary))], arrays_only

        primary, pull_back, leaves = jax.vjp(forward, {i: arrays[i] for i in self._wanted}, has_aux=True)
        random = np.random.default_rng(0)
        (gradients,) = pull_back([_cotangent(y, random) for y in primary])
        return dict(leaves) | {f"the gradient of {self._name(i)}": d for i, d in gradients.items()}

    def _name(self, index: int) -> str:
        path = self._call.paths[index]
        return f"{OWN}array {index}" if index in self._own else path

    def leaves(self) -> dict[str, PyTree]:
        return {**self._static, **self._outputs}

    def holds_the_arrays_of(self, other: Observation) -> bool:
        """Whether the two functions are themselves the same model, so that their own leaves compare."""
        mine, theirs = ([on_host(run._call.arrays[i]) for i in run._own] for run in (self, other))
        return len(mine) == len(theirs) and all(map(np.array_equal, mine, theirs))

    @functools.cached_property
    def _outputs(self) -> dict[str, Array]:
        return dict(self._program(self._call.arrays))

    @functools.cached_property
    def epsilons(self) -> dict[str, float]:
        """For each array, the rounding step of the coarsest dtype that it was computed through."""
        graph = flatten(self._jaxpr)
        coarsest = [_epsilon(aval) for aval in graph.avals]
        for op in graph.ops:
            inside = (v.aval for eqn in inner_eqns(op.eqn) for v in eqn.outvars)
            step = max([0.0, *(coarsest[value] for value in op.inputs), *map(_epsilon, inside)])
            for value in op.outputs:
                coarsest[value] = max(coarsest[value], step)
        return {name: coarsest[value] for name, value in zip(self._outputs, graph.outputs, strict=True)}

    def noise(self, name: str) -> float:
        """How far rounding alone moves a leaf. Some gradients, a bias's before a norm, are nothing else."""
        epsilon, random = self.epsilons[name], np.random.default_rng(0)

        def nudged(x: Array) -> Array:
            return x * (1 + epsilon * random.choice([-1, 1], x.shape)).astype(x.dtype) if is_inexact(x) else x

        moved = self._program([*map(nudged, self._call.arrays)])[name]
        largest = max(magnitude(on_host(leaf)) for leaf in self._outputs.values() if is_inexact(leaf))
        # The cap keeps a jump, such as an argmax that changes, from passing for noise.
        return min(8 * magnitude(on_host(moved) - on_host(self._outputs[name])), 16 * epsilon * largest)


def _observed(
    fun: Function, has_aux: bool, /, *args: PyTree, **kwargs: PyTree
) -> tuple[PyTree, PyTree, dict[str, PyTree]]:
    """What to differentiate, the whole result, and the state of every NNX object afterwards."""
    result = as_arrays(fun(*args, **kwargs))
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"With has_aux=True the functions must return a pair, but one returned {result!r:.200}."
        )
    state: dict[str, PyTree] = {}
    for where, tree in [(f"{OWN}modules", fun), ("args", args), ("kwargs", kwargs)]:
        objects = {at: x for at, x in _named(where, tree, nnx.is_object).items() if nnx.is_object(x)}
        for number, (path, module) in enumerate(objects.items()):
            owner = f"{where}[{number}]" if tree is fun else path
            state |= _named(f"the new state of {owner}", as_arrays(nnx.take_apart(module)[0]))
    return result[0] if has_aux else result, result, state


def _named(prefix: str, tree: PyTree, is_leaf: Callable[[PyTree], bool] | None = None) -> dict[str, PyTree]:
    return {
        prefix + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)
    }


def _has_only_floats(tree: PyTree) -> bool:
    return all(isinstance(leaf, float | complex) or is_array(leaf) for leaf in jax.tree.leaves(tree))


def _cotangent(y: Array, random: np.random.Generator) -> Array:
    """One for a loss. Random for an array, since ones would hide a transposed or normalised gradient."""
    return jnp.ones_like(y) * (random.normal(size=y.shape).astype(y.dtype) if y.shape else 1)


def on_host(array: Array) -> np.ndarray:
    if is_key(array):
        array = jax.random.key_data(array)
    wide = np.complex128 if jnp.iscomplexobj(array) else np.float64 if is_inexact(array) else None
    return np.asarray(array, wide)


def magnitude(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _epsilon(aval: jax.core.AbstractValue) -> float:
    dtype = getattr(aval, "dtype", bool)
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0  # type: ignore[no-untyped-call]
