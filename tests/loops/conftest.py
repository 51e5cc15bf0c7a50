import jax
import pytest


@pytest.fixture(autouse=True)
def _quick_compiles():
    """These tests compile many nested loops and run them briefly. Buffer sizes do not depend on this flag."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
