"""From a byte budget to a plan that the compiler confirms.

A model of memory proposes plans and the compiler checks them. Neither is enough alone: the compiler fuses,
reorders and packs buffers, so the model misjudges peaks, and a compilation takes seconds, so only a few plans
can be tried. The folders follow the data, and each imports only those before it:

    trace      a call           ->  Program      its graph, with calls and checkpoints opened
    cost       Program          ->  Block        which values have gradients, their bytes, each op's time
    tiling     a graph          ->  Groups       runs of ops that are proved safe to loop over in tiles
    solver     Chain, a limit   ->  Steps        what to keep, recompute and tile; it imports no JAX
    options    Block, Groups    ->  Chain        segments, each with its ways to trade bytes for time
    emit       Steps            ->  a function   ordinary JAX, and rows that explain it
    verify     that function    ->  Measurement  by compiling its gradient
    search     a budget         ->  a Layout     the cheapest that is measured to fit
    storage    all of that     <->  a file

The modules beside them put those to use, in the same way:

    stages       lists unconfirmed plans for a pipeline's stage
    explaining   puts a plan, or the lack of one, into words
    planning     runs the folders for one budget
    reuse        decides when a plan still holds, and evaluates a call under it
    plans        `plan` and `Plan`
    enclosing    losses with no budget, which `fit` plans
    automatic    `auto`
"""

from remat.planner.automatic import auto
from remat.planner.plans import Plan, plan

__all__ = ["Plan", "auto", "plan"]
