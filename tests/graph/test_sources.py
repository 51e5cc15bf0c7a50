"""Which line a row names, when the model is in an installed package."""

import runpy

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

from remat.graph.ir import flatten
from remat.graph.sources import modules_in, source_in, stack_of

PACKAGE = """\
import jax
def squash(x):
    return jax.lax.tanh(x)
class Block:
    def __call__(self, linear, x):
        x = linear(x)
        return squash(x)
"""


@pytest.fixture
def zoo(tmp_path):
    (folder := tmp_path / "site-packages" / "zoo").mkdir(parents=True)
    (folder / "net.py").write_text(PACKAGE)
    return runpy.run_path(str(folder / "net.py"))


def places(fun):
    ops = flatten(jax.make_jaxpr(fun)(jnp.ones(2))).ops
    stacks = {op.name: stack_of((*op.callers, op.eqn)) for op in ops}
    return {name: (str(source_in(stack)), modules_in(stack)) for name, stack in stacks.items()}


def test_an_installed_model_gives_its_own_lines_and_not_those_of_its_layers(zoo):
    linear = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    found = places(lambda x: zoo["Block"]()(linear, x))
    assert found["dot_general"] == ("zoo/net.py:6", "Block/Linear")
    assert found["tanh"] == ("zoo/net.py:3", "Block")


def test_an_installed_function_gives_the_line_that_calls_it(zoo):
    assert "test_sources.py:" in places(lambda x: zoo["squash"](x))["tanh"][0]
