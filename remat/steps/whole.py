"""One call of a whole step, which can be traced and measured under any remedies.

Only types are held, never the call's arrays. Every measurement is of the very program that would run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from remat._types import Array, Function, PyTree
from remat.compat.dispatch import is_top_level
from remat.compat.jaxprs import all_eqns, aval_of
from remat.compat.traces import is_in_host_memory
from remat.compat.versions import FATAL_ELEMENTS_ON_CPU
from remat.graph.ir import Graph, flatten
from remat.graph.partitions import Partition, partition_of, spec_of, splits
from remat.graph.peaks import estimated_temp_bytes
from remat.placement.signature import Arguments, StaticArguments
from remat.planner.enclosing import Enclosure, MarkedLoss
from remat.planner.solver.steps import Layout
from remat.planner.tiling import nested
from remat.planner.trace.operands import is_on_host, mesh_of, placed_on, target_of
from remat.steps.shardings import (
    as_asked,
    concrete_mesh,
    each_leaf,
    naming_devices,
    sharded,
    spelt_out,
    type_of,
    with_splits,
)
from remat.steps.state import read_early, successors
from remat.steps.streaming import streamed
from remat.targets.measuring import Measurement, device_bytes, measure
from remat.targets.target import Target
from remat.trees.calls import parameters_of

_WORTH_MOVING_BYTES = 2**16


@dataclass(frozen=True)
class Limits:
    memory_bytes: int
    offload: bool
    host_memory_bytes: int | None


@dataclass(frozen=True)
class Remedies:
    """What is done to a step so that it fits. With none, it is the function as it is.

    Attributes:
        layouts: For each marked loss that is planned, its key and its layout.
        on_host: The arguments that live on the host, by their place among all the arrays.
        largest_value_bytes: Larger values are made tile by tile, wherever that is provable.
    """

    layouts: tuple[tuple[str, Layout], ...] = ()
    on_host: tuple[int, ...] = ()
    largest_value_bytes: int | None = None

    def planning(self, key: str, layout: Layout) -> Remedies:
        return replace(self, layouts=tuple(sorted((dict(self.layouts) | {key: layout}).items())))


@dataclass(frozen=True)
class Holdings:
    """All that a program holds, per device. If it has a `refusal`, the figures are estimates."""

    argument_bytes: int
    result_bytes: int  # of those that reuse no argument
    temp_bytes: int
    host_bytes: int
    refusal: str = ""

    @property
    def total_bytes(self) -> int:
        return self.argument_bytes + self.result_bytes + self.temp_bytes


@dataclass(frozen=True)
class Built:
    """A step under some remedies. `structs` are the arguments that `jitted` was traced for."""

    jitted: Any
    structs: list[jax.ShapeDtypeStruct]
    traced: jax.stages.Traced


class WholeStep:
    """`jax.jit(fun, **options)` for arguments like these.

    `paths` are those of the arrays and the results, where they are not what the call's structure says.
    """

    def __init__(
        self,
        fun: Function,
        arguments: Arguments,
        options: Mapping[str, Any],
        *,
        device: jax.Device | None,
        offload: bool,
        paths: tuple[Sequence[str], Sequence[str]] | None = None,
    ) -> None:
        self.name: str = getattr(fun, "__name__", type(fun).__name__)
        self._fun, self._options, self._paths = fun, options, paths
        self._static = StaticArguments.of(fun, options.get("static_argnums"), options.get("static_argnames"))
        self._rest, dynamic = self._static.split(*arguments)
        leaves = jax.tree.leaves(dynamic)
        self._tree: PyTree = jax.tree.structure(dynamic)
        self.argument_paths = paths[0] if paths else self._own_paths()
        self._given = list(map(type_of, leaves))
        self._sources = [struct.sharding for struct in self._given]
        if device is not None:
            self._given = [
                placed_on(device, x, path) for x, path in zip(leaves, self.argument_paths, strict=True)
            ]
        asked = options.get("in_shardings")
        self._asked = each_leaf((tuple(asked) if isinstance(asked, list) else asked, None), self._tree)
        # As the compiler will place them.
        self.structs = list(map(as_asked, self._given, self._asked))
        self._arriving_on_host = [n for n, x in enumerate(self.structs) if offload and is_on_host(x)]
        self._losses: dict[str, MarkedLoss] = {}
        self._first = self._built(Remedies(), lambda: Enclosure(self._losses), self._arriving_on_host)
        self._built_for: dict[Remedies, Built] = {} if self._arriving_on_host else {Remedies(): self._first}
        self._measured: dict[Remedies, tuple[Holdings, jax.stages.Compiled | None]] = {}
        self._estimates: dict[Remedies, int] = {}

    @cached_property
    def graph(self) -> Graph:
        """The step as it is."""
        return flatten(self._first.traced.jaxpr)

    @cached_property
    def target(self) -> Target:
        return target_of([*self.structs, *self.results], self._first.traced.jaxpr, (), ())

    @property
    def has_host(self) -> bool:
        """Whether the host's memory is apart from the device's."""
        return self.target.hardware.flops_per_host_byte is not None

    @cached_property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self._first.traced.jaxpr.out_avals)
        return list(map(as_asked, shapes, self._asked_of_results))

    @cached_property
    def donated(self) -> list[bool]:
        return [info.donated for info in jax.tree.leaves(self._first.traced.args_info)]

    @cached_property
    def successors(self) -> dict[int, int]:
        tree = self._first.traced.out_tree
        own = (jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(tree.unflatten(self.results)))
        return successors(self.graph, self.argument_paths, self._paths[1] if self._paths else list(own))

    @cached_property
    def read_early(self) -> set[int]:
        return read_early(self.graph)

    @property
    def as_it_is(self) -> Remedies:
        """State that arrives on the host stays there."""
        return Remedies(on_host=tuple(n for n in self._arriving_on_host if n in self.successors))

    @property
    def movable(self) -> list[int]:
        """The arguments that could wait on the host until the gradients are made."""
        late = ((n, self.structs[n]) for n in self.successors if n not in self.read_early)
        return [n for n, x in late if not x.is_ref and device_bytes(x) >= _WORTH_MOVING_BYTES]

    @cached_property
    def losses(self) -> dict[str, MarkedLoss]:
        """The marked losses that are differentiated, on the step's devices."""
        found = {key: loss for key, loss in self._losses.items() if loss.step.varied}
        if found and mesh_of(self.structs) is not None and any(map(any, self.splits)):
            labelled = self._built(Remedies(), lambda: Enclosure(labels=True), self._arriving_on_host)
            found = with_splits(found, labelled.traced.jaxpr, self.structs)
        devices = self.target.devices
        return {key: replace(x, step=replace(x.step, examples=devices)) for key, x in found.items()}

    @property
    def splits(self) -> list[Partition]:
        return [partition_of(x.sharding, x.ndim) for x in self.structs]

    def built(self, remedies: Remedies) -> Built:
        if remedies not in self._built_for:
            losses, layouts = self.losses if remedies.layouts else {}, dict(remedies.layouts)
            self._built_for[remedies] = self._built(remedies, lambda: Enclosure(dict(losses), layouts))
        return self._built_for[remedies]

    def holdings(self, remedies: Remedies) -> Holdings:
        if remedies not in self._measured:
            self._measured[remedies] = self._measure(remedies)
        return self._measured[remedies][0]

    def estimated_bytes(self, remedies: Remedies) -> int:
        """What its holdings may come to, from its trace alone."""
        if remedies not in self._estimates:
            temp_bytes = estimated_temp_bytes(self.built(remedies).traced.jaxpr, self.splits)
            self._estimates[remedies] = self.estimated_holdings(remedies.on_host).total_bytes + temp_bytes
        return self._estimates[remedies]

    def is_measured(self, remedies: Remedies) -> bool:
        return remedies in self._measured

    def moves(self, remedies: Remedies) -> list[int]:
        """The arrays that a call gives in another place than the program takes them."""
        pairs = zip(self._sources, self.built(remedies).structs, strict=True)
        return [n for n, (source, struct) in enumerate(pairs) if source != struct.sharding]

    def compiled(self, remedies: Remedies) -> jax.stages.Compiled | None:
        self.holdings(remedies)
        return self._measured[remedies][1]

    def keep_only(self, remedies: Remedies) -> None:
        """Let go of the other executables."""
        self._built_for, self._measured = (
            {remedies: self.built(remedies)},
            {remedies: self._measured[remedies]},
        )

    def estimated_holdings(self, on_host: Sequence[int]) -> Holdings:
        """That of the arguments and the results alone. State is taken to keep its sharding."""
        sizes = [device_bytes(x) for x in self.structs]
        renewed = [n for n in self.successors if not self.donated[n]]
        taken = set(self.successors.values())
        others = (x for n, x in enumerate(self.results) if n not in taken)
        return Holdings(
            argument_bytes=sum(size for n, size in enumerate(sizes) if n not in on_host),
            result_bytes=sum(sizes[n] for n in renewed if n not in on_host) + sum(map(device_bytes, others)),
            temp_bytes=0,
            host_bytes=self.host_bytes(on_host),
        )

    def host_bytes(self, on_host: Iterable[int]) -> int:
        return sum(device_bytes(self.structs[n]) * (1 if self.donated[n] else 2) for n in on_host)

    def arguments(self, leaves: Sequence[PyTree]) -> Arguments:
        """The call's arguments, with these in place of its arrays."""
        return self._static.joined(self._rest, self._tree.unflatten(leaves))

    def leaves(self, arguments: Arguments) -> list[PyTree]:
        return jax.tree.leaves(self._static.split(*arguments)[1])

    def _measure(self, remedies: Remedies) -> tuple[Holdings, jax.stages.Compiled | None]:
        traced = self.built(remedies).traced
        if self.target.is_cpu and _would_crash_cpu(traced):
            temp, refusal = estimated_temp_bytes(traced.jaxpr, self.splits), _CRASH
        elif (found := self._measured_alone(traced)).compiled is None:
            temp, refusal = found.temp_bytes, found.refusal
        else:
            return _holdings_of(found.compiled), found.compiled
        return replace(self.estimated_holdings(remedies.on_host), temp_bytes=temp, refusal=refusal), None

    def _measured_alone(self, traced: jax.stages.Traced) -> Measurement:
        try:
            return measure(traced, self.structs, self.target, to_run=True)
        except (AssertionError, ValueError) as error:  # JAX only asserts that a collective's axis is bound.
            if is_top_level():
                raise
            raise ValueError(
                f"remat.fit({self.name}) cannot be compiled apart from the transformation round it, so its "
                "memory cannot be measured. A collective over an outer axis, or a checkify.check, does that. "
                "Put fit outermost, as in remat.fit(jax.shard_map(step, ...))."
            ) from error

    def _built(
        self, remedies: Remedies, enclosure: Callable[[], Enclosure], fetch: Sequence[int] = ()
    ) -> Built:
        """The arguments in `fetch` are brought from the host whole."""

        def run(*leaves: Array) -> PyTree:
            space = jax.memory.Space.Device
            args, kwargs = self.arguments(
                [jax.device_put(x, space) if n in fetch else x for n, x in enumerate(leaves)]
            )
            with enclosure().entered():
                return self._fun(*args, **kwargs)

        @functools.wraps(self._fun, updated=())
        def step(*args: PyTree, **kwargs: PyTree) -> PyTree:
            leaves = self.leaves((args, kwargs))
            is_rewritten = remedies.on_host or remedies.largest_value_bytes
            return self._rewritten(run, leaves, remedies) if is_rewritten else run(*leaves)

        structs, options = self._placed(remedies.on_host)
        jitted, (args, kwargs) = jax.jit(step, **options), self.arguments(structs)
        with jax.disable_jit(False), jax.check_tracer_leaks(False):  # A loss's program outlives its tracers.
            return Built(jitted, structs, jitted.trace(*args, **kwargs))

    def _rewritten(self, run: Function, leaves: Sequence[Array], remedies: Remedies) -> PyTree:
        on_host, space = remedies.on_host, jax.memory.Space.Device
        types = [
            jax.typeof(x).update(memory_space=space) if n in on_host else x for n, x in enumerate(leaves)
        ]
        jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(*types)
        graph = flatten(jaxpr)
        if limit := remedies.largest_value_bytes:
            graph = nested(graph, limit, dict(zip(graph.inputs, self.splits, strict=True)))
        split = [n for n, each in enumerate(self.splits) if any(each[:1])]
        results = streamed(graph, leaves, self.successors, on_host, split)
        if on_host:
            results = naming_devices(results, self._shardings(on_host)[1], self._mesh)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _placed(self, on_host: Sequence[int]) -> tuple[list[jax.ShapeDtypeStruct], Mapping[str, Any]]:
        """The arguments' types and `jax.jit`'s options, with these and their results on the host."""
        if not on_host:
            return self._given, self._options
        arguments, results = self._shardings(on_host)
        options = {key: value for key, value in self._options.items() if key != "in_shardings"}
        options["out_shardings"] = self._first.traced.out_tree.unflatten(results)
        return list(map(sharded, self.structs, arguments)), options

    def _shardings(self, on_host: Sequence[int]) -> tuple[list[NamedSharding], list[NamedSharding]]:
        """Those of all the arguments and all the results. State keeps its own from step to step."""
        mesh, graph = self._mesh, self.graph
        arguments = [spelt_out(x.sharding, mesh, on_host=n in on_host) for n, x in enumerate(self.structs)]
        likely = splits(graph, dict(zip(graph.inputs, self.splits, strict=True)))
        results = [
            spelt_out(
                x.sharding or NamedSharding(mesh, spec_of(likely[value], x.shape)),
                mesh,
                on_host=is_in_host_memory(graph.avals[value]),
            )
            for x, value in zip(self.results, graph.outputs, strict=True)
        ]
        for n, result in self.successors.items():
            if n in on_host or (
                self.results[result].sharding is None and (self.donated[n] or n in self.read_early)
            ):
                results[result] = arguments[n]
        return arguments, results

    @cached_property
    def _mesh(self) -> Mesh:
        return concrete_mesh([*self.structs, *self.results], self.target.devices)

    @cached_property
    def _asked_of_results(self) -> list[PyTree]:
        return each_leaf(self._options.get("out_shardings"), self._first.traced.out_tree)

    def _own_paths(self) -> list[str]:
        blanks = tuple((where, kind, None) for where, kind, _ in self._rest)
        numbers = self._tree.unflatten(range(self._tree.num_leaves))
        found = jax.tree.leaves_with_path(self._static.joined(blanks, numbers))
        return [
            named(self._fun, ("args", "kwargs")[p[0].idx] + jax.tree_util.keystr(p[1:])) for p, _ in found
        ]


