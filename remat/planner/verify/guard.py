"""Noticing when a planned loss is differentiated in a way that was not measured.

A trace shows little of what will be done to it. In `vmap(grad(jit(f)))`, `f` is traced first, and sees
neither the batch nor which arguments get a gradient. So the loss's tangent passes through a marker, which
compiles to nothing, and each later transformation meets that:

    batching       notes that the loss has a batch axis
    transposing    knows that a gradient is being taken, and of what
    lowering       knows the platform and the number of devices

Only a gradient has a budget, so evaluation and forward mode pass unhindered. A `custom_vmap` would notice the
batch too, but only a primitive is told of the platform.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from remat._errors import BudgetError
from remat._types import Array, PyTree
from remat._units import show_bytes
from remat.compat.traces import MappedAxis, lowering_target
from remat.graph.ir import is_inexact, remat_plan_mark
from remat.graph.sources import Source
from remat.targets.measuring import Measurement

T = TypeVar("T")

# A batch, or a gradient gathered on one device, is not measured. It passes only with this much room to spare.
_MARGIN = 2


@dataclass(frozen=True, eq=False)
class Promise:
    """What was measured for one call. A step's bytes are its temporaries and its gradients."""

    name: str
    source: Source
    paths: tuple[str, ...]
    budget_bytes: int
    step_bytes: int
    unplanned_step_bytes: int
    platform: str
    device_count: int
    varied: tuple[int, ...]
    saw_gradient: bool  # or else `varied` is only what `argnums` says
    measure: Callable[[tuple[int, ...]], Measurement]

    def __repr__(self) -> str:
        return f"{self.name}, called at {self.source},"

    def check_varied(self, varied: tuple[int, ...]) -> None:
        """Where the trace did show a gradient, one of fewer operands is a level of a higher derivative."""
        if varied == self.varied or (self.saw_gradient and set(varied) < set(self.varied)):
            return
        if not (found := self.measure(varied)).fits(self.budget_bytes):
            first = min(set(varied) - set(self.varied) or set(self.varied) - set(varied))
            raise BudgetError(
                f"The gradient of {self} needs {show_bytes(found.temp_bytes)} and has a budget of "
                f"{show_bytes(self.budget_bytes)}. A jit or a loop hid from the plan that "
                f"{self.paths[first] if first < len(self.paths) else 'a closed-over array'} "
                f"{'is' if first in varied else 'is not'} differentiated. Set argnums to match, or write "
                "jit(grad(f)).",
                minimum_bytes=found.temp_bytes,
                minimum_is_estimate=bool(found.refusal),
            )

    def check_room(self, times: int, problem: str) -> None:
        if times > 1 and _MARGIN * times * self.step_bytes > self.budget_bytes:
            enough = _MARGIN * times * self.unplanned_step_bytes
            raise BudgetError(f"The gradient of {self} {problem}", enough, minimum_is_estimate=True)


@dataclass(frozen=True)
class _Use:
    """What has been done to a call so far."""

    promise: Promise
    varied: tuple[int, ...]
    batch_size: int = 1
    is_gradient: bool = False

    def checked(self) -> _Use:
        self.promise.check_room(
            self.batch_size if self.is_gradient else 1,
            f"is under a vmap of {self.batch_size}, but its budget was measured for one example. Leave out "
            "the budget and use remat.fit in place of jax.jit, which measures the whole program. Or move the "
            "vmap inside the loss.",
        )
        return self


def guarded(loss: Array, floats: dict[int, Array], promise: Promise) -> Array:
    """`loss` itself. `floats` are the operands that could be differentiated, by position."""

    def rule(primals: PyTree, tangents: PyTree) -> tuple[Array, PyTree]:
        (value, _), (tangent, others) = primals, tangents
        if type(tangent) is SymbolicZero:
            return value, tangent
        varied = tuple(index for index, dot in sorted(others.items()) if type(dot) is not SymbolicZero)
        return value, _marker_p.bind(tangent, value, use=_Use(promise, varied or promise.varied))

    watched = jax.custom_jvp(remat_plan_mark)
    watched.defjvp(rule, symbolic_zeros=True)
    return watched(loss, floats)


def refusing(results: Sequence[Array], error: Exception) -> list[Array]:
    """The results of a call that has no plan. To differentiate one raises the `error` that says why."""
    error.__traceback__ = error.__context__ = None  # Their frames hold the call's tracers.

    def rule(primals: PyTree, tangents: PyTree) -> NoReturn:
        raise error

    watched = jax.custom_jvp(remat_plan_mark)
    watched.defjvp(rule)
    return [watched(x) if isinstance(x, jax.core.Tracer) and is_inexact(x) else x for x in results]


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, use: _Use) -> tuple[Array, Array]:
    return _marker_p.bind(*primals, use=use), tangents[0]


def _transpose(cotangent: Array, _: Array, loss: Array, *, use: _Use) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero) or use.is_gradient:
        return [cotangent, None]
    use = dataclasses.replace(use, is_gradient=True).checked()
    use.promise.check_varied(use.varied)
    return [_marker_p.bind(cotangent, loss, use=use), None]


def _batched(
    axis: MappedAxis, operands: Sequence[Array], dims: Sequence[int | None], *, use: _Use
) -> tuple[Array, int | None]:
    if dims[1] is not None:  # `jacrev` and `hessian` batch only the tangent
        use = dataclasses.replace(use, batch_size=use.batch_size * axis.size).checked()
    return _marker_p.bind(*operands, use=use), dims[0]


def _lowered(context: mlir.LoweringRuleContext, x: T, _: T, *, use: _Use) -> list[T]:
    promise, (platforms, device_count) = use.promise, lowering_target(context)
    if use.is_gradient and platforms != {promise.platform}:
        raise ValueError(
            f"The gradient of {promise} is being compiled for "
            f"{' and '.join(sorted(platforms))}, but its budget was measured on {promise.platform}. Give the "
            "arguments a sharding over a Mesh of the one kind of device that will run it, such as "
            'remat.devices("h100"), so that remat can see it.'
        )
    if use.is_gradient and (device_count or math.inf) < promise.device_count:
        promise.check_room(
            promise.device_count,
            f"is being compiled for {device_count} device(s), but its plan is for arguments sharded over "
            f"{promise.device_count}. Shard them as they were, or plan again for these devices.",
        )
    return [x]


# The identity on a loss's tangent or cotangent. Its second operand is the loss.
_marker_p = Primitive("remat_budget")
_marker_p.def_impl(lambda x, loss, use: x)
_marker_p.def_abstract_eval(lambda x, loss, use: x)
mlir.register_lowering(_marker_p, _lowered)
ad.primitive_jvps[_marker_p] = _jvp
ad.primitive_transposes[_marker_p] = _transpose
batching.fancy_primitive_batchers[_marker_p] = _batched
