"""An ordinary Python call, as a pure function of a flat list of arrays.

Every wrapper in remat traces a user's function. That function may take strings and modules, update a running
mean in place, and return anything, while a jaxpr takes arrays and returns arrays. `lift` bridges the two:

    call = lift(model, (x,), {"mode": "train"})
    call.arrays                                  the model's arrays, then x
    outputs = transform(call.pure)(*call.arrays) the result's arrays, then the state that changed
    call.finish(outputs)                         writes that state to `model`, and returns the result

What the flat outputs mean is only known once `pure` has been traced, which leaves it in `call.outcome`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import jax

from remat._types import Array, Function, PyTree
from remat.trees import linen, nnx
from remat.trees.callables import as_tree
from remat.trees.containers import KeyOrders, key_orders, reordered, unchanged
from remat.trees.marks import without_gradient
from remat.trees.partition import Static, Whole, array_paths, partition, unwrapped
from remat.trees.ties import KeyPath


@dataclass(frozen=True)
class Outcome:
    """What a trace of `Call.pure` learnt: how its flat outputs become a result and new module state."""

    result: Static
    orders: KeyOrders
    state: Static
    nnx_places: tuple[int, ...]
    linen_places: tuple[linen.Path, ...]
    returned_objects: dict[int, nnx.AttributePath]


class Call:
    """One call of a function. See `lift`.

    Calls with equal `static` and equal array types differ only in what their functions close over.
    Whoever reuses the trace of such a call copies its `outcome` too.
    """

    def __init__(self, fun: Function, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> None:
        operands = (fun, args, kwargs)
        self._tree, self._objects = nnx.take_apart(operands)
        self._orders = key_orders(operands)
        self.arrays: list[PyTree]  # They may also be NumPy's, or `ShapeDtypeStruct`s.
        self.arrays, self._static = partition(self._tree)
        self.frozen = self._static.frozen
        self.outcome: Outcome | None = None
        self._variables = linen.Variables.of(map(unwrapped, self._static.leaves))

    @property
    def static(self) -> Hashable:
        """Everything about the call but its arrays, the function included."""
        return self._static, self._objects.graphdef

    @functools.cached_property
    def owners(self) -> list[int | None]:
        """For each array, the index of the positional argument that holds it."""
        return [path[1].idx if path[0].idx == 1 else None for path in array_paths(self._tree)]

    def trainable(self, which: PyTree = None) -> list[bool]:
        """For each array, False if `nnx.grad` passes over it, as it does a running statistic.

        `which` is the filter of an `nnx.DiffState`.
        """
        nodes = jax.tree.leaves(self._tree, is_leaf=nnx.is_object_or_frozen)
        rejected = filter(nnx.is_state, nodes) if which is None else self._objects.rejected_by(which)
        passed_over = set(map(id, rejected))
        return [id(node) not in passed_over for node in nodes for _ in partition(node)[0]]

    @functools.cached_property
    def paths(self) -> list[str]:
        """For each array, where it is, such as `args[0]['w']`."""
        return [_describe(path) for path in array_paths(self._tree)]

    def places_in_objects(self) -> list[list[int]]:
        """For each variable of the NNX objects, which of the arrays it holds."""
        nodes = jax.tree.leaves(self._tree, is_leaf=nnx.is_object_or_frozen)
        places = defaultdict[int, list[int]](list)
        for index, holder in enumerate(node for node in nodes for _ in partition(node)[0]):
            places[id(holder)].append(index)
        return [places[id(entry)] for entry in self._objects.entries]

    def without_arrays(self) -> Call:
        """A copy that can only trace `pure`, and so holds none of the caller's arrays or objects."""
        bare = copy.copy(self)
        bare.arrays, bare._tree = [], None
        bare._objects = replace(self._objects, roots=[None] * len(self._objects.roots), entries=[], leaves=[])
        return bare

    @property
    def initializes(self) -> bool:
        """Whether this is part of a Linen `init`, whose modules hold on to the parameters that they make."""
        return self._variables.initializing

    @property
    def result_count(self) -> int:
        """How many of `pure`'s outputs belong to the result."""
        return self._traced().result.count

    @property
    def mutates_state(self) -> bool:
        outcome = self._traced()
        return bool(outcome.nnx_places or outcome.linen_places)

    @property
    def changed(self) -> list[PyTree]:
        """What `finish` writes to: the caller's NNX variables and bare arrays, and paths in Linen scopes."""
        outcome = self._traced()
        return [*(self._objects.entries[index] for index in outcome.nnx_places), *outcome.linen_places]

    def pure(self, *arrays: Array) -> list[Array]:
        """The arrays of the result, in tree order, and then those of the module state that changed."""
        plain = [without_gradient(a) if mark else a for a, mark in zip(arrays, self.frozen, strict=True)]
        operands, objects = nnx.put_together(self._static.fill(plain, marks=False), self._objects)
        fun, args, kwargs = reordered(operands, self._orders)
        with tracing_models(self._variables) as written, unchanged(operands, _describe):
            result = fun(*map(unwrapped, args), **{key: unwrapped(value) for key, value in kwargs.items()})
        changed = dict(objects.changes())
        outputs, result_static = partition(result)
        state, state_static = partition(([*changed.values()], [*written.values()]))
        self.outcome = Outcome(
            result_static, key_orders(result), state_static, (*changed,), (*written,), objects.locate(result)
        )
        return [*outputs, *state]

    def result(self, outputs: Sequence[Array | jax.ShapeDtypeStruct]) -> PyTree:
        """The function's result, from the outputs of `pure`."""
        outcome = self._traced()
        return reordered(outcome.result.fill(outputs[: outcome.result.count]), outcome.orders)

    def finish(self, outputs: Sequence[Array]) -> PyTree:
        """Write the new state to the caller's modules, and return the function's result."""
        outcome = self._traced()
        changed, written = outcome.state.fill(outputs[outcome.result.count :])
        self._objects.write(list(zip(outcome.nnx_places, changed, strict=True)))
        self._variables.write(list(zip(outcome.linen_places, written, strict=True)))
        # A copy of a module that was passed through would take its later updates away from the caller.
        return reordered(
            self._objects.substitute(self.result(outputs), outcome.returned_objects), outcome.orders
        )

    def _traced(self) -> Outcome:
        assert self.outcome is not None, "`pure` has not been traced"
        return self.outcome


