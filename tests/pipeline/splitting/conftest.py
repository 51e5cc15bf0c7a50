import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles():
    """These tests compile many tiny programs and run each once."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
