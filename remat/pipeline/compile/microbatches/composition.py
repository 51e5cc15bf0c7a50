"""The user's stages and loss as one graph, so that what microbatches do to them can be proved.

The graph is made of *sections*: one for each stage, and one for the loss. A stage still runs as the user's
own function, unless the proof needs more of it: a sum over examples from its inside, such as a penalty, or
the whole batch's size in place of the microbatch's. Then it runs from its ops, and what a later section reads
of it is passed along beside the activations:

    stage 0    y = f(w, x);  s = sum(y**2);  returns y, s / rows      runs from its ops, and hands on s too
    stage 1    returns g(w, y), penalty                               runs as it is; s goes past it
    loss       mean(y) + penalty                                      reads s, and divides by all rows
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from remat._types import Array, PyTree
from remat.graph.ir import Env, Graph, Value
from remat.graph.microbatches import tracing_for_proof
from remat.graph.sources import Source
from remat.graph.toolkit import Builder, free_values, needed_ops, pruned
from remat.pipeline.batches import with_rows
from remat.pipeline.compile.calling import call_stateless, key_for
from remat.pipeline.compile.microbatches.editing import opened, run_in_regions
from remat.pipeline.compile.microbatches.microbatching import Microbatched, Roles, Traced, microbatched
from remat.pipeline.compile.microbatches.reductions import Reduction
from remat.pipeline.compile.stages import Microbatch, Tree, blamed, flattened
from remat.pipeline.compile.state import StateChanges, as_report, own_keys, streams_in
from remat.pipeline.compile.steps import Division, PipelineSpec, StepSignature
from remat.pipeline.devices import type_on
from remat.trees.partition import Static, partition, wants_gradient

# Folded into the last stage's key for the loss, far from the small numbers that a stage folds in itself.
_LOSS_STREAM = 2**31 - 1

# `function(params, x, key)`, which gives its result and its changes of state.
UserStage: TypeAlias = Callable[[PyTree, PyTree, Array | None], tuple[PyTree, StateChanges]]


def divide(
    stages: Sequence[UserStage], reduction: Reduction, layout: PipelineSpec, signature: StepSignature
) -> Division:
    """The stages that the executor runs for these shapes, and what it makes of their outputs."""
    composition = _Composition(stages, reduction, layout, signature)
    with jax.set_mesh(layout.meshes[-1]):
        loss = microbatched(composition.traced, signature.sizes, composition.roles, reduction)
    routes = {rows: _Route(composition, loss, rows) for rows in loss.graphs}

    def run(index: int, params: PyTree, x: PyTree, microbatch: Microbatch) -> tuple[PyTree, list[Array]]:
        return routes[microbatch.rows].run(index, params, x, microbatch)

    functions = [functools.partial(run, index) for index in range(len(stages))]
    return Division(functions, composition.carried, loss.objective)


class _Composition:
    """Its graphs take the inputs, and then each section's own arrays and its key.

    A stage's own tree is its parameters, and the loss's is the labels. What goes from one section to the next
    is a pair: the activations, and the state that each stage so far has reported.
    """

    def __init__(
        self,
        stages: Sequence[UserStage],
        reduction: Reduction,
        layout: PipelineSpec,
        signature: StepSignature,
    ) -> None:
        self._stages, self._reduction, self._layout, self._signature = stages, reduction, layout, signature
        self.carried: list[tuple[int, ...]] = [()] * len(stages)  # Tracing fills it in.
        first, last = signature.inputs[0], signature.inputs[-1]
        self.inputs, labels = _entry(first.batch, "inputs"), _entry(last.batch, "labels")
        self._own = [*(each.params for each in signature.inputs), labels]
        self._keys = [each.extras.shapes for each in (*signature.inputs, last)]
        self.traces = functools.cache(self._trace_all)
        self.composed = functools.cache(self._compose)

    @functools.cached_property
    def starts(self) -> list[int]:
        """Where each section's own arrays are among the graph's inputs."""
        counts = (len(tree.shapes) + len(key) for tree, key in zip(self._own, self._keys, strict=True))
        return list(itertools.accumulate(counts, initial=len(self.inputs.shapes)))

    @property
    def roles(self) -> Roles:
        trained, keys, streams = list[int](), list[int](), list[int]()
        for tree, (start, stop) in zip(self._own, itertools.pairwise(self.starts), strict=True):
            own = range(start, start + len(tree.shapes))
            if tree is not self._own[-1]:
                trained += itertools.compress(own, wants_gradient(tree.shapes, tree.static))
                streams += (own[position] for position in streams_in(tree.shapes, tree.static))
            keys += range(own.stop, stop)
        return Roles(trained, [*range(len(self.inputs.shapes)), *own], own, keys, streams)

    def apply(
        self, index: int, own: PyTree, received: PyTree, key: Array | None
    ) -> tuple[PyTree, list[Array]]:
        """A section's result, and the new values of the state that it carries."""
        x, reported = received if index else (received, ())
        if index == len(self._stages):
            loss_fn, key = (
                self._reduction.loss_fn,
                None if key is None else jax.random.fold_in(key, _LOSS_STREAM),
            )
            terms, metrics = self._reduction.unpack(call_stateless(loss_fn, x, own, **key_for(loss_fn, key)))
            return (terms, (metrics, reported)), []
        y, changes = self._stages[index](own, x, key)
        if self._reduction.exact:
            return (y, (*reported, as_report(changes))), []
        self.carried[index] = (*changes,)
        return (y, (*reported, {})), [*changes.values()]

    def traced(self, rows: int, unrolled: Collection[Source]) -> Traced:
        graph, _ = self.composed(rows, frozenset(unrolled))
        _, result = self.traces(rows)[-1]
        return graph, partition(result.types[1], ordered=True)[1]

    def _compose(self, rows: int, unrolled: frozenset[Source]) -> tuple[Graph, list[Graph]]:
        """The whole graph, and each section under the same names."""
        builder, sections = Builder(), list[Graph]()
        inputs: list[Value] = []
        for index, (jaxpr, _) in enumerate(self.traces(rows)):
            with jax.set_mesh(self._layout.meshes[self._stage_of(index)]):
                graph = opened(jaxpr, unrolled)
            x = sections[-1].outputs if sections else ()
            inputs += (fresh := [builder.fresh(graph.avals[value]) for value in graph.inputs[len(x) :]])
            start = len(builder.ops)
            builder.copy(graph.ops, names := builder.adopt(graph, [*x, *fresh]))
            constants = {names[value]: constant for value, constant in graph.constants.items()}
            outputs = tuple(names[value] for value in graph.outputs)
            sections.append(Graph(builder.avals, constants, (*x, *fresh), outputs, (*builder.ops[start:],)))
        return builder.graph(inputs, sections[-1].outputs), sections

    def _stage_of(self, section: int) -> int:
        return min(section, len(self._layout.stages) - 1)

    def _trace_all(self, rows: int) -> list[tuple[Jaxpr, Tree]]:
        traces, x, sizes = [], _with_rows(self.inputs, rows), self._signature.sizes
        for index, own in enumerate([*self._own[:-1], _with_rows(self._own[-1], rows)]):
            stage = self._stage_of(index)
            with blamed(self._layout.stages[stage], stage, sizes.index(rows) if rows in sizes else None):
                traces.append(self._trace(index, own, x))
            x = traces[-1][1]
        return traces

    def _trace(self, index: int, own: Tree, x: Tree) -> tuple[Jaxpr, Tree]:
        """A section on its own, and the types of its result."""
        mesh = self._layout.meshes[self._stage_of(index)]

        def flat(xs: list[Array], arrays: list[Array], keys: list[Array]) -> tuple[list[Array], Static]:
            key = next(iter(keys), None)
            return flattened(self.apply(index, own.static.fill(arrays), x.static.fill(xs), key)[0])

        with jax.set_mesh(mesh), tracing_for_proof():
            args = [type_on(shape, mesh) for shape in x.shapes], own.shapes, self._keys[index]
            jaxpr, (outputs, static) = jax.make_jaxpr(flat, return_shape=True)(*args)
        return jaxpr, Tree(tuple(outputs), static)


