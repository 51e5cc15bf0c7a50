from concurrent.futures import ThreadPoolExecutor

import jax


def run_in_own_thread(fun, *args):
    """JAX raises a failed callback's error again at its thread's next `effects_barrier`."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: jax.block_until_ready(fun(*args))).result()
