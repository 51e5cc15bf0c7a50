"""Respelled matmuls and convolutions: the same numbers, in the forms that XLA runs fast on CPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import remat
from remat.compat.jaxprs import all_eqns
from remat.graph.cpu import Workarounds
from remat.graph.cpu.respelling import respelled
from remat.graph.cpu.spellings import CONVOLUTION, DOT
from remat.graph.ir import flatten
from tests.helpers import assert_trees_close, compiled_gradient, temp_bytes


def fast(fun):
    return respelled(fun, (CONVOLUTION, DOT))


def whole_numbers(rng, shape, dtype=np.float32):
    """Their sums are exact in any order."""
    parts = rng.integers(-3, 4, (2, *shape))
    return jnp.asarray(parts[0] + 1j * parts[1] if dtype == np.complex64 else parts[0], dtype)


def random_dot(rng):
    groups = [list(rng.integers(1, 4, rng.integers(0, 3))) for _ in range(4)]
    batch, summed, *frees = groups
    shapes, numbers = [], []
    for free in frees:
        sizes = [*batch, *summed, *free]
        order = rng.permutation(len(sizes))
        places = np.argsort(order).tolist()
        shapes.append([int(sizes[axis]) for axis in order])
        numbers.append((places[len(batch) : len(batch) + len(summed)], places[: len(batch)]))
    return functools.partial(lax.dot_general, dimension_numbers=tuple(zip(*numbers, strict=True))), shapes


def random_convolution(rng):
    pixels = "HWD"[: rng.integers(1, 4)]
    specs = ["".join(rng.permutation(list(letters + pixels))) for letters in ("NC", "OI", "NC")]
    features, batches = [(1, 1), (2, 1), (1, 2)][rng.integers(3)]
    image = {"N": 2 * batches, "C": 4 * features, "H": 6, "W": 5, "D": 4}
    kernel = {"O": 5 * features * batches, "I": 4, "H": 3, "W": 2, "D": 1}
    strides, left, right = (rng.integers(1, 3, len(pixels)).tolist() for _ in range(3))
    convolution = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=rng.integers(0, 3, (len(pixels), 2)).tolist(),
        lhs_dilation=left,
        rhs_dilation=right,
        dimension_numbers=tuple(specs),
        feature_group_count=features,
        batch_group_count=batches,
    )
    return convolution, [[image[axis] for axis in specs[0]], [kernel[axis] for axis in specs[1]]]


@pytest.mark.parametrize(("draw", "count"), [(random_dot, 24), (random_convolution, 8)])
def test_random_products_and_their_pullbacks_are_exact(draw, count):
    rng = np.random.default_rng(0)
    products, shapes = zip(*(draw(rng) for _ in range(count)), strict=True)
    dtypes = [np.float32, np.complex64] if draw is random_dot else [np.float32]
    args = [
        [whole_numbers(rng, shape, dtypes[i % len(dtypes)]) for shape in pair]
        for i, pair in enumerate(shapes)
    ]

    def results(wrap, args):
        outputs, pullback = jax.vjp(
            wrap(lambda args: [f(*a) for f, a in zip(products, args, strict=True)]), args
        )
        return outputs, pullback(outputs)

    ours, theirs = jax.jit(lambda args: (results(fast, args), results(lambda f: f, args)))(args)
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def layer(params, x):
    """An NCHW convolution, then a dense layer over the last axis."""
    return jnp.sin(jnp.sin(lax.conv(x, params[0], (1,), "SAME")) @ params[1])


def layer_args(batch=2):
    draw = np.random.default_rng(0).normal
    return jax.tree.map(
        jnp.float32, ([draw(size=(4, 4, 3)) / 3, draw(size=(6, 6)) / 2], draw(size=(batch, 4, 6)))
    )


def total(fun):
    return lambda *args: jnp.sum(fun(*args) ** 2)


def slope(fun):
    return lambda *args: jax.jvp(fun, args, args)[1]


def norm_of(fun):
    return lambda *args: sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(fun(*args)))


def in_scan(fun):
    return lambda params, x: lax.scan(lambda x, _: (jax.checkpoint(fun)(params, x), None), x, length=2)[0]


def over_models(fun):
    return lambda params, x: jax.vmap(fun, (-1, None))([jnp.stack([p, -p], -1) for p in params], x)


def over_examples(fun):
    return lambda params, x: jax.vmap(fun, (None, 1))(params, jnp.stack([x, 2 * x], 1))


both = functools.partial(jax.grad, argnums=(0, 1))
MODES = {
    "jvp": slope,
    "grad of x alone": lambda f: jax.grad(total(f), 1),
    "jvp of grad": lambda f: slope(both(total(f))),
    "grad of jvp": lambda f: both(slope(total(f))),
    "grad of grad of scan": lambda f: both(norm_of(both(total(in_scan(f))))),
    "grad of vmap": lambda f: both(total(over_models(over_examples(f)))),
    "vmap of grad": lambda f: over_examples(both(total(f))),
    "grad of vmap of jvp": lambda f: both(total(over_models(slope(f)))),
}


@pytest.mark.parametrize("mode", MODES)
def test_transformations_agree(mode):
    results = jax.jit(lambda *args: [MODES[mode](f)(*args) for f in (fast(layer), layer)])
    assert_trees_close(*results(*layer_args()))


def test_the_dtypes_of_a_mixed_product_are_kept():
    def product(x, w):
        return jnp.einsum("btd,df->btf", x, w, preferred_element_type=jnp.float32).sum()

    rng = np.random.default_rng(0)
    args = whole_numbers(rng, (2, 3, 4), jnp.bfloat16), whole_numbers(rng, (4, 5), jnp.bfloat16)
    for ours, theirs in zip(both(fast(product))(*args), both(product)(*args), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_symbolic_sizes_can_be_exported():
    args = layer_args()
    specs = jax.export.symbolic_args_specs(args, (["o, c, _", None], "b, c, _"))
    exported = jax.export.export(jax.jit(both(total(fast(layer)))))(*specs)
    assert_trees_close(exported.call(*args), jax.jit(both(total(layer)))(*args))


def dense(params, x):
    return x @ params[1] + (x @ params[1].T) * x


def in_shard_map(params, x):
    return jax.shard_map(layer, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))(params, x)


@pytest.mark.parametrize(("sharded", "plain"), [(dense, dense), (in_shard_map, layer)])
def test_sharded_types_are_kept(sharded, plain):
    params, x = layer_args(batch=4)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,))):
        found = jax.jit(both(total(fast(sharded))))(params, jax.device_put(x, jax.P("data")))
    assert found[1].sharding.spec[0] == "data"
    assert_trees_close(found, jax.jit(both(total(plain)))(params, x))


def test_a_scan_keeps_no_more_than_before():
    def kept(fun):
        def loop(params, x):
            return lax.scan(lambda x, _: (fun(params, x), None), x, length=9)[0]

        leaves = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(loop, *args)[1], *layer_args()))
        return sorted(leaf.shape for leaf in leaves)

    assert kept(fast(dense)) == kept(dense)


def test_marks_are_gone_from_gradients_and_from_what_remat_analyses():
    def names(eqns):
        return {eqn.primitive.name for eqn in eqns}

    forward = jax.make_jaxpr(fast(layer))(*layer_args())
    assert "remat_product" in names(forward.eqns)
    assert "remat_product" not in names(op.eqn for op in flatten(forward).ops)
    assert "remat_product" not in names(all_eqns(jax.make_jaxpr(both(total(fast(layer))))(*layer_args())))


def convolution_forms(loss, *args):
    return set(re.findall(r" convolution\(.*dim_labels=([\w>-]+)", compiled_gradient(loss, *args).as_text()))


IN_CONTROL_FLOW = {
    "fence": Workarounds(True, (CONVOLUTION,)).checkpoint,
    "scan": lambda f: lambda params, x: remat.scan(lambda x, _: (f(params, x), None), x, length=4)[0],
    "chunked": lambda f: remat.chunked(f, size=1, in_axes=(None, 0)),
}


@pytest.mark.parametrize("wrap", IN_CONTROL_FLOW.values(), ids=IN_CONTROL_FLOW)
def test_convolutions_in_our_control_flow_have_the_fast_form(wrap):
    assert convolution_forms(total(wrap(layer)), *layer_args()) == {"b0f_0io->b0f"}


def test_a_region_keeps_a_convolution_once():
    """With as many channels as pixels, the respelled result has the shape of the named one."""
    region = remat.checkpoint(
        lambda kernel, x: jnp.sin(lax.conv(x, kernel, (1, 1), "SAME")), policy=remat.policies.save_dots
    )
    args = jnp.ones((8, 8, 3, 3)), jnp.ones((2, 8, 8, 8))
    kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(region, *args)[1], *args))
    assert [leaf.shape for leaf in kept].count(args[1].shape) == 2  # x and the result


def test_a_stencil_is_left_as_it_is():
    def smooth(x):
        return lax.conv(x, jnp.ones((1, 1, 3)), (1,), "SAME")

    x = jnp.ones((1, 1, 8))
    assert str(jax.make_jaxpr(fast(smooth))(x)) == str(jax.make_jaxpr(smooth)(x))


def test_the_gradient_of_a_weight_takes_no_transposed_copy():
    def loss(args):
        return jnp.sum(jnp.sin(args[0] @ args[1]))

    args = jnp.ones((4, 64, 8)), jnp.ones((8, 512))
    assert temp_bytes(loss, args) - temp_bytes(fast(loss), args) >= 0.9 * 4 * 64 * 512 * 4


def test_a_plan_for_cpu_respells():
    def loss(w, x):
        return jnp.sum(jnp.sin(x @ w))

    args = jnp.ones((8, 512)) / 8, jnp.ones((4, 64, 8))

    def summed_axes(fun):
        eqns = all_eqns(jax.make_jaxpr(jax.grad(fun))(*args))
        return max(len(eqn.params["dimension_numbers"][0][0]) for eqn in eqns if eqn.primitive.name == DOT)

    assert (summed_axes(remat.auto(loss, budget=0.5)), summed_axes(loss)) == (1, 2)
