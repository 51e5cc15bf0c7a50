"""Settings for the tests and the doctests alike."""

import jax

jax.config.update("jax_num_cpu_devices", 8)
