"""Evaluating a block as a plan says, in ordinary JAX, so that it composes with any transformation.

A region's ops are applied again inside `jax.checkpoint`, with a name on each value that is kept. One that
keeps `h` and recomputes the rest comes out as:

    def region(x, w):
        h = checkpoint_name(x @ w, "remat.plan.keep")
        return gelu(h)

    jax.checkpoint(region, policy=save_only_these_names("remat.plan.keep"))(x, w)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

import jax
from jax.ad_checkpoint import checkpoint_name

from remat._types import Array, FlatFunction, Function
from remat.compat.bodies import Body, scan_arity
from remat.graph.cpu import Workarounds, fenced
from remat.graph.ir import Env, Op, Value, run
from remat.graph.replays import edited_op, keeping_jvp_rules, loops_keeping_jvp_rules, printing_once
from remat.graph.toolkit import bodies_of, with_bodies
from remat.planner.emit.detaching import body_ancestors, detached, loss_ancestors, reattached
from remat.planner.emit.likeness import likeness
from remat.planner.emit.scans import accumulating, hoistable, nested_scan, read_last, unhoisted_scan
from remat.planner.options.tiled import TiledBlock
from remat.planner.options.totals import total_of
from remat.planner.solver.steps import Choice, Nest, Span, Steps
from remat.planner.tiling import run_group
from remat.planner.trace.program import Program
from remat.regions.saving import bind_saved, kept

_KEEP, _OFFLOAD = "remat.plan.keep", "remat.plan.offload"
_KEEPING = jax.checkpoint_policies.save_only_these_names(_KEEP)
_OFFLOADING = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[_KEEP],
    names_which_can_be_offloaded=[_OFFLOAD],
    offload_src="device",
    offload_dst="pinned_host",
)
_CARRY = "remat.plan.carry"
_OFFLOADING_CARRIES = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=[_CARRY],
    offload_src="device",
    offload_dst="pinned_host",
)
POLICIES = (_KEEPING, _OFFLOADING, _OFFLOADING_CARRIES)


def evaluator(program: Program, block: TiledBlock, steps: Steps, cpu: Workarounds) -> FlatFunction:
    """The planned program, as a function of its operands."""
    emitter = _Emitter(block, cpu, needed=loss_ancestors(block.graph, block.boundary.loss))

    def evaluate(*operands: Array) -> list[Array]:
        results = emitter.results(steps, env := program.environment(block.graph, operands))
        return results if emitter.needed is None else reattached(block.graph, env, results)

    return evaluate


@dataclass(frozen=True)
class _Emitter:
    """`apart` says that a loop already keeps the forward and backward passes apart, so barriers only cost.

    If `needed` is given, other values leave regions and bodies without their derivatives.
    """

    block: TiledBlock
    cpu: Workarounds
    apart: bool = False
    needed: frozenset[Value] | None = None
    in_loop: bool = False
    regions: dict[Hashable, Function] = field(default_factory=dict)

    def results(self, steps: Steps, env: Env) -> list[Array]:
        """The block's results, from `env`, which holds its inputs and constants."""
        replace(self, regions={}).steps(steps, env)  # Regions close over the constants in `env`.
        return detached(env, self.block.graph.outputs, self.needed)

    def steps(self, steps: Sequence[Span | Nest], env: Env) -> None:
        for step in steps:
            if isinstance(step, Nest):
                self._region(step, functools.partial(replace(self, apart=False).steps, step.spans), None, env)
            elif self.cpu.fence and _keeps_only_operands(self.block.graph.ops[step.start], step.choice):
                # Unfenced, XLA makes the accumulators of every such loop at the start of the step.
                self._region(step, functools.partial(self._bodies, step.start, step.choice), None, env)
            elif step.choice.bodies:
                self._bodies(step.start, step.choice, env)
            elif step.choice.region:
                policy = _OFFLOADING if step.choice.offloaded or step.choice.offloaded_inputs else _KEEPING
                self._region(step, functools.partial(self._ops, step), policy, env)
            else:
                self._ops(step, env)

    def _region(
        self, step: Span | Nest, evaluate: Callable[[Env], None], policy: Function | None, env: Env
    ) -> None:
        inputs = self.block.inputs_of(step.start, step.stop)
        outputs = self.block.outputs_of(step.start, step.stop)
        constants = {value: env[value] for value in self.block.graph.constants}

        def body(*operands: Array) -> list[Array]:
            inner = constants | dict(zip(inputs, operands, strict=True))
            evaluate(inner)
            return detached(inner, outputs, self.needed)

        # Its ops are in their fast forms already.
        region = replace(self.cpu, respelled=()).checkpoint(body, policy, prevent_cse=not self.apart)
        if self.needed is None:
            region = self.regions.setdefault((likeness(self.block, step), self.apart), region)
        with jax.sharding.use_abstract_mesh(self.block.graph.ops[step.start].mesh):
            env.update(zip(outputs, region(*(env[value] for value in inputs)), strict=True))

    def _ops(self, span: Span, env: Env) -> None:
        block, choice = self.block, span.choice
        labels = dict.fromkeys(choice.saved, _KEEP) | dict.fromkeys(choice.offloaded, _OFFLOAD)
        for position in choice.offloaded_inputs:
            value = block.inputs_of(span.start, span.stop)[position]
            env[value] = checkpoint_name(env[value], _OFFLOAD)
        for index, tiles in block.pieces(span.start, span.stop, choice.tiles):
            op, label = block.graph.ops[index], labels.get(index - span.start)
            if op.mesh != block.graph.ops[span.start].mesh:  # JAX cannot keep a value of another mesh.
                label = None
            if tiles:
                group = block.groups[index]
                run_group(block.graph, group, group.ways[tiles.way], tiles.count, env, self.cpu)
                for value in block.outputs_of(group.start, group.stop) if label else ():
                    env[value] = checkpoint_name(env[value], label)
            else:
                run([op], env, functools.partial(self._bind, label))

    def _bind(self, label: str | None, op: Op, operands: list[Array]) -> list[Array]:
        op = edited_op(op, keeping_jvp_rules if self.in_loop else loops_keeping_jvp_rules)
        if not op.has_side_effects:  # so it may be replayed, and yet its derivative rule may print
            op = edited_op(op, printing_once)
        if label and op.name not in self.cpu.respelled:
            return bind_saved(op, operands, label)
        return kept(op, self.cpu.apply(op, operands), [label] * len(op.outputs))

    def _bodies(self, index: int, choice: Choice, env: Env) -> None:
        op = self.block.graph.ops[index]

        def planned(body: Body, block: TiledBlock, steps: Steps) -> FlatFunction:
            repeats = block.boundary.trips > 1
            emitter = _Emitter(
                block,
                # Within a loop, only respelling helps.
                cpu=Workarounds(respelled=self.cpu.respelled) if repeats else self.cpu,
                apart=repeats and not (choice.checkpoints or choice.offloaded_inputs or choice.with_gradient),
                needed=None if self.needed is None else body_ancestors(op, body, block.graph, self.needed),
                in_loop=self.in_loop or op.name == "scan",
            )
            return lambda *operands: emitter.results(steps, block.graph.environment(operands))

        bodies = list(map(planned, bodies_of(op), self.block.bodies(index), choice.bodies))
        operands = [env[value] for value in op.inputs]
        if choice.offloaded_inputs:
            bodies = [_from_the_host(bodies[0], choice.offloaded_inputs)]
        if choice.with_gradient and (total := total_of(self.block, index)) is not None:
            results = accumulating(op, bodies[0], operands, total)
        elif choice.checkpoints is not None:
            results = nested_scan(op, bodies[0], operands, choice.checkpoints, read_last(self.block, op))
        elif not choice.offloaded_inputs and (ports := hoistable(self.block, index)):
            results = unhoisted_scan(op, bodies[0], operands, ports)
        elif self.cpu.fence and self.block.lines and _is_map(op):
            # A region would replay it, but its accumulators need the fence all the same.
            results = fenced(lambda *xs: with_bodies(op, bodies, xs))(*operands)
        else:
            results = with_bodies(op, bodies, operands)
        env.update(zip(op.outputs, results, strict=True))


def _keeps_only_operands(op: Op, choice: Choice) -> bool:
    """Whether it is a scan that replays each trip and carries nothing, so that a region round it is free."""
    return _is_map(op) and choice.checkpoints == op.params["length"]


def _is_map(op: Op) -> bool:
    return op.name == "scan" and not scan_arity(op.eqn)[1] and not op.has_side_effects


def _from_the_host(body: FlatFunction, ports: Sequence[int]) -> FlatFunction:
    def named(*operands: Array) -> list[Array]:
        return body(*(checkpoint_name(x, _CARRY) if port in ports else x for port, x in enumerate(operands)))

    return jax.checkpoint(named, policy=_OFFLOADING_CARRIES, prevent_cse=False)
