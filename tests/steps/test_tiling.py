"""Work with no marked loss is tiled too."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import remat
from tests.steps.models import WS, X, assert_close, loss, normal, total_bytes

pytestmark = pytest.mark.slow

POINTS = normal(4, 1000, 4)


def neighbours(queries, points):
    return lax.top_k(-((queries[:, None] - points) ** 2).sum(-1), 3)


def kernel_product(points, v):
    return jnp.exp(-jnp.abs(points @ points.T)) @ v


def solved(points, v):
    def product(v):
        return kernel_product(points, v) + 1000 * v

    return jax.scipy.sparse.linalg.cg(product, v, maxiter=4)[0]


def iterated(points, v):
    def is_large(v):
        return kernel_product(points, v).max() > 1

    return lax.while_loop(is_large, lambda v: kernel_product(points, v) / 2000, jnp.abs(v))


def clipped(ws, x):
    grads = jax.vmap(jax.grad(loss), (None, 0))(ws, x)
    scale = 1 / jnp.maximum(1, jax.vmap(optax.tree.norm)(grads))
    return jax.tree.map(lambda g: jnp.tensordot(scale, g, 1), grads)


def hessian(ws, x):
    return jax.hessian(lambda x: loss(ws, (x - x.mean()).reshape(-1, 8)))(x)


@pytest.mark.parametrize(
    ("fun", "args"),
    [
        (neighbours, (POINTS[:997], POINTS)),
        (kernel_product, (POINTS, POINTS)),
        (solved, (POINTS, POINTS[:, 0])),
        (iterated, (POINTS, POINTS[:, 0])),
        (clipped, (WS[:2], X)),
        (hessian, (WS[:1], X[:16].ravel())),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_quarter_of_the_memory_and_the_same_results(fun, args):
    memory = total_bytes(jax.jit(fun), *args) // 4
    fitted = remat.fit(fun, memory=memory)
    assert total_bytes(fitted, *args) <= memory
    assert_close(fitted(*args), jax.jit(fun)(*args))


def test_the_minimum_of_a_refusal_fits():
    with pytest.raises(remat.BudgetError) as caught:
        remat.fit(kernel_product, memory="20KiB").plan_for(POINTS, POINTS)
    least = caught.value.minimum_bytes
    assert remat.fit(kernel_product, memory=least).plan_for(POINTS, POINTS).total_bytes <= least < 2**18


def test_a_large_metric_beside_a_marked_loss():
    def around(loss):
        return lambda ws, x: (jax.grad(loss)(ws, x[:64]), lax.top_k(x @ x.T, 2)[0].mean())

    plain = jax.jit(around(loss))
    fitted = remat.fit(around(remat.auto(loss)), memory=total_bytes(plain, WS[:1], X) // 3)
    assert_close(fitted(WS[:1], X), plain(WS[:1], X))
