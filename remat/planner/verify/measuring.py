"""Measuring a loss's gradient, and refusing where the compiler's answer would mislead."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import jax

from remat._types import FlatFunction
from remat.compat.jaxprs import aval_of, inner_eqns
from remat.compat.versions import FATAL_ELEMENTS_ON_CPU
from remat.graph.costs import eqn_cost
from remat.graph.cpu import Workarounds
from remat.graph.digests import type_text
from remat.graph.ir import Graph, flatten, is_call_or_checkpoint
from remat.graph.limits import check_op_count
from remat.graph.partitions import Partition, op_shards, partition_of, splits
from remat.graph.toolkit import needed_ops
from remat.planner.cost.block import Block
from remat.planner.emit.evaluation import evaluator
from remat.planner.options.tiled import TiledBlock, in_nests, tiled
from remat.planner.solver.steps import Layout, Steps
from remat.planner.trace.gradients import gradient, traced_gradient
from remat.planner.trace.operands import compilable, hidden_mesh, is_on_host, pinned, struct_of, target_of
from remat.planner.trace.program import Argnums, Program
from remat.targets.measuring import Measurement, device_bytes, digest_of, measure
from remat.targets.target import CompilerOptions, Target


@dataclass(frozen=True)
class GradientStep:
    """`jit(value_and_grad(...))` of a program, on its operands' devices.

    Its methods take an `evaluate`, which is the program in some form: as it is, or as a plan has it.
    `varied` are the operands that get a gradient, and `structs` the types and shardings of all.
    `examples` are devices on which the program was seen before, for when a trace does not show its own.
    """

    program: Program
    varied: tuple[int, ...]
    structs: tuple[jax.ShapeDtypeStruct, ...]
    compiler_options: CompilerOptions = ()
    examples: tuple[jax.Device, ...] = ()
    _blocks: dict[Hashable, TiledBlock] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(cls, program: Program, argnums: Argnums, compiler_options: CompilerOptions = ()) -> GradientStep:
        return cls.varying(program, program.varied(argnums), compiler_options)

    @classmethod
    def varying(cls, program: Program, varied: tuple[int, ...], options: CompilerOptions) -> GradientStep:
        return cls(program, varied, tuple(map(struct_of, program.operands)), options)

    @classmethod
    def checked(
        cls, program: Program, argnums: Argnums, has_aux: bool, compiler_options: CompilerOptions
    ) -> GradientStep:
        """A step for a scalar loss whose memory can be measured, or an error that says why not."""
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

    def block(self, tile: bool, limit_bytes: int | None = None) -> TiledBlock:
        if (key := (tile, limit_bytes)) not in self._blocks:
            block = Block.of(self.program, self.varied, self.splits, is_loss=not self.program.is_one_shard)
            self._blocks[key] = in_nests(block, limit_bytes) if limit_bytes else tiled(block, tile)
        return self._blocks[key]

    def block_of(self, layout: Layout) -> TiledBlock:
        return self.block(layout.tile, layout.limit_bytes)

    def layouts(self, steps: Steps, tile: bool, limit_bytes: int | None = None) -> list[Layout]:
        """`steps` under each of the `Workarounds` that are worth trying, the likeliest first."""
        fences = Workarounds.fences_to_try(is_cpu=self.target.is_cpu)
        return [Layout(steps, each, tile, limit_bytes) for each in fences]

    def workarounds(self, layout: Layout) -> Workarounds:
        is_sharded = any(map(any, self.splits))
        return Workarounds.for_plan(is_cpu=self.target.is_cpu, is_sharded=is_sharded, fence=layout.fence)

    def planned(self, layout: Layout) -> FlatFunction:
        return evaluator(self.program, self.block_of(layout), layout.steps, self.workarounds(layout))

    def splits_in(self, graph: Graph) -> list[Partition]:
        """The split of every value in a graph of the operands."""
        return splits(graph, dict(zip(graph.inputs, self.splits, strict=False)))

    def flops(self, evaluate: FlatFunction | jax.stages.Traced) -> int:
        """The FLOPs of the step on one device, counted from its jaxpr."""
        if isinstance(evaluate, jax.stages.Traced):
            jaxpr = evaluate.jaxpr
        else:
            jaxpr = jax.make_jaxpr(gradient(evaluate, self.varied))(*self.structs)
        graph = flatten(jaxpr, is_call_or_checkpoint)
        found, ops = self.splits_in(graph), needed_ops(graph.ops, graph.outputs)
        return sum(eqn_cost(op.eqn).flops // op_shards(op, found) for op in ops)

    @jax.disable_jit(False)
    def traced(self, evaluate: FlatFunction) -> jax.stages.Traced:
        """The step, ready to compile."""
        return traced_gradient(self.pinned(evaluate), self.varied, compilable(self.structs, self.target))

    @jax.disable_jit(False)
    def measure(self, evaluate: FlatFunction | jax.stages.Traced) -> Measurement:
        if FATAL_ELEMENTS_ON_CPU and self.target.is_cpu:
            self._refuse_multiples_of(FATAL_ELEMENTS_ON_CPU)
        traced = evaluate if isinstance(evaluate, jax.stages.Traced) else self.traced(evaluate)
        return measure(traced, self.structs, self.target)

    @jax.disable_jit(False)
    def digest(self, evaluate: FlatFunction) -> str:
        """The digest that a measurement would have. This only lowers."""
        return digest_of(self.traced(evaluate), self.target)

    def pinned(self, evaluate: FlatFunction) -> FlatFunction:
        """`evaluate`, with its operands sharded as measured, however they come."""
        return lambda *operands: evaluate(*map(pinned, operands, self.structs))

    def for_later(self, evaluate: FlatFunction) -> Callable[[tuple[int, ...]], Measurement]:
        """A way to measure the gradient of other operands. It holds no tracer, so it may outlive the call."""
        structs, target = self.structs, self.target
        graph = flatten(jax.make_jaxpr(self.pinned(evaluate))(*structs), opens=lambda eqn: False)

        def measured(varied: tuple[int, ...]) -> Measurement:
            return measure(traced_gradient(graph, varied, compilable(structs, target)), structs, target)

        return functools.cache(measured)

    def _refuse_multiples_of(self, elements: int) -> None:
        graph = self.program.normal_form[0]
        for op in graph.ops:
            for aval in (aval_of(var) for eqn in (op.eqn, *inner_eqns(op.eqn)) for var in eqn.outvars):
                size = math.prod(getattr(aval, "shape", ()))
                is_multiple = size and not size % elements
                if is_multiple and not size // op_shards(op, self.splits_in(graph)) % elements:
                    raise ValueError(
                        f"{op.source} makes a {type_text(aval)}, and the CPU compiler of jax "
                        f"{jax.__version__} can crash on a multiple of {elements:,} elements. Change one of "
                        "its sizes a little, shard it, or place the arguments on the target device."
                    )


def check_measurable(program: Program) -> None:
    """Raise if the program is too large, or an outer transformation hides what the compiler will be given."""
    check_op_count(program.jaxpr)
    avals = [*program.jaxpr.in_avals, *program.jaxpr.out_avals]
    if not all(isinstance(size, int) for aval in avals for size in aval.shape):
        raise ValueError(
            f"{program.name} has symbolic shapes, whose memory cannot be measured. Plan for concrete "
            "shapes, or mark regions with remat.checkpoint, which works for any."
        )
    if program.is_one_shard:
        raise ValueError(
            f"{program.name} is inside a shard_map, or uses a collective over an outer axis, so it cannot "
            "be compiled alone to measure its memory. Give remat the function that contains the shard_map "
            "or vmap. Or leave out the budget and use remat.fit in place of jax.jit."
        )


def check_shardings_visible(program: Program) -> None:
    if (mesh := hidden_mesh(program.operands)) is not None:
        axes = ", ".join(f"{name}={size}" for name, size in mesh.shape.items())
        raise ValueError(
            f"The arguments of {program.name} are traced on a mesh with Auto axes ({axes}), where "
            "their shardings cannot be seen, so remat needs example arguments. Before jit, call "
            ".plan_for(*args) on the auto function or use remat.plan(fun, *args, budget=...), with sharded "
            "arrays or ShapeDtypeStructs. Or leave out the budget and use remat.fit in place of jax.jit."
        )
