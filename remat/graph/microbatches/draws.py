"""Which keys each part must have its own of, when a key is an argument like any other.

Numbers drawn for each row must differ from part to part, so their key is folded with the part's number.
Numbers that all rows share must not, so theirs is left alone. A key that gives both can be neither:

    mask = bernoulli(a, 0.9, x.shape)       a is folded
    w = w + normal(b, w.shape)              b is not, and if `b` were `a`, it would be refused
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from remat.graph.ir import Graph, Op, Value
from remat.graph.microbatches.insides import insides_of, to_prove
from remat.graph.microbatches.proof import Proof
from remat.graph.microbatches.refusals import Cause, Refusal
from remat.graph.microbatches.twins import Twins, match, site_of
from remat.graph.primitives import Kind
from remat.graph.toolkit import bodies_of

SHARED_DRAW = Cause(
    "draws numbers that all {row}s share, from a key that also draws for each {row}",
    "Pass in two keys, one for each use",
)


def keys_to_fold(proof: Proof, part: Graph, keys: Collection[Value]) -> set[Value] | Refusal:
    """Those of `keys` that draw for each row. `part` is a trace that the proof covers."""
    if not (folded := set(proof.drawn.intersection(keys))):
        return folded
    twins = match(proof.whole, to_prove(part), proof.drawn, proof.active)
    is_sized = {site_of(pair.op): any(pair.sized) for pairs in twins.pairs.values() for pair in pairs}
    for key in sorted(folded):
        readers: list[Op] = []
        _follow(proof.whole, [key], twins, readers)
        shared = [op for op in readers if is_sized.get(site_of(op)) is False and _draws(op)]
        if shared and any(is_sized.get(site_of(op)) for op in readers):
            return Refusal(shared[0], SHARED_DRAW)
        if shared:  # The proof sees a loop as a whole, so to it every key that enters one may draw for rows.
            folded.remove(key)
    return folded


def _draws(op: Op) -> bool:
    """Whether a random op gives numbers, and not more keys."""
    return op.is_a(Kind.SAMPLER) or op.name in ("random_bits", "rng_bit_generator")


def _follow(graph: Graph, sources: Iterable[Value], twins: Twins, readers: list[Op]) -> set[Value]:
    """What is made of `sources`. Adds the random ops that it seeds to `readers`, at any depth."""
    found = set(sources)
    for op in graph.ops:
        if not (ports := {port for port, value in enumerate(op.inputs) if value in found}):
            continue
        if op.is_a(Kind.RANDOM) and (0 in ports or not op.is_a(Kind.SAMPLER)):
            readers.append(op)
        if bodies_of(op):
            found.update(op.ports[p] for p in _through(op, ports, twins, readers) if p >= len(op.inputs))
        else:
            found.update(op.outputs)
    return found


def _through(op: Op, ports: set[int], twins: Twins, readers: list[Op]) -> set[int]:
    """`ports`, and those that they lead to by way of the op's bodies and its derivative rule."""
    more = set(ports)
    for inside in filter(None, [*insides_of(op), twins.rules.get(site_of(op))]):
        found = _follow(
            inside.graph, (value for port, value in inside.starts if port in ports), twins, readers
        )
        more.update(port for port, value in inside.ends if value in found and not inside.backward)
    more.update(*(ends for ends in bodies_of(op)[0].carries.items() if not more.isdisjoint(ends)))
    return ports if more == ports else _through(op, more, twins, readers)
