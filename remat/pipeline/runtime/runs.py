"""The loop that issues a step's actions. It serves every schedule, on one host or on several.

JAX's calls return at once, and each device runs its own in order. So one thread drives all stages, by issuing
the actions in their simulated order. For 1F1B on two stages, where `>` and `<` are transfers:

    0F0 >  0F1 >  1F0  1B0 <  0B0  1F1  1B1 <  0B1

With several hosts, every process runs this same loop and skips the actions of the others, but not the
transfers, which JAX matches by their order.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
from jax import ShapeDtypeStruct
from jax.sharding import Mesh

from remat._types import Array, PyTree
from remat.graph.ir import Env
from remat.pipeline import hosts
from remat.pipeline.compile.stages import CompiledStage, located
from remat.pipeline.compile.state import StateChanges
from remat.pipeline.compile.steps import CompiledStep
from remat.pipeline.devices import is_local, moved, processes_of, put, stand_in
from remat.pipeline.runtime.recording import Recorder, TracePath
from remat.pipeline.schedules import Action
from remat.pipeline.schedules.pairs import Turn
from remat.placement.hosts import several


class StepRun:
    """The state of one step. `fixed[stage]` has the arrays of that stage's `Inputs`, on its devices.

    After a failure with several hosts it goes on with stand-ins, since the others expect every transfer.
    """

    def __init__(
        self, step: CompiledStep, fixed: Sequence[Sequence[Array]], seeds: Sequence[Array], trace: TracePath
    ) -> None:
        if step.refusal:
            raise jax.errors.JaxRuntimeError(step.refusal)
        self._step, self._fixed, self._seeds = step, fixed, seeds
        self._recorder = None if trace is None else Recorder(step, trace)
        self._several = several()
        self._local = [is_local(mesh) for mesh in step.layout.meshes]
        self._watches = any(stage.calls_back for stage in step.stages[0])
        self._shared: dict[CompiledStage, Env] = {}
        self._inbox: dict[tuple[int, bool, int], Sequence[Array]] = {}  # By stage, direction and microbatch.
        self._held: dict[tuple[int, int], Env] = {}
        self._issued: list[tuple[Action, Array | None]] = []
        self._totals: dict[int, list[Array]] = {}
        self._outputs: dict[int, list[Array]] = {}
        self._error: Exception | None = None
        self._state = [[fixed[s.job.index][position] for position in s.job.carried] for s in step.stages[0]]

    def finish(self) -> tuple[Array, list[Array], list[Array]]:
        """Issue every action. Returns the loss, the metrics, and the loss's slope by each of its terms."""
        try:
            self._issue_all()
        finally:
            if self._recorder:
                self._recorder.close()
        step = self._step
        summary = step.finished
        if self._local[-1] and not self._error:
            summary = step.finish([self._outputs[microbatch] for microbatch in range(len(step.stages))])
        if self._several:
            (leaves, tree), source = jax.tree.flatten(summary), processes_of(step.layout.meshes[-1])[0]
            summary = jax.tree.unflatten(tree, hosts.conclude(leaves, source, self._error))
        if self._recorder:
            self._recorder.save()
        loss, metrics, slopes = summary
        return loss, metrics, slopes

    def gradients(self, index: int, factor: Array | float | None) -> list[Array]:
        """A stage's sums over the microbatches, times `factor`, in its parameters' dtypes."""
        totals = self._step.totals[index]
        if not self._local[index]:
            return [stand_in(shape) for shape in totals.shapes]
        if not totals.shapes or (factor is None and not totals.is_narrow):
            return self._totals.pop(index)
        return list(totals.finish(self._totals.pop(index), moved(factor, self._step.layout.meshes[index])))

    def changes(self) -> list[StateChanges]:
        """The state that each stage carried, as its last microbatch left it."""
        jobs = (stage.job for stage in self._step.stages[0])
        return [
            dict(zip(job.carried, state, strict=True)) for job, state in zip(jobs, self._state, strict=True)
        ]

    def _issue_all(self) -> None:
        for turn in self._step.turns:
            received = [
                self._inbox.pop((index, kind == "F", microbatch), ()) for index, kind, microbatch in turn
            ]
            results = None
            if self._local[turn[0].stage] and self._error is None:
                results = self._attempt(turn, received)
            for position, action in enumerate(turn):
                if action.kind != "W":
                    self._send(self._stage_of(action), action, results[position] if results else None)
        self._raise_first_failure()

    def _stage_of(self, action: Action) -> CompiledStage:
        return self._step.stages[action.microbatch][action.stage]

    def _attempt(self, turn: Turn, received: Sequence[Sequence[Array]]) -> list[list[Array]] | None:
        action = turn[0]
        try:
            self._watch(turn, received, is_end=False)
            calls = list(map(self._call, turn, received))
            if len(turn) > 1:
                issued = self._step.joints[turn](calls)
            else:
                issued = [self._stage_of(action).actions[action.kind](*calls[0])]
            results = [
                self._finish(a, *call, sent) for a, call, (sent, _) in zip(turn, calls, issued, strict=True)
            ]
            self._watch(turn, done := issued[0][1], is_end=True)
            if self._watches:
                self._issued.append((action, done))
                if self._several:  # A failed array must not be sent: its receiver would wait for ever.
                    jax.block_until_ready(done)
        except Exception as error:
            if not self._several:
                self._raise_first_failure()
                raise self._located(error, action)  # noqa: B904
            self._error = self._located(error, action)
            return None
        return results

    def _watch(self, turn: Turn, awaited: PyTree, *, is_end: bool) -> None:
        if self._recorder:
            for action in turn:
                self._recorder.watch(action, awaited, is_end=is_end)

    def _call(self, action: Action, received: Sequence[Array]) -> tuple[Env, Env]:
        """What an action's program reads, and the totals that it adds to."""
        stage, (index, kind, microbatch) = self._stage_of(action), action
        if kind == "F":
            varying = (*received, *self._state[index], self._step.tickets[stage.job.mesh][microbatch])
            return self._shared_by(stage) | dict(zip(stage.passes.varying, varying, strict=True)), {}
        env = self._shared[stage] | self._held.pop((index, microbatch))
        if kind != "W":
            env.update(zip(stage.seeds, self._seeds if stage.job.is_last else received, strict=True))
        if index not in self._totals:
            self._totals[index] = self._step.totals[index].zeros()
        return env, dict(zip(stage.trained, self._totals[index], strict=True))

    def _finish(self, action: Action, env: Env, totals: Env, sent: list[Array]) -> list[Array]:
        """Keep what later actions need of this one. Returns what goes to the neighbour."""
        stage, (index, kind, microbatch) = self._stage_of(action), action
        if kind == "F":
            pairs = zip(stage.new_state, stage.job.state, strict=True)
            self._state[index] = [put(env[value], shape.sharding) for value, shape in pairs]
            self._held[index, microbatch] = {value: env[value] for value in stage.passes.kept}
            return [env[value] for value in stage.outputs]
        self._totals[index] = list(totals.values())
        if kind == "I":
            self._held[index, microbatch] = {value: env[value] for value in stage.actions["W"].reads}
        return sent

    def _shared_by(self, stage: CompiledStage) -> Env:
        """What all of a stage's microbatches read: its inputs, and what is prepared from them."""
        if stage not in self._shared:
            env = dict(zip(stage.passes.fixed, self._fixed[stage.job.index], strict=True))
            stage.prepare(env, {})
            self._shared[stage] = env
        return self._shared[stage]

    def _send(self, stage: CompiledStage, action: Action, results: list[Array] | None) -> None:
        index, kind, microbatch = action
        is_forward, to = kind == "F", index + 1 if kind == "F" else index - 1
        if is_forward and stage.job.is_last:
            self._outputs[microbatch] = results or []
        elif to >= 0:
            if results is None:
                results = [*map(_unsent, stage.result.shapes if is_forward else stage.input_gradient_shapes)]
            receiver = self._step.stages[microbatch][to]
            shapes = receiver.job.x.shapes if is_forward else receiver.seed_shapes
            self._inbox[to, is_forward, microbatch] = self._moved(results, receiver.job.mesh, shapes)

    def _moved(self, arrays: list[Array], mesh: Mesh, targets: Sequence[ShapeDtypeStruct]) -> Sequence[Array]:
        if not self._several and not mesh.axis_names:
            return list(jax.device_put(arrays, mesh.devices.item()))  # Twice as fast as to shardings.
        return [put(array, target.sharding) for array, target in zip(arrays, targets, strict=True)]

    def _raise_first_failure(self) -> None:
        """A callback fails long after it was issued, and all that depends on it fails too. Find the first."""
        for action, done in self._issued if self._error is None else ():
            try:
                jax.block_until_ready(done)
            except Exception as error:
                raise self._located(error, action)  # noqa: B904

    def _located(self, error: Exception, action: Action) -> Exception:
        return located(error, self._step.layout.stages[action.stage], action.stage, action.microbatch)


_empty = functools.lru_cache(maxsize=1024)(stand_in)


def _unsent(shape: ShapeDtypeStruct) -> Array:
    """What another process sends. With no shard here it holds no memory, so one serves every step."""
    return stand_in(shape) if is_local(shape.sharding.mesh) else _empty(shape)
