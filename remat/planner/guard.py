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
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from remat._compat import lowering_target
from remat._errors import BudgetError
from remat.graph.sources import Source


@dataclass(frozen=True, eq=False)
class Promise:
    """What was measured for one call. `confirm` raises if a gradient of these operands breaks the budget."""

    name: str
    source: Source
    peak_bytes: int
    platform: str
    device_count: int
    confirm: Callable[[tuple[int, ...]], None]

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class _Use:
    """What has been done to a call so far. `varied` is None if its trace showed that already."""

    promise: Promise
    varied: tuple[int, ...] | None
    batch_size: int = 1
    is_gradient: bool = False

    def checked(self) -> _Use:
        promise = self.promise
        if self.is_gradient and self.batch_size > 1:
            raise BudgetError(
                f"The gradient of {promise.name}, called at {promise.source}, is under a vmap of "
                f"{self.batch_size}, but its budget was measured for one example. Move the vmap inside the "
                "loss, use jax.lax.map in its place, or mark regions with remat.checkpoint.",
                minimum_bytes=promise.peak_bytes * self.batch_size,
                minimum_is_estimate=True,
            )
        return self


def guarded(loss: Any, hidden: dict[int, Any], promise: Promise) -> Any:
    """`loss` itself. `hidden` are the operands, by position, of which it is not yet known which will vary."""

    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        (value, _), (tangent, others) = primals, tangents
        if type(tangent) is SymbolicZero:
            return value, tangent
        varied = tuple(index for index, dot in sorted(others.items()) if type(dot) is not SymbolicZero)
        return value, _marker_p.bind(tangent, value, use=_Use(promise, varied or None))

    watched = jax.custom_jvp(lambda value, _: value)
    watched.defjvp(rule, symbolic_zeros=True)
    return watched(loss, hidden)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, use: _Use) -> tuple[Any, Any]:
    return _marker_p.bind(*primals, use=use), tangents[0]


def _transpose(cotangent: Any, _: Any, loss: Any, *, use: _Use) -> list[Any]:
    if type(cotangent) is ad.Zero or use.is_gradient:
        return [cotangent, None]
    use = dataclasses.replace(use, is_gradient=True).checked()
    if use.varied is not None:
        use.promise.confirm(use.varied)
    return [_marker_p.bind(cotangent, loss, use=use), None]


def _batched(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, use: _Use) -> tuple[Any, Any]:
    if dims[1] is not None:  # `jacrev` and `hessian` batch only the tangent
        use = dataclasses.replace(use, batch_size=use.batch_size * axis.size).checked()
    return _marker_p.bind(*operands, use=use), dims[0]


def _lowered(context: Any, x: Any, _: Any, *, use: _Use) -> list[Any]:
    promise, (platforms, device_count) = use.promise, lowering_target(context)
    if use.is_gradient and platforms != {promise.platform}:
        raise ValueError(
            f"The gradient of {promise.name}, called at {promise.source}, is being compiled for "
            f"{' and '.join(sorted(platforms))}, but its budget was measured on {promise.platform}. Give the "
            "arguments a sharding over a Mesh of the one kind of device that will run it, such as "
            'remat.devices("h100"), so that remat can see it.'
        )
    if use.is_gradient and device_count == 1 < promise.device_count:
        raise BudgetError(
            f"The gradient of {promise.name}, called at {promise.source}, is being compiled for one device, "
            f"but its plan is for arguments sharded over {promise.device_count}. Shard them as they were, or "
            "plan again for one device.",
            minimum_bytes=promise.peak_bytes * promise.device_count,
            minimum_is_estimate=True,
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
