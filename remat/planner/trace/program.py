"""One traced call of a loss, as a flat function of its operands.

>>> program = Program(lambda p, x: jnp.sin(x * p["w"]).sum(), ({"w": jnp.ones(3)}, jnp.ones(3)), None)
>>> [op.name for op in program.normal_form[0].ops], program.varied(argnums=0)
(['mul', 'sin', 'reduce_sum'], (0,))
"""

from __future__ import annotations

import copy
import numbers
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from remat._types import Array, Function, PyTree
from remat.compat.effects import Effect, declared_effects
from remat.compat.jaxprs import all_eqns, op_name
from remat.graph.digests import is_same_trace, type_text
from remat.graph.ir import Env, Graph, Value, flatten, is_inexact
from remat.graph.limits import check_op_count
from remat.loops.modes import GATE
from remat.planner.trace.musts import Must
from remat.planner.trace.normalise import normalised
from remat.planner.trace.operands import is_differentiated, is_ref, placed_on
from remat.regions.dissolving import dissolved, is_dissolved
from remat.targets.target import parse_device
from remat.trees.calls import Call, lift
from remat.trees.nnx import is_diff_state

# The name of the op that stands for a call whose plan is not made yet.
DEFERRED = "remat_deferred"


class ImpureError(ValueError):
    """A function has been traced again, and did something else."""


class DiffState(Protocol):
    """Flax's way to differentiate only some variables of an argument."""

    @property
    def argnum(self) -> int: ...
    @property
    def filter(self) -> PyTree: ...


Argnums: TypeAlias = int | DiffState | Sequence[int | DiffState]


class Program:
    """`fun(*args, **kwargs)`, traced. Its `operands` are the call's arrays, then closed-over tracers."""

    def __init__(
        self,
        fun: Function,
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree] | None,
        *,
        floats_of: Argnums | None = None,
        device: str | jax.Device | None = None,
    ) -> None:
        """Python floats are traced, as by `jax.jit`; with `floats_of`, only those of these arguments.

        With a `device`, the operands are types on that device, so the program can be compiled but not run.
        """
        if not callable(fun):
            raise TypeError(f"Expected a function that returns the loss, but got a {type(fun).__name__}.")
        self.name: str = getattr(fun, "__name__", type(fun).__name__)
        self._argument_count = len(args)
        self.call, self.jaxpr = _traced(fun, tuple(args), dict(kwargs or {}), floats_of, parse_device(device))
        self._was_dissolved = is_dissolved()
        self._is_in_shard_map = bool(jax.sharding.get_abstract_mesh().manual_axes)
        self._closed_over = [const for const in self.jaxpr.consts if isinstance(const, jax.core.Tracer)]
        self.operands: list[Array] = [*self.call.arrays, *self._closed_over]

    def on(self, operands: Sequence[Array]) -> Program:
        """The same trace, for a call on other operands of the same types."""
        other = copy.copy(self)
        other.operands = list(operands)
        return other

    @property
    def is_one_shard(self) -> bool:
        """Whether it runs beside copies of itself. Its result is then no loss of its own, but a body's."""
        return self._is_in_shard_map or Effect.COLLECTIVE in declared_effects(self.jaxpr)

    @property
    def arguments(self) -> tuple[tuple[str, str], ...]:
        """The path and type of each array."""
        return tuple(zip(self.call.paths, map(type_text, self.jaxpr.in_avals), strict=True))

    @cached_property
    def bare_jaxpr(self) -> Jaxpr:
        """The trace with remat's regions dissolved, so that it shows only what the user wrote."""
        check_op_count(self.jaxpr)
        names = map(op_name, all_eqns(self.jaxpr))
        if self._was_dissolved or {"checkpoint", GATE, DEFERRED}.isdisjoint(names):
            return self.jaxpr
        with dissolved():
            bare, again = _jaxpr(self.call), _jaxpr(self.call)
        if not is_same_trace(bare, again):
            raise ImpureError(
                f"{self.name} holds checkpoints, so it is traced again without them, but it traces "
                "differently each time. It changes Python state, as by taking keys from an iterator outside "
                "it or drawing from NumPy. Pass those values as arguments, or remove its checkpoints, which "
                "a plan replaces."
            )
        return bare

    @cached_property
    def normal_form(self) -> tuple[Graph, dict[Value, Must]]:
        return normalised(self.bare_jaxpr)

    @property
    def made_bytes(self) -> int:
        """The size of all that its forward pass makes, by which programs can be compared."""
        graph = self.normal_form[0]
        return sum(map(graph.size_bytes, graph.producers))

    def values_of(self, positions: Iterable[int]) -> list[Value]:
        """These operands as values of the normal form, which holds closed-over tracers as constants."""
        graph = self.normal_form[0]
        hoisted = {id(const): value for value, const in graph.constants.items()}
        values = dict(enumerate([*graph.inputs, *(hoisted.get(id(x)) for x in self._closed_over)]))
        return [value for value in map(values.get, positions) if value is not None]

    def environment(self, graph: Graph, operands: Sequence[Array]) -> Env:
        count = len(graph.inputs)
        replaced = {id(old): new for old, new in zip(self._closed_over, operands[count:], strict=True)}
        constants = {value: replaced.get(id(const), const) for value, const in graph.constants.items()}
        return constants | dict(zip(graph.inputs, operands, strict=False))

    def unplanned(self, *operands: Array) -> list[Array]:
        """The function's own equations, its checkpoints included."""
        graph = flatten(self.jaxpr, opens=lambda eqn: False)
        return graph.evaluate(self.environment(graph, operands))

    def unannotated(self, *operands: Array) -> list[Array]:
        """The function without its checkpoints."""
        graph = self.normal_form[0]
        return graph.evaluate(self.environment(graph, operands))

    @property
    def floats(self) -> dict[int, Array]:
        """The operands that can have a gradient, by position."""
        return {index: operand for index, operand in enumerate(self.operands) if _is_inexact(operand)}

    @property
    def differentiated(self) -> tuple[int, ...]:
        """The operands that are seen to be differentiated. Under an inner `jit`, none are."""
        return tuple(index for index, operand in self.floats.items() if is_differentiated(operand))

    def varied(self, argnums: Argnums) -> tuple[int, ...]:
        """The operands that get a gradient: those seen to be differentiated, or else those of `argnums`.

        It must be exact, since the compiler also uses each gradient's buffer as scratch space.
        """
        count, call = self._argument_count, self.call
        # A closed-over tracer may be anything.
        wanted = set(range(len(call.arrays), len(self.operands)))
        for number, which in _with_filters(argnums):
            if not -count <= number < count:
                raise ValueError(f"argnums has {number}, but {self.name} got {count} positional arguments.")
            flags = enumerate(call.trainable(which))
            wanted.update(index for index, flag in flags if flag and call.owners[index] == number % count)
        varied = self.differentiated or tuple(index for index in self.floats if index in wanted)
        if not varied:
            raise ValueError(
                f"argnums={argnums!r} selects no floating-point array among the arguments of {self.name}, "
                "so there is no gradient to make room for. Point it at the parameters, as for jax.grad."
            )
        return varied

    def check_loss(self, has_aux: bool) -> None:
        result = self.call.result([jax.ShapeDtypeStruct(a.shape, a.dtype) for a in self.jaxpr.out_avals])
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if has_aux and not is_pair:
            raise TypeError(
                f"With has_aux=True, {self.name} must return a pair (loss, aux), not {_shown(result)}."
            )
        loss = result[0] if has_aux else result
        is_scalar = isinstance(loss, jax.ShapeDtypeStruct) and loss.shape == ()
        if not (is_scalar and jnp.issubdtype(loss.dtype, jnp.floating)):
            hint = "pass has_aux=True" if is_pair and not has_aux else "reduce it to one, as for jax.grad"
            raise TypeError(
                f"The loss must be a real scalar, but {self.name} returns {_shown(loss)}: {hint}."
            )


