"""A chain's solutions, as the candidates of a budget search."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from remat.graph.toolkit import REBUILDABLE
from remat.planner.options.cuts import segment_bounds, stands_alone
from remat.planner.options.tiled import TiledBlock
from remat.planner.search.budgets import Bias, Proposals, Search
from remat.planner.solver.chain import Chain, Solution, Solver
from remat.planner.solver.steps import Choice, Nest, Span, Steps, spans_of
from remat.planner.trace.normalise import inner_musts
from remat.planner.verify.hints import is_sound
from remat.targets.measuring import Measurement

_NEGLIGIBLE = 0.035  # of the forward pass, which is about a hundredth of the step


def chain_search(
    block: TiledBlock,
    built: Callable[..., Chain],
    measure: Callable[[Solution, int], Measurement],
    variants: int,
    variant_cost: int,
    bias: Bias,
) -> Search[Solution]:
    """`built` gives the block's chain for any options of `ChainBuilder`, and makes each only once."""
    chain = built()

    @functools.cache
    def squeezed() -> dict[Solution, Chain]:
        """The floors of the chains that may reach lowest."""
        chains = [chain, _levelled(chain)]
        if _cuts_finer(block):
            chains.append(_levelled(built(finely=True)))
        return {lowest(each): each for each in chains}

    def last_resorts() -> list[Solution]:
        *_, finest = squeezed()
        return [*squeezed(), dataclasses.replace(finest, steps=as_by_hand(block, finest.steps))]

    proposals = functools.partial(proposals_of, variant_cost=variant_cost)
    search: Search[Solution] = Search(
        measure,
        lambda: proposals(chain),
        last_resorts,
        second_opinion=lambda: proposals(built(keep_fused=False)),
        near_the_floor=lambda: proposals(squeezed().get(search.floor.candidate) or _levelled(chain)),
        variants=variants,
        bias=bias,
    )
    return search


def _cuts_finer(block: TiledBlock) -> bool:
    alone = [i for i, op in enumerate(block.graph.ops) if op.name in REBUILDABLE and stands_alone(block, i)]
    inside = (body for index in alone for body in block.bodies(index))
    return segment_bounds(block, finely=True) != segment_bounds(block) or any(map(_cuts_finer, inside))


def as_by_hand(block: TiledBlock, steps: Steps) -> Steps:
    """A checkpoint round each segment and each scan's body, which settles whatever the model misjudged."""

    def body_steps(body: TiledBlock, own: Steps) -> Steps:
        inner = as_by_hand(body, own)
        whole = (Nest(spans_of(*inner)),)
        return whole if inner and body.boundary.trips > 1 and is_sound(body, whole) else inner

    def changed(span: Span) -> Span:
        if span.choice.bodies:
            bodies = tuple(map(body_steps, block.bodies(span.start), span.choice.bodies))
            return Span(span.start, span.stop, Choice(bodies=bodies))
        ops, tiles = block.graph.ops[span.start : span.stop], span.choice.tiles
        runs_once = any(op.has_side_effects or block.must(op) or inner_musts(op) for op in ops)
        if runs_once or block.ends_in_loss(span.start, tiles):
            return span
        return Span(span.start, span.stop, Choice(region=True, tiles=tiles))

    return tuple(map(changed, spans_of(*steps)))


def proposals_of(chain: Chain, variant_cost: int = 0) -> Proposals[Solution]:
    highest = chain.unplanned().peak_bytes
    solver: Solver | None = None

    def cheapest(limit_bytes: int) -> Solution:
        nonlocal solver
        if solver is None or limit_bytes > solver.top_bytes:  # a lower top gives finer levels
            solver = Solver(chain, min(highest, 2 * limit_bytes))
        solution = solver.best(limit_bytes)
        assert solution is not None, "a limit at or above the floor has a solution"
        return solution

    return Proposals(cheapest, chain.floor_bytes(), highest, _NEGLIGIBLE * chain.forward_cost, variant_cost)


def lowest(chain: Chain) -> Solution:
    floor = chain.floor_bytes()
    solution = Solver(chain, floor).best(floor)
    assert solution is not None, "the floor has a solution"
    return solution


def _levelled(chain: Chain) -> Chain:
    """`chain` as if every segment's least need were the same.

    At the floor, one segment's working set hides all the others. If the model has overrated that one, the
    others are left too large, and this chain squeezes them all.
    """
    needs = [min(o.kept_bytes + o.working_bytes for o in link.options) for link in chain.links]
    links = (
        dataclasses.replace(link, passing_bytes=link.passing_bytes + max(needs) - need)
        for link, need in zip(chain.links, needs, strict=True)
    )
    return Chain(tuple(links), chain.trips)
