import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import jax


def run_in_own_thread(fun, *args):
    """JAX raises a failed callback's error again at its thread's next `effects_barrier`."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: jax.block_until_ready(fun(*args))).result()


def binomial_steps(length, checkpoints):
    """The fewest forward steps that reverse a loop, besides the one that each step's own gradient takes."""
    repeats = next(r for r in itertools.count(1) if math.comb(checkpoints + r, r) >= length)
    return max(0, repeats * length - math.comb(checkpoints + repeats, repeats - 1))
