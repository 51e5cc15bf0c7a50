import jax
import jax.numpy as jnp
import pytest
from jax import lax

from remat.graph.cpu import Workarounds
from remat.planner.emit.evaluation import evaluator
from remat.planner.options.chains import ChainBuilder
from remat.planner.solver.sweeps import solutions
from remat.planner.trace.program import Program
from remat.planner.verify.measuring import GradientStep
from remat.targets.chips import hardware_of
from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, normal

X, W = normal(16, 4), normal(64, 4)


def layer(x, _=None):
    hidden = jnp.tanh(x @ W.T)
    # The norm of a zero vector has an infinite derivative.
    return hidden @ W / 8, jnp.linalg.norm(hidden - lax.stop_gradient(hidden), axis=-1)


def unrolled(x):
    x, first = layer(x)
    x, second = layer(x)
    return jnp.sin(x).sum(), (first + second, x[0])


def scanned(x):
    x, norms = lax.scan(layer, x, None, 20)
    return jnp.sin(x).sum(), (norms, x[0])


def at_the_floor(loss):
    def planned(x):
        program = Program(loss, (x,), None)
        block = GradientStep.of(program, 0).block(tile=True)
        found = solutions(ChainBuilder(hardware_of("cpu")).chain(block), 4)
        steps = min(found, key=lambda solution: solution.peak_bytes).steps
        return program.call.finish(evaluator(program, block, steps, Workarounds())(x))

    return planned


@pytest.fixture
def remat3():
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    yield
    jax.config.update("jax_remat3", before)


@pytest.mark.parametrize(("loss", "weight"), [(unrolled, None), (scanned, None), (unrolled, 2.0)])
def test_an_unread_metric_adds_no_nan_and_a_read_one_has_its_gradient(remat3, loss, weight):
    if loss is scanned and jax.__version_info__ < (0, 11):
        pytest.skip("In this mode on jax 0.10, a nested scan with unread ys raises a cotangent type error.")

    def gradient(f):
        def total(x):
            value, aux = f(x)
            return value if weight is None else value + weight * aux[1].sum(), aux

        return compiled(jax.grad(total, has_aux=True), X)(X)

    ours = gradient(at_the_floor(loss))
    assert jnp.isfinite(ours[0]).all()
    assert_trees_close(ours, gradient(loss), rtol=1e-3)
