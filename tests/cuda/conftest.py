import jax

# These tests are about the figures that users get.
jax.config.update("jax_disable_most_optimizations", False)
