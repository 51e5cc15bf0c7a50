"""Measuring a loss's gradient, and refusing where the compiler's answer would mislead."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AxisType

from remat.compat.effects import declared_effects
from remat.compat.jaxprs import inner_eqns
from remat.compat.versions import FATAL_ELEMENTS_ON_CPU
from remat.graph.costs import eqn_cost
from remat.graph.digests import type_text
from remat.graph.ir import flatten, is_call_or_checkpoint
from remat.graph.partitions import Partition, op_shards, partition_of, splits
from remat.graph.primitives import Effect
from remat.graph.toolkit import (
    needed_ops,
)
from remat.planner.trace.gradients import gradient, traced_gradient
from remat.planner.trace.operands import compilable, hidden_mesh, is_on_host, pinned, struct_of, target_of
from remat.planner.trace.program import Argnums, Evaluate, Program
from remat.targets.measuring import Measurement, device_bytes, digest_of, measure
from remat.targets.target import CompilerOptions, Target


@dataclass(frozen=True)
class Meter:
    """Compiles `jit(value_and_grad(...))` of a program for its operands' devices.

    `examples` are devices on which the program was seen before, for when a trace does not show its own.
    """

    program: Program
    varied: tuple[int, ...]
    structs: tuple[jax.ShapeDtypeStruct, ...]
    compiler_options: CompilerOptions = ()
    examples: tuple[jax.Device, ...] = ()

    @classmethod
    def of(cls, program: Program, argnums: Argnums, compiler_options: CompilerOptions = ()) -> Meter:
        return cls(
            program, program.varied(argnums), tuple(map(struct_of, program.operands)), compiler_options
        )

    @classmethod
    def checked(
        cls, program: Program, argnums: Argnums, has_aux: bool, compiler_options: CompilerOptions
    ) -> Meter:
        """A meter for a scalar loss whose memory can be measured, or an error that says why not."""
        program.check_loss(has_aux)
        check_measurable(program)
        check_shardings_visible(program)
        return cls.of(program, argnums, compiler_options)

    @functools.cached_property
    def target(self) -> Target:
        return target_of(self.structs, self.program.jaxpr, self.examples, self.compiler_options)

    @property
    def splits(self) -> tuple[Partition, ...]:
        return tuple(partition_of(struct.sharding, struct.ndim) for struct in self.structs)

    @property
    def room_bytes(self) -> int | None:
        """What the arguments and their gradients leave of a device's memory, if its size is known."""
        if (memory := self.target.memory_bytes) is None:
            return None
        held = (*self.structs, *(self.structs[index] for index in self.varied))
        return memory - sum(device_bytes(x) for x in held if not is_on_host(x))

    def flops(self, evaluate: Evaluate) -> int:
        """The FLOPs of the step on one device, counted from its jaxpr."""
        graph = flatten(jax.make_jaxpr(gradient(evaluate, self.varied))(*self.structs), is_call_or_checkpoint)
        found = splits(graph, dict(zip(graph.inputs, self.splits, strict=True)))
        return sum(
            eqn_cost(op.eqn).flops // op_shards(op, found) for op in needed_ops(graph.ops, graph.outputs)
        )

    def measure(self, evaluate: Evaluate) -> Measurement:
        if FATAL_ELEMENTS_ON_CPU and self.target.is_cpu:
            self._refuse_multiples_of(FATAL_ELEMENTS_ON_CPU)
        return measure(self._traced(evaluate), self.structs, self.target)

    def digest(self, evaluate: Evaluate) -> str:
        """The digest that a measurement would have. This only lowers."""
        return digest_of(self._traced(evaluate), self.target)

    def pinned(self, evaluate: Evaluate) -> Evaluate:
        """`evaluate`, with its operands sharded as measured, however they come."""
        return lambda *operands: evaluate(*map(pinned, operands, self.structs))

    def for_later(self, evaluate: Evaluate) -> Callable[[tuple[int, ...]], Measurement]:
        """A way to measure the gradient of other operands. It holds no tracer, so it may outlive the call."""
        structs, target = self.structs, self.target
        graph = flatten(jax.make_jaxpr(self.pinned(evaluate))(*structs), opens=lambda eqn: False)
        return functools.cache(
            lambda varied: measure(
                traced_gradient(graph, varied, compilable(structs, target)), structs, target
            )
        )

    def _traced(self, evaluate: Evaluate) -> jax.stages.Traced:
        return traced_gradient(self.pinned(evaluate), self.varied, compilable(self.structs, self.target))

    def _refuse_multiples_of(self, elements: int) -> None:
        graph = self.program.normal_form[0]
        for op in graph.ops:
            eqns = (op.eqn, *inner_eqns(op.eqn))
            for aval in (var.aval for eqn in eqns for var in eqn.outvars):
                if not (size := math.prod(getattr(aval, "shape", ()))) or size % elements:
                    continue
                found = splits(graph, dict(zip(graph.inputs, self.splits, strict=False)))
                if size // op_shards(op, found) % elements == 0:
                    raise ValueError(
                        f"{op.source} makes a {type_text(aval)}, and the CPU compiler of jax "
                        f"{jax.__version__} can crash on a multiple of {elements:,} elements. Change one of "
                        "its sizes a little, shard it, or place the arguments on the target device."
                    )


def check_measurable(program: Program) -> None:
    """Raise if an outer transformation hides what the compiler will be given."""
    avals = [*program.jaxpr.in_avals, *program.jaxpr.out_avals]
    if not all(isinstance(size, int) for aval in avals for size in aval.shape):
        raise ValueError(
            f"{program.name} has symbolic shapes, whose memory cannot be measured. Plan for concrete "
            "shapes, or mark regions with remat.checkpoint, which works for any."
        )
    collectives = Effect.COLLECTIVE in declared_effects(program.jaxpr)
    if collectives or AxisType.Manual in jax.sharding.get_abstract_mesh().axis_types:
        raise ValueError(
            f"{program.name} is inside a shard_map, or uses a collective over an outer axis, so it cannot "
            "be compiled alone to measure its memory. Give remat the function that contains the shard_map "
            "or vmap."
        )


def check_shardings_visible(program: Program) -> None:
    if (mesh := hidden_mesh(program.operands)) is not None:
        raise ValueError(
            f"The arguments of {program.name} are traced on a mesh with Auto axes ({_axes(mesh)}), where "
            "their shardings cannot be seen, so remat needs example arguments. Before jit, call "
            ".plan_for(*args) on the auto function or use remat.plan(fun, *args, budget=...), with sharded "
            "arrays or ShapeDtypeStructs."
        )


def _axes(mesh: Any) -> str:
    return ", ".join(f"{name}={size}" for name, size in mesh.shape.items())
