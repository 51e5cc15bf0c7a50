"""The proof that microbatches, or slices, add up to the whole batch.

A function is traced twice: for the whole batch, and for a part of it. `rows` shows that the whole trace keeps
its rows apart until it reduces over them, derivative rules included. `twins` shows that the part's trace does
the same to its own rows, which fails if the function reads a row's position. What follows the reductions is
then run once, as the whole trace has it. For `sqrt((x**2).mean())` on 12 rows, in parts of 4:

    each part reports   s = sum(x**2)           from the part's trace
    the finish is       sqrt(add(s) / 12)       from the whole trace, since the part's divides by 4
"""

from remat.graph.microbatches.equals import equal_to, is_for_proof, tracing_for_proof
from remat.graph.microbatches.proof import Claim, Partial, Proof, prove
from remat.graph.microbatches.refusals import Refusal

__all__ = ["Claim", "Partial", "Proof", "Refusal", "equal_to", "is_for_proof", "prove", "tracing_for_proof"]
