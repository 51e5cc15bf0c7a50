"""Choosing the cuts, and the stage that owns each parameter: the first that reads it.

The chain is balanced with every layer of a stack apart. The layers that fall to one stage are then joined:

    rows of the stack     0  1  2  3  4
    first read by stage   0  0  0  1  1      stage 0 owns w[:3], and stage 1 owns w[3:]
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from remat.graph.derivatives import active_values
from remat.graph.ir import Graph
from remat.graph.sources import warn
from remat.pipeline.auto.cuts.balancing import balance
from remat.pipeline.auto.cuts.chain import OpChain
from remat.pipeline.auto.cuts.recomputing import Recomputation, Room
from remat.pipeline.auto.parameters.abstract import AbstractTree
from remat.pipeline.auto.parameters.ownership import Ownership, pieces_of
from remat.pipeline.auto.parameters.stacks import Slicing, find_stacks, unstacked

# A loop that cannot be cut is worth a warning when it holds this many ranks' shares of the work.
_OVERSIZED = 1.75


class LossGraph(NamedTuple):
    """One microbatch's `graph`, which takes the arrays of `form` and then data.

    Its first `terms` outputs are differentiated, and its last are the new values of the `carried` arrays.
    """

    graph: Graph
    form: AbstractTree
    terms: int
    carried: Sequence[int] = ()


def choose_cuts(loss: LossGraph, placement: Sequence[int], room: Room | None = None) -> Ownership:
    graph, form, count = loss.graph, loss.form, len(loss.form.avals)
    layers = find_stacks(graph, graph.inputs[:count], graph.inputs[count:])
    chain = chain_of(loss, layers)
    weights = [piece.of(form.avals[piece.leaf]) for piece in pieces_of(form, layers)]
    surcharge = Recomputation(chain, weights, room) if room else None
    cuts = balance(chain.work_before(), [place.width for place in chain.places], placement, surcharge)
    marks = tuple(chain.places[cut].mark for cut in cuts)
    readers = zip(pieces_of(form, layers), chain.first_readers(chain.edges(marks)), strict=True)
    slicings: dict[int, Slicing] = {}
    owners: list[int] = []
    for leaf, group in itertools.groupby(readers, lambda pair: pair[0].leaf):
        runs = _runs([reader for _, reader in group])
        owners += runs
        if len(runs) > 1:
            slicings[leaf] = Slicing(layers[leaf].axis, (0, *itertools.accumulate(runs.values())))
    if loop := chain.large_loop(_OVERSIZED / len(set(placement))):
        warn(
            f"The stages are uneven, because the `{loop.name}` at {loop.source} holds much of the work. A "
            "loop is cut only if it is unrolled, or is a `lax.scan` with the layers' weights as `xs`."
        )
    elif tied := chain.long_lived_state(_OVERSIZED / len(set(placement))):
        warn(
            f"The stages are uneven, because the state that {tied.source} changes is first read much "
            "earlier, and no cut can come between. Give each use of that module its own state."
        )
    return Ownership(form, slicings, tuple(owners), marks)


def _runs(readers: Sequence[int | None]) -> dict[int, int]:
    """The stages that own a leaf's rows, in row order, and how many each. Unread rows join a neighbour."""
    known = [reader for reader in readers if reader is not None] or [0]
    filled = itertools.accumulate(readers, lambda last, new: last if new is None else new, initial=known[0])
    runs = [(stage or 0, len(list(rows))) for stage, rows in itertools.groupby(list(filled)[1:])]
    # A stage holds one array per leaf, so rows that are read out of order stay together.
    return dict(runs) if len(dict(runs)) == len(runs) else {min(known): len(readers)}


def chain_of(loss: LossGraph, slicings: Mapping[int, Slicing]) -> OpChain:
    """The graph of a microbatch, with the pieces that `slicings` make as its parameters."""
    graph, form, terms, carried = loss
    trained = [not mark for mark in form.static.frozen]
    active = active_values(graph, itertools.compress(graph.inputs, trained), graph.outputs[:terms])
    parted = unstacked(graph, slicings, graph.inputs[len(trained) :], active, carried)
    leaves = [piece.leaf for piece in pieces_of(form, slicings)]
    pieces = [position for position, leaf in enumerate(leaves) if leaf in carried]
    return OpChain(parted, [trained[leaf] for leaf in leaves], terms, pieces)
