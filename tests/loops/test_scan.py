import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import remat
from remat.compat.jaxprs import all_eqns
from remat.compat.versions import LOOPS_BUILD_CONSTANT_CARRIES
from remat.loops.arithmetic import loop_options
from remat.loops.body import _jitted
from remat.loops.nested import carries_cotangents
from tests.helpers import assert_trees_close, temp_bytes
from tests.loops.helpers import binomial_steps


def rnn(scan, reverse=False):
    """A loop with pytrees, integers and a key in its carry, and a closed-over parameter."""

    def loss(w, h, xs):
        def step(carry, x):
            key, noise = jax.random.split(carry["key"])
            h = jnp.sin(w @ carry["h"] + x["input"] * x["gain"] + 0.1 * jax.random.normal(noise))
            return {"h": h, "key": key, "count": carry["count"] + 1}, (h * carry["count"], carry["count"])

        init = {"h": h, "key": jax.random.key(0), "count": 0}
        carry, ys = scan(step, init, {"input": xs, "gain": jnp.arange(len(xs)) % 3}, reverse=reverse)
        return carry["h"].sum() + jnp.sum(ys[0] * xs), (carry["count"], ys)

    return loss


def chain(scan, length):
    def loss(w, h):
        return scan(lambda h, x: (jnp.tanh(jnp.sin(w * h) + x), None), h, jnp.ones(length))[0].sum()

    return loss


def ours(checkpoints, **options):
    return functools.partial(remat.scan, checkpoints=checkpoints, **options)


@pytest.mark.parametrize(
    ("length", "checkpoints", "reverse"),
    [(0, None, False), (1, 2, True), (13, None, True), (29, 9, False), (13, 2, True), (29, 3, False)],
)
def test_values_and_gradients_equal_lax_scan(length, checkpoints, reverse):
    random = np.random.default_rng(0)
    args = [random.normal(size=shape).astype("float32") / 2 for shape in [(3, 3), (3,), (length, 3)]]
    actual, expected = (
        jax.jit(jax.value_and_grad(rnn(scan, reverse), (0, 1, 2), has_aux=True))(*args)
        for scan in (ours(checkpoints), lax.scan)
    )
    assert_trees_close(actual, expected)


MODES = {
    "vmap of grad": lambda f: lambda w: jax.vmap(jax.grad(f))(jnp.stack([w, 2 * w])),
    "grad of vmap": lambda f: jax.grad(lambda w: jax.vmap(f)(jnp.stack([w, 2 * w])).sum()),
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(lambda w: f(w) ** 2)),
    "forward over reverse": jax.hessian,
    "forward": jax.jacfwd,
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(f)),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "forward over forward": lambda f: jax.jacfwd(jax.jacfwd(f)),
}


def through_everything(scan):
    def loss(w):
        h, ys = scan(lambda h, x: (jnp.sin(w * h + x), h * x), w, jnp.outer(jnp.arange(7.0), w))
        return h.sum() + ys.sum()

    return loss


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", [5, 2], ids=["nested", "binomial"])
@pytest.mark.parametrize("mode", MODES)
def test_a_mode_works_or_names_the_checkpoints_that_allow_it(mode, checkpoints):
    w = jnp.array([0.3, 0.5])
    actual = jax.jit(MODES[mode](through_everything(ours(checkpoints))))
    if checkpoints == 2 and mode in list(MODES)[4:]:
        with pytest.raises(TypeError, match=r"7 steps with checkpoints=2.*Use checkpoints=5 or more"):
            actual(w)
    else:
        assert_trees_close(actual(w), jax.jit(MODES[mode](through_everything(lax.scan)))(w))


def test_the_checkpoints_named_are_the_smallest():
    def jvp(checkpoints):
        return jax.jvp(through_everything(ours(checkpoints)), [jnp.ones(2)], [jnp.ones(2)])

    with pytest.raises(TypeError, match="checkpoints=5 or more"):
        jvp(4)
    assert jax.eval_shape(lambda: jvp(5))[1].shape == ()


