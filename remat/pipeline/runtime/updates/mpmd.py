"""One function over arrays on different meshes, as a program for each mesh (multiple program, multiple data).

`jax.jit` takes arrays from one set of devices only, but an optimizer reads those of every stage. So each op
goes to the mesh of its largest operand, and the programs run in rounds with transfers between them. What
crosses is then only what must. To clip the gradients `a` and `b` by their global norm:

    round    mesh of a                  mesh of b
    0        s = sum(a * a)             t = sum(b * b)
    1        n = sqrt(s + t);  a / n
    2                                   b / n
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import ShapeDtypeStruct
from jax.sharding import AxisType, Mesh
from jax.tree_util import keystr

from remat._types import Array, Aval, Function, PyTree, Shape
from remat.graph.ir import Graph, Value, flatten
from remat.pipeline.compile.executables import MeshProgram
from remat.pipeline.compile.passes.cutting import program
from remat.pipeline.compile.stages import Tree
from remat.pipeline.devices import is_local, put, stand_in, type_on
from remat.pipeline.runtime.updates.branches import with_conditionals, with_guards, without_conditionals
from remat.targets.measuring import device_bytes
from remat.trees.partition import Static, by_path, partition
from remat.trees.ties import KeyPath


class _Home(NamedTuple):
    """Where a value is made, and after how many rounds of transfers."""

    round: int
    mesh: Mesh


class Origin(NamedTuple):
    """One of the user's arrays, by its path, and the row along `axis` at which a stage's part starts."""

    name: str
    shape: Shape
    axis: int = 0
    start: int = 0


@dataclass(frozen=True)
class TreeView:
    """How a function sees the arrays of the stages. This one shows them as they are."""

    def call(self, fun: Function, args: Sequence[PyTree]) -> PyTree:
        return fun(*args)

    def simplified(self, graph: Graph) -> Graph:
        """The graph of `call`, without the work that only the view added."""
        return graph

    def owners(self, first: PyTree) -> dict[KeyPath, ShapeDtypeStruct]:
        """The leaves of the first argument, under each path by which a result can belong to one."""
        return by_path(first)

    def origins(self, tree: PyTree) -> list[Origin]:
        """For each array of `tree`."""
        return [Origin(keystr(path), array.shape) for path, array in by_path(tree).items()]


class MpmdFunction:
    """`fun`, compiled for each round and mesh.

    A result goes where the leaf of the first argument is whose path ends its own path, as the moments of a
    parameter do. Any other result goes to `default`.
    """

    def __init__(self, fun: Function, default: Mesh, view: TreeView, arguments: Tree) -> None:
        graph, self._result = _traced(lambda *args: view.call(fun, args), arguments, view)
        self._inputs = graph.inputs
        results = self._result.fill(_plain(graph.avals[value]) for value in graph.outputs)
        self._targets = _targets(results, view.owners(arguments.types[0]), default)
        types = dict(zip(graph.inputs, arguments.shapes, strict=True))
        earliest = _homes(graph, {v: _auto(shape.sharding.mesh) for v, shape in types.items()})
        self._homes = homes = _postponed(graph, earliest)
        last = 1 + max((home.round for home in homes.values()), default=0)
        pairs = zip(graph.outputs, self._targets, strict=True)
        self._outputs = [(v, homes.get(v) or _Home(last, _auto(target.sharding.mesh))) for v, target in pairs]
        self._executables: list[tuple[_Home, dict[Value, ShapeDtypeStruct], MeshProgram]] = []
        for home, part in _programs(graph, homes, self._outputs).items():
            own = {value: type_on(types[value], home.mesh) for value in part.inputs}
            self._executables.append((home, own, MeshProgram(with_conditionals(part), home.mesh, own)))
            types |= {value: own[value] for value in part.outputs}

    def run(self, arrays: Sequence[Array]) -> PyTree:
        made = {(value, self._homes[value]): x for value, x in zip(self._inputs, arrays, strict=True)}
        for home, types, executable in self._executables:
            env = {v: put(made[v, self._homes[v]], types[v].sharding) for v in executable.reads}
            if is_local(home.mesh):
                executable(env, {})
            else:
                env = {value: stand_in(types[value]) for value in executable.writes}
            made |= {(value, home): env[value] for value in executable.writes}
        pairs = zip(self._outputs, self._targets, strict=True)
        return self._result.fill(put(made[output], target.sharding) for output, target in pairs)

    def added_bytes(self, mesh: Mesh) -> int:
        """The most that a run adds on a device of `mesh`, as compiled. Each round's results last."""
        here, held, peak = _auto(mesh), 0, 0
        for home, types, executable in self._executables:
            if home.mesh == here:
                held += sum(device_bytes(types[value]) for value in executable.writes)
                copies = (types[value] for value in executable.reads if self._homes[value].mesh != here)
                peak = max(peak, held + sum(map(device_bytes, copies)) + executable.measurement.temp_bytes)
        pairs = zip(self._outputs, self._targets, strict=True)
        sent = (target for (_, home), target in pairs if home.mesh != here and target.sharding.mesh == mesh)
        return max(peak, held + sum(map(device_bytes, sent)))