def named(fun: Function, path: str) -> str:
    """A path that starts with its argument's name, if that has one.

    >>> named(lambda params, *rest: 0, "args[0]['w']"), named(lambda **more: 0, "kwargs['x'][1]")
    ("params['w']", 'x[1]')
    """
    head, _, tail = path.partition("]")
    if head.startswith("kwargs['"):
        return head[8:-1] + tail
    positional = [
        p.name for p in parameters_of(fun) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    if head.startswith("args["):
        number = int(head[5:])
        return (positional[number] if number < len(positional) else f"argument {number}") + tail
    return path


_CRASH = f"The CPU compiler of jax {jax.__version__} can crash on an array of this size."


def _would_crash_cpu(traced: jax.stages.Traced) -> bool:
    avals = (aval_of(var) for eqn in all_eqns(traced.jaxpr) for var in eqn.outvars)
    sizes = (math.prod(getattr(aval, "shape", ())) for aval in avals)
    return (fatal := FATAL_ELEMENTS_ON_CPU) is not None and any(size and not size % fatal for size in sizes)


def _holdings_of(compiled: jax.stages.Compiled) -> Holdings:
    found: Any = compiled.memory_analysis()
    host = (
        found.host_argument_size_in_bytes + found.host_output_size_in_bytes - found.host_alias_size_in_bytes
    )
    return Holdings(
        argument_bytes=found.argument_size_in_bytes,
        result_bytes=found.output_size_in_bytes - found.alias_size_in_bytes,
        temp_bytes=found.temp_size_in_bytes,
        host_bytes=host + found.host_temp_size_in_bytes,
    )