def lift(
    fun: Function,
    args: Sequence[PyTree] = (),
    kwargs: Mapping[str, PyTree] | None = None,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Call:
    """Prepare `fun(*args, **kwargs)` for tracing. Leaves that are not arrays are static.

    The arrays of `fun` itself come first, if it is a module, a method of one or a partial, or
    closes over an NNX object.

    >>> call = lift(lambda x, *, unit: (2 * x, unit), [jax.numpy.ones(2)], {"unit": "m"})
    >>> call.finish(jax.jit(call.pure)(*call.arrays))
    (Array([2., 2.], dtype=float32), 'm')
    """
    numbers, names = _static_arguments(fun, len(args), static_argnums, static_argnames)
    return Call(
        as_tree(fun),
        tuple(_static(arg) if number in numbers else arg for number, arg in enumerate(args)),
        {name: _static(arg) if name in names else arg for name, arg in (kwargs or {}).items()},
    )


@contextlib.contextmanager
def tracing_models(variables: linen.Variables) -> Iterator[dict[linen.Path, PyTree]]:
    """Explain Flax's errors. On exit, take back what was written to `variables`, into the yielded dict."""
    written: dict[linen.Path, PyTree] = {}
    try:
        yield written
    except Exception as error:
        nnx.explain(error)
        variables.explain(error)
        raise
    finally:
        written.update(variables.undo())


def _static(value: PyTree) -> PyTree:
    # An NNX object must be rebuilt inside the trace for its state to change there.
    return value if nnx.is_object(value) else Whole(value)


def _describe(path: KeyPath) -> str:
    return ("fun", "args", "kwargs")[path[0].idx] + "".join(map(str, path[1:]))


def _static_arguments(
    fun: Function, count: int, argnums: int | Iterable[int], argnames: str | Iterable[str]
) -> tuple[set[int], set[str]]:
    """The static positions and keywords, each completed from the other, since callers may use either."""
    numbers = {argnums} if isinstance(argnums, int) else set(argnums)
    names = {argnames} if isinstance(argnames, str) else set(argnames)
    if not numbers and not names:
        return numbers, names
    parameters = parameters_of(fun)
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    keywords = [p.name for p in parameters]
    for number in numbers:
        if not -count <= number < max(count, len(positional)):
            raise ValueError(
                f"static_argnums has {number}, but the call has {count} positional arguments. "
                "Use static_argnames for keyword-only ones."
            )
    if all(p.kind is not p.VAR_KEYWORD for p in parameters) and (unknown := sorted(names - {*keywords})):
        raise ValueError(f"static_argnames has {unknown[0]!r}, but the function takes only {keywords}.")
    numbers = {number + count if number < 0 else number for number in numbers}
    both = [(number, name) for number, name in enumerate(positional) if number in numbers or name in names]
    return numbers | {number for number, _ in both}, names | {name for _, name in both}


def parameters_of(fun: Function) -> list[inspect.Parameter]:
    try:
        return [*inspect.signature(fun).parameters.values()]
    except (TypeError, ValueError):  # Some built-ins have no signature, and may take anything.
        return parameters_of(lambda *args, **kwargs: None)
