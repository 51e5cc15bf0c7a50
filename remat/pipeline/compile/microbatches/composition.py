"""The user's stages and loss as one graph, so that what microbatches do to them can be proved.

The graph is made of links: one for each stage, and one for the loss. A stage still runs as the user's own
function, unless the proof needs more of it: a sum over examples from its inside, such as a penalty, or the
whole batch's size in place of the microbatch's. Then it runs from its ops, and what a later link reads of it
is carried along beside the activations.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from remat.graph.ir import Graph, Op, Value
from remat.graph.microbatches import tracing_for_proof
from remat.graph.sources import Source
from remat.graph.toolkit import Builder, free_values, needed_ops
from remat.pipeline.compile.microbatches.editing import opened, run_in_regions
from remat.pipeline.compile.microbatches.keywords import key_for
from remat.pipeline.compile.microbatches.microbatching import (
    Microbatched,
    Roles,
    Traced,
    microbatched,
    with_own_keys,
)
from remat.pipeline.compile.microbatches.reductions import Reduction
from remat.pipeline.compile.objectives import Objective
from remat.pipeline.compile.passes import call_stateless
from remat.pipeline.compile.stages import Microbatch, StageFunction, Tree, blamed
from remat.pipeline.compile.steps import PipelineSpec, StepSignature
from remat.pipeline.devices import type_on
from remat.trees.partition import Static, partition

# Folded into the last stage's key for the loss, far from the small numbers that a stage folds in itself.
_LOSS_STREAM = 2**31 - 1

# `function(own, x, key)`. A stage's own tree is its parameters, and the loss's is the labels.
Function = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True)
class _Link:
    """The values of the graph that a function takes and gives, and those that are its own."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    result: Static
    ops: tuple[Op, ...]
    constants: tuple[Value, ...]


def divide(
    functions: Sequence[Function], reduction: Reduction, layout: PipelineSpec, signature: StepSignature
) -> tuple[list[StageFunction], Objective]:
    """The stages that the executor runs for these shapes, and what it makes of their outputs."""
    composition = _Composition([*functions, functools.partial(_apply_loss, reduction)], layout, signature)
    with jax.set_mesh(layout.meshes[-1]):
        loss = microbatched(composition.traced, signature.sizes, composition.roles, reduction)
    routes = {
        rows: _Route(functions, loss, graph, *composition.links(rows, loss.unrolled))
        for rows, graph in loss.graphs.items()
    }

    def run(index: int, params: Any, x: Any, microbatch: Microbatch) -> Any:
        return routes[microbatch.rows].run(index, params, x, microbatch)

    return [functools.partial(run, index) for index in range(len(functions))], loss.objective


def _apply_loss(reduction: Reduction, labels: Any, y: Any, key: Any) -> tuple[list[Any], Any]:
    key = None if key is None else jax.random.fold_in(key, _LOSS_STREAM)
    return reduction.unpack(call_stateless(reduction.loss_fn, y, labels, **key_for(reduction.loss_fn, key)))


class _Composition:
    """Its graphs take the inputs, and then each link's own arrays and its key."""

    def __init__(self, functions: Sequence[Function], layout: PipelineSpec, signature: StepSignature) -> None:
        self._functions, self._layout, self._signature = functions, layout, signature
        first, last = signature.inputs[0], signature.inputs[-1]
        self._inputs, labels = _entry(first.batch, "inputs"), _entry(last.batch, "labels")
        self._own = [*(each.params for each in signature.inputs), labels]
        self._keys = [each.extras.shapes for each in (*signature.inputs, last)]
        self._jaxprs = functools.cache(self._trace)
        self._composed = functools.cache(self._compose)

    @property
    def roles(self) -> Roles:
        start = len(self._inputs.shapes)
        trained, keys = list[int](), list[int]()
        for tree, key in zip(self._own, self._keys, strict=True):
            own = range(start, start + len(tree.shapes))
            if tree is not self._own[-1]:
                trained += [position for position, wanted in zip(own, tree.wanted, strict=True) if wanted]
            keys += range(own.stop, start := own.stop + len(key))
        return Roles(trained, [*range(len(self._inputs.shapes)), *own], own, keys)

    def traced(self, rows: int, unrolled: Collection[Source]) -> Traced:
        return Traced(self.links(rows, unrolled)[0], self._jaxprs(rows)[1])

    def links(self, rows: int, unrolled: Collection[Source]) -> tuple[Graph, list[_Link]]:
        return self._composed(rows, frozenset(unrolled))

    def _compose(self, rows: int, unrolled: frozenset[Source]) -> tuple[Graph, list[_Link]]:
        builder, links = Builder(), list[_Link]()
        inputs: list[Value] = []
        for index, (jaxpr, result) in enumerate(self._jaxprs(rows)[0]):
            with jax.set_mesh(self._layout.meshes[self._stage_of(index)]):
                graph = opened(jaxpr, unrolled)
            x = links[-1].outputs if links else ()
            inputs += (fresh := [builder.fresh(graph.avals[value]) for value in graph.inputs[len(x) :]])
            start = len(builder.ops)
            builder.copy(graph.ops, names := builder.adopt(graph, [*x, *fresh]))
            outputs, constants = (
                tuple(names[v] for v in values) for values in (graph.outputs, graph.constants)
            )
            links.append(_Link((*x, *fresh), outputs, result, tuple(builder.ops[start:]), constants))
        return builder.graph(inputs, links[-1].outputs), links

    def _stage_of(self, link: int) -> int:
        return min(link, len(self._layout.stages) - 1)

    def _trace(self, rows: int) -> tuple[list[tuple[Any, Static]], Static]:
        """Each link's jaxpr and the structure of its result, and then the structure of the metrics."""
        traces, x, sizes = [], _with_rows(self._inputs, rows), self._signature.sizes
        results: list[Static] = []
        for index, (function, own, key) in enumerate(
            zip(self._functions, self._own, self._keys, strict=True)
        ):
            stage = self._stage_of(index)
            mesh, own = self._layout.meshes[stage], own if stage == index else _with_rows(own, rows)

            def flat(
                xs: Any, arrays: Any, keys: Any, function: Function = function, own: Tree = own, x: Tree = x
            ) -> Any:
                result = function(own.static.fill(arrays), x.static.fill(xs), next(iter(keys), None))
                outputs, static = partition(result, ordered=True)
                results.append(static)
                pairs = zip(outputs, static.frozen, strict=True)
                return [jax.lax.stop_gradient(output) if mark else output for output, mark in pairs]

            number = sizes.index(rows) if rows in sizes else None
            with (
                blamed(self._layout.stages[stage], stage, number),
                jax.set_mesh(mesh),
                tracing_for_proof(),
            ):
                shapes = [type_on(shape, mesh) for shape in x.shapes]
                jaxpr, outputs = jax.make_jaxpr(flat, return_shape=True)(shapes, own.shapes, key)
            traces.append((jaxpr, results[-1]))
            x = Tree(tuple(outputs), results[-1])
        return traces, partition(x.static.fill(x.shapes)[1], ordered=True)[1]


