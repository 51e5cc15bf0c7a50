"""A tile draws the bits that the whole draw has in its place."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32

import remat
from remat.graph.axes import Cut, Prover, Tile
from remat.graph.ir import flatten
from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, normal

KEY = jax.random.key(7)


def split_of(draw, key, cut):
    graph = flatten(jax.make_jaxpr(draw)(key))
    (op,) = (op for op in graph.ops if op.name == "random_bits")
    return Prover(graph).split(op, 1, cut)


def drawn(split, key, start, size):
    return compiled(lambda key, start: split.apply(Tile(start, size), [key])[0], key, start)(key, start)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "cut"),
    [("uint8", Cut(0)), ("uint16", Cut(1, 2, 3)), ("uint32", Cut(1, offset=-1)), ("uint64", Cut(2))],
)
def test_a_tile_has_the_bits_of_the_whole(dtype, cut):
    def draw(key):
        return jax.random.bits(key, (5, 30, 7), dtype)

    with jax.enable_x64(dtype == "uint64"):
        ours = drawn(split_of(draw, KEY, cut), KEY, 2, 3)
        np.testing.assert_array_equal(
            ours, compiled(lambda key: cut.take(draw(key), Tile(2, 3)), KEY)(KEY), strict=True
        )


@pytest.mark.slow
def test_each_of_several_keys_draws_its_own_part():
    draw, keys = jax.vmap(lambda key: jax.random.bits(key, (6, 5))), jax.random.split(KEY, 3)
    np.testing.assert_array_equal(drawn(split_of(draw, keys, Cut(1)), keys, 2, 3), draw(keys)[:, 2:5])
    one = split_of(lambda key: jax.random.bits(key, (6, 5)), KEY, Cut(0))
    np.testing.assert_array_equal(
        jax.jit(jax.vmap(lambda key: one.apply(Tile(2, 3), [key])[0]))(keys), draw(keys)[:, 2:5]
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 2**31 - 5, 11), (70_001, 2**27 + 3, 5), (2**20, 2**12, 1)])
def test_counters_have_64_bits(shape):
    start = shape[1] - 2
    ours = drawn(split_of(lambda key: jax.random.bits(key, shape), KEY, Cut(1)), KEY, start, 2)
    i, j, k = np.indices(ours.shape, np.uint64)
    counters = ((i * shape[1] + j + start) * shape[2] + k).ravel()
    assert counters[-1] == math.prod(shape) - 1
    words = np.concatenate([counters >> 32, counters]).astype(np.uint32)
    first, second = np.split(np.asarray(threefry_2x32(jax.random.key_data(KEY), words)), 2)
    np.testing.assert_array_equal(ours.ravel(), first ^ second)


def test_other_generators_draw_whole():
    def draw(key):
        return jax.random.bits(key, (6, 5))

    assert split_of(draw, jax.random.key(0, impl="rbg"), Cut(0)) is None
    with jax.threefry_partitionable(False):
        graph = flatten(jax.make_jaxpr(draw)(KEY))
    assert Prover(graph).split(graph.ops[-1], 1, Cut(0)) is None


@pytest.mark.slow
def test_a_plan_takes_less_than_its_dropout_mask():
    def loss(params, key):
        h = params[0] @ params[1]
        return jnp.sin(jnp.where(jax.random.bernoulli(key, 0.8, h.shape), h, 0)).mean()

    args = (normal(1021, 4), normal(4, 1024)), KEY
    ours = compiled(jax.grad(remat.auto(loss, budget=1021 * 1024 // 2)), *args)
    assert ours.memory_analysis().temp_size_in_bytes <= 1021 * 1024 // 2
    assert_trees_close(ours(*args), jax.grad(loss)(*args), rtol=1e-4)


@pytest.mark.slow
def test_a_tile_on_a_mesh_is_placed_as_the_whole_is():
    def draw(key):
        return jax.random.bits(key, (6, 5))

    def both(keys):
        return split_of(draw, keys[0], Cut(0)).apply(Tile(2, 3), [keys[0]])[0], draw(keys[0])[2:5]

    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(both, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    np.testing.assert_array_equal(*jax.jit(mapped)(jax.random.split(KEY)))