@pytest.mark.parametrize(
    ("length", "checkpoints", "most"),
    [(4096, None, 140), (4093, None, 140), (4096, 32, 40), (4093, 12, 20), (500, 2, 10)],
)
def test_carries_held(length, checkpoints, most):
    h = jax.ShapeDtypeStruct((2**14,), "float32")
    assert temp_bytes(chain(ours(checkpoints), length), h, h) <= most * 4 * h.size


@pytest.mark.slow
def test_options_predict_the_compiled_memory():
    h = jax.ShapeDtypeStruct((2**14,), "float32")
    for option in loop_options(64):
        carries = temp_bytes(chain(ours(option.checkpoints), 64), h, h) / (4 * h.size)
        spare = 3 if carries_cotangents() else 4  # JAX's next checkpoint works on one more.
        assert option.carries_held <= carries <= option.carries_held + 2 * option.replays + spare


def test_wide_inputs_are_not_copied():
    def loss(w, xs):
        return remat.scan(lambda h, x: (jnp.tanh(w * h + x), None), w, xs)[0].sum()

    row = jax.ShapeDtypeStruct((2**12,), "float32")
    assert temp_bytes(loss, row, jax.ShapeDtypeStruct((1021, row.size), "float32")) < 80 * 4 * row.size


def forced(scan):
    return lambda w, xs: scan(lambda h, x: (jnp.sin(w * h + x), h * x), w, xs)


def rows_held(fun, *lengths):
    """Compiled temp memory in rows, for arguments of one row and of `lengths` rows."""
    args = [jax.ShapeDtypeStruct((*length, 2**12), "float32") for length in [(), *zip(lengths)]]
    return jax.jit(fun).lower(*args).compile().memory_analysis().temp_size_in_bytes / (4 * 2**12)


@pytest.mark.skipif(not carries_cotangents(), reason="the gradient of xs passes through blocks")
@pytest.mark.parametrize(("length", "checkpoints", "reverse"), [(4096, 32, False), (1021, 70, True)])
def test_ys_and_the_gradient_of_xs_are_written_in_place(length, checkpoints, reverse):
    loop = forced(ours(checkpoints, reverse=reverse))

    def pulled_back(w, xs, d_ys):
        (h, ys), pull_back = jax.vjp(loop, w, xs)
        return ys, pull_back((h, d_ys))

    def of_carry(w, xs, _):
        h, pull_back, ys = jax.vjp(loop, w, xs, has_aux=True)
        return ys, pull_back(h)

    assert (
        rows_held(of_carry if LOOPS_BUILD_CONSTANT_CARRIES else pulled_back, length, length)
        <= checkpoints + 16
    )


def test_the_cotangent_of_a_sum_of_ys_is_never_built():
    assert rows_held(jax.grad(lambda w, xs: forced(ours(None))(w, xs)[1].sum()), 1024) < 128


@pytest.mark.parametrize("inner", ["grad", "jvp"])
def test_no_derivative_saves_xs_or_ys_at_each_checkpoint(inner):
    def loss(w, xs):
        return jnp.sum(forced(ours(None))(w, xs)[1] ** 2)

    def slope(w, xs):
        return jax.grad(loss)(w, xs).sum() if inner == "grad" else jax.jvp(loss, (w, xs), (w, xs))[1]

    w, xs = jnp.ones(8), jnp.ones((1024, 8))
    for fun in [loss, slope] if carries_cotangents() else [loss]:
        saved = jax.eval_shape(lambda w, fun=fun: jax.vjp(lambda w: fun(w, xs), w)[1], w)
        assert max(leaf.size for leaf in jax.tree.leaves(saved)) <= xs.size


def slope_along_w(fun):
    return lambda *args: jnp.sin(jax.grad(fun)(*args)).sum()


