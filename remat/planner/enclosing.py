"""Losses with no budget of their own, which leave their plans to the enclosing `fit`.

A plan must be applied before differentiation, but what it may spend is only known once the whole step has
been compiled. So `fit` traces the step several times, each under a new `Enclosure`:

    Enclosure(losses)             each `auto` runs as it is, and adds itself to `losses`
    Enclosure(losses, layouts)    each runs as the layout under its key has it

The enclosure is part of JAX's cache keys, so no inner `jit` or `scan` hides a loss behind an earlier trace.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import NoReturn

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from remat._types import Array, Function, PyTree
from remat.graph.ir import remat_plan_mark
from remat.graph.microbatches import is_for_proof
from remat.graph.partitions import shard_count
from remat.planner.solver.steps import Layout
from remat.planner.storage.records import Options, Record
from remat.planner.trace.identity import Identity
from remat.planner.trace.operands import is_ref
from remat.planner.trace.program import Argnums, Program
from remat.planner.verify.guard import refusing
from remat.planner.verify.hints import proved
from remat.planner.verify.measuring import GradientStep
from remat.planner.verify.setting import Setting
from remat.regions.dissolving import is_dissolved
from remat.trees.calls import lift

# None outside a `fit`, an `Enclosure` inside one, and `_UNPLANNED` where the losses are plain functions.
_current = jax.make_user_context(None)
_UNPLANNED = "unplanned"


@dataclass(frozen=True)
class MarkedLoss:
    """The calls of one program. If `step.varied` is empty, nothing differentiates them."""

    step: GradientStep
    options: Options

    @property
    def gradient_bytes(self) -> int:
        """From the splits, since jax 0.10 cannot give the shard of a value inside a `shard_map`."""
        pairs = zip(self.step.structs, self.step.splits, strict=True)
        sizes: list[int] = [x.size * x.dtype.itemsize // shard_count(split) for x, split in pairs]
        return sum(sizes[index] for index in self.step.varied)

    def record(self, layout: Layout) -> Record:
        """One with no figures, since its gradient is never compiled alone."""
        identity, setting = Identity.of(self.step.program), Setting.of(self.step)
        return Record(identity, 0, self.options, setting, layout, 0, False, 0)


@dataclass(eq=False)
class Enclosure:
    """One trace of a whole step. With `labels`, each loss's operands are named, to be found in the trace."""

    losses: dict[str, MarkedLoss] = field(default_factory=dict)
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    labels: bool = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        try:
            with _current(self):
                yield
        finally:  # JAX's caches hold on to this object.
            self.losses, self.layouts = {}, {}

    def outputs(self, program: Program, options: Options) -> list[Array]:
        step = GradientStep.varying(program, (), options.compiler_options)
        facts = Identity.of(program).digest, program.differentiated, step.splits, options
        key = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        known = self.losses.setdefault(key, MarkedLoss(step, options))
        if key in self.layouts:  # Calls with one key may differ in constants and rules, so each is proved.
            evaluate = proved(replace(known.step, program=program), self.layouts[key])
            return list((evaluate or program.unplanned)(*program.operands))
        operands = program.operands
        if self.labels:
            operands = [x if is_ref(x) else checkpoint_name(x, label(key, n)) for n, x in enumerate(operands)]
        loss, *rest = program.unplanned(*operands)
        return [self._watched(key, loss, program.floats), *rest]

    def _watched(self, key: str, loss: Array, floats: dict[int, Array]) -> Array:
        """`loss` itself. Its rule learns which operands get a gradient, which a `jit` or a loop hides."""

        def rule(primals: PyTree, tangents: PyTree) -> tuple[Array, PyTree]:
            if known := self.losses.get(key):
                moving = (index for index, dot in tangents[1].items() if type(dot) is not SymbolicZero)
                varied = tuple(sorted({*known.step.varied, *moving}))
                self.losses[key] = replace(known, step=replace(known.step, varied=varied))
            return primals[0], tangents[0]

        watched = jax.custom_jvp(remat_plan_mark)
        watched.defjvp(rule, symbolic_zeros=True)
        return watched(loss, floats)


def label(key: str, position: int) -> str:
    return f"remat.operand.{key}.{position}"


def is_enclosed() -> bool:
    return _current.value is not None


def without_plans() -> AbstractContextManager[None]:
    """A context in which a loss with no budget is the plain function."""
    context: AbstractContextManager[None] = _current(_UNPLANNED)
    return context


@dataclass(frozen=True)
class EnclosedPlans:
    """What stands in for the plans of a loss with no budget."""

    options: Options
    argnums: Argnums
    has_aux: bool

    def __call__(self, fun: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        enclosure = _current.value
        if enclosure is _UNPLANNED or is_dissolved() or is_for_proof():
            return fun(*args, **kwargs)
        if enclosure is None:
            call = lift(fun, args, kwargs)
            error = _no_budget(getattr(fun, "__name__", type(fun).__name__))
            return call.finish(refusing(call.pure(*call.arrays), error))
        with without_plans():  # A loss inside this one is planned as a part of it.
            program = Program(fun, args, kwargs, floats_of=self.argnums)
            program.check_loss(self.has_aux)
            return program.call.finish(enclosure.outputs(program, self.options))

    def get(self, program: Program) -> NoReturn:
        raise _no_budget(program.name)


def _no_budget(name: str) -> ValueError:
    return ValueError(
        f"remat.auto({name}) has no budget, and no remat.fit encloses it to give it one. Use "
        'remat.fit(step) in place of jax.jit(step), or give the loss a budget=, such as "2GiB" or "50%".'
    )
