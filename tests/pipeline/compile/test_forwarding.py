import jax
import jax.numpy as jnp
import pytest
from jax import lax

from remat.graph.ir import flatten
from remat.pipeline.compile.forwarding import forwarded

hidden = jax.checkpoint(lambda x: x)  # JAX's loops do not see through it, so they keep these results.


@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (lambda a, b: lax.scan(lambda c, x: hidden((c, x)), a, b), [0, 1]),
        (lambda a, b: lax.scan(lambda c, x: hidden((x, c)), a[0], b), [None, None]),
        (lambda a, b: lax.scan(lambda c, _: hidden((c[::-1], ())), (a, b), length=2)[0], [None, None]),
        (lambda a, b: lax.scan(lambda c, _: hidden((c, a)), b, length=2), [1, None]),
        (lambda a, b: lax.map(hidden, a.T).T, [0]),
        (lambda a, b: lax.map(hidden, a.T), [None]),
        (lambda a, b: lax.cond(a[0, 0] > 0, lambda: hidden((a, a)), lambda: hidden((a, b))), [0, None]),
        (
            lambda a, b: lax.while_loop(lambda c: c[1][0, 0] < 9, lambda c: hidden((c[0], 2 * c[1])), (a, b)),
            [0, None],
        ),
    ],
)
def test_only_what_comes_back_whole_and_in_its_place_is_forwarded(fun, expected):
    assert forwarded(flatten(jax.make_jaxpr(fun)(jnp.eye(2), jnp.eye(2)))) == expected
