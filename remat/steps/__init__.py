"""`fit`: a whole function within a device's memory, as `jax.jit` will compile it.

Each module imports only those before it:

    state        which arguments come back as results, and which of those are an optimizer's
    streaming    running the ops that read host arrays a slice at a time
    shardings    where a call's arrays are, and how the operands of its losses are split
    whole        one call, traced and measured under any `Remedies`
    accounts     `StepPlan`: what the bytes are spent on, and what would save some
    hints        remedies that held before, in this process or in a folder
    searching    from a limit to the remedies that meet it
    sizes        the largest size that fits
    modules      calls that `jax.jit` would not take, as flat ones that it does
    shortcuts    finding what served an earlier call, quickly
    fitting      `fit`, and the cache of its calls
"""

from remat.steps.accounts import StepPlan
from remat.steps.fitting import fit

__all__ = ["StepPlan", "fit"]
