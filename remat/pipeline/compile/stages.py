"""One stage at one microbatch size: its function, traced, and its programs, compiled.

A stage's programs are given its whole batch once per step, and for each microbatch only a *ticket*: its
number and its first row. They slice the rows and fold the key themselves, so an action is one call to one
executable.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.sharding import Mesh

from remat._types import Array, PyTree
from remat.compat.failures import may_fail_late, with_prefix
from remat.compat.jaxprs import inner_eqns
from remat.graph.costs import eqn_cost
from remat.pipeline.batches import rows_of, with_whole_rows
from remat.pipeline.compile.executables import MeshProgram
from remat.pipeline.compile.passes import Span, differentiate, known_zeros
from remat.pipeline.devices import replicated
from remat.planner.stages import StagePlan
from remat.trees.partition import Static, partition, wants_gradient


@dataclass(frozen=True)
class Microbatch:
    """What a stage sees of a step, beside its parameters and its predecessor's result.

    Attributes:
        batch: This microbatch's rows of the stage's batch.
        extras: The stage's inputs that are not divided.
        whole: Gives all rows of the stage's batch.
        key: The step's key, folded with the stage and then the microbatch. None if the step has none.
    """

    batch: PyTree
    extras: PyTree
    key: Array | None
    rows: int
    number: Array
    whole: Callable[[], PyTree]


# `fun(params, x, microbatch)`, where `x` is the result of the stage before, and None for the first. The last
# stage's result is `(terms, reports)`, which an `Objective` makes the loss and the metrics of. Beside its
# result, a stage returns the new values of the state that it carries.
StageFunction: TypeAlias = Callable[[PyTree, PyTree, Microbatch], tuple[PyTree, Sequence[Array]]]


@dataclass(frozen=True)
class Stage:
    name: str = ""

    def label(self, index: int) -> str:
        return f"stage {index} ({self.name})" if self.name else f"stage {index}"


@dataclass(frozen=True)
class Tree:
    """A pytree, with the types of its arrays in place of them."""

    shapes: tuple[ShapeDtypeStruct, ...]
    static: Static

    @classmethod
    def of(cls, tree: PyTree, type_of: Callable[[PyTree], ShapeDtypeStruct]) -> Tree:
        arrays, static = partition(tree)
        return cls(tuple(map(type_of, arrays)), static)

    @property
    def types(self) -> PyTree:
        return self.static.fill(self.shapes)


@dataclass(frozen=True)
class Inputs:
    """The types of what a stage is given once per step. `extras` holds the step's key too."""

    params: Tree
    batch: Tree
    extras: Tree

    @functools.cached_property
    def shapes(self) -> tuple[ShapeDtypeStruct, ...]:
        return (*self.params.shapes, *map(with_whole_rows, self.batch.shapes), *self.extras.shapes)


@dataclass(frozen=True, eq=False)
class Job:
    """A stage with all that decides its programs.

    Attributes:
        carried: The positions of the parameters that each forward action takes from the one before.
        kinds: The kinds of action that it runs.
    """

    stage: Stage
    fun: StageFunction
    index: int
    is_last: bool
    mesh: Mesh
    inputs: Inputs
    x: Tree
    x_wanted: Sequence[bool]
    carried: Sequence[int]
    rows: int
    total_rows: int
    kinds: str
    results: list[Static] = field(default_factory=list)  # Tracing `flat` leaves the result's structure here.

    @property
    def varying(self) -> tuple[ShapeDtypeStruct, ...]:
        """The types of `x`, of the carried state, and of the ticket."""
        return (
            *self.x.shapes,
            *self.state,
            ShapeDtypeStruct((2,), jnp.int32, sharding=replicated(self.mesh)),
        )

    @property
    def state(self) -> list[ShapeDtypeStruct]:
        return [self.inputs.params.shapes[position] for position in self.carried]

    @property
    def wanted(self) -> list[bool]:
        """For each argument of `flat`, whether it needs a gradient."""
        params = self.inputs.params
        others = len(self.inputs.shapes) - len(params.shapes)
        flags = [*wants_gradient(params.shapes, params.static), *[False] * others, *self.x_wanted]
        flags += [False] * (len(self.carried) + 1)
        return [flag and self.kinds != "F" for flag in flags]

    def flat(self, *arrays: Array) -> list[Array]:
        """From the arrays of `inputs` and `varying`, to those of the stage's result and its new state."""
        trees = (self.inputs.params, self.inputs.batch, self.inputs.extras, self.x)
        supply = iter(arrays)
        params, whole, shared, x = ([next(supply) for _ in tree.shapes] for tree in trees)
        for position in self.carried:
            params[position] = next(supply)
        number, start = next(supply)

        def rows(start: Array | int, count: int) -> PyTree:
            pairs = zip(whole, self.inputs.batch.shapes, strict=True)
            return self.inputs.batch.static.fill(rows_of(a, start, count, s.sharding) for a, s in pairs)

        batch = rows(start, self.rows)
        extras, key = self.inputs.extras.static.fill(shared)
        if key is not None:
            key = jax.random.fold_in(jax.random.fold_in(key, self.index), number)
        microbatch = Microbatch(batch, extras, key, self.rows, number, lambda: rows(0, self.total_rows))
        result, state = self.fun(self.inputs.params.static.fill(params), self.x.static.fill(x), microbatch)
        outputs, static = flattened((result[0], lax.stop_gradient(result[1])) if self.is_last else result)
        self.results.append(static)
        return [*outputs, *map(lax.stop_gradient, state)]


