import jax
import jax.numpy as jnp
import numpy as np
import pytest

from remat.graph.axes import without_tables
from remat.graph.ir import flatten
from remat.graph.toolkit import needed_ops
from tests.helpers import assert_trees_close

SIZE = 9
IDS = np.array([[0, 8, -2], [SIZE, -100, 3]])  # Two are out of range.

LOOKUPS = {
    "eye": lambda s, ids: jnp.eye(SIZE)[ids],
    "one at a time": lambda s, ids: jax.vmap(lambda i: jnp.eye(SIZE, k=1, dtype=int)[i])(ids[1]),
    "clamped": lambda s, ids: (jnp.eye(SIZE) * s + s * s)[ids],
    "filled": lambda s, ids: jnp.take(jnp.eye(SIZE) * (1 - s) + s / SIZE, ids, 0),
    "columns": lambda s, ids: jnp.take(jnp.where(jnp.tri(SIZE, dtype=bool), s, 2), ids, 1, fill_value=5),
    "clipped": lambda s, ids: jnp.take(jnp.tri(SIZE) * s, ids, 0, mode="clip"),
}
OTHERS = {
    "two indices": lambda s, ids: jnp.eye(SIZE)[ids, ids[::-1]],
    "some columns": lambda s, ids: jnp.eye(SIZE)[ids, :4],
    "running sum": lambda s, ids: jnp.eye(SIZE).cumsum(0)[ids],
    "row of weights": lambda s, ids: (jnp.eye(SIZE) * jnp.arange(SIZE))[ids],
}


@pytest.mark.parametrize("name", LOOKUPS | OTHERS)
def test_a_lookup_is_the_same_without_its_table(name):
    graph = flatten(jax.make_jaxpr((LOOKUPS | OTHERS)[name])(0.25, IDS))
    direct = without_tables(graph, min_bytes=0)
    made = [direct.avals[v].shape for op in needed_ops(direct.ops, direct.outputs) for v in op.outputs]
    assert ((SIZE, SIZE) in made) == (name in OTHERS)
    both = jax.jit(lambda s, ids: [jax.jvp(lambda s, g=g: g(s, ids), (s,), (s,)) for g in (direct, graph)])
    assert_trees_close(*both(0.25, IDS))
    slopes = [jax.grad(lambda s, g=g: jnp.nansum(1.0 * g(s, IDS)[0])) for g in (direct, graph)]
    assert_trees_close(*jax.jit(lambda s: [slope(s) for slope in slopes])(0.25))