def _entry(batch: Tree, name: str) -> Tree:
    return Tree.of(batch.types[name], lambda shape: shape)


def _with_rows(tree: Tree, rows: int) -> Tree:
    return Tree(with_rows(tree.shapes, rows), tree.static)


class _Route:
    """How microbatches of one size go through the sections. The proof has extended their graph."""

    def __init__(self, composition: _Composition, loss: Microbatched, rows: int) -> None:
        traced, sections = composition.composed(rows, loss.unrolled)
        self._composition, self._first_label = composition, len(composition.inputs.shapes)
        self._results = [result.static for _, result in composition.traces(rows)]
        self._loss, self._graph = loss, (graph := loss.graphs[rows])
        earlier = {op for section in sections[:-1] for op in section.ops}
        ops = needed_ops([op for op in graph.ops if op not in earlier], graph.outputs)
        self._totals = graph.inputs[len(traced.inputs) :]
        inputs = (*sections[-1].inputs, *self._totals)
        last = replace(sections[-1], inputs=inputs, outputs=graph.outputs, ops=ops)
        self._sections = [*sections[:-1], last]
        # What each stage hands on, beside its result. None if it runs as the user's function.
        self._passed: list[tuple[Value, ...] | None] = []
        wanted = self._missing([*free_values(ops), *graph.outputs], last)
        for section in reversed(sections[:-1]):
            rest = self._missing(wanted, section)
            is_swapped = any(graph.constants[value] is not old for value, old in section.constants.items())
            is_changed = is_swapped or self._totals_in(section)
            self._passed.insert(0, wanted if is_changed or rest != wanted else None)
            wanted = rest

    def run(
        self, index: int, params: PyTree, received: PyTree, microbatch: Microbatch
    ) -> tuple[PyTree, list[Array]]:
        arrays, static = partition(params)
        numbered = enumerate(arrays, self._composition.starts[index])
        params = static.fill(
            own_keys(a, microbatch.number) if k in self._loss.streams else a for k, a in numbered
        )
        x, passed = received if index else (self._own_rows(microbatch, "inputs", 0), {})
        keys = [] if microbatch.key is None else [microbatch.key]
        if (handed := self._passed[index]) is None:
            x, state = self._composition.apply(index, params, x, microbatch.key)
        else:
            section, state = self._sections[index], []
            own, whole = self._totals_in(section), self._loss.totals
            totals = pruned(replace(whole, inputs=(), outputs=tuple(own.values())))()
            known = passed | dict(zip(own, totals, strict=True))
            results = self._evaluate(section, [*partition((x, params))[0], *keys], known, handed)
            x = self._results[index].fill(results[: len(section.outputs)])
            passed = dict(zip(handed, results[len(section.outputs) :], strict=True))
        if index < len(self._passed) - 1:
            return (x, passed), state
        totals = self._loss.totals(*partition(microbatch.whole()["labels"])[0]) if self._totals else []
        labels = self._own_rows(microbatch, "labels", self._first_label)
        outputs = self._evaluate(self._sections[-1], [*partition((x, labels))[0], *keys, *totals], passed)
        return (outputs[: self._loss.objective.terms], outputs[self._loss.objective.terms :]), state

    def _own_rows(self, microbatch: Microbatch, name: str, start: int) -> PyTree:
        arrays, static = partition(microbatch.batch[name])
        return static.fill(self._loss.with_own_keys(arrays, microbatch.number, start))

    def _totals_in(self, section: Graph) -> dict[Value, Value]:
        """The totals that a stage makes, and their names in the whole trace. They read only constants."""
        made = {value for op in section.ops for value in op.outputs}
        pairs = zip(self._totals, self._loss.totals.outputs, strict=True)
        return {value: total for value, total in pairs if value in made}

    def _missing(self, wanted: Iterable[Value], section: Graph) -> tuple[Value, ...]:
        made = (value for op in section.ops for value in op.outputs)
        return tuple(sorted(set(wanted).difference(section.inputs, made, self._graph.constants)))

    def _evaluate(
        self, section: Graph, args: list[Array], known: Env, handed: Sequence[Value] = ()
    ) -> list[Array]:
        env = {**self._graph.constants, **known, **dict(zip(section.inputs, args, strict=True))}
        wanted = [*section.outputs, *handed]
        ops = needed_ops([op for op in section.ops if known.keys().isdisjoint(op.outputs)], wanted)
        return [jnp.asarray(array) for array in run_in_regions(ops, env, wanted)]