def result_types(fun: Function, default: Mesh, view: TreeView, arguments: Tree) -> Tree:
    """What an `MpmdFunction` would return, with nothing compiled."""
    graph, result = _traced(lambda *args: view.call(fun, args), arguments, view)
    results = result.fill(_plain(graph.avals[value]) for value in graph.outputs)
    return Tree(tuple(_targets(results, view.owners(arguments.types[0]), default)), result)


def _traced(fun: Function, arguments: Tree, view: TreeView) -> tuple[Graph, Static]:
    types = [_plain(shape) for shape in arguments.shapes]
    trace = jax.make_jaxpr(lambda arrays: partition(fun(*arguments.static.fill(arrays))), return_shape=True)
    jaxpr, (_, result) = trace(types)
    return with_guards(view.simplified(without_conditionals(flatten(jaxpr), types)), result.count), result


def _homes(graph: Graph, inputs: Mapping[Value, Mesh]) -> dict[Value, _Home]:
    """A value larger than all it comes of, like a broadcast, has no home: its readers each make it."""

    def size(value: Value) -> int:
        return math.prod(graph.avals[value].shape)

    homes = {value: _Home(0, mesh) for value, mesh in inputs.items()}
    anchors: dict[Value, list[Value]] = {value: [value] for value in inputs}
    for op in graph.ops:
        sources = list(dict.fromkeys(anchor for value in op.inputs for anchor in anchors.get(value, ())))
        largest = max(sources, key=size, default=None)
        if largest is None or size(largest) < max(map(size, op.outputs), default=0):
            anchors |= dict.fromkeys(op.outputs, sources)
            continue
        mesh = homes[largest].mesh
        round_ = max(homes[source].round + (homes[source].mesh != mesh) for source in sources)
        homes |= dict.fromkeys(op.outputs, _Home(round_, mesh))
        anchors |= {value: [value] for value in op.outputs}
    return homes


def _postponed(graph: Graph, earliest: Mapping[Value, _Home]) -> dict[Value, _Home]:
    """Each value made in the first round that reads it, unless its operands would take more room till then.

    After clipping, Adam's `b1 * mu` could be made before the norm is known, but would then have to be stored.
    """

    def size(values: Iterable[Value]) -> int:
        return sum(count for value in values if (count := math.prod(graph.avals[value].shape)) > 1)

    homes, inputs, results = dict(earliest), set(graph.inputs), set(graph.outputs)
    readers: dict[Value, set[_Home]] = defaultdict(set)
    for op in reversed(graph.ops):
        places = {home for value in op.outputs for home in readers[value]}
        if op.outputs and (home := homes.get(op.outputs[0])):
            operands = {value for value in op.inputs if value in homes} - inputs
            stays_here = {place.mesh for place in places} == {home.mesh} and results.isdisjoint(op.outputs)
            if stays_here and size(op.outputs) >= max(size(operands), 1):
                home = min(places, key=lambda place: place.round)
                homes |= dict.fromkeys(op.outputs, home)
            places = {home}
        for value in op.inputs:
            readers[value] |= places
    return homes


def _programs(
    graph: Graph, homes: Mapping[Value, _Home], outputs: Sequence[tuple[Value, _Home]]
) -> dict[_Home, Graph]:
    """The program of each home, in an order in which they can run. Later ones say what earlier ones write."""
    writes: dict[_Home, list[Value]] = defaultdict(list)
    inputs = set(graph.inputs)
    for value, home in outputs:
        if value not in inputs:
            writes[home].append(value)
    programs = {}
    while writes:
        home = max(writes, key=lambda home: home.round)
        elsewhere = {value for value, other in homes.items() if other != home}
        programs[home] = program(graph, writes.pop(home), given=elsewhere, effects=False)
        for value in programs[home].inputs:
            if value not in inputs:
                writes[homes[value]].append(value)
    return dict(reversed(programs.items()))


def owner_of(path: KeyPath, owners: Collection[KeyPath]) -> KeyPath | None:
    """The longest of `owners` that ends `path`."""
    return next((path[start:] for start in range(len(path) + 1) if path[start:] in owners), None)


def _targets(
    results: PyTree, owners: Mapping[KeyPath, ShapeDtypeStruct], default: Mesh
) -> list[ShapeDtypeStruct]:
    def target(path: KeyPath, shape: ShapeDtypeStruct) -> ShapeDtypeStruct:
        if (found := owner_of(path, owners)) is None:
            return type_on(shape, default)
        owner = owners[found]
        same = owner.shape == shape.shape
        return shape.update(sharding=owner.sharding) if same else type_on(shape, owner.sharding.mesh)

    return [target(path, shape) for path, shape in by_path(results).items()]


def _plain(shape: ShapeDtypeStruct | Aval) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape.shape, shape.dtype, weak_type=shape.weak_type)


def _auto(mesh: Mesh) -> Mesh:
    """The mesh with the compiler choosing shardings, because the function was traced without any."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
