"""The graphs inside an op: its bodies, and its derivative rule.

The proof treats both alike, as a graph whose inputs and outputs stand for the op's ports. For `y = f(x, w)`
with a `custom_vjp`, where only `w` varies, the ports are 0 for x, 1 for w and 2 for y:

    the body    starts (0, 1)       ends (2,)    x, w -> y
    the rule    starts (0, 1, 2)    ends (1,)    x, w, dy -> dw
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from remat.compat.bodies import Body
from remat.graph.derivatives import in_shard_maps, traced_rule
from remat.graph.ir import Graph, Op, Value, flatten
from remat.graph.microbatches.equals import plainly
from remat.graph.primitives import Kind
from remat.graph.toolkit import bodies_of, links, makers

# The values of a graph, each after the port of the op that it stands for.
Links: TypeAlias = Sequence[tuple[int, Value]]


@dataclass(frozen=True, eq=False)
class Inside:
    """A graph, with its inputs as `starts` and its outputs as `ends`.

    Ports number an op's inputs, and then its outputs. A `backward` graph takes the op's operands and its
    results' `cotangents`, and gives its operands' cotangents.
    """

    graph: Graph
    starts: Links
    ends: Links
    backward: bool = False
    cotangents: Links = ()


def insides_of(op: Op) -> list[Inside]:
    return [_inside(op, body) for body in bodies_of(op)]


def _inside(op: Op, body: Body, backward: bool = False) -> Inside:
    """A backward rule's own results are left out. That of a while loop's test has no port."""
    graph, first = flatten(body.jaxpr), len(op.outputs) if backward else 0
    pairs, count = links(body, graph), len(graph.inputs)
    ends = [(port, value) for port, value in pairs[count + first :] if port < len(op.ports)]
    graph = within(op, replace(graph, outputs=graph.outputs[first:]))
    return Inside(graph, pairs[:count], ends, backward, pairs[len(op.inputs) : count] if backward else ())


def carried_ports(op: Op) -> Collection[int]:
    """The operands that a loop carries."""
    return bodies_of(op)[0].carries.values() if op.is_a(Kind.LOOP) else ()


def rule_of(op: Op, moving: Sequence[int]) -> Inside:
    """The rule of a custom_jvp or a custom_vjp, when the `moving` operands vary. It may raise anything."""
    shard_maps = [eqn for eqn in op.callers if eqn.primitive.name == "shard_map"]
    return _inside(
        op, in_shard_maps(shard_maps, lambda: traced_rule(op, moving)), op.name == "custom_vjp_call"
    )


def to_prove(graph: Graph) -> Graph:
    """What decides a graph's results. Prints and checks fire for each part, and change none."""
    graph = plainly(graph)
    return replace(graph, ops=makers(graph.ops, graph.outputs))


def within(op: Op, body: Graph) -> Graph:
    """`body` to prove, with `op` among its ops' callers. Calls of equal shapes share one body."""
    body = to_prove(body)
    return replace(body, ops=tuple(replace(o, callers=(*op.callers, op.eqn, *o.callers)) for o in body.ops))
