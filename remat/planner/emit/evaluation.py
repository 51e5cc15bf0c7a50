"""Evaluating a block as a plan says, in ordinary JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from remat._types import FlatFunction
from remat.compat.bodies import scan_arity
from remat.graph.cpu import Workarounds
from remat.graph.ir import Env, Op, Value
from remat.graph.replays import edited_op, keeping_jvp_rules, loops_keeping_jvp_rules, printing_once
from remat.graph.toolkit import with_bodies
from remat.loops import scan
from remat.planner.cost.block import Block
from remat.planner.emit.detaching import body_ancestors, detached, loss_ancestors, reattached
from remat.planner.options.segments import region_inputs, region_outputs
from remat.planner.solver.steps import Choice, Layout, Nest, Span, Steps
from remat.planner.tiling import run_group
from remat.planner.trace.program import Evaluate, Program
from remat.planner.verify.measuring import Meter
from remat.regions.saving import bind_saved, kept

_KEEP, _OFFLOAD = "remat.plan.keep", "remat.plan.offload"
_KEEPING = jax.checkpoint_policies.save_only_these_names(_KEEP)
_OFFLOADING = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[_KEEP],
    names_which_can_be_offloaded=[_OFFLOAD],
    offload_src="device",
    offload_dst="pinned_host",
)
POLICIES = (_KEEPING, _OFFLOADING)


def evaluator(program: Program, block: Block, layout: Layout, meter: Meter) -> Evaluate:
    """The planned program, as a function of its operands, for the meter's devices."""
    is_sharded = any(map(any, meter.splits))
    cpu = Workarounds.for_plan(is_cpu=meter.target.is_cpu, is_sharded=is_sharded, fence=layout.fence)
    emitter = _Emitter(block, cpu, needed=loss_ancestors(block))

    def evaluate(*operands: Any) -> list[Any]:
        results = emitter.results(layout.steps, env := program.environment(block.graph, operands))
        return results if emitter.needed is None else reattached(block.graph, env, results)

    return evaluate


@dataclass(frozen=True)
class _Emitter:
    """`apart` says that a loop already keeps the forward and backward passes apart, so barriers only cost.

    If `needed` is given, other values leave regions and bodies without their derivatives.
    """

    block: Block
    cpu: Workarounds
    apart: bool = False
    needed: frozenset[Value] | None = None
    in_loop: bool = False

    def results(self, steps: Steps, env: Env) -> list[Any]:
        """The block's results, from `env`, which holds its inputs and constants."""
        self.steps(steps, env)
        return detached(env, self.block.graph.outputs, self.needed)

    def steps(self, steps: Sequence[Span | Nest], env: Env) -> None:
        for step in steps:
            if isinstance(step, Nest):
                self._region(step, functools.partial(replace(self, apart=False).steps, step.spans), None, env)
            elif step.choice.bodies:
                self._bodies(step.start, step.choice, env)
            elif step.choice.region:
                policy = _OFFLOADING if step.choice.offloaded or step.choice.offloaded_inputs else _KEEPING
                self._region(step, functools.partial(self._ops, step), policy, env)
            else:
                self._ops(step, env)

    def _region(self, step: Span | Nest, evaluate: Callable[[Env], None], policy: Any, env: Env) -> None:
        inputs = region_inputs(self.block, step.start, step.stop)
        outputs = region_outputs(self.block, step.start, step.stop)
        constants = {value: env[value] for value in self.block.graph.constants}

        def body(*operands: Any) -> list[Any]:
            inner = constants | dict(zip(inputs, operands, strict=True))
            evaluate(inner)
            return detached(inner, outputs, self.needed)

        # Its ops are in their fast forms already.
        region = Workarounds(self.cpu.fence).checkpoint(body, policy, prevent_cse=not self.apart)
        results = region(*(env[value] for value in inputs))
        env.update(zip(outputs, results, strict=True))

    def _ops(self, span: Span, env: Env) -> None:
        block, choice = self.block, span.choice
        labels = dict.fromkeys(choice.saved, _KEEP) | dict.fromkeys(choice.offloaded, _OFFLOAD)
        tiled = {tiles.offset: tiles for tiles in choice.tiles}
        for position in choice.offloaded_inputs:
            value = region_inputs(block, span.start, span.stop)[position]
            env[value] = checkpoint_name(env[value], _OFFLOAD)
        index = span.start
        while index < span.stop:
            op, label = block.graph.ops[index], labels.get(index - span.start)
            if tiles := tiled.get(index - span.start):
                group = block.groups[index]
                run_group(block.graph, group, group.ways[tiles.way], tiles.count, env, self.cpu)
                for value in region_outputs(block, group.start, group.stop) if label else ():
                    env[value] = checkpoint_name(env[value], label)
                index = group.stop
                continue
            env.update(zip(op.outputs, self._bind(op, [env[v] for v in op.inputs], label), strict=True))
            index += 1

    def _bind(self, op: Op, operands: list[Any], label: str | None) -> list[Any]:
        op = edited_op(op, keeping_jvp_rules if self.in_loop else loops_keeping_jvp_rules)
        if not op.has_side_effects:  # so it may be replayed, and yet its derivative rule may print
            op = edited_op(op, printing_once)
        if label and op.name not in self.cpu.respelled:
            return bind_saved(op, operands, label)
        return kept(op, self.cpu.apply(op, operands), [label] * len(op.outputs))

    def _bodies(self, index: int, choice: Choice, env: Env) -> None:
        op = self.block.graph.ops[index]

        def planned(body: Block, steps: Steps) -> FlatFunction:
            apart = body.trips > 1 and choice.checkpoints is None
            needed = None if self.needed is None else body_ancestors(op, body.graph, self.needed)
            in_loop = self.in_loop or op.name == "scan"
            emitter = _Emitter(
                body, replace(self.cpu, fence=self.cpu.fence and body.trips == 1), apart, needed, in_loop
            )
            return lambda *operands: emitter.results(steps, body.graph.environment(operands))

        bodies = list(map(planned, self.block.bodies(index), choice.bodies))
        operands = [env[value] for value in op.inputs]
        if choice.checkpoints is None:
            results = with_bodies(op, bodies, operands)
        else:
            results = _nested_scan(op, bodies[0], operands, choice.checkpoints)
        env.update(zip(op.outputs, results, strict=True))


def _nested_scan(op: Op, body: FlatFunction, operands: list[Any], checkpoints: int) -> list[Any]:
    consts, carries = scan_arity(op.eqn)

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*operands[:consts], *carry, *x)
        return results[:carries], results[carries:]

    init, xs = operands[consts : consts + carries], operands[consts + carries :]
    with op.context():
        carry, ys = scan(step, init, xs, op.params["length"], op.params["reverse"], checkpoints=checkpoints)
    return [*carry, *ys]