def tangent_of(fun):
    return lambda w, xs: jax.jvp(functools.partial(fun, w), [xs], [jnp.cos(xs)])[1]


def in_some_elements(fun):
    """Gradients under a batched `cond`, where each element has its own row numbers."""
    gradient = jax.grad(lambda w, xs: lax.cond(w[0] > 0, fun, lambda w, xs: xs.sum(), w, xs), 1)
    return lambda w, xs: jax.vmap(gradient, (0, None))(jnp.stack([w, -w]), xs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        lambda f: jax.grad(slope_along_w(f), 1),
        lambda f: jax.grad(slope_along_w(tangent_of(f)), 1),
        in_some_elements,
    ],
    ids=["xs of w", "xs of w of forward", "batched cond"],
)
def test_derivatives_that_move_only_some_arguments(mode):
    def derivative(scan):
        def loss(w, xs):
            return jnp.sum(jnp.sin(forced(scan)(w, xs)[1]))

        return jax.jit(mode(loss))(jnp.array([0.3, 0.5]), jnp.linspace(-1, 1, 12).reshape(6, 2))

    assert_trees_close(derivative(ours(5)), derivative(lax.scan))


@pytest.mark.skipif(not carries_cotangents(), reason="jax.checkpoint has no transpose")
def test_a_linear_loop_can_be_transposed():
    gains = jnp.linspace(-1, 1, 22).reshape(11, 2)

    def transposed(scan):
        def loop(xs):
            return scan(lambda h, x: (x[0] * h + x[1], x[0] * h), xs[0], (gains, xs))[1]

        return jax.jit(jax.linear_transpose(loop, gains))(jnp.cos(gains))

    assert_trees_close(transposed(remat.scan), transposed(lax.scan))


def test_rows_and_carries_may_have_symbolic_shapes():
    def gradient(scan):
        return jax.jit(jax.grad(lambda h, xs: scan(lambda h, x: (h * x.sum(), x * h[0]), h, xs)[1].sum()))

    types = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32") for shape in ("n", "9, 2")]
    args = jnp.ones(3), jnp.linspace(0, 1, 18).reshape(9, 2)
    exported = jax.export.export(gradient(remat.scan))(*types)
    assert_trees_close(exported.call(*args), gradient(lax.scan)(*args))


@pytest.mark.skipif(not carries_cotangents(), reason="jax 0.10 loses the memory space of a cotangent")
def test_xs_and_ys_may_be_in_host_memory():
    host, device = jax.memory.Space.Host, jax.memory.Space.Device
    xs = jax.device_put(jnp.linspace(0, 1, 18).reshape(9, 2), host)

    def step(h, x):
        return jnp.sin(h + jax.device_put(x, device)), jax.device_put(h, host)

    def gradient(scan):
        def loss(xs):
            h, ys = scan(step, jnp.ones(2), xs)
            return h.sum(), ys

        return jax.jit(jax.grad(loss, has_aux=True))(xs)

    assert_trees_close(*jax.device_get((gradient(remat.scan), gradient(lax.scan))))


def test_ys_keep_their_types():
    def types(scan):
        ys = scan(lambda h, x: (h, (1, 2.0, x, x > 0, jax.random.key(0))), 1.0, jnp.ones(30))[1]
        return [*map(jax.typeof, ys)]

    jax.eval_shape(lambda: np.testing.assert_equal(types(remat.scan), types(lax.scan)))


@pytest.mark.parametrize(("length", "checkpoints"), [(97, 2), (300, 5), (4096, 12)])
def test_the_binomial_schedule_takes_the_optimal_number_of_steps(length, checkpoints):
    steps = []

    def step(h, _):
        # A pure callback runs whenever its result is needed, and the derivative needs this one.
        factor = jax.pure_callback(lambda x: steps.append(1) or x, jax.typeof(h), lax.stop_gradient(h))
        return jnp.sin(h * factor), None

    loss = jax.value_and_grad(lambda h: remat.scan(step, h, length=length, checkpoints=checkpoints)[0])
    jax.block_until_ready(jax.jit(loss)(jnp.float32(1)))
    assert len(steps) == binomial_steps(length, checkpoints) + 2 * length