def flattened(result: PyTree) -> tuple[list[Array], Static]:
    """The arrays of a stage's result, of which the frozen ones get no gradient, and the rest of it."""
    arrays, static = partition(result, ordered=True)
    return [
        lax.stop_gradient(x) if mark else x for x, mark in zip(arrays, static.frozen, strict=True)
    ], static


class Work(NamedTuple):
    """Estimated FLOPs of each action."""

    forward: int = 0
    backward_input: int = 0
    backward_weight: int = 0


class CompiledStage:
    """The executables of a job, by kind of action."""

    def __init__(
        self,
        job: Job,
        plan: StagePlan | None = None,
        seeded: Sequence[bool] | None = None,
        span: Span | None = None,
    ) -> None:
        self.job = job
        # With no input gradient the first half is empty, and there is nothing to compute twice.
        self.span: Span = span or ("keep" if any(job.x_wanted) else "recompute")
        self.extra_flops = plan.extra_flops if plan else 0
        with jax.set_mesh(job.mesh):
            self.passes = differentiate(
                plan.apply(job.flat) if plan else job.flat,
                job.inputs.shapes,
                job.varying,
                job.wanted,
                seeded=None if seeded is None else [*seeded, *[False] * len(job.carried)],
                halves="I" in job.kinds,
                span=self.span,
                prepares=True,
            )
            self._compile()

    @property
    def seeded(self) -> list[bool]:
        """For each output, whether the backward pass takes a cotangent for it."""
        return [seed is not None for seed in self.passes.seeds[: len(self.outputs)]]

    @property
    def x_reached(self) -> list[bool]:
        """For each array of `x`, whether it wants a gradient and gets one that is not plainly zero."""
        whole = self.passes.backward["B"]
        zeros = known_zeros(whole.program)
        x = self.passes.varying[: len(self.job.x.shapes)]
        return [value in whole.gradients and whole.gradients[value] not in zeros for value in x]

    @property
    def refusal(self) -> str:
        """Why one of its programs does not fit the devices, or nothing if all do."""
        return max(each.measurement.refusal for each in (self.prepare, *self.actions.values()))

    @functools.cached_property
    def work(self) -> Work:
        """Counted in the programs that run, so it includes what they recompute."""
        programs = {"F": self.passes.forward} | {k: half.program for k, half in self.passes.backward.items()}
        flops = {
            kind: sum(eqn_cost(op.eqn).flops for op in program.ops) for kind, program in programs.items()
        }
        return Work(flops["F"], flops.get("I", flops["B"]), flops.get("W", 0))

    def planned(self, plan: StagePlan | None, span: Span) -> CompiledStage:
        """This stage, recomputing as `plan` and `span` say. Its neighbours see no difference."""
        stage = CompiledStage(self.job, plan, self.seeded, span)
        if span == "recompute" and self.span == "keep":
            # Its first half's checkpoints still list the weights' gradients, so count from our halves.
            twice = self.work.backward_input + stage.extra_flops
            stage.work = Work(stage.work.forward, twice, twice + self.work.backward_weight)
            stage.extra_flops += twice
        return stage

    def _compile(self) -> None:
        job, passes = self.job, self.passes
        self.types = dict(zip(passes.fixed + passes.varying, job.inputs.shapes + job.varying, strict=True))
        self.prepare = MeshProgram(passes.prepare, job.mesh, self.types)
        self.actions = {"F": MeshProgram(passes.forward, job.mesh, self.types)}
        count = job.results[-1].count
        self.outputs, self.new_state = passes.outputs[:count], passes.outputs[count:]
        self.result = Tree(tuple(self.types[value] for value in self.outputs), job.results[-1])
        pairs = zip(passes.seeds[:count], self.result.shapes, strict=True)
        seeds = {seed: shape for seed, shape in pairs if seed is not None}
        self.types |= seeds
        self.seeds, self.seed_shapes = tuple(seeds), tuple(seeds.values())
        self.trained = list(itertools.compress(passes.fixed, job.wanted))
        self.input_gradient_shapes = list(itertools.compress(job.x.shapes, job.x_wanted))
        self.actions |= {kind: self._backward(kind) for kind in "BIW" if kind in job.kinds}

    def _backward(self, kind: str) -> MeshProgram:
        backward = self.passes.backward[kind]
        summed = {source: value for source, value in backward.gradients.items() if source in self.trained}
        sends = [(v, self.types[source]) for source, v in backward.gradients.items() if source not in summed]
        needed = self.passes.backward["W"].program.inputs if kind == "I" else ()
        shared = {*self.passes.fixed, *self.prepare.writes}
        parks = [value for value in needed if value not in shared] if self.span == "offload" else []
        reads = dict.fromkeys((*backward.program.inputs, *(value for value in parks if value in self.types)))
        program = replace(backward.program, inputs=tuple(reads), outputs=needed)
        return MeshProgram(program, self.job.mesh, self.types, sends, summed, parks)

    @functools.cached_property
    def calls_back(self) -> bool:
        """Whether the stage runs Python, or checks of its own, and so may fail after it was dispatched."""
        programs = (self.passes.forward, self.passes.prepare, self.passes.backward["B"].program)
        ops = (op for program in programs for op in program.ops)
        return any(may_fail_late(eqn) for op in ops for eqn in (op.eqn, *inner_eqns(op.eqn)))


@contextmanager
def blamed(stage: Stage, index: int, microbatch: int | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise located(error, stage, index, microbatch)  # noqa: B904


def located(error: Exception, stage: Stage, index: int, microbatch: int | None) -> Exception:
    """`error`, with its type and traceback, saying where it arose."""
    part = "traced for the whole batch" if microbatch is None else f"microbatch {microbatch}"
    return with_prefix(error, f"In {stage.label(index)}, {part}")