def as_tuple(argnums: Argnums) -> tuple[int, ...]:
    return tuple(number for number, _ in _with_filters(argnums))


def _with_filters(argnums: PyTree) -> list[tuple[int, PyTree]]:
    listed = argnums if isinstance(argnums, Sequence) else [argnums]
    pairs = [(each.argnum, each.filter) if is_diff_state(each) else (each, None) for each in listed]
    if not pairs or not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n, _ in pairs):
        raise TypeError(
            f"argnums must be an integer or an nnx.DiffState, or a sequence of those, not {argnums!r}."
        )
    return [(int(number), which) for number, which in pairs]


def _traced(
    fun: Function,
    args: tuple[PyTree, ...],
    kwargs: dict[str, PyTree],
    floats_of: Argnums | None,
    device: jax.Device | None,
) -> tuple[Call, Jaxpr]:
    def traced(call: Call) -> tuple[Call, Jaxpr]:
        if device is not None:
            call.arrays = [
                placed_on(device, x, path) for x, path in zip(call.arrays, call.paths, strict=True)
            ]
        return call, _jaxpr(call)

    if floats_of is None:
        as_arrays = _with_traced_floats((args, kwargs))
    else:
        chosen = {n % len(args) for n in as_tuple(floats_of) if -len(args) <= n < len(args)}
        changed = _with_traced_floats({number: args[number] for number in chosen})
        as_arrays = changed and ([changed.get(n, arg) for n, arg in enumerate(args)], kwargs)
    if as_arrays is not None:
        try:
            return traced(lift(fun, *as_arrays))
        except (TypeError, ValueError):  # the function needs a float's value; any other fault recurs below
            pass
    return traced(lift(fun, args, kwargs))


def _with_traced_floats(tree: PyTree) -> PyTree | None:
    """`tree` with the floats in its plain containers as arrays, or None if it has none."""
    if type(tree) is float:
        return jnp.asarray(tree)
    if type(tree) not in (tuple, list, dict):
        return None
    items = dict(tree) if isinstance(tree, dict) else dict(enumerate(tree))
    changed = {key: new for key, item in items.items() if (new := _with_traced_floats(item)) is not None}
    if not changed:
        return None
    return items | changed if isinstance(tree, dict) else type(tree)((items | changed).values())


@jax.disable_jit(False)
def _jaxpr(call: Call) -> Jaxpr:
    # A new function object each time, or JAX's trace cache would serve stale closed-over values.
    return jax.make_jaxpr(lambda *arrays: call.pure(*arrays))(*call.arrays)


def _is_inexact(operand: Array) -> bool:
    return is_inexact(operand if hasattr(operand, "dtype") else jax.typeof(operand)) and not is_ref(operand)


def _shown(result: PyTree) -> str:
    return repr(jax.tree.map(lambda x: type_text(x) if hasattr(x, "dtype") else x, result)).replace("'", "")