@pytest.mark.parametrize("checkpoints", [None, 4])
def test_the_program_does_not_grow_with_the_length(checkpoints):
    def size(length):
        return len([*all_eqns(jax.make_jaxpr(jax.grad(chain(ours(checkpoints), length)))(1.0, 1.0))])

    assert size(2**20) == size(64)


@pytest.mark.parametrize("unroll", [2, True])
def test_unroll(unroll):
    actual, expected = (
        jax.jit(jax.grad(chain(scan, 9)))(0.5, 1.0) for scan in (ours(None, unroll=unroll), lax.scan)
    )
    assert_trees_close(actual, expected)


def test_python_numbers_numpy_inputs_and_empty_carries_work_as_in_lax_scan():
    for step, init in [(lambda total, x: (total + x, 1), 0), (lambda _, x: (None, 2 * x), None)]:
        assert_trees_close(remat.scan(step, init, np.arange(4.0)), lax.scan(step, init, np.arange(4.0)))


def test_eager_calls_reuse_their_program_but_never_a_stale_one():
    def run(w, rate):
        return remat.scan(lambda h, _: (rate * w * h, None), jnp.ones(()), length=3)[0]

    one, two = jnp.float32(1), jnp.float32(2)
    assert [run(one, 2.0), run(one, 3.0)] == [8, 27]
    compiles = _jitted.cache_info().misses
    assert run(two, 2.0) == 64
    assert _jitted.cache_info().misses == compiles


def test_a_frozen_start_gets_no_gradient():
    def loss(h, w):
        return remat.scan(lambda h, _: (h * w, None), h, length=2)[0]

    d_h, d_w = jax.jit(jax.grad(loss, (0, 1)))(remat.frozen(jnp.float32(3)), 2.0)
    assert (float(d_h), float(d_w)) == (0, 12)


def test_a_step_that_cannot_be_repeated_runs_once_and_warns():
    steps = jax.new_ref(0)

    def step(h, _):
        steps[...] += 1
        return 2 * h, None

    with pytest.warns(remat.RematWarning, match="saves no memory"):
        assert jax.grad(lambda h: remat.scan(step, h, length=5)[0])(1.0) == 32
    assert steps[...] == 5


@pytest.mark.parametrize(
    ("step", "options", "error", "message"),
    [
        (None, {}, ValueError, "Give it `xs`, or `length`"),
        (None, {"xs": [np.ones(2), np.ones(3)]}, ValueError, r"xs\[1\] has 3 and xs\[0\] has 2"),
        (None, {"xs": np.ones(2), "length": 3}, ValueError, "xs has 2 and length has 3"),
        (None, {"xs": {"rate": 1.0}}, ValueError, r"xs\['rate'\] is a scalar"),
        (None, {"length": 3, "checkpoints": 1}, ValueError, "checkpoints must be at least 2"),
        (None, {"length": 3, "checkpoints": 2.5}, TypeError, "checkpoints must be an integer"),
        (None, {"length": 2**31}, ValueError, "at most 2147483647"),
        (lambda c, _: c["h"], {"length": 3}, TypeError, "must return a pair"),
        (lambda c, _: (c["h"], None), {"length": 3}, TypeError, "pytree structure of the carry"),
        (
            lambda c, _: ({"h": c["h"][:1]}, None),
            {"length": 3},
            TypeError,
            r"\['h'\] goes in as float32\[2\]",
        ),
    ],
)
def test_bad_calls(step, options, error, message):
    with pytest.raises(error, match=message):
        remat.scan(step, {"h": np.ones(2, "float32")}, **options)