def _entry(batch: Tree, name: str) -> Tree:
    return Tree.of(batch.static.fill(batch.shapes)[name], lambda shape: shape)


def _with_rows(tree: Tree, rows: int) -> Tree:
    return replace(
        tree, shapes=tuple(s.update(shape=(rows, *s.shape[1:])) if s.shape else s for s in tree.shapes)
    )


class _Route:
    """How microbatches of one size go through the links. `graph` is `traced`, extended by the proof."""

    def __init__(
        self,
        functions: Sequence[Function],
        loss: Microbatched,
        graph: Graph,
        traced: Graph,
        links: list[_Link],
    ) -> None:
        self._functions, self._loss, self._graph = functions, loss, graph
        earlier = {op for link in links[:-1] for op in link.ops}
        ops = needed_ops([op for op in graph.ops if op not in earlier], graph.outputs)
        self._totals = graph.inputs[len(traced.inputs) :]
        inputs = (*links[-1].inputs, *self._totals)
        self._links = [*links[:-1], replace(links[-1], inputs=inputs, outputs=graph.outputs, ops=ops)]
        # What each stage hands on, beside its result. None if it runs as the user's function.
        self._carried: list[tuple[Value, ...] | None] = []
        wanted = self._missing(
            [*free_values(ops), *graph.outputs], [*inputs, *(v for op in ops for v in op.outputs)]
        )
        for link in reversed(links[:-1]):
            rest = self._missing(wanted, [*link.inputs, *(value for op in link.ops for value in op.outputs)])
            is_changed = bool(self._totals_in(link)) or any(
                graph.constants[value] is not traced.constants[value] for value in link.constants
            )
            self._carried.insert(0, wanted if is_changed or rest != wanted else None)
            wanted = rest

    def _totals_in(self, link: _Link) -> dict[Value, Value]:
        """The totals that a stage makes, and their names in the whole trace. They read only constants."""
        made = {value for op in link.ops for value in op.outputs}
        pairs = zip(self._totals, self._loss.totals.outputs, strict=True)
        return {value: total for value, total in pairs if value in made}

    def _missing(self, wanted: Iterable[Value], present: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(sorted(set(wanted).difference(present, self._graph.constants)))

    def run(self, index: int, params: Any, received: Any, microbatch: Microbatch) -> Any:
        batch = with_own_keys(microbatch.batch, microbatch.number) if self._loss.folds else microbatch.batch
        x, carried = received if index else (batch["inputs"], {})
        keys = [] if microbatch.key is None else [microbatch.key]
        if (handed := self._carried[index]) is None:
            x = self._functions[index](params, x, microbatch.key)
        else:
            link = self._links[index]
            own, whole = self._totals_in(link), self._loss.totals
            wanted = tuple(own.values())
            totals = replace(whole, inputs=(), outputs=wanted, ops=needed_ops(whole.ops, wanted))()
            link = replace(
                link,
                inputs=(*link.inputs, *own),
                ops=tuple(op for op in link.ops if own.keys().isdisjoint(op.outputs)),
            )
            results = self._evaluate(link, [*partition((x, params))[0], *keys, *totals], carried, handed)
            x = link.result.fill(results[: len(link.outputs)])
            carried = dict(zip(handed, results[len(link.outputs) :], strict=True))
        if index < len(self._functions) - 1:
            return x, carried
        totals = (
            self._loss.totals(*partition(microbatch.whole()["labels"])[0])
            if self._loss.totals.outputs
            else []
        )
        arrays = [*partition((x, batch["labels"]))[0], *keys, *totals]
        outputs = self._evaluate(self._links[-1], arrays, carried, ())
        return outputs[: self._loss.objective.terms], outputs[self._loss.objective.terms :]

    def _evaluate(
        self, link: _Link, arrays: Sequence[Any], carried: dict[Value, Any], handed: Sequence[Value]
    ) -> list[Any]:
        env = {**self._graph.constants, **carried, **dict(zip(link.inputs, arrays, strict=True))}
        wanted = [*link.outputs, *handed]
        return [jnp.asarray(array) for array in run_in_regions(needed_ops(link.ops, wanted), env, wanted)]
