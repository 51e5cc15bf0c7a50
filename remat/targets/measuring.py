"""Asking a target's compiler how much memory a program needs.

"It does not fit the device" is an answer like any other. The TPU compiler refuses such a program, and a GPU's
autotuner fails to allocate its operands. The figure is then an estimate, and says so.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax

from remat._units import show_bytes
from remat.compat.compiler import QUICK_ON_CPU, out_of_memory, without_complaints, without_rematerialization
from remat.compat.hlo import collectives
from remat.graph.partitions import partition_of
from remat.graph.peaks import estimated_temp_bytes
from remat.targets.target import CompilerOption, Target, default_device

# Times the device's memory. A compilation takes many seconds, and the estimate is never this far too high.
_FAR_BEYOND = 3
# Of the device's memory. XLA starts to recompute at 0.8 of what it may use, which by default is 0.75 of it.
_NEARLY_FULL = 0.55


@dataclass(frozen=True)
class Measurement:
    """One program's memory, per device.

    Attributes:
        temp_bytes: All but the arguments and the results. An estimate if there is a `refusal`.
        host_bytes: The temporaries that wait in host memory.
        digest: What `digest_of` gives for any program and target to which these figures apply.
        refusal: Why the program was not compiled, if it does not fit the device.
        collectives: How often it runs each kind, such as "all-gather".
    """

    temp_bytes: int
    host_bytes: int = 0
    digest: str = ""
    refusal: str = ""
    compiled: jax.stages.Compiled | None = field(default=None, compare=False)
    collectives: tuple[tuple[str, int], ...] = ()

    @property
    def size(self) -> tuple[bool, int]:
        """A key under which whatever fits the device comes first."""
        return bool(self.refusal), self.temp_bytes

    def fits(self, budget_bytes: float) -> bool:
        return not self.refusal and self.temp_bytes <= budget_bytes


def measure(
    traced: jax.stages.Traced, args: Sequence[jax.ShapeDtypeStruct], target: Target, *, to_run: bool = False
) -> Measurement:
    """Compile `traced`, whose flat arguments are `args`, unless it is plainly too large for the device.

    `to_run` compiles it just as `jax.jit` would, and keeps the executable. Otherwise the figure owes nothing
    to XLA's own rematerialization, which acts only when a device is nearly full, so it holds on a larger one.
    """

    def estimate() -> int:
        return estimated_temp_bytes(traced.jaxpr, [partition_of(x.sharding, x.ndim) for x in args])

    memory = target.memory_bytes
    if memory and (guess := estimate()) > _FAR_BEYOND * memory:
        return Measurement(
            guess, refusal=f"That is far beyond the {show_bytes(memory)} of the {target.kind}."
        )

    is_placed = to_run and any(x.sharding is not None for x in args)  # Then `jit` will find this lowering.
    lowered, options = traced.lower() if is_placed else _lowered(traced, target), dict(target.options)
    outcomes = [_compiled(lowered, target, options if to_run else _trial_options(target))]
    if not to_run and not target.is_cpu:
        # The user's own compilation does rematerialize, which may pack the buffers less well.
        # It counts all of the figures, those of the host too.
        first = outcomes[0]
        if not isinstance(first, str) and sum(_figures(first).values()) > _NEARLY_FULL * (memory or 0):
            outcomes.append(_compiled(lowered, target, options))

    if isinstance(last := outcomes[-1], str):
        return Measurement(estimate(), refusal=f"The compiler for the {target.kind} said: {last}")
    figures = [_figures(compiled) for compiled in outcomes if not isinstance(compiled, str)]
    return Measurement(
        temp_bytes=max(each["temp"] for each in figures),
        host_bytes=max(each["host_temp"] for each in figures),
        digest="" if to_run else _digest(lowered, target),
        compiled=last if to_run else None,
        collectives=tuple(sorted(collectives(last).items())) if len(target.devices) > 1 else (),
    )


def trial_executable(traced: jax.stages.Traced, target: Target) -> jax.stages.Compiled | None:
    """What `measure` compiled first and did not keep, or None if it does not fit."""
    compiled = _compiled(_lowered(traced, target), target, _trial_options(target))
    return None if isinstance(compiled, str) else compiled


def executable(traced: jax.stages.Traced, target: Target) -> jax.stages.Compiled:
    """What `jax.jit` would run."""
    return _lowered(traced, target).compile(dict(target.options) or None)


def digest_of(traced: jax.stages.Traced, target: Target) -> str:
    """A digest of all that the compiler would be given. Constants count too, since it folds them."""
    return _digest(_lowered(traced, target), target)


def device_bytes(shape: jax.ShapeDtypeStruct) -> int:
    """How much of an array of this type each of its devices holds."""
    part = shape.shape if shape.sharding is None else shape.sharding.shard_shape(shape.shape)
    return int(math.prod(part) * shape.dtype.itemsize)


def _trial_options(target: Target) -> Mapping[str, CompilerOption]:
    options = dict(target.options)
    return QUICK_ON_CPU | options if target.is_cpu else options | without_rematerialization(options)


def _digest(lowered: jax.stages.Lowered, target: Target) -> str:
    return hashlib.sha256((target.digest + lowered.as_text()).encode()).hexdigest()


def _lowered(traced: jax.stages.Traced, target: Target) -> jax.stages.Lowered:
    # Arguments with no sharding go to the default device. To name that needlessly would miss `jit`'s caches.
    elsewhere = len(target.devices) == 1 and target.devices[0] != default_device()
    with jax.default_device(target.devices[0]) if elsewhere else contextlib.nullcontext():
        lowered: jax.stages.Lowered = traced.lower()
    return lowered


def _compiled(
    lowered: jax.stages.Lowered, target: Target, options: Mapping[str, CompilerOption]
) -> jax.stages.Compiled | str:
    """The executable, or the compiler's words on why the program does not fit."""
    with contextlib.nullcontext() if target.is_cpu else without_complaints():
        try:
            return lowered.compile(dict(options) or None)
        except jax.errors.JaxRuntimeError as error:
            if reason := out_of_memory(error):
                return reason
            raise


def _figures(compiled: jax.stages.Compiled) -> dict[str, int]:
    if (analysis := compiled.memory_analysis()) is None:
        raise NotImplementedError(
            "This device's compiler reports no memory figures, so no budget can be confirmed. Mark regions "
            "with remat.checkpoint instead."
        )
    names = ("argument", "output", "temp", "host_argument", "host_output", "host_temp")
    return {name: int(getattr(analysis, f"{name}_size_in_bytes")) for name in names}
